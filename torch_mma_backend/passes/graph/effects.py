"""The one judge of memory effects: who may share a tensor's bytes, who reads or writes them later, and on which stream.

A pass that moves a read, writes in place, places a result or recomputes a value asks here for a proof that this is
safe, and goes without if there is none. The answers are about the graph as `Dataflow` says that it will be. Inductor's
passes run after ours and may move a read, so our lowerings ask once more, about the graph that is really lowered.
"""

import operator
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Set
from typing import NamedTuple

import torch
from networkx.utils import UnionFind
from torch.fx import Node

from ...compat import graph as ops
from ...compat.graph import reads_values
from . import views
from .dataflow import Dataflow
from .nodes import BAND, aten_name, fake, is_data_dependent, is_input, our_name, positional, reachable, tensor_leaves
from .views import alias_source, is_same_view, lineage, permutation, share_storage, view_source, viewed

# A search for what a node depends on gives up after this many, which keeps the passes linear.
_SEARCH_LIMIT = 256


class Aliases:
    """Which tensors may lie in the same memory, erring towards yes. A node that is added later has memory of its own.

    The graph is functional, and ends by copying each changed input's new value to it:

        new = index_put(cache, [at], keys);  saved = clone(new);  copy_(cache, new)

    Inductor may drop the clone, so `saved` is an *alias* of `new`, as a view is: the same values in the same bytes. It
    may also make the *update* in place, so `new` is a *version* of `cache`: other values in the same bytes, later.
    """

    def __init__(self, nodes: Iterable[Node]) -> None:
        self.write_backs: dict[Node, Node] = {}  # for each changed input, the first `copy_` to it
        self._origins: dict[Node, Node] = {}  # of each node's aliases
        self._aliases: dict[Node, list[Node]] = defaultdict(list)
        self._updates: dict[Node, list[Node]] = defaultdict(list)
        for node in nodes:
            source = None
            if is_write_back(node):
                self.write_backs.setdefault(node.all_input_nodes[0], node)
            else:
                source = alias_source(node)
            self._origins[node] = self._origins[source] if source else node
            self._aliases[self._origins[node]].append(node)
            if not source and (updated := update_source(node)):
                self._updates[self._origins[updated]].append(node)
        self._memories = UnionFind()
        for first, updates in self._updates.items():
            if not is_input(first) or first in self.write_backs:  # no one updates an input that has to stay as it is
                self._memories.union(first, *updates)
        self._owners = {self._memories[changed]: changed for changed in self.write_backs}

    def origin(self, node: Node) -> Node:
        """Return the earliest of the node's aliases, which is the one that makes the values."""
        return self._origins.get(node, node)

    def of(self, node: Node) -> list[Node]:
        """Return the node's aliases, with the node itself."""
        return self._aliases.get(self.origin(node), [node])

    def updates(self, node: Node) -> list[Node]:
        """Return the nodes that may be computed by overwriting this one."""
        return self._updates.get(self.origin(node), [])

    def owner(self, node: Node) -> Node | None:
        """Return the changed input in whose memory the node may lie."""
        return self._owners.get(self._memories[self.origin(node)])

    def versions(self, node: Node) -> Iterator[Node]:
        """Yield the node and all that may come to lie in its memory, one alias of each."""
        pending = [node]
        while pending:
            version = pending.pop()
            pending += self.updates(version)
            yield version


def is_write_back(node: Node) -> bool:
    """Whether the node copies an input's new value to that input."""
    return aten_name(node) == "copy_" and is_input(node.all_input_nodes[0])


def update_source(node: Node) -> Node | None:
    """Return the node that may be overwritten to make this one."""
    if node.target is operator.getitem and our_name(call := positional(node)[0]) == "region":
        return positional(call)[2][node.args[1]]
    return ops.updated_argument(node)


class Exposure(NamedTuple):
    tensor: Node
    user: Node
    writer: Node  # the first node that may overwrite the tensor
    is_operand: bool = False  # of an update, which may have the same tensor as its destination


class Effects:
    def __init__(self, flow: Dataflow) -> None:
        self._flow = flow
        self._aliases = Aliases(flow)
        self._barriers = [flow.place(node) for node in flow if ops.writes_memory(node) or ops.synchronises(node)]
        self._overwriting: dict[Node, list[Node]] = defaultdict(list)  # our calls, by the first alias of the tensor
        self._overwrites: set[Node] = set()  # those calls
        self._kept: set[Node] = set()
        self._is_exposed: dict[Node, bool] = {}

    # Moving work

    def are_in_one_stretch(self, first: Node, second: Node) -> bool:
        """Whether the program neither writes a tensor nor synchronises streams between the two."""
        place = self._flow.place
        return bisect_right(self._barriers, place(first)) == bisect_right(self._barriers, place(second))

    def may_share_work(self, first: Node, second: Node) -> bool:
        """Whether what is computed for the one, such as a copy of an operand, serves the other too."""
        return self.are_in_one_stretch(first, second) and ops.stream_of(first) == ops.stream_of(second)

    def may_move(self, node: Node, anchor: Node, computed: Set[Node] = frozenset()) -> bool:
        """Whether the node gives the same values if it is computed where `anchor` is, on the anchor's stream.

        The arguments among `computed` are computed there too, so nothing can overwrite them.
        """
        if viewed(node):
            return self.are_in_one_stretch(node, anchor)
        flow = self._flow
        start, end = flow.place(node), flow.place(anchor)
        read = (argument for argument in flow.arguments(node) if reads_values(node, argument))
        writers = (writer for argument in read if argument not in computed for writer in self._writers(argument))
        is_overtaken = start < end and any(start < flow.place(writer) < end for writer in writers)
        return not is_overtaken and self.may_share_work(node, anchor)

    def to_hoist(self, needed: Iterable[Node], anchor: Node, forbidden: Set[Node]) -> list[Node] | None:
        """Return what must move before `anchor` for `needed` to be there; None if that can't be done.

        It can't if that would take one of the `forbidden` nodes, which is how fusion avoids cycles.
        """
        found, pending = set[Node](), list(needed)
        while pending:
            node = pending.pop()
            if node in forbidden:
                return None
            if node in found or self._flow.place(node) < self._flow.place(anchor):
                continue
            if len(found) >= _SEARCH_LIMIT or not self._may_hoist(node, anchor):
                return None
            found.add(node)
            pending += self._flow.arguments(node)
        # Checkpointed blocks save memory only while they run one after another.
        blocks = {ops.checkpoint_of(node) for node in found if ops.is_opaque(node)}
        return self._flow.in_order(found) if len(blocks - {None, ops.checkpoint_of(anchor)}) <= 1 else None

    def _may_hoist(self, node: Node, anchor: Node) -> bool:
        if node.op == "get_attr":
            return True
        if node in self._overwrites or "unbacked_bindings" in node.meta or ops.is_random(node):
            return False
        if not self.may_move(node, anchor) or not in_one_band(node, anchor):
            return False
        # Collectives and other libraries' operators stay where the program put them.
        plain = not isinstance(node.target, ops.OpOverload) and not ops.is_opaque(node)
        return plain or ops.namespace(node) in ("aten", "prims", "mma")

    # Writing in place

    def may_overwrite(self, tensor: Node, anchor: Node, readers: Set[Node]) -> bool:
        """Whether a kernel where `anchor` is may write over a tensor, if it stands for the nodes `readers`.

        Every other reader of the old values must come earlier on the same stream. An input must be one that the graph
        changes anyway. The kernel must not load the tensor through another argument, which `shares_memory` tells.
        """
        place = self._flow.place
        first, owner = self._aliases.origin(tensor), self._aliases.owner(tensor)
        if first in self._kept:
            return False
        if is_input(first) and (owner is None or place(self._aliases.write_backs[owner]) < place(anchor)):
            return False
        if owner and self._has_exposed_version(owner):
            return False
        return all(
            user in readers or (place(user) < place(anchor) and ops.stream_of(user) == ops.stream_of(anchor))
            for part in self._joined_with(tensor)
            for _, user in self._reads(part)
        )

    def shares_memory(self, first: Node, second: Node) -> bool:
        """Whether writing over one may change the other, as far as a trace tells. Inputs are checked at launch."""
        return self._aliases.origin(first) in self._joined_with(second)

    def note_overwrites(self, call: Node, tensors: Iterable[Node]) -> None:
        """Note that a call writes over these. From now on no read of them moves past it, and it moves past no read."""
        for tensor in tensors:
            self._overwriting[self._aliases.origin(tensor)].append(call)
            self._overwrites.add(call)

    def keep(self, tensor: Node) -> None:
        """Refuse from now on to write over the tensor."""
        self._kept.add(self._aliases.origin(tensor))

    # Placing a result

    def may_replace_input(self, value: Node, write_back: Node) -> bool:
        """Whether a value may live in the input to which it is copied, so that its readers find it there."""
        return self._is_only_read(value, write_back) and ops.stream_of(value) == ops.stream_of(write_back)

    def may_lie_in(self, piece: Node, joined: Node) -> bool:
        """Whether a tensor may live in its slice of a `cat`, so that its readers find it there."""
        first = self._aliases.origin(piece)
        if ops.stream_of(first) != ops.stream_of(joined) or not self._is_only_read(piece, joined):
            return False
        has_other_readers = any(user is not joined for _, user in self._reads(piece))
        return not (has_other_readers and self._aliases.updates(joined))

    def _is_only_read(self, node: Node, copy: Node) -> bool:
        """Whether, but for this copy, the node is neither overwritten nor handed to the caller."""
        users = (user for _, user in self._reads(node) if user is not copy)
        leaves = any(user.op == "output" or ops.writes_memory(user) for user in users)
        return not leaves and not self._aliases.updates(node)

    # Values that outlive their memory

    def is_visible(self, node: Node) -> bool:
        """Whether the caller holds the node's memory, and so may change it between a forward and a backward pass."""
        is_returned = any(user.op == "output" for _, user in self._reads(node))
        return is_returned or self.origin(node).op == "placeholder"

    def origin(self, node: Node) -> Node:
        """Return the node that makes these values, beneath all views and copies."""
        return self._aliases.origin(node)

    def exposures(self) -> Iterator[Exposure]:
        """Yield each read that would find its tensor overwritten, once Inductor has made every update in place."""
        for owner in self._aliases.write_backs:
            yield from self._exposures(owner)
        for update in (update for node in self._flow if self.origin(node) is node for update in self._writers(node)):
            destination, *operands = tensor_leaves(update)
            if _is_reinterpreted(destination):
                yield Exposure(destination, update, update)
            for operand in operands:
                if self.origin(operand) is self.origin(destination) and not _stays_put(operand, update):
                    yield Exposure(operand, update, update, is_operand=True)  # as in `x[1:] = x[:-1].clone()`

    def _exposures(self, owner: Node) -> Iterator[Exposure]:
        place = self._flow.place
        write_back = self._aliases.write_backs[owner]
        final = self._aliases.origin(write_back.all_input_nodes[-1])
        for version in self._aliases.versions(owner):
            for tensor, user in self._reads(version):
                if user is write_back:
                    is_exposed = _is_rearranged(tensor, owner)  # as in `x.copy_(x.T.clone())`
                elif is_write_back(user):
                    is_exposed = version is not final and place(user) > place(write_back)
                else:
                    is_exposed = user.op == "output"
                if is_exposed:
                    yield Exposure(tensor, user, min(write_back, *self._writers(version), user, key=place))

    def _has_exposed_version(self, owner: Node) -> bool:
        if owner not in self._is_exposed:
            self._is_exposed[owner] = any(self._exposures(owner))
        return self._is_exposed[owner]

    # The facts

    def _reads(self, node: Node) -> Iterator[tuple[Node, Node]]:
        """Yield the alias and its reader for each read of the node's values. Making an alias reads nothing."""
        flow = self._flow
        first = self._aliases.origin(node)
        for alias in self._aliases.of(node):
            for user in flow.users(alias) if alias in flow else ():
                if reads_values(user, alias) and (self._aliases.origin(user) is not first or ops.writes_memory(user)):
                    yield alias, user

    def _writers(self, node: Node) -> list[Node]:
        """Return the updates and the calls of ours that may write over the node."""
        updates = [update for update in self._aliases.updates(node) if update in self._flow]
        return [*updates, *self._overwriting.get(self._aliases.origin(node), ())]

    def _joined_with(self, node: Node) -> set[Node]:
        """Return the first alias of the node, of each `cat` that it may be computed into, and of each piece of it."""
        start = [self.origin(node)]
        return reachable(start, self._cats_of) | reachable(start, self._pieces_of)

    def _cats_of(self, first: Node) -> list[Node]:
        return [] if is_input(first) else [self.origin(user) for _, user in self._reads(first) if _is_cat(user)]

    def _pieces_of(self, first: Node) -> list[Node]:
        pieces = self._flow.arguments(first) if _is_cat(first) and not self._flow.producer(first) else []
        return [origin for origin in map(self.origin, pieces) if not is_input(origin)]


def in_one_band(first: Node, second: Node) -> bool:
    """Whether the first is in no band of a recomputed product, or in the second's. Bands must run one after another."""
    return BAND not in first.meta or first.meta[BAND] == second.meta.get(BAND)


def _is_cat(node: Node) -> bool:
    return aten_name(node) == "cat" or our_name(node) == "join"


def _is_rearranged(version: Node, owner: Node) -> bool:
    """Whether an element may have another position than it has in the input beneath. Two transposes may cancel."""
    node, order = version, list[int]()
    while node is not owner and (source := alias_source(node) or update_source(node)):
        if aten_name(node) == "permute":
            order = [permutation(node)[dim] for dim in order] if order else permutation(node)
            order = [] if order == sorted(order) else order
        elif view_source(node) and not ops.writes_memory(node) and (order or aten_name(node) not in views.RESHAPES):
            return True
        node = source
    return bool(order)


def _is_reinterpreted(node: Node) -> bool:
    """Whether it views bytes as another type. Writing into that, torch 2.14 converts values where it must copy bits."""
    return any(view.target is torch.ops.aten.view.dtype for view in lineage(node, view_source)[:-1])


def _stays_put(operand: Node, update: Node) -> bool:
    """Whether the update writes the operand, an alias of its destination, back where it is, as `x[0] += 1` does."""
    while not view_source(operand) and (source := alias_source(operand)):
        operand = source
    destination = fake(update.all_input_nodes[0])
    if aten_name(update) not in views.SCATTERS or any(map(is_data_dependent, update.all_input_nodes)):
        return False
    return share_storage(fake(operand), destination) and is_same_view(
        fake(operand), views.scattered_view(update, destination)
    )
