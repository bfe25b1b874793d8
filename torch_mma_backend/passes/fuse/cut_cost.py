"""What the whole graph moves and launches, if a fusion group's kernel writes a given set of its members.

Inductor computes the rest, from those. It may compute a member that the kernel computes too. In

    s = (a @ b).float();  p = s.sigmoid();  return p.bfloat16() @ c, (p * s).sum()

the kernel can write the product and `p.bfloat16()`, 2 bytes each, and the sum's loop then recomputes `s` and `p`.
Only what differs between cuts is counted, so operands and the results of Inductor's own loops are left out.
"""

from collections.abc import Iterable, Set
from dataclasses import dataclass, field

from torch.fx import Node

from ...analysis.addressing import waste
from ...analysis.problem import LAUNCH
from ...ir import guesses
from ...ir.sizes import Size, evaluate, prod, symbols_of, typical
from ..graph.destinations import beneath_views, fits_input, fits_slice
from ..graph.liveness import needs_values
from ..graph.nodes import fake, needs_memory
from .group import FusionGroup, Member

_MOST_USERS = 64  # that are searched for. Each step of an unrolled loop may use one bias, and would search them all.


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
    """`wanted` are the members that must end up in memory, whoever writes them. `loops` are all other uses."""

    def __init__(self, group: FusionGroup) -> None:
        self.group, self.members, self.flow = group, group.members, group.flow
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
        return not self.flow.is_born_in_memory(side_input) and not self.flow.is_written(side_input)

    def kept(self, written: Iterable[Node]) -> list[Node]:
        """What the kernel computes in order to write these."""
        found = set(written)
        for node in reversed(self.members):
            if node in found:
                found.update(self.members[node].parents)
        return [node for node, member in self.members.items() if node in found or not member.parents]

    def side_inputs(self, kept: Iterable[Node]) -> set[Node]:
        return {each for node in kept for each in self.members[node].side_inputs}

    def completed(self, offered: Set[Node]) -> list[Node]:
        """Those of the `offered` members that anyone would read, and any product that Inductor would then need."""
        read = {each for loop in self._loops(offered) for each in self._reads(loop, offered)}
        return [
            node
            for node, member in self.members.items()
            if (node in offered or not member.parents) and (node in read or node in self.wanted)
        ]

    def traffic(self, written: list[Node]) -> CutTraffic:
        inside, loaded = set(written), self.side_inputs(self.kept(written))
        forced = [each for each in loaded if self.is_forced(each)]
        kernels = self._kernels(inside)
        theirs = sum(self.bytes[each] for each in (*forced, *(self.wanted.keys() - inside)))
        for kernel in kernels:
            reads = (each for each in kernel.reads.items() if not self._is_free(each[0], kernel.stage))
            theirs += sum(self.bytes[node] * share for node, share in reads)
        moved, sectors = (
            theirs + sum(sizes[each] for each in (*written, *loaded)) for sizes in (self.bytes, self.sectors)
        )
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
        """The tensors from which Inductor computes the loop's member."""
        reads, seen, pending, stage = set(), set(), [loop.member], self.flow.stage(loop.user)
        while pending:
            if (node := pending.pop()) in seen:
                continue
            seen.add(node)
            member = self.members[node]
            if node in written or not member.parents or (node in self.wanted and self.flow.stage(node) < stage):
                reads.add(node)
            else:
                reads.update(member.side_inputs)
                pending += member.parents
        return reads

    def _kernels(self, written: Set[Node]) -> list[_Kernel]:
        kernels: list[_Kernel] = []
        for loop in self._loops(written):
            reads = dict.fromkeys(self._reads(loop, written), loop.share)
            joined = _Kernel(self.flow.stage(loop.user), {loop.user}, reads)
            for other in [each for each in kernels if each.stage == joined.stage]:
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
        if len(self.flow.users(tensor)) > _MOST_USERS:
            return self.is_forced(tensor)
        others = (user for user in self.flow.consumers(tensor) if user not in self.inside and not needs_memory(user))
        return self.is_forced(tensor) or any(
            self.flow.stage(user) == stage and needs_values(user, tensor) for user in others
        )

    def _bytes_of(self, node: Node, elements: Size | None = None) -> float:
        return fake(node).itemsize * _estimate(prod(self.group.scope.shape(node)) if elements is None else elements)


def _waste(node: Node, member: Member) -> float:
    """The halves of a pair fill each other's sectors."""
    most = max(waste(store.memory, fake(node).itemsize, "mn") for store in member.stores)
    return max(most / len(member.stores), 1)


def _estimate(size: Size) -> int:
    return evaluate(size, {symbol.name: typical(symbol, guesses.EPILOGUE_SIDE) for symbol in symbols_of([size])})
