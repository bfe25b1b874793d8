"""torch's CUDA side: the capture of graphs, the precision switches, and what `_scaled_mm` can be traced with."""

from contextlib import suppress
from typing import Any

import torch
from torch._C import _get_cublas_allow_fp16_accumulation, _get_fp32_precision_getter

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


def end_capture(graph: torch.cuda.CUDAGraph, pool: Any) -> None:
    """End a capture. Where CUDA has invalidated it, torch raises before it has told the allocator, so we tell it."""
    try:
        graph.capture_end()
    except RuntimeError:
        with suppress(RuntimeError):  # it had been told
            torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
        raise


def read_switches() -> tuple[str, bool, str]:
    """Return the `fp32_precision` of matmuls, `allow_fp16_accumulation`, and the `fp32_precision` of convolutions.

    The properties of `torch.backends` take several times as long.
    """
    return (
        _get_fp32_precision_getter("cuda", "matmul"),
        _get_cublas_allow_fp16_accumulation(),
        _get_fp32_precision_getter("cuda", "conv"),
    )


def miscounts_mxfp4_scales() -> bool:
    """Whether torch asks, on CUDA tensors, for a scale for each 32 bytes of K. MXFP4 has one for each 32 values."""
    return bool(torch.__version__ < (2, 14))  # type: ignore[operator]
