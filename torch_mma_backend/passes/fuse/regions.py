"""Forms the region that starts at one contraction, its anchor. Horizontal fusion puts several products into it.

Partners are products that meet in one epilogue, as gate and up do in a dual GEMM, and make one section. Siblings share
only their left operand, as Q, K and V do, and make a section each.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Set
from dataclasses import dataclass, replace
from itertools import count, islice
from typing import Any

from torch.fx import Node

from ...errors import Cause, Refusal
from ...ir import Access, Builder, DType, Groups, Memory, Op, Program, Region, Section
from ...ir.chains import loaded
from ...ir.program import needed
from ...ir.verify import verify_region
from ..graph.effects import in_one_band
from ..graph.nodes import CONVERT, positional
from ..graph.scope import Scope
from ..graph.views import base_of, viewed
from ..match import Contraction, is_contraction, match, operands
from .columns import Columns
from .cut import Cut, choose_cut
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
    operators: tuple[str, ...]  # the names of the other operators that it took in
    notes: tuple[str, ...]
    saves: bool  # whether those spare any traffic
    overwritten: tuple[Node, ...] = ()  # what each mutated output holds before the call
    halved: int = 0  # as in `SectionDraft`

    @property
    def arguments(self) -> list[Node]:
        return [*self.inputs, *self.overwritten]


class Fuser:
    """Forms one region at a time. `pending` are the contractions that are neither in a region nor refused."""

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
        while read := [old for old in fused.overwritten if any(effects.shares_memory(x, old) for x in fused.inputs)]:
            effects.keep(read[0])
            fused = self._fuse(node)
        return fused

    def _fuse(self, node: Node) -> FusedRegion:
        first = self._seed(node)
        drafts = self._drafts(first, node, set())
        for sibling in islice(self._siblings[node], _MAX_SIBLINGS_TRIED):
            taken = set(_roots(drafts))
            seed = self._joinable(sibling, first, taken) if len(drafts) < _MAX_SECTIONS else None
            if seed and (seed.product.lhs, seed.product.k) == (first.product.lhs, first.product.k):
                joined = [*drafts, *self._drafts(seed, node, taken)]
                # A top-k sweeps its row on its own.
                has_top_k = any(op.kind == "top" for draft in joined for op in draft.section.epilogue)
                # In `kv[0, at] = k; kv[1, at] = v`, the second write is in place only in a launch after the first.
                waits = any(joining.group.awaited & draft.overwritten.keys() for joining in joined for draft in drafts)
                fits = len(joined) <= _MAX_SECTIONS and not (has_top_k or waits)
                if fits and self._hoisted(joined, node) is not None:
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
            parts.append(self._draft(columns, anchor, {*taken, *_roots(parts)}, whole_rows=True))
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
            return SectionDraft(group, cut, _section_of(group, cut))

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
            if node not in tried and (seed := self._joinable(node, first, {*taken, *_roots([draft])})):
                tried.add(node)
                in_step = memory.access == Access.of(seed.contraction.result, self.scope.strides(node))
                if in_step and seed.n == first.n:
                    return seed
        return None

    def _hoisted(self, drafts: list[SectionDraft], anchor: Node, taken: Set[Node] = frozenset()) -> list[Node] | None:
        """Return what must move before the anchor for these sections to run there, or None if they can't."""
        tensors = self.scope.statistics.tensors
        needs = [self.scope.tensors[name] for draft in drafts for name in tensors(draft.section.programs)]
        needs += [old for draft in drafts for old in draft.overwritten.values()]
        groups = drafts[0].group.seeds[0].contraction.groups
        return self.scope.effects.to_hoist([*needs, *(groups[:1] if groups else ())], anchor, {*_roots(drafts), *taken})

    def _input_stems(self, sections: list[Section], first: Contraction) -> dict[str, str]:
        """Say what each tensor that the sections read is for, so that equal layers get equal names and regions."""
        products = [product for section in sections for product in section.products]
        tensors = {
            "a": loaded(*(product.lhs for product in products)),
            "b": loaded(*(product.rhs for product in products)),
            "scale": loaded(*(scale for product in products for scale in product.scales)),
            "c": [tensor for section in sections for tensor in self.scope.statistics.tensors(section.programs)],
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
        operators = (
            name for draft in drafts for node in draft.cut.kept for name in draft.group.members[node].operators
        )
        notes = (note for draft in drafts for note in draft.group.notes)
        prologue = any(seed.operators for draft in drafts for seed in draft.group.seeds)
        return FusedRegion(
            verify_region(scope.statistics.numbered_in(region, rename)),
            first,
            _roots(drafts),
            list(inputs.values()),
            outputs,
            hoisted,
            tuple(dict.fromkeys(operators)),
            tuple(dict.fromkeys(notes)),
            prologue or any(draft.cut.saves for draft in drafts),
            tuple(overwritten[node] for node in outputs if node in overwritten),
            sum(draft.halved for draft in drafts),
        )


def _roots(drafts: list[SectionDraft]) -> list[Node]:
    """Return the contractions that the sections compute."""
    return list(dict.fromkeys(seed.contraction.node for draft in drafts for seed in draft.group.seeds))


def _section_of(group: FusionGroup, cut: Cut) -> Section:
    stores = [store for node in cut.written for store in group.members[node].stores]
    used = [value for store in stores for value in store.values]
    rounding = group.seeds[0].contraction.types.result
    program, results, merged = fold_sums(*group.builder.finish(used), len(group.seeds), rounding)
    products = tuple(
        replace(part, accumulator=merged[seed.product.accumulator]) for seed in group.seeds for part in seed.products
    )
    places = dict(zip(used, results, strict=True))
    return Section(group.seeds[0].n, products, program, tuple(store.renumbered(places) for store in stores))


def fold_sums(
    program: Program, results: list[int], count: int, rounding: DType
) -> tuple[Program, list[int], list[int]]:
    """Let products that are only added share an accumulator.

    For `a @ b + c @ d`, the epilogue `add(acc0, acc1)` becomes `acc0`, into which both K loops sum. The products are
    then no longer rounded to `rounding` one by one. Returns the new program, the places of `results` in it, and the
    accumulator of each of the `count` products, here [0, 0].
    """
    uses = Counter([*(arg for op in program for arg in op.args), *results])
    merged: list[Any] = list(range(count))
    builder, values = Builder(), []
    bare: dict[int, Op] = {}  # a value with one use that is just a product, perhaps rounded
    for i, op in enumerate(program):
        source = op if op.kind == "product" else None
        if op.kind == "cast" and op.args[0] in bare and op.dtype in (rounding, bare[op.args[0]].dtype):
            source = bare[op.args[0]]
        if op.kind == "add" and all(arg in bare for arg in op.args) and op.dtype is bare[op.args[0]].dtype:
            source, other = (bare[arg] for arg in op.args)
            merged = [source.index if accumulator == other.index else accumulator for accumulator in merged]
            values.append(builder.add(source))
        else:
            values.append(builder.add(replace(op, args=tuple(values[arg] for arg in op.args))))
        if source and uses[i] == 1:
            bare[i] = source
    program, results = builder.finish([values[result] for result in results])
    return program, results, merged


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
