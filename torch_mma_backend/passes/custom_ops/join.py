"""The operator that stands for a `cat` with pieces that our regions write in their slices."""

from functools import partial
from typing import Any

import torch
from torch.fx import Node

from ...compat import lowering
from ...compat.concatenation import concatenate
from ..graph.effects import Effects
from .final import is_still_proven
from .library import LIBRARY

# The result is dense, with its dimensions in this `order`. The pieces numbered in `placed` have its strides already.
LIBRARY.define("join(Tensor[] pieces, int dim, int[] order, int[] placed, int zeros) -> Tensor")
JOIN = torch.ops.mma.join.default


def _fake(pieces: list[torch.Tensor], dim: int, order: list[int], placed: list[int], zeros: int) -> torch.Tensor:
    shape: list[Any] = list(pieces[0].shape)
    shape[dim] = sum(piece.shape[dim] for piece in pieces) + zeros
    return torch.empty_permuted(shape, order, dtype=pieces[0].dtype, device=pieces[0].device)


def _lower(pieces: list[Any], dim: int, order: list[int], placed: list[int], zeros: int) -> Any:
    """Inductor computes each piece into its slice, so one that must not live there is copied first."""
    apart = [x if is_still_proven(partial(_may_lie_in, i)) else lowering.copy_of(x) for i, x in enumerate(pieces)]
    return concatenate(apart, dim, order, placed, zeros)


def _may_lie_in(piece: int, node: Node, effects: Effects) -> bool:
    pieces: Any = node.args[0]
    return effects.may_lie_in(pieces[piece], node)


torch.library.register_fake(JOIN, _fake, lib=LIBRARY)
lowering.register(JOIN, _lower)
