"""Keeps compilation away from the interpreter, which patches `triton.language` while it runs."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

_lock = threading.RLock()
_idle = threading.Condition()
_compilations = 0


@contextmanager
def compiling() -> Iterator[None]:
    """Held by any number of threads at once, while none is interpreting."""
    global _compilations
    with _lock, _idle:
        _compilations += 1
    try:
        yield
    finally:
        with _idle:
            _compilations -= 1
            _idle.notify_all()


@contextmanager
def interpreting() -> Iterator[None]:
    """Held by one thread. It waits for running compilations, and new ones wait for it."""
    with _lock:
        with _idle:
            _idle.wait_for(lambda: not _compilations)
        yield
