"""Decides where a fusion group's kernel ends: which members it writes, for others to go on from.

The products alone are always a choice, and are what Inductor would do. No other cut is taken if the whole graph would
then launch more or move more. `CutCost` counts that, and `choose_cut` proposes the few cuts that are worth counting.
"""

import math
from collections.abc import Iterable, Iterator, Set
from dataclasses import dataclass, field

import networkx
from torch.fx import Node

from ...analysis.addressing import waste
from ...analysis.problem import LAUNCH
from ...ir import Size, guesses
from ...ir.sizes import evaluate, prod, symbols_of, typical
from ...planning.payoffs import has_few_rows
from ..graph.dataflow import needs_values
from ..graph.destinations import fits_input, fits_slice
from ..graph.nodes import BAND, fake, needs_memory, reachable
from ..graph.views import beneath_views
from .group import FusionGroup, Member
from .reductions import is_our_reduction

_MOST_USERS = 64  # that are searched for. Each step of an unrolled loop may use one bias, and would search them all.
_MAX_STORES = 6


@dataclass(frozen=True)
class CutTraffic:
    launches: int  # of Inductor's kernels
    bytes: float
    seconds: float  # of the launches, and of the sectors that hold those bytes


@dataclass(frozen=True)
class InductorLoop:
    """A pointwise or reduction loop of Inductor's, not a K loop: `user` reads this `share` of a member's elements."""

    member: Node
    user: Node
    share: float = 1


@dataclass
class _Kernel:
    """One of Inductor's kernels. It fuses the loops that read the same tensor and have one `Dataflow.stage`."""

    stage: int
    users: set[Node]
    reads: dict[Node, float] = field(default_factory=dict)  # the share of each


class CutCost:
    """What the whole graph moves and launches, if a fusion group's kernel writes a given set of its members.

    Inductor computes the rest from those, and may compute a member that the kernel computes too. In

        s = (a @ b).float();  p = s.sigmoid();  return p.bfloat16() @ c, (p * s).sum()

    the kernel can write the product and `p.bfloat16()`, 2 bytes each, and the sum's loop then recomputes `s` and `p`.
    Only what differs between cuts is counted, so operands and the results of Inductor's own loops are left out.
    `wanted` are the members that must end up in memory, whoever writes them. `loops` are all other uses.
    """

    def __init__(self, group: FusionGroup) -> None:
        self.group = group
        self.members = group.members
        self.flow = group.flow
        self.target = group.seeds[0].contraction.target
        self.bytes = {node: self._bytes_of(node, member.elements) for node, member in self.members.items()}
        self.sectors = {node: self.bytes[node] * _waste(node, member) for node, member in self.members.items()}
        for node, memory in dict.fromkeys(group.side_memories()):
            size = fake(node).itemsize * _estimate(prod(term.subaxis.extent for term in memory.access.terms))
            sectors = size * waste(memory, fake(node).itemsize, "mn")
            self.bytes[node] = min(self.bytes.get(node, 0) + size, self._bytes_of(node))
            self.sectors[node] = self.sectors.get(node, 0) + sectors
        self.inside = {*self.members, *(node for node, _ in group.reader.computed)}
        self.wanted: dict[Node, None] = {}
        self.loops: list[InductorLoop] = []
        for node in self.members:
            for view, user in group.uses(node):
                if user in self.members:
                    continue
                if needs_memory(user) or (beneath_views(view) is node and self._lands_in(view, user)):
                    self.wanted[node] = None
                else:
                    self.loops.append(InductorLoop(node, user, min(self._bytes_of(view) / max(self.bytes[node], 1), 1)))

    def is_forced(self, side_input: Node) -> bool:
        """Whether Inductor would write it only so that our kernel can load it."""
        return not self.flow.is_realized(side_input) and not self.flow.is_written(side_input)

    def kept(self, written: Iterable[Node]) -> list[Node]:
        """Return the members that the kernel computes in order to write these."""
        found = reachable(written, lambda node: self.members[node].parents)
        return [node for node, member in self.members.items() if node in found or not member.parents]

    def side_inputs(self, kept: Iterable[Node]) -> set[Node]:
        return {side for node in kept for side in self.members[node].side_inputs}

    def completed(self, offered: Set[Node]) -> list[Node]:
        """Return what the kernel writes: the `offered` members that are used, and any product that Inductor needs."""
        read = {tensor for loop in self._loops(offered) for tensor in self._reads(loop, offered)}
        return [
            node
            for node, member in self.members.items()
            if (node in offered or not member.parents) and (node in read or node in self.wanted)
        ]

    def traffic(self, written: list[Node]) -> CutTraffic:
        inside, loaded = set(written), self.side_inputs(self.kept(written))
        forced = [side for side in loaded if self.is_forced(side)]
        kernels = self._kernels(inside)
        theirs = sum(self.bytes[tensor] for tensor in (*forced, *(self.wanted.keys() - inside)))
        for kernel in kernels:
            reads = (read for read in kernel.reads.items() if not self._is_free(read[0], kernel.stage))
            theirs += sum(self.bytes[node] * share for node, share in reads)
        touched = (*written, *loaded)
        moved, sectors = (theirs + sum(sizes[tensor] for tensor in touched) for sizes in (self.bytes, self.sectors))
        launches = len(kernels) + len(forced)
        return CutTraffic(launches, moved, launches * LAUNCH + sectors / self.target.bandwidth)

    def _lands_in(self, view: Node, user: Node) -> bool:
        """Whether the user is a copy that `place` will spare."""
        scope = self.group.scope
        readers = {node for node in self.inside if node not in self.members or self.members[node].parents}
        if fits_input(view, user, self.group.anchor, readers, scope):
            return True
        return fits_slice(view, user, scope) and self.flow.is_written(user)

    def _loops(self, written: Set[Node]) -> list[InductorLoop]:
        return [*self.loops, *(InductorLoop(node, node) for node in self.wanted if node not in written)]

    def _reads(self, loop: InductorLoop, written: Set[Node]) -> set[Node]:
        """Return the tensors from which Inductor computes the loop's member."""

        def is_loaded(node: Node) -> bool:
            is_written_earlier = node in self.wanted and self.flow.stage(node) < self.flow.stage(loop.user)
            return node in written or not self.members[node].parents or is_written_earlier

        needed = reachable([loop.member], lambda node: () if is_loaded(node) else self.members[node].parents)
        loaded = set(filter(is_loaded, needed))
        return loaded | self.side_inputs(needed - loaded)

    def _kernels(self, written: Set[Node]) -> list[_Kernel]:
        kernels: list[_Kernel] = []
        for loop in self._loops(written):
            reads = dict.fromkeys(self._reads(loop, written), loop.share)
            joined = _Kernel(self.flow.stage(loop.user), {loop.user}, reads)
            for other in [kernel for kernel in kernels if kernel.stage == joined.stage]:
                if loop.user in other.users or not reads.keys().isdisjoint(other.reads):
                    kernels.remove(other)
                    joined.users |= other.users
                    joined.reads = {
                        node: min(joined.reads.get(node, 0) + other.reads.get(node, 0), 1)
                        for node in (*joined.reads, *other.reads)
                    }
            kernels.append(joined)
        return kernels

    def _is_free(self, tensor: Node, stage: int) -> bool:
        """Whether a loop of Inductor's has a side input at no cost: it computes it, or reads it for another user."""
        if tensor in self.members:
            return False
        if (is_forced := self.is_forced(tensor)) or len(self.flow.users(tensor)) > _MOST_USERS:
            return is_forced
        others = (user for user in self.flow.consumers(tensor) if user not in self.inside and not needs_memory(user))
        return any(self.flow.stage(user) == stage and needs_values(user, tensor) for user in others)

    def _bytes_of(self, node: Node, elements: Size | None = None) -> float:
        return fake(node).itemsize * _estimate(prod(self.group.scope.shape(node)) if elements is None else elements)


def _waste(node: Node, member: Member) -> float:
    """Return how many times its bytes a member's sectors take. The halves of a pair fill each other's sectors."""
    most = max(waste(store.memory, fake(node).itemsize, "mn") for store in member.stores)
    return max(most / len(member.stores), 1)


def _estimate(size: Size) -> int:
    return evaluate(size, {symbol.name: typical(symbol, guesses.EPILOGUE_SIDE) for symbol in symbols_of([size])})


@dataclass(frozen=True)
class Cut:
    kept: list[Node]  # the members that the kernel computes, in the graph's order
    written: list[Node]  # those of them that it writes
    saves: bool  # whether that is faster than writing the products


def choose_cut(group: FusionGroup) -> Cut:
    members, cost = group.members, CutCost(group)
    # Nothing but the product's own kernel can write packed tiles, or reduce the runs within a tile.
    # An update spares a kernel, or the inverse of a permutation.
    special = {node for node, member in members.items() if is_our_reduction(node) or member.update}
    # Inductor would add up the bands' sums in one loop, and hold them all until then.
    special |= {node for node in members if any(_is_in_later_band(user, node) for user in group.flow.users(node))}
    required = special | {node for node, member in members.items() if any(s.memory.tiles for s in member.stores)}
    cost.wanted |= dict.fromkeys(required)
    cost.loops = [loop for loop in cost.loops if loop.member not in required]
    bare = cost.completed(required)
    cuts = dict.fromkeys(tuple(cost.completed(offered | required)) for offered in _proposals(cost))
    counted = {cut: cost.traffic(list(cut)) for cut in (tuple(bare), *cuts) if _fits(cut) or list(cut) == bare}
    before = counted[tuple(bare)]

    def rank(cut: tuple[Node, ...]) -> tuple[float, int, int]:
        """Rank the fastest cut first, then the one with the fewest large side inputs, then the one that fuses most."""
        kept, tile = cost.kept(cut), min(cost.bytes[node] for node, member in members.items() if not member.parents) / 8
        return counted[cut].seconds, sum(cost.bytes[side] > tile for side in cost.side_inputs(kept)), -len(kept)

    if group.scope.settings.options.batch_invariant:
        best = next((cut for cut in cuts if cut in counted), tuple(bare))  # the cost would depend on the rows
    else:
        # The kernels that prepare a band's side inputs serve all the other bands too.
        most = math.inf if BAND in group.anchor.meta else before.launches
        no_worse = (cut for cut, its in counted.items() if its.launches <= most and its.bytes <= before.bytes)
        best = min(no_worse, key=rank)
        if counted[best].seconds >= before.seconds and not special and _may_leave_to_inductor(group):
            idle = (node for node in cost.kept(best) if node not in cost.kept(bare))
            if names := ", ".join(dict.fromkeys(name for node in idle for name in members[node].operators)):
                group.notes.append(f"fusing {names} would save neither bytes nor a launch")
            best = tuple(bare)
    return Cut(cost.kept(best), list(best), counted[best].seconds < before.seconds or bool(special))


def _may_leave_to_inductor(group: FusionGroup) -> bool:
    """Whether to give up an epilogue that saves nothing, and would cost the vendor's path a kernel.

    In `layer_norm(x @ w + h)` Inductor's norm adds `h` for free. With few rows that norm may become a prologue.
    """
    is_timed = group.scope.settings.options.coverage == "auto" and BAND not in group.anchor.meta
    return is_timed and not has_few_rows(group.seeds[0].contraction.m)


def _is_in_later_band(user: Node, node: Node) -> bool:
    return BAND in node.meta and BAND in user.meta and node.meta[BAND] != user.meta[BAND]


def _fits(written: Iterable[Node]) -> bool:
    return sum(not is_our_reduction(node) for node in written) <= _MAX_STORES


def _proposals(cost: CutCost) -> Iterator[set[Node]]:
    """Yield sets of members that the kernel might write. There are up to three:

    1. every member that something outside the kernel uses;
    2. those that must end up in memory, and the cheapest from which Inductor can compute what its loops use;
    3. the cheapest from which Inductor can compute both.

    They are proposed for the whole group, and again for its `cheap` members alone: those that need no strided access,
    and no side input that Inductor would have to write for them.
    """
    members = cost.members
    cheap: set[Node] = set()
    for node, member in members.items():
        strided = any(cost.sectors[tensor] > cost.bytes[tensor] for tensor in (node, *member.side_inputs))
        is_costly = strided or any(map(cost.is_forced, member.side_inputs))
        if not member.parents or (cheap >= {*member.parents} and not is_costly):
            cheap.add(node)
    for subset in [cheap] if len(cheap) == len(members) else [set(members), cheap]:
        allowed = [node for node in members if node in subset]
        while not _fits(_escaping(cost, set(allowed))) and members[allowed[-1]].parents:
            allowed.pop()
        inside = set(allowed)
        yield (escaping := _escaping(cost, inside))
        if len(inside) > 1 and (read := _read_by_loops(cost, inside)):
            wanted = escaping & cost.wanted.keys()
            yield wanted | _minimum_cut(cost, inside, read, wanted)
            if wanted:
                yield _minimum_cut(cost, inside, escaping, set())


def _read_by_loops(cost: CutCost, inside: Set[Node]) -> set[Node]:
    parents = (parent for node, member in cost.members.items() if node not in inside for parent in member.parents)
    return {member for member in (*parents, *(loop.member for loop in cost.loops)) if member in inside}


def _escaping(cost: CutCost, inside: Set[Node]) -> set[Node]:
    return _read_by_loops(cost, inside) | (cost.wanted.keys() & inside)


def _minimum_cut(cost: CutCost, inside: Set[Node], read: Set[Node], written: Set[Node]) -> set[Node]:
    """Return the cheapest members from which Inductor can compute all of `read`. Those in `written` need only be read.

    Each member is two vertices, and the edge between them costs writing it and reading it back. The other edges are
    unlimited, so they can't be cut. For `(x @ w).float().square().sum(-1)` in bf16, with the bytes of each element:

        kernel -> [mm 2] -> [float 4] -> [square 4] -> Inductor

    The cheapest edge is mm's, so the kernel writes the product and Inductor's reduction does the rest. In
    `(x @ w > 0).any(-1)` the comparison costs 1, so the kernel keeps it.
    """
    network = networkx.DiGraph()
    for node in cost.flow.in_order(inside):
        capacity = round(cost.bytes[node] + (0 if node in written else cost.sectors[node]))
        network.add_edge(f"compute {node.name}", f"write {node.name}", capacity=capacity)
        for source in [f"write {parent.name}" for parent in cost.members[node].parents] or ["kernel"]:
            network.add_edge(source, f"compute {node.name}")
        if node in read:
            network.add_edge(f"write {node.name}", "inductor")
    _, (ours, _) = networkx.minimum_cut(network, "kernel", "inductor")
    return {node for node in inside if f"compute {node.name}" in ours and f"write {node.name}" not in ours}
