"""The schedules worth ranking: IREE's distribution, under the budgets for this kind of problem."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ..ir.dtype import DType
from ..ir.plan import Kind, Schedule
from ..ir.region import Scaling
from ..ir.sizes import cdiv, next_power_of_two
from ..targets import Family, Intrinsic, Target, emits_scaled, emitted, shared_load
from ..targets.emission import WARP_GROUP
from .cost import count_programs
from .data_tiling import MIN_SIDE
from .distribution import Budget, Shape, distribute
from .selection import Selection, accumulator_dtype
from .work import Work

Candidate = tuple[Schedule, Intrinsic | None]


@dataclass(frozen=True)
class Budgets:
    name: str
    warps: tuple[int, ...]
    mn_tiles: tuple[int, ...]  # 16x16 accumulator tiles for each warp
    k_bytes: tuple[int, ...]  # of one row, in one round of the K loop


# By arithmetic intensity, as a multiple of the chip's FLOP per byte.
_BUDGETS = (
    (0.05, Budgets("small", (1, 2, 4), (1, 2, 4), (64, 128, 256, 512))),
    (1.0, Budgets("medium", (1, 2, 4, 8), (1, 2, 4, 8, 16), (64, 128, 256, 512))),
    (float("inf"), Budgets("large", (4, 8), (1, 2, 4, 8, 16, 32), (64, 128, 256))),
)
_SPLITS = (2, 4, 8, 16, 32)
_MIN_SPLIT_STEPS = 4
_MAX_SIDE = 256
_TMA_FLOPS = 2**31  # a smaller kernel is over before the host has made its descriptors


def budgets_for(work: Work, selection: Selection, target: Target) -> Budgets:
    ridge = target.peak(selection.lhs) / target.bandwidth
    intensity = work.flops / max(work.bytes, 1)
    return next(budgets for limit, budgets in _BUDGETS if intensity <= limit * ridge)


def candidates(work: Work, selection: Selection, target: Target, *, tma: bool, may_split: bool) -> Iterator[Candidate]:
    found = itertools.chain(_gemv(work, selection, target), _matrix(work, selection, target, tma))
    for schedule, intrinsic in dict(found).items():
        yield schedule, intrinsic
        programs = count_programs(work, schedule)
        for splits in _SPLITS if may_split and schedule.kind is not Kind.PERSISTENT else ():
            fills_chip = programs >= target.units or programs * splits > 4 * target.units
            if fills_chip or cdiv(work.k, schedule.tile[2]) < splits * _MIN_SPLIT_STEPS:
                break
            yield replace(schedule, split_k=splits), intrinsic


def _gemv(work: Work, selection: Selection, target: Target) -> Iterator[Candidate]:
    """Multiply and sum: with one row or column, a matrix instruction would be nearly all padding."""
    streamed = work.loops[0].rhs[0] if work.m == 1 else work.loops[0].lhs
    # Below a byte for each weight, converting to f32 and multiplying would take longer than loading.
    if 1 not in (work.m, work.n) or work.multiples != (1, 1, 1) or work.groups > 1 or 0 < streamed.bytes < 1:
        return
    long = next_power_of_two(work.n if work.m == 1 else work.m)
    widths = (2, 4, 8, 16, 32) if streamed.k_contiguous else (16, 32, 64, 128, 256)
    lanes, length = WARP_GROUP * target.arch.warp_size, min(next_power_of_two(work.k), 4096)
    most = 64 // next_power_of_two(max(part.accumulators for part in work.sections))
    for width, lane_elements in itertools.product(widths, (most // 8, most // 4, most // 2, most)):
        width = min(width, long)
        depth = max(min(lane_elements * lanes // width, length), 1)
        # Unless the lanes all lie along K, the vector goes through shared memory in every round.
        if not streamed.k_contiguous or depth >= min(lanes * 16 // work.operand_bytes, length):
            tile = (1, width, depth) if work.m == 1 else (width, 1, depth)
            yield Schedule(Kind.GEMV, tile, WARP_GROUP, accumulator=accumulator_dtype(selection.lhs)), None


def _matrix(work: Work, selection: Selection, target: Target, tma: bool) -> Iterator[Candidate]:
    budgets = budgets_for(work, selection, target)
    for intrinsic in selection.intrinsics or (None,):
        for tile, warps in dict.fromkeys(_tiles(work, intrinsic, budgets, selection.lhs)):
            for swap in (False, True):
                m, n, k = tile
                held = (n, m, k) if swap else tile
                if not _suits(work, held):
                    continue
                size = intrinsic.m if intrinsic and intrinsic.family is Family.MFMA and intrinsic.m > 4 else 0
                types = (selection.rhs, selection.lhs) if swap else (selection.lhs, selection.rhs)
                if intrinsic and intrinsic.scaled:
                    actual = intrinsic if emits_scaled(intrinsic, tile) else None
                else:
                    actual = emitted(target, *types, selection.accumulator, tile, warps, size)
                if (actual and actual.shape) != (intrinsic and intrinsic.shape) or not _same_inputs(actual, selection):
                    continue
                if actual and actual.family is Family.TCGEN05 and _has_short_rows(work, tile, swap):
                    continue
                base = Schedule(
                    Kind.TILED, held, warps, 1, actual.name if actual else None, selection.accumulator,
                    tf32=selection.lhs is DType.TF32, swap=swap, mfma_size=size,
                )  # fmt: skip
                for schedule in _pipelines(work, base, actual, target, tma):
                    if not swap or _worth_swapping(work, schedule, actual, target):
                        yield schedule, actual


def _has_short_rows(work: Work, tile: Shape, swap: bool) -> bool:
    """Triton has no tcgen05 layout for a right operand whose rows in shared memory are under 16 bytes."""
    on_the_right = [operand for loop in work.loops for operand in ((loop.lhs,) if swap else loop.rhs)]
    return tile[1] * work.operand_bytes < 16 and any(not each.k_contiguous or each.computed for each in on_the_right)


def _same_inputs(actual: Intrinsic | None, selection: Selection) -> bool:
    """False where Triton would widen the operands to reach a slower instruction."""
    return actual is None or actual.scaled or {actual.a, actual.b} == {selection.lhs, selection.rhs}


def _tiles(work: Work, intrinsic: Intrinsic | None, budgets: Budgets, dtype: DType) -> Iterator[tuple[Shape, int]]:
    """Tiles as the instruction sees them, with their warps. Ragged sizes are rounded up first."""
    group = WARP_GROUP if intrinsic and not intrinsic.family.in_registers else 1
    if intrinsic is None:
        shape = MIN_SIDE, MIN_SIDE, MIN_SIDE
    elif intrinsic.blocks > 1:
        # Triton uses 4x4 blocks for a tile of 4 by 64 or more.
        depth = max(intrinsic.k * intrinsic.blocks, min(next_power_of_two(work.k), 256 // dtype.bytes))
        yield from (((4, 64 * warps, depth), warps) for warps in (1, 2, 4) if min(work.m, work.n) <= 4)
        return
    else:
        shape = (
            max(intrinsic.m, MIN_SIDE),
            intrinsic.n if group > 1 else max(intrinsic.n, MIN_SIDE),
            intrinsic.k,
        )
    m, n, k = map(max, (work.side("m"), work.side("n"), next_power_of_two(work.k)), work.multiples)
    unit = shape[0] * shape[1] // (group * MIN_SIDE**2) or 1
    least_k = max(32 // dtype.bytes, MIN_SIDE, shape[2], work.multiples[2])
    for warps, mn_tiles, k_bytes in itertools.product(budgets.warps, budgets.mn_tiles, budgets.k_bytes):
        if warps < group or mn_tiles < unit:
            continue
        budget = Budget(warps // group, mn_tiles // unit, max(k_bytes // dtype.bytes, least_k) // shape[2])
        for first, second in (m, n), (n, m):
            spread = distribute((first, second, max(k, least_k)), shape, budget)
            # Warps that get no accumulator of their own still share the loads.
            tile, used = spread.tile(shape), max(spread.subgroups[0] * spread.subgroups[1] * group, WARP_GROUP)
            yield tile, used
            if shape[0] == shape[1]:
                yield (tile[1], tile[0], tile[2]), used
    if work.multiples[0] > 1:
        # Under full data tiling the encodings have chosen already.
        for k_bytes, warps in itertools.product(budgets.k_bytes, (4, 8)):
            yield (*work.multiples[:2], max(min(k_bytes // dtype.bytes, k), least_k)), warps


def _suits(work: Work, tile: Shape) -> bool:
    if max(tile[:2]) > _MAX_SIDE or any(side % multiple for side, multiple in zip(tile, work.multiples, strict=True)):
        return False
    if work.scaling is Scaling.BLOCK and tile[2] != work.scaling.block_size:
        return False
    # Padding one side past 64 never pays, and past its own size only to reach an instruction.
    reach = 128 if work.scaling is Scaling.MX else 64
    sides = zip("mn", tile, work.multiples, strict=False)
    return all(side <= max(work.side(axis), reach, least) for axis, side, least in sides)


def refinements(schedule: Schedule, target: Target) -> Iterator[Schedule]:
    """What the cost model can't judge, and only autotuning can."""
    if schedule.kind is Kind.PERSISTENT and target.arch.tensor_memory_columns:
        yield replace(schedule, warp_specialize=True)
    if target.arch.has_pdl:
        yield replace(schedule, dependent_launch=True)


def _pipelines(
    work: Work, base: Schedule, intrinsic: Intrinsic | None, target: Target, tma: bool
) -> Iterator[Schedule]:
    steps = cdiv(work.k, base.tile[2])
    if not target.arch.platform.has_cp_async:
        # Two instructions' worth of K in a lane makes 16-byte reads of LDS.
        lane_bits = intrinsic.layouts.a.per_lane * intrinsic.a.bits if intrinsic and intrinsic.layouts else 128
        wider = intrinsic and base.mfma_size and lane_bits == 64 and base.tile[2] >= 2 * intrinsic.k
        wider = wider and not (base.tf32 and base.tile[2] <= 16)  # which Triton fails to compile
        swizzled = any(operand.swizzled for loop in work.loops for operand in (loop.lhs, *loop.rhs))
        yield replace(base, stages=2, kpack=target.arch.max_kpack if wider and not swizzled else 1)
        return
    persistent = replace(base, kind=Kind.PERSISTENT)
    large = min(base.tile[:2]) >= 64 and work.m >= 128 and work.flops >= _TMA_FLOPS
    transposes = loads_bytewise(work, persistent, intrinsic, target) < loads_bytewise(work, base, intrinsic, target)
    for stages in (3, 4, 5) if steps > 2 else (2,):
        if stages <= max(steps, 2):
            yield replace(base, stages=stages)
            if tma and intrinsic and (large or transposes) and base.tile[2] <= _MAX_SIDE:
                yield replace(persistent, stages=stages)


def loads_bytewise(work: Work, schedule: Schedule, intrinsic: Intrinsic | None, target: Target) -> int:
    """How many of a tile's operands would go from shared memory to registers a byte at a time."""
    if intrinsic is None or work.operand_bytes > 1:
        return 0
    descriptor, count = schedule.kind is Kind.PERSISTENT, 0
    for loop in work.loops:
        for operand, left in ((loop.lhs, True), *((rhs, False) for rhs in loop.rhs)):
            slot = "a" if left != schedule.swap else "b"
            count += shared_load(target, intrinsic, slot, operand.k_contiguous, descriptor).bytewise  # type: ignore[arg-type]
    return count


def _worth_swapping(work: Work, schedule: Schedule, intrinsic: Intrinsic | None, target: Target) -> bool:
    """Swap to put a narrow M where wgmma can be narrow, or an operand where it has a better load."""
    if intrinsic is None or work.multiples[0] > 1:
        return False
    if not intrinsic.family.in_registers and any(rhs.computed for loop in work.loops for rhs in loop.rhs):
        # Only wgmma's left operand comes from registers. Few rows do better on mma.sync, with its 16-byte loads.
        return schedule.tile[0] >= 64
    if not intrinsic.family.in_registers and schedule.tile[0] < intrinsic.m:
        return True
    if intrinsic.blocks > 1:
        return True
    unswapped = replace(schedule, swap=False)
    return loads_bytewise(work, schedule, intrinsic, target) < loads_bytewise(work, unswapped, intrinsic, target)
