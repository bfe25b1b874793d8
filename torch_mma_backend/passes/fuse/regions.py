"""Forms the region that starts at one contraction, its anchor. Horizontal fusion puts several products into it.

Partners are products that meet in one epilogue, as gate and up do in a dual GEMM, and make one section. Siblings share
only their left operand, as Q, K and V do, and make a section each.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Set
from dataclasses import dataclass, replace
from itertools import count, islice

from torch.fx import Node

from ...errors import Cause, Refusal
from ...ir.indexing import Access
from ...ir.program import Memory, needed
from ...ir.region import Groups, Region, Section
from ...ir.verify import verify_region
from ..graph.effects import in_one_band
from ..graph.nodes import CONVERT, base_of, positional, viewed
from ..graph.scope import Scope, tensors_in
from ..match import Contraction, is_contraction, match, operands
from .columns import Columns
from .cut import Cut, choose_cut, section_of
from .group import FusionGroup
from .seeds import Seed, seed_in_parts, seed_of

MAX_PRODUCTS = 4  # in a section
_MAX_SECTIONS = 4
_MAX_SIBLINGS_TRIED = 8


@dataclass(frozen=True)
class SectionDraft:
    """A section whose tensors still have the graph's names."""

    group: FusionGroup
    cut: Cut
    section: Section
    halved: int = 0  # how many of its weights are two in one, as gate and up may be

    @property
    def roots(self) -> list[Node]:
        return list(dict.fromkeys(seed.contraction.node for seed in self.group.seeds))

    @property
    def overwritten(self) -> dict[Node, Node]:
        """Map each output that is written in part to the tensor that it starts as."""
        updates = (self.group.members[node].update for node in self.cut.written)
        return {update.result: update.overwritten for update in updates if update and update.overwritten}

    @property
    def is_rearranged(self) -> bool:
        """Whether it pairs columns, reduces or updates, for each of which Inductor would need a kernel."""
        return any(self.group.members[node].is_rearranged for node in self.cut.kept)


@dataclass(frozen=True)
class FusedRegion:
    """A region, and the nodes of the graph that it stands for."""

    region: Region
    first: Contraction  # the anchor, at whose place in the graph the region runs
    roots: list[Node]  # all its contractions
    inputs: list[Node]  # one for each of `region.inputs`
    outputs: list[Node]  # one for each of `region.outputs`
    hoisted: list[Node]  # what has to move before the anchor
    fused: tuple[str, ...]  # the names of the other operators that it took in
    notes: tuple[str, ...]
    saves: bool  # whether those spare any traffic
    overwritten: tuple[Node, ...] = ()  # what each mutated output holds before the call
    halved: int = 0  # as in `SectionDraft`

    @property
    def arguments(self) -> list[Node]:
        return [*self.inputs, *self.overwritten]


class Fuser:
    """`pending` are the contractions that are neither in a region nor refused. Siblings have one left operand."""

    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self.pending = dict.fromkeys(filter(is_contraction, scope.flow))
        by_operand: dict[Node, dict[Node, None]] = defaultdict(dict)
        self._siblings = {node: by_operand[_origin(operands(node)[0])] for node in self.pending}
        for node, siblings in self._siblings.items():
            siblings[node] = None

    def done(self, node: Node) -> None:
        del self.pending[node], self._siblings[node][node]

    def fuse(self, node: Node) -> FusedRegion:
        """Form the region that starts at a contraction. Raises Refusal if the contraction can't be ours."""
        effects = self.scope.effects
        fused = self._fuse(node)
        # A tile must not overwrite what another tile has yet to load. Such an update is left to Inductor.
        while loaded := [old for old in fused.overwritten if any(effects.shares_memory(x, old) for x in fused.inputs)]:
            effects.keep(loaded[0])
            fused = self._fuse(node)
        return fused

    def _fuse(self, node: Node) -> FusedRegion:
        first = self._seed(node)
        drafts = self._drafts(first, node, set())
        for sibling in islice(self._siblings[node], _MAX_SIBLINGS_TRIED):
            taken = {root for draft in drafts for root in draft.roots}
            seed = self._joinable(sibling, first, taken) if len(drafts) < _MAX_SECTIONS else None
            if seed and (seed.product.lhs, seed.product.k) == (first.product.lhs, first.product.k):
                joined = [*drafts, *self._drafts(seed, node, taken)]
                # A top-k sweeps its row on its own.
                has_top_k = any(op.kind == "top" for draft in joined for op in draft.section.epilogue)
                # In `kv[0, at] = k; kv[1, at] = v`, the second write is in place only in a launch after the first.
                waits = any(joining.group.awaited & draft.overwritten.keys() for joining in joined for draft in drafts)
                if (
                    not (has_top_k or waits)
                    and len(joined) <= _MAX_SECTIONS
                    and self._hoisted(joined, node) is not None
                ):
                    drafts = joined
        hoisted = self._hoisted(drafts, node)
        if hoisted is None:
            raise Refusal(Cause.STRUCTURE, "what its kernel would read can't be computed before it")
        return self._assemble(drafts, first.contraction, hoisted)

    def _seed(self, node: Node) -> Seed:
        found, is_pending = match(node, self.scope), self.pending.__contains__
        return seed_in_parts(found, self.scope, is_pending) or seed_of(found, self.scope, is_pending)

    def _joinable(self, node: Node, first: Seed, taken: set[Node]) -> Seed | None:
        """Return the seed of another contraction, if the same launch can run it."""
        ours, flow = first.contraction, self.scope.flow
        if node in taken or node not in self.pending or node not in flow or not in_one_band(node, ours.node):
            return None
        if flow.place(node) < flow.place(ours.node) or not self.scope.effects.may_move(node, ours.node):
            return None
        try:
            seed = self._seed(node)
        except Refusal:
            return None
        theirs = seed.contraction
        if any(getattr(ours, name) != getattr(theirs, name) for name in ("batch", "m", "types", "groups", "target")):
            return None
        if 0 in (theirs.n, theirs.k) or (ours.groups and ours.k != theirs.k):
            return None
        needs = [self.scope.tensors[name] for name in self.scope.statistics.tensors(seed.programs)]
        return seed if self.scope.effects.to_hoist(needs, ours.node, {*taken, node}) is not None else None

    def _drafts(self, seed: Seed, anchor: Node, taken: set[Node]) -> list[SectionDraft]:
        """Draft one section, or one for each range that the product is cut into if those save Inductor a kernel."""
        everything = Columns.all_of(seed, self.scope)
        whole, parts = self._draft(everything, anchor, taken, whole_rows=bool(taken)), list[SectionDraft]()
        ranges = [] if whole.is_rearranged else everything.ranges(self.scope)
        for columns in ranges if len(ranges) <= _MAX_SECTIONS else ():
            others = {root for part in parts for root in part.roots}
            parts.append(self._draft(columns, anchor, taken | others, whole_rows=True))
        gains = any(part.is_rearranged for part in parts) and self._hoisted(parts, anchor, taken) is not None
        return parts if gains else [whole]

    def _draft(self, first: Columns, anchor: Node, taken: set[Node], *, whole_rows: bool) -> SectionDraft:
        """Draft one section. Its group is grown afresh with each partner, and then with its columns in pairs.

        In `silu(x @ gate) * (x @ up)`, the first group loads `x @ up` as a side input. The second has it as a product.
        """

        def grown(products: list[Columns]) -> SectionDraft:
            group = FusionGroup(self.scope, anchor, taken | {part.node for part in products}, whole_rows=whole_rows)
            for columns in products:
                group.start(columns)
            group.grow()
            cut = choose_cut(group)
            return SectionDraft(group, cut, section_of(group, cut))

        def is_better(draft: SectionDraft) -> bool:
            return _combines(draft) and self._hoisted([draft], anchor, taken) is not None

        products = [first]
        draft = grown([first])
        tried = set[Node]()
        while len(products) < MAX_PRODUCTS and (partner := self._partner(draft, taken, tried)):
            more = [*products, Columns.all_of(partner, self.scope)]
            if is_better(larger := grown(more)):
                products, draft = more, larger
        for gap in draft.group.gaps if 2 * len(products) <= MAX_PRODUCTS else ():
            pairs = [pair for columns in products if (pair := columns.in_pairs(gap))]
            if len(pairs) == len(products) and is_better(paired := grown(pairs)):
                return replace(paired, halved=len(pairs)) if 2 * gap == first.seeds[0].n else paired
        return draft

    def _partner(self, draft: SectionDraft, taken: set[Node], tried: set[Node]) -> Seed | None:
        first = draft.group.seeds[0]
        for node, memory in draft.group.side_memories():
            if node not in tried and (seed := self._joinable(node, first, {*taken, *draft.roots})):
                tried.add(node)
                in_step = memory.access == Access.of(seed.contraction.result, self.scope.strides(node))
                if in_step and seed.n == first.n:
                    return seed
        return None

    def _hoisted(self, drafts: list[SectionDraft], anchor: Node, taken: Set[Node] = frozenset()) -> list[Node] | None:
        roots = {root for draft in drafts for root in draft.roots}
        needs = [self.scope.tensors[name] for draft in drafts for name in self._loaded(draft.section)]
        needs += [old for draft in drafts for old in draft.overwritten.values()]
        groups = drafts[0].group.seeds[0].contraction.groups
        return self.scope.effects.to_hoist([*needs, *(groups[:1] if groups else ())], anchor, roots | taken)

    def _loaded(self, section: Section) -> list[str]:
        return self.scope.statistics.tensors(section.programs)

    def _input_stems(self, sections: list[Section], first: Contraction) -> dict[str, str]:
        """Say what each tensor that the sections read is for, so that equal layers get equal names and regions."""
        products = [product for section in sections for product in section.products]
        tensors = {
            "a": tensors_in(product.lhs for product in products),
            "b": tensors_in(product.rhs for product in products),
            "scale": tensors_in(scale for product in products for scale in product.scales),
            "c": [tensor for section in sections for tensor in self._loaded(section)],
            "ends": [self.scope.name(first.groups[0])] if first.groups else [],
        }
        stems: dict[str, str] = {}
        for stem, names in tensors.items():
            stems |= {name: stem for name in names if name not in stems}
        return stems

    def _assemble(self, drafts: list[SectionDraft], first: Contraction, hoisted: list[Node]) -> FusedRegion:
        scope, sections = self.scope, [draft.section for draft in drafts]
        stems = self._input_stems(sections, first)
        inputs = {tensor: scope.tensors[tensor] for tensor in stems}
        outputs = list(dict.fromkeys(node for draft in drafts for node in draft.cut.written))
        overwritten = {node: tensor for draft in drafts for node, tensor in draft.overwritten.items()}
        names = numbered({node.name: "out" for node in outputs} | stems)
        programs = scope.statistics.programs_of(program for section in sections for program in section.programs)
        on_host = {op.memory.tensor for program in programs for op in program if op.kind == "scalar" and op.memory}

        def rename(memory: Memory) -> Memory:
            return replace(memory, tensor=names.get(memory.tensor, ""))

        region = Region(
            first.batch,
            first.m,
            first.types,
            tuple(section.map_memory(rename) for section in sections),
            tuple(scope.buffer(names[tensor], node, tensor in on_host) for tensor, node in inputs.items()),
            tuple(replace(scope.buffer(names[node.name], node), mutated=node in overwritten) for node in outputs),
            first.groups and Groups(names[first.groups[0].name], *first.groups[1:]),
        )
        fused = (name for draft in drafts for node in draft.cut.kept for name in draft.group.members[node].fused)
        notes = (note for draft in drafts for note in draft.group.notes)
        roots = list(dict.fromkeys(root for draft in drafts for root in draft.roots))
        prologue = any(seed.fused for draft in drafts for seed in draft.group.seeds)
        return FusedRegion(
            verify_region(scope.statistics.numbered_in(region, rename)),
            first,
            roots,
            list(inputs.values()),
            outputs,
            hoisted,
            tuple(dict.fromkeys(fused)),
            tuple(dict.fromkeys(notes)),
            prologue or any(draft.cut.saves for draft in drafts),
            tuple(overwritten[node] for node in outputs if node in overwritten),
            sum(draft.halved for draft in drafts),
        )


def _combines(draft: SectionDraft) -> bool:
    """Whether the last product meets another before it is written, and in pairs its own other half.

    If not, sharing a tile gains nothing.
    """
    section = draft.section
    accumulators = [product.accumulator for product in section.products]
    earlier, last = accumulators[: -len(draft.group.seeds[-1].products)], accumulators[-1]
    others = set(earlier[-1:] if draft.group.in_pairs else earlier)
    for store in section.stores:
        ops = (section.epilogue[i] for i in needed(section.epilogue, [store.value]))
        used = {op.index for op in ops if op.kind == "product"}
        if last in used and used & others:
            return True
    return False


def _origin(node: Node) -> Node:
    """Return the tensor that an operand is a view or a cast of."""
    return base_of(node, lambda source: positional(source)[0] if source.target is CONVERT else viewed(source))


def numbered(stems: Mapping[str, str]) -> dict[str, str]:
    """Name each tensor by its stem, with a number if several share that: `a`, `b0`, `b1`, `out`."""
    totals = Counter(stems.values())
    numbers = {stem: count() for stem in totals}
    return {tensor: f"{stem}{next(numbers[stem]) if totals[stem] > 1 else ''}" for tensor, stem in stems.items()}
