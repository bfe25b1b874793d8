"""Values that the graph names but never reads. Inductor drops the work behind them, and so must we."""

import torch
from torch.fx import Graph, Node

from ...compat import aliasing
from .nodes import fake


def needs_values(user: Node, tensor: Node) -> bool:
    """A copy takes only its layout from its destination, and a result with no elements takes nothing."""
    if not aliasing.reads_values(user, tensor):
        return False
    result = fake(user)
    is_empty = isinstance(result, torch.Tensor) and any(isinstance(size, int) and size == 0 for size in result.shape)
    return not is_empty or user.is_impure()


def never_read(graph: Graph) -> set[Node]:
    """In `(a @ b).relu().copy_(c)`, the product and the relu."""
    unread: set[Node] = set()
    for node in reversed(graph.nodes):
        is_read = any(user not in unread and needs_values(user, node) for user in node.users)
        if node.users and not is_read and not node.is_impure():
            unread.add(node)
    return unread
