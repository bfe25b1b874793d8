"""Device time under CUDA graphs, which leaves the host's share of a launch out."""

from collections.abc import Callable, Sequence

import torch
from triton.testing import do_bench_cudagraph

Call = Callable[[], object]
Sampler = Callable[[Sequence[Call]], list[float]]

_SAMPLE_MILLISECONDS = 10


def graph_clock(calls: Sequence[Call]) -> list[float]:
    """Samples of the microseconds that one call takes, when `calls` take turns."""

    def one_round() -> None:
        for call in calls:
            call()

    torch.cuda.synchronize()  # Triton times on a new stream, which doesn't wait for the inputs
    rounds = do_bench_cudagraph(one_round, rep=_SAMPLE_MILLISECONDS, return_mode="all")
    return [1000 * milliseconds / len(calls) for milliseconds in rounds]
