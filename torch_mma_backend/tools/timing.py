"""Device time under CUDA graphs, which leaves the host's share of a launch out."""

from collections.abc import Callable, Sequence

import torch

Call = Callable[[], object]
Clock = Callable[[Sequence[Call]], list[float]]

_CALLS = 16
_SAMPLES = 9
_SAMPLE_MILLISECONDS = 5


def graph_clock(calls: Sequence[Call]) -> list[float]:
    """Samples of the microseconds that one call takes, when `calls` take turns."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for call in calls:
            call()
    stream.synchronize()
    turns = [*calls] * -(-_CALLS // len(calls))
    with torch.cuda.graph(graph, stream=stream):
        for call in turns:
            call()

    def milliseconds(replays: int) -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        graph.replay()  # keeps the device busy while the host queues the rest
        start.record()
        for _ in range(replays):
            graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / replays

    replays = max(int(_SAMPLE_MILLISECONDS / max(milliseconds(1), 1e-3)), 1)
    return [1000 * milliseconds(replays) / len(turns) for _ in range(_SAMPLES)]
