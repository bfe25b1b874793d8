"""Makes nodes of a 16-bit type pass their values to each other in f32, whoever then computes them."""

from collections.abc import Sequence

import torch
from torch.fx import Node

from .nodes import CONVERT, call_beside, fake, tensor_arguments, traced, written_as

_CASTS = ("_to_copy", "to", "convert_element_type", "copy", "copy_")


def is_16_bit(node: Node) -> bool:
    return isinstance(fake(node), torch.Tensor) and fake(node).dtype in (torch.float16, torch.bfloat16)


def is_asked_rounding(node: Node) -> bool:
    """Whether the node is a cast of a float that the program itself asks for, and that may change the value."""
    if node.target is not CONVERT or written_as(node) not in _CASTS:
        return False
    source, result = fake(tensor_arguments(node)[0]).dtype, fake(node).dtype
    is_wider = result.is_floating_point and result.itemsize > source.itemsize
    return source.is_floating_point and source != result and not is_wider


def widen(nodes: Sequence[Node]) -> None:
    """Compute these nodes, given in the graph's order, from f32 arguments. Other users still get the old type.

    With `q = y / d` and `r = q * 0.001` in f16, they become `y.float() / d.float()` and `q * 0.001`, and those who used
    `r` get `r.half()`.
    """
    inside = set(nodes)
    for node in nodes:
        was_narrow, dtype = is_16_bit(node), fake(node).dtype
        if node.target is CONVERT:
            node.update_arg(1, torch.float32 if was_narrow else dtype)
        else:
            for argument in filter(is_16_bit, tensor_arguments(node)):
                with node.graph.inserting_before(node):
                    node.replace_input_with(argument, _cast(node, argument, torch.float32))
        node.meta["val"] = traced(node, node.target, node.args, node.kwargs)
        node.meta.pop("tensor_meta", None)
        if was_narrow and not is_16_bit(node) and (others := node.users.keys() - inside):
            with node.graph.inserting_after(node):
                node.replace_all_uses_with(_cast(node, node, dtype), others.__contains__)


def _cast(beside: Node, source: Node, dtype: torch.dtype) -> Node:
    """A cast that is part of the same source operator as `beside`."""
    cast = call_beside(beside, CONVERT, source, dtype)
    cast.meta["original_aten"] = beside.meta.get("original_aten", beside.target)
    return cast
