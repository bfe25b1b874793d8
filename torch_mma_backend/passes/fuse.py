"""Forms the region that starts at one contraction: its partners, its epilogue and its siblings."""

from collections import defaultdict
from collections.abc import Set
from dataclasses import dataclass, replace
from itertools import islice

from torch.fx import Node

from ..ir.indexing import Access
from ..ir.program import Memory, needed
from ..ir.region import Groups, Region, Section
from .contraction import Contraction, Refusal
from .cut import epilogue_saves, escaping, kept_members, section_of
from .growth import Growth
from .match import is_contraction, match, operands
from .products import Head, head_of
from .scope import Scope, aten_name, viewed

_MAX_PRODUCTS = 4  # in a section
_MAX_SECTIONS = 4
_MAX_SIBLINGS_TRIED = 8


@dataclass(frozen=True)
class Part:
    growth: Growth
    kept: list[Node]
    section: Section

    @property
    def roots(self) -> list[Node]:
        return list(dict.fromkeys(head.contraction.node for head in self.growth.heads))


@dataclass(frozen=True)
class Fused:
    region: Region
    first: Contraction
    roots: list[Node]
    inputs: list[Node]
    outputs: list[Node]
    hoisted: list[Node]
    fused: tuple[str, ...]
    notes: tuple[str, ...]
    saves: bool  # whether what it fused spares any traffic


class Fuser:
    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self.pending = dict.fromkeys(filter(is_contraction, scope.graph.nodes))
        self._families: dict[Node, dict[Node, None]] = defaultdict(dict)
        self._family: dict[Node, dict[Node, None]] = {}
        for node in self.pending:
            self._family[node] = self._families[_origin(operands(node)[0])]
            self._family[node][node] = None

    def done(self, node: Node) -> None:
        del self.pending[node], self._family[node][node]

    def fuse(self, node: Node) -> Fused:
        """Raises Refusal if the contraction can't be ours."""
        first = self._head(node)
        parts = [self._part(first, node, set())]
        for sibling in islice(self._family[node], _MAX_SIBLINGS_TRIED):
            taken = {root for part in parts for root in part.roots}
            head = self._joinable(sibling, first, taken) if len(parts) < _MAX_SECTIONS else None
            if head and (head.product.lhs, head.product.k) == (first.product.lhs, first.product.k):
                joined = [*parts, self._part(head, node, taken)]
                parts = joined if self._hoisted(joined, node) is not None else parts
        hoisted = self._hoisted(parts, node)
        if hoisted is None:
            raise Refusal("what its kernel would read can't be computed before it")
        return self._seal(parts, first.contraction, hoisted)

    def _head(self, node: Node) -> Head:
        return head_of(match(node, self.scope), self.scope, self.pending.__contains__)

    def _joinable(self, node: Node, first: Head, taken: set[Node]) -> Head | None:
        """Another contraction that the same launch can run."""
        ours, scope = first.contraction, self.scope
        # A node that has been erased has no epoch.
        if node in taken or node not in self.pending or scope.epoch.get(node) != scope.epoch[ours.node]:
            return None
        if node < ours.node:
            return None
        try:
            head = self._head(node)
        except Refusal:
            return None
        theirs = head.contraction
        if any(getattr(ours, name) != getattr(theirs, name) for name in ("batch", "m", "types", "groups", "target")):
            return None
        if 0 in (theirs.n, theirs.k) or (ours.groups and ours.k != theirs.k):
            return None
        needs = [scope.tensors[name] for name in head.tensors]
        return head if scope.to_hoist(needs, ours.node, {*taken, node}) is not None else None

    def _part(self, head: Head, anchor: Node, taken: set[Node]) -> Part:
        halves = Growth(self.scope, anchor, {*taken, head.contraction.node})
        if halves.start_halves(head) and _combines(part := _finish(halves)):
            return part
        heads, part = [head], self._grown([head], anchor, taken)
        tried: set[Node] = set()
        while len(heads) < _MAX_PRODUCTS and (partner := self._partner(part, taken, tried)):
            larger = self._grown([*heads, partner], anchor, taken)
            if _combines(larger) and self._hoisted([larger], anchor, taken) is not None:
                heads, part = [*heads, partner], larger
        return part

    def _grown(self, heads: list[Head], anchor: Node, taken: set[Node]) -> Part:
        growth = Growth(self.scope, anchor, taken | {head.contraction.node for head in heads})
        for head in heads:
            growth.start(head)
        return _finish(growth)

    def _partner(self, part: Part, taken: set[Node], tried: set[Node]) -> Head | None:
        first = part.growth.heads[0]
        for node, access in part.growth.loaded():
            if node not in tried and (head := self._joinable(node, first, {*taken, *part.roots})):
                tried.add(node)
                in_step = access == Access.of(head.contraction.result, self.scope.strides(node))
                if in_step and head.n == first.n:
                    return head
        return None

    def _hoisted(self, parts: list[Part], anchor: Node, taken: Set[Node] = frozenset()) -> list[Node] | None:
        roots = {root for part in parts for root in part.roots}
        needs = [self.scope.tensors[name] for part in parts for name in _loaded(part.section)]
        groups = parts[0].growth.heads[0].contraction.groups
        return self.scope.to_hoist([*needs, *(groups[:1] if groups else ())], anchor, roots | taken)

    def _seal(self, parts: list[Part], first: Contraction, hoisted: list[Node]) -> Fused:
        """Give the tensors names that say what they are for, so that equal layers get equal regions."""
        scope, sections = self.scope, [part.section for part in parts]
        names: dict[str, str] = {}

        def name(stem: str, tensors: list[str]) -> None:
            fresh = [tensor for tensor in dict.fromkeys(tensors) if tensor and tensor not in names]
            names.update({tensor: f"{stem}{i if len(fresh) > 1 else ''}" for i, tensor in enumerate(fresh)})

        for stem, side in ("a", 0), ("b", 1):
            name(
                stem,
                [op.memory.tensor for s in sections for p in s.products for op in p.operands[side] if op.memory],
            )
        name("scale", [op.memory.tensor for s in sections for p in s.products for (op,) in p.scales if op.memory])
        name("c", [tensor for section in sections for tensor in _loaded(section)])
        name("ends", [scope.name(first.groups[0])] if first.groups else [])
        inputs = {tensor: scope.tensors[tensor] for tensor in names}
        outputs = [node for part in parts for node in escaping(part.kept)]
        name("out", [node.name for node in outputs])
        on_host = {
            op.memory.tensor for s in sections for p in s.programs for op in p if op.kind == "scalar" and op.memory
        }

        def rename(memory: Memory) -> Memory:
            return replace(memory, tensor=names.get(memory.tensor, ""))

        region = Region(
            first.batch,
            first.m,
            first.types,
            tuple(section.map_memory(rename) for section in sections),
            tuple(scope.buffer(names[tensor], node, tensor in on_host) for tensor, node in inputs.items()),
            tuple(scope.buffer(names[node.name], node) for node in outputs),
            first.groups and Groups(names[first.groups[0].name], *first.groups[1:]),
        )
        fused = (each for part in parts for node in part.kept for each in part.growth.members[node].fused)
        notes = (note for part in parts for head in part.growth.heads for note in head.notes)
        roots = [root for part in parts for root in part.roots]
        prologue = any(head.fused for part in parts for head in part.growth.heads)
        return Fused(
            region,
            first,
            roots,
            list(inputs.values()),
            outputs,
            hoisted,
            tuple(dict.fromkeys(fused)),
            tuple(dict.fromkeys(notes)),
            prologue or any(epilogue_saves(part.growth, part.kept) for part in parts),
        )


def _finish(growth: Growth) -> Part:
    growth.grow()
    kept = kept_members(growth)
    return Part(growth, kept, section_of(growth, kept))


def _combines(part: Part) -> bool:
    """Whether the last product meets another before it is written. If not, sharing a tile gains nothing."""
    section = part.section
    last = section.products[-1].accumulator
    if any(product.accumulator == last for product in section.products[:-1]):
        return True
    for store in section.stores:
        used = {
            op.index for i in needed(section.epilogue, [store.value]) if (op := section.epilogue[i]).kind == "product"
        }
        if last in used and len(used) > 1:
            return True
    return False


def _loaded(section: Section) -> list[str]:
    return [op.memory.tensor for program in section.programs for op in program if op.memory and op.memory.tensor]


def _origin(node: Node) -> Node:
    """The tensor that an operand is a view or a cast of."""
    while source := viewed(node) or (node.args[0] if aten_name(node) == "convert_element_type" else None):
        assert isinstance(source, Node)
        node = source
    return node
