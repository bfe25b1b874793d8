"""The graph as it will be once the regions formed so far are in it: its order, its edges and what is in memory.

The FX graph itself stays as it is until `lower`. Say that a region takes `mm` and `relu` from

    x, w -> mm -> relu -> softmax

`add_call` puts a node of its own in their place, `x, w -> call -> relu -> softmax`. Here `mm` is gone, and `relu` is
only a name for the call's result, which a later region loads instead of computing it again.
"""

import operator
from bisect import bisect_left, insort
from collections.abc import Callable, Iterable, Iterator, Sequence, Set

import torch
from torch.fx import Graph, Node

from ...compat import graph as ops
from .nodes import BAND, aten_name, base_of, fake, needs_memory, viewed

# A search for what a node depends on gives up after this many, which keeps the passes linear.
_SEARCH_LIMIT = 256

# Places sort as the nodes run, and end in 1. So (7, 0, ...) is just before (7, 1), and (7, 1, ...) just after it.
Place = tuple[int, ...]


def in_one_band(first: Node, second: Node) -> bool:
    """The bands of a recomputed product save memory only while they run one after another."""
    return BAND not in first.meta or first.meta[BAND] == second.meta.get(BAND)


class Dataflow:
    def __init__(self, graph: Graph) -> None:
        self._order = list(graph.nodes)
        self._places: dict[Node, Place] = {node: (i, 1) for i, node in enumerate(self._order)}
        # Only for the nodes whose edges differ from the graph's.
        self._users: dict[Node, dict[Node, None]] = {}
        self._arguments: dict[Node, list[Node]] = {}
        self._producers: dict[Node, Node] = {}
        self._calls = Graph()
        # No read moves across a write, so each write starts an epoch.
        self._epochs: dict[Node, int] = {}
        self._stages: dict[Node, int] = {}
        count = 0
        for node in self._order:
            count += ops.writes_memory(node)
            self._epochs[node] = count
            before = (self._stages[each] + ops.is_opaque(each) for each in node.all_input_nodes)
            self._stages[node] = max(before, default=0)

    def __contains__(self, node: Node) -> bool:
        return node in self._places

    def __iter__(self) -> Iterator[Node]:
        return iter(self._order)

    def place(self, node: Node) -> Place:
        return self._places[node]

    def in_order(self, nodes: Iterable[Node]) -> list[Node]:
        return sorted(nodes, key=self._places.__getitem__)

    def no_write_between(self, first: Node, second: Node) -> bool:
        return self._epochs[first] == self._epochs[second]

    def stage(self, node: Node) -> int:
        """The most library calls on a path to the node. Inductor's loops share a kernel only within a stage."""
        return self._stages[node]

    def arguments(self, node: Node) -> list[Node]:
        return self._arguments.get(node, node.all_input_nodes)

    def users(self, node: Node) -> dict[Node, None]:
        return self._users.get(node, node.users)

    def consumers(self, node: Node) -> Iterator[Node]:
        """The nodes that use this one's values, directly or through views."""
        return (user for _, user in self.uses(node))

    def uses(self, node: Node) -> Iterator[tuple[Node, Node]]:
        """Each consumer, after the view of the node that it takes."""
        pending = [node]
        while pending:
            source = pending.pop()
            for user in self.users(source):
                if viewed(user) is source:
                    pending.append(user)
                else:
                    yield source, user

    def producer(self, node: Node) -> Node | None:
        """The call of the region that writes this node, if one does."""
        return self._producers.get(node)

    def is_born_in_memory(self, node: Node) -> bool:
        """Whether it is an input, or the result of a region or a library call, or a view of one of those."""
        while source := viewed(node) or (node.args[0] if node.target is operator.getitem else None):
            assert isinstance(source, Node)
            node = source
        return node.op in ("placeholder", "get_attr") or node in self._producers or ops.is_opaque(node)

    def is_written(self, node: Node, rematerialises: Callable[[Node], bool] = lambda user: False) -> bool:
        """Whether someone must write it for a user, other than those that will compute it again for themselves."""
        return any(needs_memory(user) and not rematerialises(user) for user in self.consumers(node))

    def may_overwrite(self, tensor: Node, place: Node, readers: Set[Node]) -> bool:
        """Whether a kernel at `place` can write over a tensor with no copy, if it stands for the nodes `readers`.

        Nothing else may read the old values afterwards. An input must be one that the graph overwrites at its end.
        """
        base = base_of(tensor)
        later = [user for user in self.consumers(base) if self._places[user] >= self._places[place]]
        writes_back = [user for user in later if aten_name(user) == "copy_" and user.args[0] is base]
        if base.op in ("placeholder", "get_attr") and not (writes_back and base is tensor):
            return False
        return all(user in readers or user in writes_back or aten_name(user).startswith("sym_") for user in later)

    def to_hoist(self, needed: Iterable[Node], anchor: Node, forbidden: set[Node]) -> list[Node] | None:
        """What must move before `anchor` for `needed` to be there; None if that can't be done.

        It can't if that would take one of the `forbidden` nodes, which is how fusion avoids cycles.
        """
        found: set[Node] = set()
        pending = list(needed)
        while pending:
            node = pending.pop()
            if node in forbidden:
                return None
            if node in found or self._places[node] < self._places[anchor]:
                continue
            if len(found) >= _SEARCH_LIMIT or not self._is_movable(node, anchor):
                return None
            found.add(node)
            pending += self.arguments(node)
        # Checkpointed blocks save memory only while they run one after another.
        blocks = {ops.checkpoint_of(node) for node in found if ops.is_opaque(node)}
        return self.in_order(found) if len(blocks - {None, ops.checkpoint_of(anchor)}) <= 1 else None

    def add_call(self, op: ops.OpOverload, anchor: Node, hoisted: Sequence[Node]) -> Node:
        """A call where `anchor` stands, with what `to_hoist` named before it. `connect` gives it its tensors."""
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
        """A new node, with no write between it and `other`."""
        self._epochs[node] = self._epochs[other]
        self._stages.setdefault(node, self._stages[other])

    def drop_dead_code(self) -> None:
        """Inductor's own passes can leave a product that nothing uses."""
        unused = (node for node in self._order if not self.users(node))
        self._drop_unused([node for node in unused if aten_name(node) or node.target is operator.getitem])

    def _drop_unused(self, pending: list[Node]) -> None:
        """Drop the nodes that nothing uses, and then their arguments that nothing else uses."""
        while pending:
            node = pending.pop()
            if node not in self._places or self.users(node) or node.op != "call_function" or node.is_impure():
                continue
            if isinstance(fake(node), torch.Tensor | list | tuple) and "unbacked_bindings" not in node.meta:
                pending += self._set_arguments(node, [])
                del self._order[self._index(node)], self._places[node]

    def _is_movable(self, node: Node, anchor: Node) -> bool:
        if node.op == "get_attr":
            return True
        if not self.no_write_between(node, anchor) or "unbacked_bindings" in node.meta or ops.is_random(node):
            return False
        if not in_one_band(node, anchor):
            return False
        # Collectives and other libraries' operators stay where the program put them.
        plain = not isinstance(node.target, ops.OpOverload) and not ops.is_opaque(node)
        return plain or ops.namespace(node) in ("aten", "prims", "mma")

    def _set_arguments(self, node: Node, arguments: Sequence[Node]) -> list[Node]:
        """Returns those that it had."""
        former, self._arguments[node] = self.arguments(node), list(dict.fromkeys(arguments))
        for each in (*former, *arguments):
            if each not in self._users:
                self._users[each] = dict(each.users)
        for each in former:
            del self._users[each][node]
        for each in arguments:
            self._users[each][node] = None
        return former

    def _move(self, node: Node, place: Place) -> None:
        if node in self._places:
            del self._order[self._index(node)]
        self._places[node] = place
        insort(self._order, node, key=self._places.__getitem__)

    def _index(self, node: Node) -> int:
        return self._order.index(node, bisect_left(self._order, self._places[node], key=self._places.__getitem__))
