"""The operator that stands for a `cat` with pieces that our regions write in their slices."""

from typing import Any

import torch

from ...compat import lowering
from ...compat.concatenation import concatenate
from .final import being_lowered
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
    node, effects = being_lowered()
    nodes: Any = node.args[0]
    apart = [
        x if effects.may_lie_in(piece, node) else lowering.copy_of(x) for x, piece in zip(pieces, nodes, strict=True)
    ]
    return concatenate(apart, dim, order, placed, zeros)


torch.library.register_fake(JOIN, _fake, lib=LIBRARY)
lowering.register(JOIN, _lower)
