"""Keeps Inductor from decomposing matmuls before we see them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...compat.shapes import statically_known_true

aten = torch.ops.aten
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def keep_matmuls(table: dict[Any, Callable[..., Any]], everything: bool) -> dict[Any, Callable[..., Any]]:
    """Return Inductor's decompositions, less those that turn a matmul into a multiply and a sum.

    An outer product is pointwise, and Inductor fuses it well, so we take it only if we take `everything`.
    """
    kept = {
        op: rule
        for op, rule in table.items()
        if getattr(op, "overloadpacket", op) not in (aten.mm, aten.addmm, aten.bmm)
    }
    if not everything:
        kept |= {aten.mm.default: _outer_product, aten.bmm.default: _outer_product}
    ours: dict[Any, Any] = {aten.mv: _mv, aten.addmv: _addmv, aten.dot: _dot, aten.vdot: _dot, aten.addbmm: _addbmm}
    for op, rule in ours.items():
        kept[op.default] = _for_floats(rule, table.get(op.default))
    return kept | {aten._int_mm.default: _signed_int_mm}


def _for_floats(ours: Callable[..., Tensor], theirs: Callable[..., Any] | None) -> Callable[..., Any]:
    def rule(*args: Any, **kwargs: Any) -> Any:
        dtypes = {arg.dtype for arg in args if isinstance(arg, Tensor)}
        if len(dtypes) == 1 and dtypes.pop() in _FLOATS:
            return ours(*args, **kwargs)
        return theirs(*args, **kwargs) if theirs else NotImplemented

    return rule


def _outer_product(a: Tensor, b: Tensor) -> Any:
    return (a * b).contiguous() if statically_known_true(a.shape[-1] == 1) and a.dtype == b.dtype else NotImplemented


def _mv(matrix: Tensor, vector: Tensor) -> Tensor:
    return torch.mm(matrix, vector.unsqueeze(1)).squeeze(1)


def _addmv(bias: Tensor, matrix: Tensor, vector: Tensor, **scales: Any) -> Tensor:
    if statically_known_true(matrix.shape[0] == 0) and scales.get("beta", 1) != 0:
        return bias * scales.get("beta", 1)  # as in eager, the bias keeps its shape
    return torch.addmm(bias.unsqueeze(-1), matrix, vector.unsqueeze(1), **scales).squeeze(1)


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return torch.mm(a.unsqueeze(0), b.unsqueeze(1)).view(())


def _addbmm(bias: Tensor, a: Tensor, b: Tensor, **scales: Any) -> Tensor:
    """Spell `addbmm` as one product, in which the batch is part of K."""
    return torch.addmm(bias, a.transpose(0, 1).flatten(1), b.flatten(0, 1), **scales)


def _signed_int_mm(a: Tensor, b: Tensor) -> Any:
    """A CPU also takes uint8 rows, which torchao passes it on some processors. Triton's dot is signed."""
    if (a.dtype, b.dtype) != (torch.uint8, torch.int8):
        return NotImplemented
    return torch._int_mm((a.int() - 128).to(torch.int8), b) + 128 * b.sum(0, dtype=torch.int32)
