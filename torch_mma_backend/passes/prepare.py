"""Keeps Inductor from rewriting, before we see them, the matmuls and casts that we care about."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from ..compat import graph as ops
from ..compat.shapes import require, statically_known_true
from ..errors import MmaError
from ..ir.dtype import DType
from .encodings import HOLD
from .match import operands
from .scales import SCALED
from .scope import aten_name, call_beside, dtype_of, value

aten = torch.ops.aten
_CONVERT = torch.ops.prims.convert_element_type.default
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_CHECKED = {
    "clamp": ("min", "max"),
    "clamp_min": ("min",),
    "clamp_max": ("max",),
    "add": ("alpha",),
    "sub": ("alpha",),
    "full": ("fill_value",),
    "scalar_tensor": ("s",),
}


def keep_matmuls(table: dict[Any, Callable[..., Any]], everything: bool) -> dict[Any, Callable[..., Any]]:
    """Inductor's decompositions, less those that turn a matmul into a multiply and a sum.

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
    """The batch is part of K."""
    return torch.addmm(bias, a.transpose(0, 1).flatten(1), b.flatten(0, 1), **scales)


def _signed_int_mm(a: Tensor, b: Tensor) -> Any:
    """A CPU also takes uint8 rows, which torchao passes it on some processors. Triton's dot is signed."""
    if (a.dtype, b.dtype) != (torch.uint8, torch.int8):
        return NotImplemented
    return torch._int_mm((a.int() - 128).to(torch.int8), b) + 128 * b.sum(0, dtype=torch.int32)


def reject_invalid(graph: Graph) -> None:
    """Eager refuses these. Fake tensors may not, and Inductor then computes something."""
    for node in filter(lambda node: aten_name(node) in ("mm", "bmm", "addmm", "baddbmm"), graph.nodes):
        name, (lhs, rhs) = aten_name(node), map(value, operands(node)[:2])
        if lhs.dtype != rhs.dtype:
            raise MmaError(f"Expected both operands of {name} to have the same dtype, not {lhs.dtype} and {rhs.dtype}.")
        product, result = [*lhs.shape[:-1], rhs.shape[-1]], list(value(node).shape)
        if len(product) != len(result) or any(
            statically_known_true(a != b) for a, b in zip(product, result, strict=True)
        ):
            raise MmaError(f"The bias of {name} must expand to the product's size, {product}, but needs {result}.")
    for node in filter(lambda node: aten_name(node) in SCALED, graph.nodes):
        lhs, rhs = map(value, operands(node)[:2])
        require(lhs.shape[-1] == rhs.shape[-2], f"The operands of {aten_name(node)} disagree about K.")


def fit_scalars(graph: Graph) -> None:
    """Where eager checks that a number fits an integer type, Inductor would let it wrap."""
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


def guard_casts(graph: Graph) -> None:
    """Inductor takes `x.bfloat16().float()` for `x`. It doesn't know the first cast under another name."""
    for node in graph.find_nodes(op="call_function", target=_CONVERT):
        source, dtype = dtype_of(node.args[0]), dtype_of(node)
        rounds = source and dtype and source.is_float and dtype.is_float and dtype.bits <= source.bits
        if rounds and source is not dtype and any(user.target is _CONVERT for user in node.users):
            _respell(node, aten._to_copy.default, node.args[:1], {"dtype": value(node).dtype})


def release_casts(graph: Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=aten._to_copy.default):
        if set(node.kwargs) == {"dtype"}:
            _respell(node, _CONVERT, (node.args[0], node.kwargs["dtype"]), {})


def _respell(node: Node, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    with node.graph.inserting_before(node):
        other = node.graph.call_function(op, args, kwargs)
    node.replace_all_uses_with(other, propagate_meta=True)
    node.graph.erase_node(node)


def release_weights(graph: Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=HOLD):
        node.replace_all_uses_with(node.args[0])
        graph.erase_node(node)


def spell_out_dtype(graph: Graph) -> None:
    """For the products that we left. Inductor lowers `out_dtype` only without a bias, and only on a GPU."""
    for op in aten.addmm.dtype, aten.mm.dtype, aten.bmm.dtype:
        for node in graph.find_nodes(op="call_function", target=op):
            if op is aten.addmm.dtype or value(node).device.type == "cpu":
                with graph.inserting_before(node):
                    node.replace_all_uses_with(_in_steps(node))
                graph.erase_node(node)


def _in_steps(node: Node) -> Node:
    (lhs, rhs, bias), dtype, call = operands(node), value(node).dtype, partial(call_beside, node)
    alpha, beta = ops.argument(node, "alpha"), ops.argument(node, "beta")
    multiply = aten.bmm if aten_name(node) == "bmm" else aten.mm

    def converted(each: Node) -> Node:
        return each if value(each).dtype == dtype else call(_CONVERT, each, dtype)

    if alpha == 0:  # eager reads neither operand
        lhs, rhs = call(aten.slice.Tensor, lhs, 1, 0, 0), call(aten.slice.Tensor, rhs, 0, 0, 0)
    if value(node).device.type == "cpu":
        result = call(multiply.default, converted(lhs), converted(rhs))
    else:
        result = call(multiply.dtype, lhs, rhs, dtype)
    if alpha not in (None, 0, 1):
        result = call(aten.mul.Tensor, result, alpha)
    if bias and beta != 0:
        result = call(aten.add.Tensor, result, call(aten.mul.Tensor, converted(bias), beta))
    return result
