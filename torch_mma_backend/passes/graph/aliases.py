"""Which of a graph's tensors may lie in the same memory. It errs towards yes. `effects.py` draws the conclusions.

The graph is functional, and ends by copying each changed input's new value to it:

    new = index_put(cache, [at], keys);  saved = clone(new);  copy_(cache, new)

Inductor may drop the clone, so `saved` is an *alias* of `new`, as a view is: the same values in the same bytes. It
may also make the *update* in place, so `new` is a *version* of `cache`: other values in the same bytes, later.
"""

import operator
from collections import defaultdict
from collections.abc import Iterable, Iterator

from networkx.utils import UnionFind
from torch.fx import Node

from ...compat import aliasing
from .nodes import aten_name, is_input, our_name, viewed


class Aliases:
    """Of the nodes as they stand now. A node that is added later is taken to have memory of its own."""

    def __init__(self, nodes: Iterable[Node]) -> None:
        self.write_backs: dict[Node, Node] = {}  # for each changed input, the first `copy_` to it
        self._first: dict[Node, Node] = {}  # of each node's aliases
        self._aliases: dict[Node, list[Node]] = defaultdict(list)
        self._updates: dict[Node, list[Node]] = defaultdict(list)
        for node in nodes:
            source = None
            if is_write_back(node):
                self.write_backs.setdefault(node.all_input_nodes[0], node)
            else:
                source = alias_source(node)
            self._first[node] = self._first[source] if source else node
            self._aliases[self._first[node]].append(node)
            if not source and (updated := update_source(node)):
                self._updates[self._first[updated]].append(node)
        self._memories = UnionFind()
        for first, updates in self._updates.items():
            if not is_input(first) or first in self.write_backs:  # no one updates an input that has to stay as it is
                self._memories.union(first, *updates)
        self._owners = {self._memories[each]: each for each in self.write_backs}

    def first(self, node: Node) -> Node:
        """The earliest of the node's aliases, which is the one that makes the values."""
        return self._first.get(node, node)

    def of(self, node: Node) -> list[Node]:
        """The node's aliases, with the node itself."""
        return self._aliases.get(self.first(node), [node])

    def updates(self, node: Node) -> list[Node]:
        """The nodes that may be computed by overwriting this one."""
        return self._updates.get(self.first(node), [])

    def owner(self, node: Node) -> Node | None:
        """The changed input in whose memory the node may lie."""
        return self._owners.get(self._memories[self.first(node)])

    def versions(self, node: Node) -> Iterator[Node]:
        """The node and all that may come to lie in its memory, one alias of each."""
        pending = [node]
        while pending:
            version = pending.pop()
            pending += self.updates(version)
            yield version


def view_source(node: Node) -> Node | None:
    """The node whose memory this one has for certain."""
    return viewed(node) or aliasing.view_source(node)


def storage_owner(node: Node) -> Node:
    """Return the node beneath all views, whose memory this one has for certain."""
    while source := view_source(node):
        node = source
    return node


def alias_source(node: Node) -> Node | None:
    """The node of which this one is a view, or a copy that Inductor may drop."""
    return view_source(node) or aliasing.copy_source(node)


def is_write_back(node: Node) -> bool:
    """Whether the node copies an input's new value to that input."""
    return aten_name(node) == "copy_" and is_input(node.all_input_nodes[0])


def update_source(node: Node) -> Node | None:
    """The node that may be overwritten to make this one."""
    call, index = node.args if node.target is operator.getitem else (None, None)
    if isinstance(call, Node) and our_name(call) == "region":
        return call.args[2][index]  # type: ignore[index,return-value]
    return aliasing.updated_argument(node)
