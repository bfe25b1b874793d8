"""The two ways to time a launch on a GPU. Their times differ by microseconds, so they are never compared."""

from collections.abc import Callable, Sequence
from enum import StrEnum
from functools import cache, partial

import torch
from triton.testing import do_bench

from ..errors import MmaError
from ..ir.plan import Schedule

Call = Callable[[], object]


class Timed(partial[object]):
    """A call that is to be timed, which knows whose it is."""

    schedule: Schedule

    @staticmethod
    def of(schedule: Schedule, function: Callable[..., object], *args: object) -> "Timed":
        call = Timed(function, *args)
        call.schedule = schedule
        return call


Clock = Callable[[Timed], float]  # the microseconds that a call takes on the device


class Method(StrEnum):
    ALONE = "alone"  # one launch between two events, after L2 has been cleared
    CHAINED = "chained"  # launches in a row in a CUDA graph, each with weights of its own, as a model's layers run


class CaptureError(MmaError):
    """The launches can't be captured in a CUDA graph."""


def device_clock(call: Call) -> float:
    """With a cold L2, as a model's weights meet it. Clearing it also hides the host's share of a launch."""
    return 1000 * do_bench(call, warmup=2, rep=10, return_mode="median")


def chained(clock: Clock, calls: Sequence[Timed]) -> float:
    """The microseconds that one of the calls takes, when a graph runs them all."""
    return clock(Timed.of(calls[0].schedule, _capture(calls).replay)) / len(calls)


def _capture(calls: Sequence[Call]) -> torch.cuda.CUDAGraph:
    """This runs inside someone's model, which rules out `do_bench_cudagraph` and `torch.cuda.graph`.

    The first forbids other threads, such as a data loader's, to call CUDA meanwhile. Both empty the allocator's cache.
    """
    ours, theirs = _capture_stream(torch.cuda.current_device()), torch.cuda.current_stream()
    graph = torch.cuda.CUDAGraph()
    ours.wait_stream(theirs)
    try:
        with torch.cuda.stream(ours):
            calls[0]()  # the vendor's library sets itself up for each stream, which a capture doesn't allow
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                for call in calls:
                    call()
            finally:
                graph.capture_end()
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise CaptureError(str(error)) from error
    finally:
        theirs.wait_stream(ours)
    return graph


@cache
def _capture_stream(device: int) -> torch.cuda.Stream:
    """One for good, since cuBLAS keeps a workspace for every stream that it has seen."""
    return torch.cuda.Stream(device)
