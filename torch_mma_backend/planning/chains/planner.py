"""A chain's candidates: chained kernels of several tiles, and the unchained form. Cost ranks them together."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

from ...ir.chains import renamed, unchained
from ...ir.dtype import DType
from ...ir.plan import Kind, Plan, Schedule, Sizes, Variant
from ...ir.region import Region
from ...ir.sizes import next_power_of_two, typical
from ...targets import Family, Target
from ..coverage import Verdict
from ..narrow import narrow_dimension, narrow_in_range
from ..planner import Ranked, merge_ranges, plan_region, predicted
from ..ranges import Limits, size_ranges, sizes_near
from ..resources import Resources
from ..selection import select
from ..work import summarise
from .cost import ChainedKernel, chain_work, row_bytes
from .layout import MAX_HELD, Walk, walks

# Rows and warps. With 16 rows or more to each warp, a warp keeps its own rows from layer to layer.
_SHAPES = ((16, 4), (32, 4), (64, 4), (128, 4), (128, 8), (256, 8))
_SLABS = (32, 64, 128, 256)
_DEPTH_BYTES = (64, 128, 256, 512)
_CHAINED_CANDIDATES = 4
_MANY_ROWS = 2**16  # what the last range of a dynamic size is planned for
_LEAST_BYTES = 2**23  # Below this the rows stay in L2 anyway, and what is left to save a CUDA graph saves too.
_LEAST_GAIN = 1.02  # less is within the model's noise


@lru_cache(maxsize=256)
def plan_chain(chain: Region, target: Target) -> Plan:
    ranges = [
        (limits, sizes if limits else replace(sizes, m=typical(chain.m, _MANY_ROWS)))
        for limits, sizes in size_ranges(chain)
    ]
    variants = merge_ranges([_variant(chain, limits, sizes, target) for limits, sizes in ranges])
    narrow, selection = narrow_dimension(chain.m, chain.n), select(chain.types, target)
    layers = (f"{section.n} {walk}" for section, walk in zip(chain.sections, walks(chain), strict=True))
    reasons = {
        "narrow dimension": narrow.reason,
        "intrinsic": selection.reason,
        "accumulator": f"{selection.accumulator}, narrowed to each layer's own type as in eager",
        "chain": f"a program takes its rows through every layer: {', '.join(layers)}",
    }
    return Plan(narrow.axis, selection.accumulator, tuple(variants), tuple(reasons.items()))


def rank_chain(chain: Region, sizes: Sizes, target: Target) -> list[Ranked]:
    """The best first. Only kernels that fit are among them, and the unchained form always is."""
    apart = _unchained_schedule([each.schedule for each in _part_variants(chain, sizes, target)])
    rival = predicted_chain(chain, sizes, target, apart)
    ranked = sorted(_chained(chain, sizes, target), key=lambda each: (each.cost.seconds, each.resources.shared_bytes))
    ranked.insert(sum(each.cost.seconds * _LEAST_GAIN < rival.cost.seconds for each in ranked), rival)
    return ranked


def predicted_chain(
    chain: Region, sizes: Sizes, target: Target, schedule: Schedule, resources: Resources | None = None
) -> Ranked:
    """The unchained form has its first kernel's resources and grid, and the time of all."""
    if schedule.kind is Kind.CHAINED:
        kernel = ChainedKernel(chain, chain_work(chain, sizes), schedule, target)
        resources = resources or kernel.resources
        return Ranked(schedule, kernel.cost(resources), resources)
    parts = zip(unchained(chain), schedule.parts, strict=True)
    found = [predicted(part, _sizes_of(part, sizes), target, own) for part, own in parts]
    cost = replace(found[0].cost, seconds=sum(each.cost.seconds for each in found))
    return Ranked(schedule, cost, found[0].resources)


def chain_pays(chain: Region, writer: Region, reader: Region, sizes: Sizes, target: Target) -> Verdict:
    """Whether one kernel for `chain` beats its two halves, each run as best it can be. The first may be a chain."""
    if sizes.batch * sizes.m * row_bytes(summarise(chain, sizes)) < _LEAST_BYTES:
        return Verdict(False, "its rows are so few that they stay in L2")
    together = min((each.cost.seconds for each in _chained(chain, sizes, target)), default=float("inf"))
    if together * _LEAST_GAIN > _seconds(writer, sizes, target) + _seconds(reader, sizes, target):
        return Verdict(False, "by the cost model, one kernel would be no faster")
    return Verdict(True, f"{len(chain.products)} products are chained, so rows pass between them on chip")


def partners_pay(both: Region, flat: Region, batched: Region, sizes: Sizes, target: Target) -> bool:
    """Whether one batched region beats a product over all rows and a batched one. Short sequences pad their tiles."""
    if sizes.batch * sizes.m * row_bytes(summarise(both, sizes)) < _LEAST_BYTES:
        return False
    apart = _seconds(flat, replace(sizes, batch=1, m=sizes.batch * sizes.m), target) + _seconds(batched, sizes, target)
    return _seconds(both, sizes, target) * _LEAST_GAIN <= apart


def _seconds(region: Region, sizes: Sizes, target: Target) -> float:
    if region.is_chain:
        return min(each.cost.seconds for each in _chained(region, sizes, target))
    return predicted(region, _sizes_of(region, sizes), target, _variant_at(region, sizes, target).schedule).cost.seconds


def _variant(chain: Region, limits: Limits, sizes: Sizes, target: Target) -> Variant:
    """The best few tiles, and the unchained form in its place among them."""
    distinct: dict[object, Ranked] = {}
    for each in rank_chain(chain, sizes, target):
        distinct.setdefault((each.schedule.tile[:2], each.schedule.warps), each)
    best, *others = (
        each
        for i, each in enumerate(distinct.values())
        if i < _CHAINED_CANDIDATES or each.schedule.kind is Kind.UNCHAINED
    )
    parts = _part_variants(chain, sizes, target)
    unaligned = None
    if any(each.unaligned for each in parts):
        unaligned = _unchained_schedule([each.unaligned or each.schedule for each in parts])
    reason = "at these sizes, the cost model prefers a kernel for each layer"
    if best.schedule.kind is Kind.CHAINED:
        cost = best.cost
        reason = (
            f"{cost.programs} tiles of rows for {target.units} units, {cost.padding:.0%} padding, bound by {cost.bound}"
        )
    alternatives = tuple(each.schedule for each in others)
    return Variant(limits, sizes, best.schedule, alternatives, unaligned, reason, narrow_in_range(chain, limits).axis)


def _unchained_schedule(parts: list[Schedule]) -> Schedule:
    return Schedule(Kind.UNCHAINED, (0, 0, 0), parts[0].warps, intrinsic=parts[0].intrinsic, parts=tuple(parts))


def _part_variants(chain: Region, sizes: Sizes, target: Target) -> list[Variant]:
    """Each part is planned under neutral names, so that equal layers are planned once."""
    neutral = (renamed(part, {each.name: f"t{i}" for i, each in enumerate(part.buffers)}) for part in unchained(chain))
    return [_variant_at(part, sizes, target) for part in neutral]


def _variant_at(region: Region, sizes: Sizes, target: Target) -> Variant:
    """Only m can have ranges, since a chain's widths are static."""
    variants = plan_region(region, target, False).variants
    return next(each for each in variants if all(sizes.m <= limit for _, limit in each.limits))


def _sizes_of(part: Region, sizes: Sizes) -> Sizes:
    return replace(sizes_near(part, sizes.m), batch=sizes.batch, m=sizes.m)


@lru_cache(maxsize=256)
def _chained(chain: Region, sizes: Sizes, target: Target) -> list[Ranked]:
    """The chained kernels that fit the chip."""
    work, found = chain_work(chain, sizes), []
    for schedule in _schedules(chain, sizes, target):
        kernel = ChainedKernel(chain, work, schedule, target)
        if kernel.intrinsic and kernel.resources.resident and not kernel.is_miscompiled:
            named = replace(schedule, intrinsic=kernel.intrinsic.name)
            found.append(Ranked(named, kernel.cost(kernel.resources), kernel.resources))
    return found


def _schedules(chain: Region, sizes: Sizes, target: Target) -> Iterator[Schedule]:
    selection, widths = select(chain.types, target), [section.n for section in chain.sections]
    if not selection.intrinsics:
        return  # as for a chain that formed while tf32 was on, and is called while it is off
    has_slabs, has_k_loop = set(walks(chain)) != {Walk.HELD}, any(each.k > MAX_HELD for each in chain.products)
    slabs = _SLABS if has_slabs else (next_power_of_two(max(widths)),)
    depths = [size // selection.lhs.bytes for size in _DEPTH_BYTES] if has_k_loop else [next_power_of_two(chain.k)]
    stages = (2, 3, 4) if (has_slabs or has_k_loop) and target.arch.platform.has_cp_async else (2,)
    mfma_size = 16 if selection.intrinsics[0].family is Family.MFMA else 0
    shapes = (each for each in _SHAPES if each[0] <= max(next_power_of_two(sizes.m), _SHAPES[0][0]))
    for (rows, warps), slab, depth, count in itertools.product(shapes, slabs, depths, stages):
        yield Schedule(
            Kind.CHAINED, (rows, slab, depth), warps, count, accumulator=selection.accumulator,
            tf32=selection.lhs is DType.TF32, mfma_size=mfma_size,
        )  # fmt: skip
