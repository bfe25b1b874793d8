"""The graph as it will be once the regions formed so far are in it: its order, its edges and what is in memory.

The FX graph itself stays as it is until `lower`. Say that a region takes `mm` and `relu` from

    x, w -> mm -> relu -> softmax

`add_call` puts a node of its own in their place, `x, w -> call -> relu -> softmax`. Here `mm` is gone, and `relu` is
only a name for the call's result, which a later region loads instead of computing it again.
"""

import operator
from bisect import bisect_left, insort
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch.fx import Graph, Node

from ...compat import graph as ops
from .nodes import aten_name, fake, has_effects, is_input, needs_memory, positional
from .views import base_of, viewed

# Places sort as the nodes run, and end in 1. So (7, 0, ...) is just before (7, 1), and (7, 1, ...) just after it.
Place = tuple[int, ...]


class Dataflow:
    def __init__(self, graph: Graph) -> None:
        self._order = list(graph.nodes)
        self._places: dict[Node, Place] = {node: (i, 1) for i, node in enumerate(self._order)}
        self._dropped: set[Node] = set()  # they keep their places, as the anchor of a region does
        # Only for the nodes whose edges differ from the graph's.
        self._users: dict[Node, dict[Node, None]] = {}
        self._arguments: dict[Node, list[Node]] = {}
        self._producers: dict[Node, Node] = {}
        self._calls = Graph()
        self._stages: dict[Node, int] = {}
        for node in self._order:
            before = (self._stages[argument] + ops.is_opaque(argument) for argument in node.all_input_nodes)
            self._stages[node] = max(before, default=0)

    def __contains__(self, node: Node) -> bool:
        return node in self._places and node not in self._dropped

    def __iter__(self) -> Iterator[Node]:
        return iter(self._order)

    def place(self, node: Node) -> Place:
        return self._places[node]

    def in_order(self, nodes: Iterable[Node]) -> list[Node]:
        return sorted(nodes, key=self._places.__getitem__)

    def stage(self, node: Node) -> int:
        """Return the most library calls on a path to the node. Inductor's loops share a kernel only within a stage."""
        return self._stages[node]

    def arguments(self, node: Node) -> list[Node]:
        return self._arguments.get(node, node.all_input_nodes)

    def users(self, node: Node) -> dict[Node, None]:
        return self._users.get(node, node.users)

    def consumers(self, node: Node) -> Iterator[Node]:
        """Return the nodes that use this one's values, directly or through views."""
        return (user for _, user in self.uses(node))

    def uses(self, node: Node) -> Iterator[tuple[Node, Node]]:
        """Yield each consumer, after the view of the node that it takes."""
        pending = [node]
        while pending:
            source = pending.pop()
            for user in self.users(source):
                if viewed(user) is source:
                    pending.append(user)
                else:
                    yield source, user

    def producer(self, node: Node) -> Node | None:
        """Return the call of the region that writes this node, if one does."""
        return self._producers.get(node)

    def is_realized(self, node: Node) -> bool:
        """Whether it is an input, or the result of a region or a library call, or a view of one of those."""
        node = base_of(node, lambda view: positional(view)[0] if view.target is operator.getitem else viewed(view))
        return is_input(node) or node in self._producers or ops.is_opaque(node)

    def is_written(self, node: Node, rematerialises: Callable[[Node], bool] = lambda user: False) -> bool:
        """Whether a user needs the node in memory. Users that will compute it again for themselves do not count."""
        return any(needs_memory(user) and not rematerialises(user) for user in self.consumers(node))

    def add_call(self, op: ops.OpOverload, anchor: Node, hoisted: Sequence[Node]) -> Node:
        """Add a call where `anchor` stands, with the `hoisted` nodes before it. `connect` gives it its tensors."""
        place = self._places[anchor]
        for i, node in enumerate(hoisted):
            self._move(node, (*place[:-1], 0, i, 1))
        call = self._calls.call_function(op)
        call.meta = dict(anchor.meta)
        for key in ("tensor_meta", "eager_input_vals", "unbacked_bindings"):
            call.meta.pop(key, None)
        self._move(call, (*place, 1))
        self.add_beside(call, anchor)
        return call

    def connect(self, call: Node, inputs: Sequence[Node], outputs: Sequence[Node]) -> None:
        """Say what a call reads and writes, or change that. Whatever then has no use is dropped."""
        released = [*self.users(call), *self._set_arguments(call, inputs)]
        call.meta["val"] = [fake(node) for node in outputs]
        for i, node in enumerate(outputs):
            released += self._set_arguments(node, [call])
            self._producers[node] = call
            self._move(node, (*self._places[call], i, 1))
            self.add_beside(node, call)
        self._drop_unused(released)

    def add_beside(self, node: Node, other: Node) -> None:
        """Add a node, which runs when `other` does unless it has been given a place of its own."""
        self._places.setdefault(node, self._places[other])
        self._stages.setdefault(node, self._stages[other])

    def drop_dead_code(self) -> None:
        """Drop what nothing uses. Inductor's own passes can leave such a product."""
        unused = (node for node in self._order if not self.users(node))
        self._drop_unused([node for node in unused if aten_name(node) or node.target is operator.getitem])

    def _drop_unused(self, pending: list[Node]) -> None:
        """Drop the nodes that nothing uses, and then their arguments that nothing else uses."""
        while pending:
            node = pending.pop()
            if node not in self or self.users(node) or node.op != "call_function" or has_effects(node):
                continue
            if isinstance(fake(node), torch.Tensor | list | tuple) and "unbacked_bindings" not in node.meta:
                pending += self._set_arguments(node, [])
                del self._order[self._index(node)]
                self._dropped.add(node)

    def _set_arguments(self, node: Node, arguments: Sequence[Node]) -> list[Node]:
        """Give the node other arguments, and return those that it had."""
        former, self._arguments[node] = self.arguments(node), list(dict.fromkeys(arguments))
        for argument in (*former, *arguments):
            if argument not in self._users:
                self._users[argument] = dict(argument.users)
        for argument in former:
            del self._users[argument][node]
        for argument in arguments:
            self._users[argument][node] = None
        return former

    def _move(self, node: Node, place: Place) -> None:
        if node in self:
            del self._order[self._index(node)]
        self._dropped.discard(node)
        self._places[node] = place
        insort(self._order, node, key=self._places.__getitem__)

    def _index(self, node: Node) -> int:
        return self._order.index(node, bisect_left(self._order, self._places[node], key=self._places.__getitem__))


def needs_values(user: Node, tensor: Node) -> bool:
    """Whether the user needs the tensor's elements. A copy doesn't of its destination, nor does an empty result."""
    if not ops.reads_values(user, tensor):
        return False
    result = fake(user)
    is_empty = isinstance(result, torch.Tensor) and any(isinstance(size, int) and size == 0 for size in result.shape)
    return not is_empty or user.is_impure()


def never_read(graph: Graph) -> set[Node]:
    """Return the values that Inductor drops as unread: in `(a @ b).relu().copy_(c)`, the product and the relu."""
    unread: set[Node] = set()
    for node in reversed(graph.nodes):
        is_read = any(user not in unread and needs_values(user, node) for user in node.users)
        if node.users and not is_read and not node.is_impure():
            unread.add(node)
    return unread
