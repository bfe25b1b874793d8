"""Whether a schedule from outside, as in a tuning file, is right for a region.

The candidates change from release to release, and a winner that an earlier release timed must still run.
"""

from dataclasses import replace

from ..ir.dtype import DType
from ..ir.plan import Kind, Schedule, Variant
from ..ir.region import Region
from ..ir.sizes import cdiv, next_power_of_two
from ..targets import Family, Target
from .candidates import MAX_SIDE, SPLITS, holds_whole_tiles, instruction_for, refinements
from .data_tiling import MIN_SIDE
from .dispatch import every_candidate
from .planner import may_split
from .selection import Selection, accumulator_dtype, select
from .work import Work, summarise

_MOST_STAGES = 8
_MOST_ELEMENTS = 2**18  # of both operands' tiles; Triton may never finish with more
_MOST_GEMV_ELEMENTS = 2**14


def valid_among(schedules: list[Schedule], region: Region, variant: Variant, target: Target) -> list[Schedule]:
    """Those that are candidates, or that differ from a candidate only in their sizes and their pipeline."""
    offered = {each.schedule for each in every_candidate(region, variant.sizes, target)}
    offered |= {variant.schedule, *variant.alternatives}
    offered = {each for each in offered if variant.unaligned or not each.needs_alignment}
    kinds = {each.kind for each in offered}
    work, selection = summarise(region, variant.sizes), select(region.types, target)

    def is_valid(schedule: Schedule) -> bool:
        base = replace(schedule, dependent_launch=False, warp_specialize=False, waves_per_eu=0)
        if schedule.kind not in kinds or schedule not in (base, *refinements(base, target)):
            return False
        if base in offered or region.is_chain:
            return base in offered
        splits = base.split_k in SPLITS and base.kind is not Kind.PERSISTENT and may_split(region, work)
        return (splits or base.split_k == 1) and _is_well_formed(replace(base, split_k=1), work, selection, target)

    return [schedule for schedule in schedules if is_valid(schedule)]


def _is_well_formed(schedule: Schedule, work: Work, selection: Selection, target: Target) -> bool:
    (m, n, k), tile, warps, stages = schedule.tile, schedule.tile, schedule.warps, schedule.stages
    if any(size != next_power_of_two(size) for size in (*tile, warps)) or warps > 8 or not 1 <= stages <= _MOST_STAGES:
        return False
    if not holds_whole_tiles(work, tile):
        return False
    if schedule.kind is Kind.GEMV:
        plain = Schedule(Kind.GEMV, tile, warps, accumulator=accumulator_dtype(selection.lhs))
        return schedule == plain and (m if work.m == 1 else n) == 1 and m * n * k <= _MOST_GEMV_ELEMENTS
    if schedule.kind not in (Kind.TILED, Kind.PERSISTENT) or (schedule.swap and work.multiples[0] > 1):
        return False
    if max(m, n, k if schedule.kind is Kind.PERSISTENT else 0) > MAX_SIDE or (m + n) * k > _MOST_ELEMENTS:
        return False
    sizes = {0, *(each.m for each in selection.intrinsics if each.family is Family.MFMA)}
    if schedule.mfma_size not in sizes or not 1 <= schedule.kpack <= target.arch.max_kpack:
        return False
    intrinsic = instruction_for(schedule, selection, target)
    if k < max(cdiv(32, selection.lhs.bytes), MIN_SIDE) or (intrinsic is None and min(m, n) < MIN_SIDE):
        return False
    return schedule == Schedule(
        schedule.kind, tile, warps, stages, intrinsic.name if intrinsic else None, selection.accumulator,
        tf32=selection.lhs is DType.TF32, swap=schedule.swap, mfma_size=schedule.mfma_size, kpack=schedule.kpack,
    )  # fmt: skip
