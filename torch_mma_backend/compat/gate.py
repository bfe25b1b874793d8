"""Keeps compilation and `fork` away from the interpreter, which patches `triton.language` while it runs."""

import ast
import concurrent.futures.thread  # noqa: F401 - see the last line
import logging  # noqa: F401
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_lock = threading.RLock()
_idle = threading.Condition()
_compilers: set[int] = set()  # by thread
_forking = threading.local()
PARSING = threading.RLock()  # before Python 3.11.8 and 3.12.2, two parses at once raise a SystemError


@contextmanager
def compiling() -> Iterator[None]:
    """Hold the gate for compiling, as any number of threads may at once while none is interpreting."""
    if threading.get_ident() in _compilers:
        yield
        return
    with _lock, _idle:
        _compilers.add(threading.get_ident())
    try:
        yield
    finally:
        _stop_compiling()


@contextmanager
def interpreting() -> Iterator[None]:
    """Hold the gate for this thread alone. It waits for running compilations, and new ones wait for it."""
    with _lock:
        with _idle:
            _idle.wait_for(lambda: not _compilers)
        yield


def _stop_compiling() -> None:
    with _idle:
        _compilers.discard(threading.get_ident())
        _idle.notify_all()


def _before_fork() -> None:
    """Wait for other threads to undo the patches and free the compiler's locks, which a child could not do."""
    _forking.compiles = threading.get_ident() in _compilers
    _stop_compiling()  # or this thread would wait for itself
    _lock.acquire()
    _idle.acquire()
    _idle.wait_for(lambda: not _compilers)


def _after_fork() -> None:
    if _forking.compiles:
        _compilers.add(threading.get_ident())
    _idle.release()
    _lock.release()


# `concurrent.futures` and `logging` take a lock before a fork. Hooks run last to first, so ours waits before they do.
os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)


def parse(source: str) -> ast.Module:
    with PARSING:
        return ast.parse(source)
