"""Starts a CUDA graph's capture without taking the random generator from the process's other threads."""

from typing import Any

import torch

_CAPTURE_HOLDS_THE_GENERATOR = torch.__version__ < (2, 14)  # type: ignore[operator]


def begin_capture(graph: torch.cuda.CUDAGraph, pool: Any) -> None:
    """Capture this thread's launches, which must draw no random numbers.

    Older torch marks the default generator's state as captured until the capture ends, and any other thread that
    draws from it then raises. So it is shown a copy of the state, for just as long as it takes to begin.
    """
    if not _CAPTURE_HOLDS_THE_GENERATOR:
        graph.capture_begin(pool=pool, capture_error_mode="thread_local")
        return
    generator: Any = torch.cuda.default_generators[torch.cuda.current_device()]
    state = generator.graphsafe_get_state()
    generator.graphsafe_set_state(generator.clone_state())
    try:
        graph.capture_begin(pool=pool, capture_error_mode="thread_local")
    finally:
        generator.graphsafe_set_state(state)
