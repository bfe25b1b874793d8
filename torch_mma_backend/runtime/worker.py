"""The thread on which kernels are checked and timed.

Inductor sends what the calling thread allocates to a CUDA graph's private pool, which would keep the scratch tensors
for good. The calling thread may also have autocast or a dispatch mode on.
"""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch
from torch import Tensor

Result = TypeVar("Result")


class _Thread(threading.local):
    is_autotuning = False


_thread = _Thread()


def beside(tensor: Tensor, work: Callable[[], Result]) -> Result:
    """Does the work on a new thread, on the tensor's GPU and the caller's stream, and waits for it."""
    stream = torch.cuda.current_stream(tensor.device) if tensor.is_cuda else None

    def run() -> Result:
        if stream is None:
            return here(work)
        # A new thread starts on GPU 0. Leaving the stream would go back there, and make a context on it.
        torch.cuda.set_device(tensor.device)
        with torch.cuda.stream(stream):
            return here(work)

    with ThreadPoolExecutor(1, "mma-timing") as pool:
        return pool.submit(run).result()


def here(work: Callable[[], Result]) -> Result:
    """Does the work on this thread. Its launches are no part of the model's."""
    before, _thread.is_autotuning = _thread.is_autotuning, True
    try:
        with torch.no_grad():
            return work()
    finally:
        _thread.is_autotuning = before


def is_autotuning() -> bool:
    """Returns whether this thread's launches check or time a kernel, and so are no part of the model's work."""
    return _thread.is_autotuning
