"""The schedules worth ranking: IREE's distribution, under the budgets for this kind of problem."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache

from ..ir.dtype import DType
from ..ir.plan import Kind, Schedule
from ..ir.region import MICROSCALED, Scaling
from ..ir.sizes import cdiv, next_power_of_two
from ..targets import Family, Intrinsic, Target, emits_scaled, emitted, shared_load
from ..targets.emission import WARP_GROUP
from .cost import count_programs
from .data_tiling import MIN_SIDE
from .distribution import MNK, Budget, distribute
from .quantised import keeps_weights_in_registers, quantised_tiles
from .selection import Selection, accumulator_dtype
from .work import Operand, Work

Candidate = tuple[Schedule, Intrinsic | None]


@dataclass(frozen=True)
class Budgets:
    name: str
    warps: tuple[int, ...]
    mn_tiles: tuple[int, ...]  # 16x16 accumulator tiles for each warp
    k_bytes: tuple[int, ...]  # of one row, in one round of the K loop


# By arithmetic intensity, as a multiple of the chip's FLOP per byte.
_BUDGETS = (
    (0.05, Budgets("small", (1, 2, 4), (1, 2, 4), (64, 128, 256, 512, 1024))),
    (1.0, Budgets("medium", (1, 2, 4, 8), (1, 2, 4, 8, 16), (64, 128, 256, 512, 1024))),
    (float("inf"), Budgets("large", (4, 8), (1, 2, 4, 8, 16, 32), (64, 128, 256, 512))),
)
SPLITS = (2, 4, 8, 16, 32)
_MIN_SPLIT_STEPS = 4
MAX_SIDE = 256
_MAX_DEPTH = 512
_DEEP_STAGE = 24 * 1024  # bytes; stages this small need more than five to keep enough loads in flight
_MOST_STAGE_BYTES = 128 * 1024  # no chip has shared memory for two larger stages
_CROWDED = 128  # accumulator registers in a lane, which leave room for little else
_TMA_FLOPS = 2**31  # a smaller kernel is over before the host has made its descriptors


def budgets_for(work: Work, selection: Selection, target: Target) -> Budgets:
    ridge = target.peak(selection.lhs) / target.bandwidth
    intensity = work.flops / max(work.bytes, 1)
    return next(budgets for limit, budgets in _BUDGETS if intensity <= limit * ridge)


def candidates(work: Work, selection: Selection, target: Target, *, tma: bool, may_split: bool) -> Iterator[Candidate]:
    found = itertools.chain(
        _gemv(work, selection, target), _matrix(work, selection, target, tma), _dequantising(work, selection, target)
    )
    for schedule, intrinsic in dict(found).items():
        yield schedule, intrinsic
        programs = count_programs(work, schedule)
        for splits in SPLITS if may_split and schedule.kind is not Kind.PERSISTENT else ():
            fills_chip = programs >= target.units or programs * splits > 4 * target.units
            if fills_chip or cdiv(work.k, schedule.tile[2]) < splits * _MIN_SPLIT_STEPS:
                break
            yield replace(schedule, split_k=splits), intrinsic


def suits_gemv(work: Work) -> bool:
    # Below a byte for each weight, converting to f32 and multiplying would take longer than loading.
    streamed = _streamed(work)
    return 1 in (work.m, work.n) and work.multiples == (1, 1, 1) and work.groups == 1 and not 0 < streamed.bytes < 1


def _streamed(work: Work) -> Operand:
    """The matrix of a matrix-vector product."""
    return work.loops[0].rhs[0] if work.m == 1 else work.loops[0].lhs


def _gemv(work: Work, selection: Selection, target: Target) -> Iterator[Candidate]:
    """Multiply and sum: with one row or column, a matrix instruction would be nearly all padding."""
    if not suits_gemv(work):
        return
    k_contiguous, long = _streamed(work).k_contiguous, work.side("n" if work.m == 1 else "m")
    widths = (1, 2, 4, 8, 16, 32) if k_contiguous else (16, 32, 64, 128, 256)
    lanes, length = WARP_GROUP * target.arch.warp_size, min(next_power_of_two(work.k), 4096)
    most = 64 // next_power_of_two(max(part.accumulators for part in work.sections))
    for width, lane_elements in itertools.product(widths, (most // 8, most // 4, most // 2, most)):
        elements = lane_elements * lanes
        # A short K leaves lanes idle unless the tile is wider: at K=8, 1,024 elements are 128 rows.
        width = min(max(width, elements // length), long)
        depth, warps = max(min(elements // width, length), 1), WARP_GROUP
        if k_contiguous and depth < length:
            # Unless the lanes all lie along K, the vector goes through shared memory in every round.
            warps = min(depth * work.operand_bytes // (16 * target.arch.warp_size), WARP_GROUP)
        if warps * most * target.arch.warp_size >= width * depth:
            tile = (1, width, depth) if work.m == 1 else (width, 1, depth)
            yield Schedule(Kind.GEMV, tile, warps, accumulator=accumulator_dtype(selection.lhs)), None


def _matrix(work: Work, selection: Selection, target: Target, tma: bool) -> Iterator[Candidate]:
    budgets = budgets_for(work, selection, target)
    for intrinsic in selection.intrinsics or (None,):
        size = intrinsic.m if intrinsic and intrinsic.family is Family.MFMA and intrinsic.m > 4 else 0
        for tile, warps in _tiles(work, intrinsic, budgets, selection.lhs):
            for swap in (False, True):
                held = (tile[1], tile[0], tile[2]) if swap else tile
                if not holds_whole_tiles(work, held) or _pads_needlessly(work, held, swap, intrinsic):
                    continue
                base = Schedule(
                    Kind.TILED, held, warps, 1, intrinsic.name if intrinsic else None, selection.accumulator,
                    tf32=selection.lhs is DType.TF32, swap=swap, mfma_size=size,
                )  # fmt: skip
                actual = instruction_for(base, selection, target)
                if (actual and actual.shape) != (intrinsic and intrinsic.shape) or not _same_inputs(actual, selection):
                    continue
                if actual and actual.family is Family.TCGEN05 and _has_short_rows(work, tile, swap):
                    continue
                if actual and actual.name != base.intrinsic:
                    base = replace(base, intrinsic=actual.name)
                if swap and work.operand_bytes > 1 and not _worth_swapping(work, base, actual, target):
                    continue  # only for 8-bit operands does that depend on the pipeline
                for schedule in _pipelines(work, base, actual, target, tma):
                    if not swap or _worth_swapping(work, schedule, actual, target):
                        yield schedule, actual


def _dequantising(work: Work, selection: Selection, target: Target) -> Iterator[Candidate]:
    size = 16 if any(each.family is Family.MFMA for each in selection.intrinsics) else 0
    for tile, warps in quantised_tiles(work, target):
        base = Schedule(Kind.TILED, tile, warps, swap=True, mfma_size=size, dequantises=True)
        actual = instruction_for(base, replace(selection, accumulator=DType.F32), target)
        # In the other families, lanes share a row in other ways.
        if actual and actual.family in (Family.MMA_SYNC, Family.WGMMA, Family.MFMA):
            for schedule in _pipelines(work, replace(base, intrinsic=actual.name), actual, target, tma=False):
                suits_stages = schedule.stages == 2 or target.arch.platform.has_cp_async  # words go to registers
                if suits_stages and keeps_weights_in_registers(work, schedule, target):
                    yield replace(schedule, kpack=1), actual


def instruction_for(schedule: Schedule, selection: Selection, target: Target) -> Intrinsic | None:
    """What Triton will make of the schedule's dot."""
    (m, n, k), types = schedule.tile, (selection.lhs, selection.rhs)
    if schedule.swap:
        m, n, types = n, m, (selection.rhs, selection.lhs)
    if selection.intrinsics and selection.intrinsics[0].scaled:
        named = (each for each in selection.intrinsics if each.name == schedule.intrinsic)
        return next((each for each in named if emits_scaled(each, (m, n, k))), None)
    return emitted(target, *types, selection.accumulator, (m, n, k), schedule.warps, schedule.mfma_size)


def _has_short_rows(work: Work, tile: MNK, swap: bool) -> bool:
    """Triton has no tcgen05 layout for a right operand whose rows in shared memory are under 16 bytes."""
    on_the_right = [operand for loop in work.loops for operand in ((loop.lhs,) if swap else loop.rhs)]
    return tile[1] * work.operand_bytes < 16 and any(not each.k_contiguous or each.computed for each in on_the_right)


def _same_inputs(actual: Intrinsic | None, selection: Selection) -> bool:
    """False where Triton would widen the operands to reach a slower instruction."""
    return actual is None or actual.scaled or {actual.a, actual.b} == {selection.lhs, selection.rhs}


def _tiles(work: Work, intrinsic: Intrinsic | None, budgets: Budgets, dtype: DType) -> Iterable[tuple[MNK, int]]:
    """Tiles as the instruction sees them, with their warps. Ragged sizes are rounded up first."""
    group = WARP_GROUP if intrinsic and not intrinsic.family.in_registers else 1
    if intrinsic is None:
        shape = MIN_SIDE, MIN_SIDE, MIN_SIDE
    elif intrinsic.blocks > 1:
        # Triton uses 4x4 blocks for a tile of 4 by 64 or more.
        depth = max(intrinsic.k * intrinsic.blocks, min(next_power_of_two(work.k), 256 // dtype.bytes))
        return [((4, 64 * warps, depth), warps) for warps in (1, 2, 4) if min(work.m, work.n) <= 4]
    else:
        shape = max(intrinsic.m, MIN_SIDE), intrinsic.n if group > 1 else max(intrinsic.n, MIN_SIDE), intrinsic.k
    m, n, k = map(max, (work.side("m"), work.side("n"), next_power_of_two(work.k)), work.multiples)
    least_k = max(32 // dtype.bytes, MIN_SIDE, shape[2], work.multiples[2])
    depths = dict.fromkeys(max(min(k_bytes // dtype.bytes, k, _MAX_DEPTH), least_k) for k_bytes in budgets.k_bytes)
    faces = list(_output_tiles(min(m, 2 * MAX_SIDE), min(n, 2 * MAX_SIDE), shape, group, budgets))
    if any(part.reductions for part in work.sections):
        # A tile holds whole runs, even where the budgets would give it less.
        for side, warps in itertools.product((16, 32, 64, 128), (4, 8)):
            rows, columns = (max(min(side, size), MIN_SIDE) for size in (m, n))
            faces.append((max(rows, work.multiples[0]), max(columns, work.multiples[1]), warps))
    elif work.multiples[0] > 1:
        # Under full data tiling the encodings have chosen already.
        faces += [(*work.multiples[:2], warps) for warps in (4, 8)]
    most = _MOST_STAGE_BYTES // dtype.bytes
    return dict.fromkeys(
        ((rows, columns, depth), warps)
        for rows, columns, warps in faces
        for depth in depths
        if (rows + columns) * depth <= most or depth == least_k
    )


@lru_cache(maxsize=4096)
def _output_tiles(m: int, n: int, shape: MNK, group: int, budgets: Budgets) -> tuple[tuple[int, int, int], ...]:
    """Rows, columns and warps: the m x n faces of tiles, from IREE's distribution under each budget.

    It distributes both m x n and n x m. A square face also gives one of half the rows and twice the columns, as
    128x128 gives 64x256. With a square instruction, each face is offered transposed too.
    """
    unit = shape[0] * shape[1] // (group * MIN_SIDE**2) or 1
    found: dict[tuple[int, int, int], None] = {}
    for warps, mn_tiles in itertools.product(budgets.warps, budgets.mn_tiles):
        if warps < group or mn_tiles < unit:
            continue
        for first, second in (m, n), (n, m):
            spread = distribute((first, second, shape[2]), shape, Budget(warps // group, mn_tiles // unit, 1))
            # Warps that get no accumulator of their own still share the loads.
            used = max(spread.subgroups[0] * spread.subgroups[1] * group, WARP_GROUP)
            rows, columns, _ = spread.tile(shape)
            faces = [(rows, columns)]
            if rows == columns >= 2 * max(shape[:2]):
                faces.append((rows // 2, 2 * columns))
            if shape[0] == shape[1]:
                faces += [face[::-1] for face in faces]
            found |= dict.fromkeys((*face, used) for face in faces if max(face) <= MAX_SIDE)
    return tuple(found)


def holds_whole_tiles(work: Work, tile: MNK) -> bool:
    """Whether each side is a multiple of `work.multiples`, and under `Scaling.BLOCK` the depth is one block."""
    if work.scaling is Scaling.BLOCK and tile[2] != work.scaling.block_size:
        return False
    return not any(side % multiple for side, multiple in zip(tile, work.multiples, strict=True))


def _pads_needlessly(work: Work, tile: MNK, swap: bool, intrinsic: Intrinsic | None) -> bool:
    """Whether a side is longer than both the problem and the instruction need: 64 rows for m = 16 on mma.sync."""
    reach = (intrinsic.m, intrinsic.n) if intrinsic else (1, 1)
    if intrinsic and not (intrinsic.family.in_registers or intrinsic.scaled):
        reach = intrinsic.m, 1  # wgmma and tcgen05 come in every width
    if swap:
        reach = reach[::-1]
    most = 128 if work.scaling in MICROSCALED else 64
    sides = zip("mn", tile, reach, work.multiples, strict=False)
    return any(side > max(work.side(axis), MIN_SIDE, min(own, most), least) for axis, side, own, least in sides)


def refinements(schedule: Schedule, target: Target) -> Iterator[Schedule]:
    """What the cost model can't judge, and only autotuning can."""
    if schedule.kind in (Kind.CHAINED, Kind.UNCHAINED):
        return
    if schedule.kind is Kind.PERSISTENT and target.arch.tensor_memory_columns:
        yield replace(schedule, warp_specialize=True)
    if target.arch.has_pdl:
        yield replace(schedule, dependent_launch=True)
    if schedule.mfma_size and _lane_sums(schedule, target) < _CROWDED:
        # LLVM then keeps within half of a SIMD's registers, and stops trading speed for more occupancy than that.
        yield replace(schedule, waves_per_eu=2)


def _lane_sums(schedule: Schedule, target: Target) -> float:
    return schedule.tile[0] * schedule.tile[1] / (schedule.warps * target.arch.warp_size)


def _pipelines(
    work: Work, base: Schedule, intrinsic: Intrinsic | None, target: Target, tma: bool
) -> Iterator[Schedule]:
    (m, n, k), arch = base.tile, target.arch
    steps = cdiv(work.k, k)
    stage = k * max(m * loop.lhs.bytes + n * sum(rhs.bytes for rhs in loop.rhs) for loop in work.loops)
    if not arch.platform.has_cp_async:
        # With 16 rows or fewer each weight is read once, and would only push the activations out of L1.
        streams = work.m <= min(m, MIN_SIDE) and work.n > MIN_SIDE
        base = replace(base, stages=2, kpack=_kpack(work, base, intrinsic, target), streams_weights=streams)
        yield base
        if arch.loads_into_lds and steps > 3 and 3 * stage <= arch.shared_bytes:
            yield replace(base, stages=3)
        return
    depths: tuple[int, ...] = (3, 4, 5)
    if steps <= 2 or 2 * stage > arch.shared_bytes:
        depths = (2,)
    elif min(work.m, work.n) <= 64 and stage <= _DEEP_STAGE and steps >= 16:
        depths = (4, 6, 8)
    persistent = tma and intrinsic is not None and k <= MAX_SIDE and _suits_tma(work, base, intrinsic, target)
    for stages in depths:
        if stages <= max(steps, 2) and (stages == depths[0] or (stages - 1) * stage <= arch.shared_bytes):
            yield replace(base, stages=stages)
            if persistent:
                yield replace(base, kind=Kind.PERSISTENT, stages=stages)


def _kpack(work: Work, base: Schedule, intrinsic: Intrinsic | None, target: Target) -> int:
    """Two instructions' worth of K in a lane makes 16-byte reads of LDS, and doubles the fragments' registers."""
    if not (intrinsic and intrinsic.layouts and base.mfma_size) or base.tile[2] < 2 * intrinsic.k:
        return 1
    if intrinsic.layouts.a.per_lane * intrinsic.a.bits != 64:
        return 1
    if base.tf32 and base.tile[2] <= 16:
        return 1  # Triton fails to compile it
    if any(operand.swizzled for loop in work.loops for operand in (loop.lhs, *loop.rhs)):
        return 1
    accumulators = max(part.accumulators for part in work.sections)
    return 1 if accumulators * _lane_sums(base, target) >= _CROWDED else target.arch.max_kpack


def _suits_tma(work: Work, base: Schedule, intrinsic: Intrinsic | None, target: Target) -> bool:
    """A large product; or one whose 8-bit operand only a descriptor can transpose."""
    if min(base.tile[:2]) >= 64 and work.m >= 128 and work.flops >= _TMA_FLOPS:
        return True
    bytewise = loads_bytewise(work, base, intrinsic, target)
    return bytewise > 0 and loads_bytewise(work, replace(base, kind=Kind.PERSISTENT), intrinsic, target) < bytewise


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
