"""The tiles, warps and pipelines worth ranking: IREE's distribution, under the budgets for this kind of problem."""

import itertools
import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import TypeVar

from ...analysis.intrinsic import Selection
from ...analysis.problem import Problem
from ...analysis.work import Work
from ...codegen.config import Config, Loads, Scheduler
from ...encodings.tiling import MIN_SIDE
from ...ir import DType, Scaling
from ...ir.region import MICROSCALED
from ...ir.sizes import cdiv, next_power_of_two
from ...targets import Intrinsic, Opcode, Target, emits_scaled, emitted, shared_load
from ...targets.emission import WARP_GROUP
from .distribution import MNK, Budget, distribute

SomeConfig = TypeVar("SomeConfig", bound=Config)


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
MAX_SIDE = 256
_MAX_DEPTH = 512
_DEEP_STAGE = 24 * 1024  # bytes; stages this small need more than five to keep enough loads in flight
_MOST_STAGE_BYTES = 128 * 1024  # no chip has shared memory for two larger stages
CROWDED = 128  # accumulator registers in a lane, which leave room for little else
_TMA_FLOPS = 2**31  # a smaller kernel is over before the host has made its descriptors


def budgets_for(work: Work, selection: Selection, target: Target) -> Budgets:
    ridge = target.peak(selection.lhs) / target.bandwidth
    intensity = work.flops / max(work.bytes, 1)
    return next(budgets for limit, budgets in _BUDGETS if intensity <= limit * ridge)


def tiled(make: Callable[..., SomeConfig], work: Work, problem: Problem, *, tma: Loads | None) -> Iterator[SomeConfig]:
    """Yields every tile for every intrinsic that Triton would really emit for it, with its pipelines."""
    selection = problem.selection
    target = problem.target
    budgets = budgets_for(work, selection, target)
    for intrinsic in selection.intrinsics or (None,):
        size = intrinsic.m if intrinsic and intrinsic.opcode is Opcode.MFMA and intrinsic.m > 4 else 0
        plain = make(
            (0, 0, 0), intrinsic=intrinsic.name if intrinsic else None, accumulator=selection.accumulator,
            tf32=selection.lhs is DType.TF32, mfma_size=size,
        )  # fmt: skip
        for (tile, warps), swap in itertools.product(_tiles(work, intrinsic, budgets, selection.lhs), (False, True)):
            base = plain.but(tile=(tile[1], tile[0], tile[2]) if swap else tile, warps=warps, swap=swap)
            if swap and work.operand_bytes > 1 and not _worth_swapping(work, base, intrinsic, target):
                continue  # only for 8-bit operands does that depend on the pipeline
            if not holds_whole_tiles(work, base.tile) or _pads_needlessly(work, base.tile, swap, intrinsic):
                continue
            actual = instruction_for(base, selection, target)
            if (actual and actual.shape) != (intrinsic and intrinsic.shape) or not _same_inputs(actual, selection):
                continue
            if actual and actual.opcode is Opcode.TCGEN05 and _has_short_rows(work, tile, swap):
                continue
            if actual and actual.name != base.intrinsic:
                base = base.but(intrinsic=actual.name)
            found = pipelines(work, base, actual, target, tma=tma)
            yield from (config for config in found if not swap or _worth_swapping(work, config, actual, target))


def instruction_for(config: Config, selection: Selection, target: Target) -> Intrinsic | None:
    """Returns the instruction that Triton will emit for the config's dot, or None for plain multiply-adds."""
    m, n, k = config.tile
    tile = (n, m, k) if config.swap else config.tile
    if selection.intrinsics and selection.intrinsics[0].scaled:
        named = (intrinsic for intrinsic in selection.intrinsics if intrinsic.name == config.intrinsic)
        return next((intrinsic for intrinsic in named if emits_scaled(intrinsic, tile)), None)
    types = (selection.rhs, selection.lhs) if config.swap else (selection.lhs, selection.rhs)
    return emitted(target, *types, config.accumulator, tile, config.warps, config.mfma_size)


def _has_short_rows(work: Work, tile: MNK, swap: bool) -> bool:
    """Triton has no tcgen05 layout for a right operand whose rows in shared memory are under 16 bytes."""
    on_the_right = [operand for loop in work.loops for operand in ((loop.lhs,) if swap else loop.rhs)]
    is_restaged = any(not operand.k_contiguous or operand.computed for operand in on_the_right)
    return tile[1] * work.operand_bytes < 16 and is_restaged


def _same_inputs(actual: Intrinsic | None, selection: Selection) -> bool:
    """Returns False where Triton would widen the operands to reach a slower instruction."""
    return actual is None or actual.scaled or {actual.a, actual.b} == {selection.lhs, selection.rhs}


def _tiles(work: Work, intrinsic: Intrinsic | None, budgets: Budgets, dtype: DType) -> Iterable[tuple[MNK, int]]:
    """Lists tiles as the instruction sees them, with their warps. Ragged sizes are rounded up first."""
    group = WARP_GROUP if intrinsic and not intrinsic.opcode.in_registers else 1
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
    faces = list(_faces(min(m, 2 * MAX_SIDE), min(n, 2 * MAX_SIDE), shape, group, budgets))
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
def _faces(m: int, n: int, shape: MNK, group: int, budgets: Budgets) -> tuple[tuple[int, int, int], ...]:
    """Lists the rows, columns and warps of tiles, from IREE's distribution under each budget.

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
    """Says whether each side is a multiple of `work.multiples`, and under `Scaling.BLOCK` the depth is one block."""
    if work.scaling is Scaling.BLOCK and tile[2] != work.scaling.block_size:
        return False
    return not any(map(operator.mod, tile, work.multiples))


def _pads_needlessly(work: Work, tile: MNK, swap: bool, intrinsic: Intrinsic | None) -> bool:
    """Says whether a side is longer than the problem and the instruction need, as 64 rows for m = 16 on mma.sync."""
    reach = (intrinsic.m, intrinsic.n) if intrinsic else (1, 1)
    if intrinsic and not (intrinsic.opcode.in_registers or intrinsic.scaled):
        reach = intrinsic.m, 1  # wgmma and tcgen05 come in every width
    if swap:
        reach = reach[::-1]
    most = 128 if work.scaling in MICROSCALED else 64
    rows = max(work.side("m"), MIN_SIDE, min(reach[0], most), work.multiples[0])
    return tile[0] > rows or tile[1] > max(work.side("n"), MIN_SIDE, min(reach[1], most), work.multiples[1])


def lane_sums(config: Config, target: Target) -> float:
    return config.tile[0] * config.tile[1] / (config.warps * target.arch.warp_size)


def pipelines(
    work: Work, base: SomeConfig, intrinsic: Intrinsic | None, target: Target, *, tma: Loads | None
) -> Iterator[SomeConfig]:
    """Yields the tile with each number of stages that suits it. With `tma`, it is also offered as persistent."""
    m, n, k = base.tile
    arch = target.arch
    steps = cdiv(work.k, k)
    stage = k * max(m * loop.lhs.bytes + n * sum(rhs.bytes for rhs in loop.rhs) for loop in work.loops)
    if not arch.platform.has_cp_async:
        # With 16 rows or fewer each weight is read once, and would only push the activations out of L1.
        streams = work.m <= min(m, MIN_SIDE) and work.n > MIN_SIDE
        base = base.but(stages=2, kpack=_kpack(work, base, intrinsic, target), streams_weights=streams)
        yield base
        if arch.loads_into_lds and steps > 3 and 3 * stage <= arch.shared_bytes:
            yield base.but(stages=3)
        return
    depths: tuple[int, ...] = (3, 4, 5)
    if steps <= 2 or 2 * stage > arch.shared_bytes:
        depths = (2,)
    elif min(work.m, work.n) <= 64 and stage <= _DEEP_STAGE and steps >= 16:
        depths = (4, 6, 8)
    persistent = tma and intrinsic is not None and k <= MAX_SIDE and _suits_tma(work, base, intrinsic, target)
    for stages in depths:
        if stages <= max(steps, 2) and (stages == depths[0] or (stages - 1) * stage <= arch.shared_bytes):
            yield base.but(stages=stages)
            if tma and persistent:
                yield base.but(stages=stages, scheduler=Scheduler.PERSISTENT, loads=tma)


def _kpack(work: Work, base: Config, intrinsic: Intrinsic | None, target: Target) -> int:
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
    return 1 if accumulators * lane_sums(base, target) >= CROWDED else target.arch.max_kpack


def _suits_tma(work: Work, base: Config, intrinsic: Intrinsic | None, target: Target) -> bool:
    """TMA suits a large product, or one whose 8-bit operand only a descriptor can transpose."""
    m, n, _ = base.tile
    # At prefill an expert may have few rows, and then a persistent loop keeps its short stream of weights flowing.
    rows = 32 if work.groups > 1 and work.side("m") == 32 else 64
    if m >= rows and n >= 64 and work.m >= 128 and work.flops >= _TMA_FLOPS:
        return True
    bytewise = loads_bytewise(work, base, intrinsic, target)
    return bytewise > 0 and loads_bytewise(work, base.but(loads=Loads.TMA), intrinsic, target) < bytewise


def loads_bytewise(work: Work, config: Config, intrinsic: Intrinsic | None, target: Target) -> int:
    """Counts the tile's operands that would go from shared memory to registers a byte at a time."""
    if intrinsic is None or work.operand_bytes > 1:
        return 0
    count = 0
    for loop in work.loops:
        for operand, left in ((loop.lhs, True), *((rhs, False) for rhs in loop.rhs)):
            slot = "a" if left != config.swap else "b"
            load = shared_load(target, intrinsic, slot, operand.k_contiguous, config.uses_tma)  # type: ignore[arg-type]
            count += load.bytewise
    return count


def _worth_swapping(work: Work, config: Config, intrinsic: Intrinsic | None, target: Target) -> bool:
    """Swap to put a narrow M where wgmma can be narrow, or an operand where it has a better load."""
    if intrinsic is None or work.multiples[0] > 1:
        return False
    if not intrinsic.opcode.in_registers and any(rhs.computed for loop in work.loops for rhs in loop.rhs):
        # Only wgmma's left operand comes from registers. Few rows do better on mma.sync, with its 16-byte loads.
        return config.tile[0] >= 64
    if not intrinsic.opcode.in_registers and config.tile[0] < intrinsic.m:
        return True
    if intrinsic.blocks > 1:
        return True
    unswapped = config.but(swap=False)
    return loads_bytewise(work, config, intrinsic, target) < loads_bytewise(work, unswapped, intrinsic, target)
