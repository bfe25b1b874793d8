"""Region and target to plan."""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from ..ir.dtype import DType
from ..ir.plan import Kind, Plan, Removal, Schedule, Sizes, Variant
from ..ir.region import Region
from ..ir.sizes import is_static
from ..targets import Family, Target, emitted
from .addressing import tma_refusal
from .candidates import budgets_for, candidates, suits_gemv
from .cost import Cost, normalising_seconds, predict
from .fission import unfuse
from .narrow import narrow_dimension, narrow_in_range
from .preferences import Setting, apply_filters
from .ranges import LARGE, Limits, size_ranges, sizes_near
from .resources import Resources, estimate
from .selection import Selection, accumulator_cast, select
from .work import Work, summarise

_ALTERNATIVES = 5
_FEWEST_ALTERNATIVES = 2  # so that something can step in, even where the preferences leave one candidate
_INVARIANT_ROWS = 256
_SHORT_K = 1024


@dataclass(frozen=True)
class Ranked:
    schedule: Schedule
    cost: Cost
    resources: Resources


@dataclass(frozen=True)
class _Form:
    """A region's main kernel as it is, or without its norm (`unfused`), or with two weights in one dot (`one_dot`).

    `flags` are those fields of `Schedule`. `before` is the seconds of the kernel that then normalises the rows first.
    """

    region: Region
    work: Work
    flags: dict[str, Any]
    before: float = 0

    def marked(self, schedule: Schedule) -> Schedule:
        return replace(schedule, **self.flags) if self.flags else schedule


@lru_cache(maxsize=1024)
def plan_region(region: Region, target: Target, batch_invariant: bool = False) -> Plan:
    narrow = narrow_dimension(region.m, region.sections[0].n if len(region.sections) == 1 else region.n)
    selection = select(region.types, target)
    if batch_invariant:
        variants = [_invariant(region, selection, target)]
    else:
        variants = merge_ranges(
            [_variant(region, limits, sizes, selection, target) for limits, sizes in size_ranges(region)]
        )
    accumulator = variants[-1].schedule.accumulator
    result = region.types.result
    cast = accumulator_cast(accumulator, result)
    reasons = {
        "narrow dimension": narrow.reason,
        "intrinsic": selection.reason,
        "accumulator": f"{accumulator}, narrowed to {result} once, after the loop"
        if cast == "upcast"
        else f"{accumulator}, the type of the result",
    }
    if target.arch.has_tma and (refusal := tma_refusal(region, target)):
        reasons["loads"] = f"through pointers, not TMA: {refusal}"
    return Plan(narrow.axis, accumulator, tuple(variants), tuple(reasons.items()))


def rank(region: Region, sizes: Sizes, target: Target, limits: Limits = (), *, filtered: bool = True) -> list[Ranked]:
    """A size range's candidates, the best first. Unless `filtered`, those that the filters remove are there too."""
    work = summarise(region, sizes, narrow_in_range(region, limits))
    return _rank(region, work, select(region.types, target), target, filtered=filtered)[0]


def predicted(
    region: Region, sizes: Sizes, target: Target, schedule: Schedule, resources: Resources | None = None
) -> Ranked:
    """One schedule's cost, with the estimate of its resources unless the real ones are given."""
    work, selection = summarise(region, sizes), select(region.types, target)
    intrinsic = next((each for each in selection.intrinsics if each.name == schedule.intrinsic), None)
    resources = resources or estimate(work, schedule, intrinsic, target)
    return Ranked(schedule, predict(work, schedule, intrinsic, resources, target), resources)


def _rank(
    region: Region, work: Work, selection: Selection, target: Target, *, pointers: bool = False, filtered: bool = True
) -> tuple[list[Ranked], tuple[Removal, ...]]:
    """The candidates of every form of the region: its norm fused or not, and two weights in two dots or in one."""
    forms = [_Form(region, work, {})]
    if work.unfused and (parts := unfuse(region)):
        forms.append(_Form(parts[1], work.unfused, {"unfused": True}, normalising_seconds(work, target)))
    best: list[Ranked] = []
    others: list[Ranked] = []
    removals: tuple[Removal, ...] = ()
    for form in forms:
        heads: list[Ranked] = []
        for each in _with_one_dot(form):
            ranked, removed = _rank_form(each, selection, target, pointers, filtered)
            heads, others, removals = [*heads, ranked[0]], [*others, *ranked[1:]], removals + removed
        heads.sort(key=_order)
        best, others = [*best, heads[0]], [*others, *heads[1:]]
    if len(forms) == 1 and not work.one_dot:
        return [*best, *others], removals
    # The best with the norm fused and the best without come first, so that autotuning and a spill reach both.
    return [*sorted(best, key=_order), *sorted(others, key=_order)], removals


def _with_one_dot(form: _Form) -> list[_Form]:
    if form.work.one_dot is None or suits_gemv(form.work):
        return [form]
    return [replace(form, work=form.work.one_dot, flags=form.flags | {"one_dot": True}), form]


def _order(each: Ranked) -> tuple[bool, float]:
    """Where nothing fits by estimate, the smallest is the likeliest to."""
    return (False, each.cost.seconds) if each.resources.resident else (True, each.resources.shared_bytes)


def _rank_form(
    form: _Form, selection: Selection, target: Target, pointers: bool, filtered: bool
) -> tuple[list[Ranked], tuple[Removal, ...]]:
    region, work = form.region, form.work
    tma = not pointers and tma_refusal(region, target, one_dot="one_dot" in form.flags) is None
    found = list(candidates(work, selection, target, tma=tma, may_split=may_split(region, work)))
    resources = {schedule: estimate(work, schedule, intrinsic, target) for schedule, intrinsic in found}
    result = None
    if filtered:
        result = apply_filters(Setting(work, target, found, resources, not is_static(region.m) and not region.groups))
        found = result.candidates
    ranked = []
    for schedule, intrinsic in found:
        cost = predict(work, schedule, intrinsic, resources[schedule], target)
        cost = replace(cost, seconds=cost.seconds + form.before) if form.before else cost
        ranked.append(Ranked(form.marked(schedule), cost, resources[schedule]))
    if any(each.resources.resident for each in ranked):
        ranked.sort(key=lambda each: (each.cost.seconds, each.schedule.swap, each.resources.shared_bytes))
    else:
        ranked.sort(key=lambda each: (each.resources.shared_bytes, each.resources.registers))
    if result is None:
        return ranked, ()
    preferred = set(map(form.marked, result.preferred))
    best = next(i for i, each in enumerate(ranked) if each.schedule in preferred)
    removals = tuple(replace(each, schedules=tuple(map(form.marked, each.schedules))) for each in result.removals)
    return [ranked[best], *ranked[:best], *ranked[best + 1 :]], removals


def may_split(region: Region, work: Work) -> bool:
    packed_result = any(store.memory.tiles for section in region.sections for store in section.stores)
    may_be_short = not is_static(region.k) and work.k <= _SHORT_K  # and then a second launch only costs
    return not (region.groups or region.ranking or packed_result or may_be_short)


def _variant(region: Region, limits: Limits, sizes: Sizes, selection: Selection, target: Target) -> Variant:
    narrow = narrow_in_range(region, limits)
    work = summarise(region, sizes, narrow)
    ranked, removals = _rank(region, work, selection, target)
    best, cost = ranked[0].schedule, ranked[0].cost
    reason = (
        f"the best of {len(ranked)} candidates under the {budgets_for(work, selection, target).name} budgets: "
        f"{cost.programs} tiles for {target.units} units, {cost.padding:.0%} padding, bound by {cost.bound}"
    )
    if best.kind is Kind.GEMV:
        reason = f"one {'row' if sizes.m == 1 else 'column'} needs no matrix instruction; {reason}"
    alternatives = _alternatives(ranked)
    if len(alternatives) < _FEWEST_ALTERNATIVES:
        others = (each for each in _rank(region, work, selection, target, filtered=False)[0] if each.resources.resident)
        every = dict.fromkeys([best, *alternatives, *(each.schedule for each in (*ranked, *others))])
        alternatives = tuple(every)[1 : 1 + _FEWEST_ALTERNATIVES]
    considered = [*(each.schedule for each in ranked), *(s for each in removals for s in each.schedules)]
    unaligned = None
    if any(schedule.needs_alignment for schedule in considered):
        # A call that those can't take is misaligned, so its loads are narrow and each needs a register.
        by_pointers, _ = _rank(region, work.misaligned(), selection, target, pointers=True)
        unaligned = by_pointers[0].schedule
    return Variant(limits, sizes, best, alternatives, unaligned, reason, narrow.axis, removals)


def _alternatives(ranked: list[Ranked]) -> tuple[Schedule, ...]:
    """The next best with other tiles, then ever smaller ones, so that one of them is sure to fit."""
    distinct: dict[object, Ranked] = {}
    for each in ranked:
        distinct.setdefault((each.schedule.tile, each.schedule.unfused), each)
    chosen = list(distinct.values())[:_ALTERNATIVES]
    # The model is least sure of what a split of K costs, so one of the first three has none.
    unsplit = next((each for each in ranked if each.schedule.split_k == 1), None)
    if unsplit and all(each.schedule.split_k > 1 for each in chosen[:3]):
        others = [each for each in chosen[2:] if each.schedule.tile != unsplit.schedule.tile]
        chosen = [*chosen[:2], unsplit, *others][:_ALTERNATIVES]
    least = min(each.resources.registers for each in chosen)
    for each in ranked:
        if each.resources.registers < 0.75 * least:
            chosen.append(each)
            least = each.resources.registers
    return tuple(each.schedule for each in chosen[1:])


def _invariant(region: Region, selection: Selection, target: Target) -> Variant:
    """One schedule for every row count, whether that is dynamic or each count has a graph of its own."""
    sizes = replace(sizes_near(region, LARGE), batch=1, m=_INVARIANT_ROWS)
    work = summarise(region, sizes)
    # Layouts and fusions may differ between row counts, so the types alone choose the instruction and the
    # depth of a tile, which together fix the order of summation.
    depth = min(128 // work.operand_bytes, 64) if selection.intrinsics else 16
    m, n, k = (max(pair) for pair in zip((64, 64, depth), work.multiples, strict=True))
    size = 16 if any(intrinsic.family is Family.MFMA for intrinsic in selection.intrinsics) else 0
    intrinsic = emitted(target, selection.lhs, selection.rhs, selection.accumulator, (m, n, k), 4, size)
    schedule = Schedule(
        Kind.TILED, (m, n, k), 4, target.arch.platform.default_stages, intrinsic.name if intrinsic else None,
        selection.accumulator, tf32=selection.lhs is DType.TF32, mfma_size=size,
    )  # fmt: skip
    return Variant((), sizes, schedule, reason="mma.batch_invariant asks for one order of summation at every row count")


def merge_ranges(variants: list[Variant]) -> list[Variant]:
    """Drop a range whose calls would get the same schedule from the next range."""
    kept: list[Variant] = []
    for variant in reversed(variants):
        after = kept[-1] if kept else None
        if not (after and after.schedule == variant.schedule and after.covers(variant.limits)):
            kept.append(variant)
    return kept[::-1]
