"""What `torch._scaled_mm` can't be traced with, by version."""

import torch


def miscounts_mxfp4_scales() -> bool:
    """On CUDA tensors, older torch asks for a scale for each 32 bytes of K, where MXFP4 has one for each 32 values."""
    return bool(torch.__version__ < (2, 14))  # type: ignore[operator]
