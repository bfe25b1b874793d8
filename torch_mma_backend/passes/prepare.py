"""Keeps Inductor from rewriting, before we see them, the matmuls and casts that we care about."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from ..compat.shapes import require, statically_known_true
from ..errors import MmaError
from .encodings import HOLD
from .match import operands
from .scales import SCALED
from .scope import aten_name, dtype_of, value

aten = torch.ops.aten
_CONVERT = torch.ops.prims.convert_element_type.default
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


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
