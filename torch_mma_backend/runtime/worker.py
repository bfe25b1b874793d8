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

_NAME = "mma-timing"

Result = TypeVar("Result")


def beside(tensor: Tensor, work: Callable[[], Result]) -> Result:
    """Does the work on a new thread, on the tensor's GPU and the caller's stream, and waits for it."""
    stream = torch.cuda.current_stream(tensor.device) if tensor.is_cuda else None

    @torch.no_grad()
    def run() -> Result:
        if stream is None:
            return work()
        # A new thread starts on GPU 0. Leaving the stream would go back there, and make a context on it.
        torch.cuda.set_device(tensor.device)
        with torch.cuda.stream(stream):
            return work()

    with ThreadPoolExecutor(1, _NAME) as pool:
        return pool.submit(run).result()


def is_autotuning() -> bool:
    """Returns whether this thread's launches check or time a kernel, and so are no part of the model's work."""
    return threading.current_thread().name.startswith(_NAME)
