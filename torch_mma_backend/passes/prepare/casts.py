"""Keeps Inductor from dropping, before we see it, a cast that rounds."""

from typing import Any

import torch
from torch.fx import Graph, Node

from ..graph.nodes import CONVERT, dtype_of, fake

aten = torch.ops.aten


def guard_casts(graph: Graph) -> None:
    """Inductor takes `x.bfloat16().float()` for `x`. It doesn't know the first cast under another name."""
    for node in graph.find_nodes(op="call_function", target=CONVERT):
        source, dtype = dtype_of(node.args[0]), dtype_of(node)
        rounds = source and dtype and source.is_float and dtype.is_float and dtype.bits <= source.bits
        if rounds and source is not dtype and any(user.target is CONVERT for user in node.users):
            _respell(node, aten._to_copy.default, node.args[:1], {"dtype": fake(node).dtype})


def release_casts(graph: Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=aten._to_copy.default):
        if set(node.kwargs) == {"dtype"}:
            _respell(node, CONVERT, (node.args[0], node.kwargs["dtype"]), {})


def _respell(node: Node, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    with node.graph.inserting_before(node):
        other = node.graph.call_function(op, args, kwargs)
    node.replace_all_uses_with(other, propagate_meta=True)
    node.graph.erase_node(node)
