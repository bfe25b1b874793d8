"""Operators that ask a product's kernel to reduce. They never run: a region takes each one, or else it is undone."""

import torch

from .region import LIBRARY

# One result for each `run` positions along `dim`. "argmax" and "argmin" count from the start of the run, and
# "exp_sum" is the sum of `exp(x - shift)`, where the shift is the run's maximum, or 0 if that is infinite.
LIBRARY.define("reduce_runs(Tensor x, int dim, int run, str kind) -> Tensor")
REDUCE_RUNS = torch.ops.mma.reduce_runs.default

# Each element less that same shift. It has the shape of `x`.
LIBRARY.define("below_maximum(Tensor x, int dim, int run) -> Tensor")
BELOW_MAXIMUM = torch.ops.mma.below_maximum.default

# One of the two results of `torch.topk`.
LIBRARY.define("top_k(Tensor x, int dim, int count, bool largest, bool positions) -> Tensor")
TOP_K = torch.ops.mma.top_k.default


def _fake_top(x: torch.Tensor, dim: int, count: int, largest: bool, positions: bool) -> torch.Tensor:
    shape = [count if i == dim else size for i, size in enumerate(x.shape)]
    return x.new_empty(shape, dtype=torch.int64 if positions else x.dtype)


def _fake(x: torch.Tensor, dim: int, run: int, kind: str) -> torch.Tensor:
    """Lay the runs out contiguously, so that what combines them is an inner reduction."""
    others = [size for i, size in enumerate(x.shape) if i != dim]
    dtype = torch.uint8 if kind.startswith("arg") else x.dtype
    return x.new_empty([*others, (x.shape[dim] + run - 1) // run], dtype=dtype).movedim(-1, dim)


torch.library.register_fake(REDUCE_RUNS, _fake, lib=LIBRARY)
torch.library.register_fake(BELOW_MAXIMUM, lambda x, dim, run: torch.empty_like(x), lib=LIBRARY)
torch.library.register_fake(TOP_K, _fake_top, lib=LIBRARY)
