"""Adds nodes to a graph and changes them, with the fake tensors and the metadata that Inductor expects."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.fx import Node

from ...compat import graph as ops
from .nodes import CONVERT, fake, faking, has_effects, is_16_bit, tensor_arguments
from .views import viewed

_INHERITED = ("nn_module_stack", "fwd_nn_module_stack", "stack_trace", "partitioner_tag", "ac_graph_id", "custom")


def call_beside(source: Node, op: Any, *args: Any, **kwargs: Any) -> Node:
    """Add a node at the graph's insertion point, which belongs to the same module, pass and stream as `source`."""
    value = _traced(source, op, args, kwargs)
    node = source.graph.call_function(op, args, kwargs)
    node.meta = {key: source.meta[key] for key in _INHERITED if key in source.meta} | {"val": value}
    if ops.is_checkpointed(source):
        ops.never_save(node)  # even where a selective policy saves `source`
    return node


def cast_beside(beside: Node, node: Node, dtype: torch.dtype) -> Node:
    return node if fake(node).dtype == dtype else call_beside(beside, CONVERT, node, dtype)


def replace_node(node: Node, make: Callable[[Node], Node]) -> None:
    """Erase the node, and give its users what `make(node)` adds in its place."""
    with node.graph.inserting_before(node):
        node.replace_all_uses_with(make(node))
    node.graph.erase_node(node)


def replace_uses(old: Node, new: Node) -> None:
    """Give the users of `old` the node `new`, which has the same strides. Their views are then views of its tensor."""
    old.replace_all_uses_with(new)
    pending = [new]
    while pending:
        source = pending.pop()
        for view in (user for user in source.users if viewed(user) is source):
            view.meta["val"] = _traced(new, view.target, view.args, view.kwargs)
            pending.append(view)


def erase_unused(nodes: Iterable[Node]) -> None:
    """Erase those of the nodes that nothing uses, and all that only they used."""
    pending = list(nodes)
    erased: set[Node] = set()
    while pending:
        node = pending.pop()
        if node not in erased and not node.users and node.op == "call_function" and not has_effects(node):
            pending += node.all_input_nodes
            erased.add(node)
            node.graph.erase_node(node)


def respell(node: Node, op: Any, *args: Any, **kwargs: Any) -> None:
    """Turn the node into another call that has the same result. It keeps its users and its metadata."""
    node.target = op
    node.args = args
    node.kwargs = kwargs


def _traced(like: Node, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Return the fake result of a call, made in the same tracing context as that of `like`."""
    with faking(fake(like)):
        return op(*torch.fx.map_arg(args, fake), **torch.fx.map_arg(kwargs, fake))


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
            for narrow in filter(is_16_bit, tensor_arguments(node)):
                with node.graph.inserting_before(node):
                    node.replace_input_with(narrow, _cast(node, narrow, torch.float32))
        node.meta["val"] = _traced(node, node.target, node.args, node.kwargs)
        node.meta.pop("tensor_meta", None)
        if was_narrow and not is_16_bit(node) and (others := node.users.keys() - inside):
            with node.graph.inserting_after(node):
                node.replace_all_uses_with(_cast(node, node, dtype), others.__contains__)


def _cast(beside: Node, source: Node, dtype: torch.dtype) -> Node:
    """Add a cast that is part of the same source operator as `beside`."""
    cast = call_beside(beside, CONVERT, source, dtype)
    cast.meta["original_aten"] = beside.meta.get("original_aten", beside.target)
    return cast
