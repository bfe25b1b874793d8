"""Runs a function in a child process, under a cap on processor time and memory, since Triton can run away."""

import multiprocessing
import os
import resource
from pathlib import Path

SECONDS = 30
BYTES = 2 << 30


def _child(function, sender, seconds):
    used = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
    for limit, most in (resource.RLIMIT_CPU, seconds), (resource.RLIMIT_DATA, used + BYTES), (resource.RLIMIT_CORE, 0):
        resource.setrlimit(limit, (most, most))
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # Triton prints whole modules when it fails
    sender.send(function())


def capped(function, seconds=SECONDS):
    """What `function` returns. Raises ChildProcessError if it raises, crashes or reaches a cap."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_child, args=(function, sender, seconds))
    child.start()
    sender.close()
    try:
        return receiver.recv()
    except EOFError:
        child.join()
        raise ChildProcessError(f"it ended with status {child.exitcode}") from None
    finally:
        child.join()
