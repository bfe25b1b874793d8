"""Keeps in f32 the values that both passes make of a loss's logits, so that the passes agree on them."""

from collections.abc import Iterable

import torch
from torch.fx import Node

from ...compat.graph import argument, fake, is_backward
from ...runtime.precision import Precision
from ..graph.edits import call_beside, respell, widen
from ..graph.nodes import (
    BAND,
    RECOMPUTED,
    aten_name,
    descendants,
    is_16_bit,
    is_asked_rounding,
    reachable,
    tensor_arguments,
)
from ..graph.views import viewed
from ..match import operands
from .editor import Editor
from .products import REDUCTIONS, ReducedProduct, is_elementwise

aten = torch.ops.aten
_STEPS = ("round", "floor", "ceil", "trunc", "sign", "fmod", "remainder")


def recomputes_a_step(reduced: ReducedProduct) -> bool:
    """Whether the backward pass needs a value that the last bit of the product could change by much.

    That is a cast that the program asks for, a comparison or a `floor`. Such a value must be saved.
    """
    members = reduced.members.keys()
    needed = reachable(filter(is_backward, members), lambda member: members & tensor_arguments(member))
    return any(_is_step(member) for member in needed if not is_backward(member))


def _is_step(node: Node) -> bool:
    return aten_name(node) in _STEPS or is_asked_rounding(node) or not fake(node).is_floating_point()


def leave_unrounded(products: list[Node], ends: Iterable[Node], precision: Precision) -> None:
    """Keep in f32 all that lies between the products and `ends`. The forward pass's `precision` holds for both passes.

    The two passes sum K in different orders. A logit near 4,112 may then round to the bf16 4,096 in one and to 4,128 in
    the other, which makes its probability exp(32). Unrounded, the two differ by the last bits of an f32.
    """
    for product in products:
        product.meta[RECOMPUTED] = precision
    narrow = [product for product in products if is_16_bit(product)]
    for product in narrow:
        _take_product_apart(product)
    _widen_from(set(narrow), ends)


def widen_after_saved(reduced: ReducedProduct, editor: Editor, ends: list[Node]) -> None:
    """Keep in f32 what both passes make of saved logits, such as `tanh(logits / 30) * 30`.

    Our kernel computes that in the forward pass and Inductor's in the backward pass. If it were rounded, a difference
    in the last bit of an f32 could become a step of a bf16, and the saved maximum would not cancel the largest logit.
    """
    values = {node for node in (*reduced.members, *editor.added) if node.users and not is_backward(node)}
    rounded = {node for node in values if is_16_bit(node) and is_elementwise(node) and _carries_values(node)}
    _widen_from(rounded & descendants([reduced.product, *editor.products]), [*reduced.forward, *ends])


def _widen_from(starts: set[Node], ends: Iterable[Node]) -> None:
    """Compute `starts` in f32, and what carries their values on towards `ends`."""
    between = descendants(starts) & reachable(ends, lambda node: node.all_input_nodes)
    wide: dict[Node, None] = {}
    for node in sorted(starts | between):
        if node in starts or (_carries_values(node) and not wide.keys().isdisjoint(node.all_input_nodes)):
            wide[node] = None
    # The cast back comes before the last views. Otherwise a gradient and its transpose would be two tensors.
    for node in reversed(list(wide)):
        if viewed(node) and node not in starts and wide.keys().isdisjoint(node.users):
            del wide[node]
    widen(list(wide))


def _carries_values(node: Node) -> bool:
    if not (isinstance(fake(node), torch.Tensor) and fake(node).is_floating_point()) or is_asked_rounding(node):
        return False
    return bool(viewed(node)) or is_elementwise(node) or aten_name(node) in (*REDUCTIONS, "slice_scatter")


def _take_product_apart(node: Node) -> None:
    """Put an f32 product before the node, which then only adds its bias. torch 2.11 can't trace both in one."""
    lhs, rhs, bias = operands(node)
    alpha = argument(node, "alpha")
    beta = argument(node, "beta")
    with node.graph.inserting_before(node):
        result = call_beside(node, aten.mm.dtype, lhs, rhs, torch.float32)
        result.meta |= {key: node.meta[key] for key in (BAND, RECOMPUTED) if key in node.meta}
        if alpha not in (None, 1):
            result = call_beside(node, aten.mul.Tensor, result, alpha)
    if bias and beta != 0:
        respell(node, aten.add.Tensor, result, bias, **({} if beta == 1 else {"alpha": beta}))
    else:
        respell(node, aten.alias.default, result)
