"""Which node is a view of which. Every walk from a view to the tensor beneath it starts here."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from ...compat import graph as ops
from ...compat.shapes import faking, is_same_view, share_storage  # noqa: F401
from .nodes import argument, aten_name, fake

RESHAPES = ("view", "reshape", "_unsafe_view", "unsqueeze", "squeeze", "alias", "detach")
SCATTERS: dict[str, Any] = {"slice_scatter": torch.ops.aten.slice.Tensor, "select_scatter": torch.ops.aten.select.int}
_SPLITS = ("split", "split_with_sizes", "unbind")
_VIEWS = (*RESHAPES, *_SPLITS, "permute", "expand", "slice", "select", "unfold", "diagonal")


def viewed(node: Node) -> Node | None:
    """Return the node of which this one is a view, if it is one that rearranges elements and keeps their type."""
    source = node.args[0] if node.args else None
    if not isinstance(source, Node):
        return None
    if node.target is operator.getitem:
        return source if aten_name(source) in _SPLITS else None
    return source if aten_name(node) in _VIEWS and node.target is not torch.ops.aten.view.dtype else None


def view_source(node: Node) -> Node | None:
    """Return the node whose memory this one shares for certain, through any view or as a mutated argument."""
    return viewed(node) or ops.view_source(node)


def alias_source(node: Node) -> Node | None:
    """Return the node of which this one is a view, or a copy that Inductor may drop."""
    return view_source(node) or ops.copy_source(node)


def lineage(node: Node, source_of: Callable[[Node], Node | None] = viewed) -> list[Node]:
    """Return the node, the node of which it is a view, and so on. `source_of` says what counts as a view."""
    found = [node]
    while source := source_of(found[-1]):
        found.append(source)
    return found


def base_of(node: Node, source_of: Callable[[Node], Node | None] = viewed) -> Node:
    """Return the node beneath all of this one's views."""
    return lineage(node, source_of)[-1]


def storage_owner(node: Node) -> Node:
    """Return the node beneath all views, whose memory this one has for certain."""
    return base_of(node, view_source)


def beneath_views(view: Node) -> Node:
    """Return the node beneath the views that only rearrange it: each of its elements is in `view`, once."""
    while (source := viewed(view)) and aten_name(view) in (*RESHAPES, "permute"):
        if not share_storage(fake(view), fake(source)):
            break
        view = source
    return view


def permutation(node: Node) -> list[int]:
    return [dim % fake(node).dim() for dim in argument(node, "dims")]


def scattered_view(scatter: Node, tensor: Any) -> Any:
    """Return the view of a fake tensor that a `slice_scatter` or a `select_scatter` writes."""
    with faking(tensor):
        return SCATTERS[aten_name(scatter)](tensor, *torch.fx.map_arg(scatter.args[2:], fake), **scatter.kwargs)
