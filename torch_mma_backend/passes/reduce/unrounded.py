"""Keeps a product that both passes compute, and what follows from it, in f32.

The two passes sum K in different orders. A logit near 4,112 may then round to the bf16 4,096 in one and to 4,128 in the
other, which makes its probability exp(32). Unrounded, the two differ by the last bits of an f32.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import Node

from ...runtime.precision import Precision
from ..graph.nodes import (
    BAND,
    RECOMPUTED,
    argument,
    aten_name,
    call_beside,
    fake,
    is_backward,
    tensor_arguments,
    viewed,
)
from ..graph.widen import is_16_bit, is_asked_rounding, widen
from ..match.matmuls import operands
from .editor import descendants
from .family import REDUCTIONS, ProductFamily, is_elementwise

aten = torch.ops.aten
_STEPS = ("round", "floor", "ceil", "trunc", "sign", "fmod", "remainder")


def recomputes_a_step(family: ProductFamily) -> bool:
    """Whether the backward pass needs a value that the last bit of the product could change by much.

    That is a cast that the program asks for, a comparison or a `floor`. Such a value must be saved.
    """
    needed: set[Node] = set()
    for member in reversed(family.members):
        if is_backward(member) or member in needed:
            needed.update(family.members.keys() & tensor_arguments(member))
    return any(_is_step(member) for member in needed if not is_backward(member))


def _is_step(node: Node) -> bool:
    return aten_name(node) in _STEPS or is_asked_rounding(node) or not fake(node).is_floating_point()


def leave_unrounded(products: list[Node], ends: Iterable[Node], precision: Precision) -> None:
    """Widen all that lies between the products and `ends`. `precision` is the forward pass's, and holds for both."""
    for product in products:
        product.meta[RECOMPUTED] = precision
    narrow = [product for product in products if is_16_bit(product)]
    between, wide = descendants(narrow) & _ancestors(ends), dict[Node, None]()
    for node in sorted({*narrow, *between}):
        if node in narrow:
            _take_product_apart(node)
        if node in narrow or (_carries_values(node) and not wide.keys().isdisjoint(node.all_input_nodes)):
            wide[node] = None
    widen(list(wide))


def _carries_values(node: Node) -> bool:
    if not (isinstance(fake(node), torch.Tensor) and fake(node).is_floating_point()) or is_asked_rounding(node):
        return False
    return bool(viewed(node)) or is_elementwise(node) or aten_name(node) in (*REDUCTIONS, "slice_scatter")


def _take_product_apart(node: Node) -> None:
    """Put an f32 product before the node, which then only adds its bias. torch 2.11 can't trace both in one."""
    lhs, rhs, bias = operands(node)
    alpha: Any = argument(node, "alpha")
    beta: Any = argument(node, "beta")
    with node.graph.inserting_before(node):
        result = call_beside(node, aten.mm.dtype, lhs, rhs, torch.float32)
        result.meta |= {key: node.meta[key] for key in (BAND, RECOMPUTED) if key in node.meta}
        if alpha not in (None, 1):
            result = call_beside(node, aten.mul.Tensor, result, alpha)
    if bias and beta != 0:
        node.target, node.args, node.kwargs = aten.add.Tensor, (result, bias), {} if beta == 1 else {"alpha": beta}
    else:
        node.target, node.args, node.kwargs = aten.alias.default, (result,), {}


def _ancestors(nodes: Iterable[Node]) -> set[Node]:
    """With the nodes themselves."""
    found = set(nodes)
    pending = list(found)
    while pending:
        fresh = set(pending.pop().all_input_nodes) - found
        found |= fresh
        pending += fresh
    return found
