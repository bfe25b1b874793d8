"""Replaces each `cat` that has a piece in its slice."""

from collections.abc import Mapping

from torch.fx import Node

from ..custom_ops.join import JOIN
from ..place.slices import Join


def lower_joins(joins: Mapping[Node, Join]) -> None:
    """After `rewrite`, which has put the regions' results among the pieces."""
    for node, join in joins.items():
        pieces = node.args[0] if isinstance(node.args[0], list | tuple) else [node.args[0]]
        with node.graph.inserting_before(node):
            joined = node.graph.call_function(JOIN, (pieces, join.dim, join.order, join.placed, join.zeros))
        joined.meta = {key: item for key, item in node.meta.items() if key != "eager_input_vals"}
        node.replace_all_uses_with(joined)
        node.graph.erase_node(node)
