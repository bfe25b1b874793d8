"""The ways to time a launch. The two on the device differ by microseconds, so their times are never compared."""

from collections.abc import Callable, Mapping, Sequence
from enum import StrEnum
from functools import cache, partial
from statistics import median
from time import perf_counter

import torch
from triton.testing import do_bench

from ..compat.cuda import begin_capture, end_capture
from ..errors import MmaError
from ..strategies.schedule import Schedule

_ROUNDS = 5
_HOST_LAUNCHES = 16  # in a row; so few never fill the GPU's queue, which would make the host wait

# Each keeps alive the one memory pool of its device's captures. None is ever replaced: from torch 2.14, destroying a
# graph frees cuBLAS's workspace for its stream, which the graph that was captured next would still use.
_first_graphs: dict[int, torch.cuda.CUDAGraph] = {}


class Timed(partial[object]):
    """A call that is to be timed, with the schedule that it launches."""

    schedule: Schedule

    @staticmethod
    def of(schedule: Schedule, function: Callable[..., object], *args: object) -> "Timed":
        call = Timed(function, *args)
        call.schedule = schedule
        return call


Clock = Callable[[Timed], float]  # the microseconds that a call takes on the device
Calls = Mapping[Schedule, Sequence[Timed]]  # for each candidate, launches with different weights


class Method(StrEnum):
    ALONE = "alone"  # one launch between two events, after L2 has been cleared
    IN_GRAPH = "chained"  # launches in a row in a CUDA graph, each with weights of its own, as a model's layers run
    HOST = "host"  # the processor's time to issue a launch, which the replay of a CUDA graph doesn't take


class CaptureError(MmaError):
    """The launches can't be captured in a CUDA graph."""


def device_clock(call: Timed) -> float:
    """Times a call with a cold L2, as a model's weights meet it. Clearing L2 also hides the host's launch time."""
    return 1000 * do_bench(call, warmup=1, rep=4, return_mode="median")


def host_clock(call: Timed) -> float:
    """Returns the microseconds that the host takes to issue a call, while it has no need to wait for the device."""
    torch.cuda.synchronize()
    call()  # the first after another candidate's may allocate its workspace
    start = perf_counter()
    for _ in range(_HOST_LAUNCHES):
        call()
    return 1e6 * (perf_counter() - start) / _HOST_LAUNCHES


def alone(clock: Clock, calls: Calls) -> dict[Schedule, float]:
    """Returns the microseconds that each candidate's first launch takes."""
    return _in_turns(clock, [launches[0] for launches in calls.values()])


def in_graph(clock: Clock, calls: Calls) -> dict[Schedule, float]:
    """Returns the microseconds that one of each candidate's launches takes, when a CUDA graph runs them all."""
    replays = [Timed.of(schedule, _capture(launches).replay) for schedule, launches in calls.items()]
    return {schedule: time / len(calls[schedule]) for schedule, time in _in_turns(clock, replays).items()}


def _in_turns(clock: Clock, calls: list[Timed]) -> dict[Schedule, float]:
    """Returns each call's median time over several rounds, each of which starts with another candidate.

    A GPU's clock rises as it wakes and falls as it heats, and other work comes and goes. All candidates get a share.
    """
    samples: dict[Schedule, list[float]] = {call.schedule: [] for call in calls}
    for turn in range(_ROUNDS if calls else 0):
        first = turn % len(calls)
        for call in calls[first:] + calls[:first]:
            samples[call.schedule].append(clock(call))
    return {schedule: median(times) for schedule, times in samples.items()}


def _capture(calls: Sequence[Timed]) -> torch.cuda.CUDAGraph:
    """Captures calls inside someone's model, which rules out `do_bench_cudagraph` and `torch.cuda.graph`.

    The first forbids other threads, such as a data loader's, to call CUDA meanwhile. Both empty the allocator's cache.

    A capture's memory pool stays reserved after its graph is gone, so all share one, which holds only workspaces.
    """
    device = torch.cuda.current_device()
    ours = _capture_stream(device)
    theirs = torch.cuda.current_stream()
    graph = torch.cuda.CUDAGraph()
    pool = _first_graphs[device].pool() if device in _first_graphs else torch.cuda.graph_pool_handle()
    ours.wait_stream(theirs)
    try:
        with torch.cuda.stream(ours):
            calls[0]()  # the vendor's library sets itself up for each stream, which a capture doesn't allow
            begin_capture(graph, pool)
            try:
                for call in calls:
                    call()
            finally:
                end_capture(graph, pool)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise CaptureError(str(error)) from error
    finally:
        theirs.wait_stream(ours)
    _first_graphs.setdefault(device, graph)
    return graph


@cache
def _capture_stream(device: int) -> torch.cuda.Stream:
    """Returns a device's one stream for captures, since cuBLAS keeps a workspace for every stream that it has seen."""
    return torch.cuda.Stream(device)
