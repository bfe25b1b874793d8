"""Eager's checks of arguments, where Inductor would compute something instead."""

from typing import Any

import torch
from torch.fx import Graph

from ...compat import graph as ops
from ...compat.shapes import faking, require, statically_known_true
from ...errors import MmaError
from ...ir import DType
from ..graph.nodes import aten_name, dtype_of, fake
from ..match import SCALED, operands

_CHECKED = {
    "clamp": ("min", "max"),
    "clamp_min": ("min",),
    "clamp_max": ("max",),
    "add": ("alpha",),
    "sub": ("alpha",),
    "full": ("fill_value",),
    "scalar_tensor": ("s",),
}


def reject_invalid(graph: Graph) -> None:
    """Raise for the arguments that eager refuses. Fake tensors may not, and Inductor then computes something."""
    for node in filter(lambda node: aten_name(node) in ("mm", "bmm", "addmm", "baddbmm"), graph.nodes):
        name, (lhs, rhs) = aten_name(node), map(fake, operands(node)[:2])
        if lhs.dtype != rhs.dtype:
            raise MmaError(f"Expected both operands of {name} to have the same dtype, not {lhs.dtype} and {rhs.dtype}.")
        product, result = [*lhs.shape[:-1], rhs.shape[-1]], list(fake(node).shape)
        if len(product) != len(result) or any(
            statically_known_true(a != b) for a, b in zip(product, result, strict=True)
        ):
            raise MmaError(f"The bias of {name} must expand to the product's size, {product}, but needs {result}.")
    for node in filter(lambda node: aten_name(node) in SCALED, graph.nodes):
        lhs, rhs = map(fake, operands(node)[:2])
        require(lhs.shape[-1] == rhs.shape[-2], f"The operands of {aten_name(node)} disagree about K.")
    for node in filter(lambda node: aten_name(node) == "index_put", graph.nodes):
        _require_value_to_fit(*torch.fx.map_arg(node.args[:3], fake))


def _require_value_to_fit(tensor: Any, indices: Any, value: Any) -> None:
    """Check an `index_put`, which also tells the graph that a cache's dynamic positions are as many as the tokens."""
    *before, last = indices
    if last is not None and last.dtype is torch.bool and all(index is None for index in before):
        for size, other in zip(last.shape, tensor.shape[len(before) :], strict=False):
            require(size == other, "The shape of the mask does not match the shape of the indexed tensor.")
    if any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in indices):
        return
    with faking(tensor):
        wanted = torch.ops.aten.index.Tensor(tensor, indices).shape
    for size, other in zip(value.shape[::-1], wanted[::-1], strict=False):
        if statically_known_true(size != 1):
            require(size == other, "shape mismatch: the value cannot be broadcast to the indexing result.")


def fit_scalars(graph: Graph) -> None:
    """Check that numbers fit their integer types where eager does, since Inductor would let them wrap."""
    for node in graph.nodes:
        name, dtype = aten_name(node), dtype_of(node)
        if name not in _CHECKED or dtype is None or dtype.is_float or dtype is DType.BOOL:
            continue
        limits = torch.iinfo(dtype.torch)
        least = limits.min or -limits.max  # eager wraps a negative number into an unsigned type
        for parameter in _CHECKED[name]:
            number = ops.argument(node, parameter)
            if not isinstance(number, int | float) or least <= number <= limits.max:
                continue
            if parameter != ("min" if number < 0 else "max"):
                raise MmaError(f"The value {number} in {name} cannot be converted to {dtype} without overflow.")
            ops.set_argument(node, parameter, getattr(limits, parameter))  # this bound can't bind
