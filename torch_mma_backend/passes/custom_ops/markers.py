"""Operators that return their argument, and only steer our passes or Inductor's lowering."""

import torch

from ...compat import lowering
from .region import LIBRARY


def _like(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)


# No region or pattern reaches through a fence. It is gone again before Inductor lowers the graph.
LIBRARY.define("fence(Tensor tensor) -> Tensor")
FENCE = torch.ops.mma.fence.default

torch.library.register_fake(FENCE, _like, lib=LIBRARY)


# It stands before a cast to f32. If Inductor would store the cast's result, it stores this tensor instead.
LIBRARY.define("before_widening(Tensor tensor) -> Tensor")
BEFORE_WIDENING = torch.ops.mma.before_widening.default

torch.library.register_fake(BEFORE_WIDENING, _like, lib=LIBRARY)
lowering.register(BEFORE_WIDENING, lowering.stored_in_place_of_its_cast)
