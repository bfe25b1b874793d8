"""What machine code has shown to be bad, whatever the cost model says. A rule that no candidate meets is skipped."""

from collections.abc import Callable, Mapping

from ..ir.plan import Kind, Schedule
from ..ir.sizes import cdiv, next_power_of_two
from ..targets import Target
from ..targets.emission import WARP_GROUP
from .candidates import Candidate, loads_bytewise
from .cost import count_programs
from .data_tiling import MIN_SIDE
from .resources import Resources
from .work import Work

_LONG_STREAM = 2**23  # bytes, for which every unit should be loading


def preferred(
    found: list[Candidate], work: Work, resources: Mapping[Schedule, Resources], target: Target, *, ranged: bool
) -> list[Candidate]:
    """`ranged` says that `work.m` only stands for a range of row counts. The last range has no end."""
    least_rows = (128 if work.m > 1024 else 32 if work.m > 16 else 0) * ranged
    streams = min(work.m, work.n) <= 64 and work.bytes >= _LONG_STREAM
    large = min(work.m, work.n) >= 512 and work.flops > 2**34
    has_tma = any(schedule.kind is Kind.PERSISTENT for schedule, _ in found)
    four_by_four = {s for s, intrinsic in found if intrinsic and intrinsic.blocks > 1 and _suits_4x4(work, s, target)}
    bytewise = {schedule: loads_bytewise(work, schedule, intrinsic, target) for schedule, intrinsic in found}
    fewest = min(bytewise.values())
    rules: tuple[Callable[[Schedule], bool], ...] = (
        lambda schedule: resources[schedule].resident > 0,
        lambda schedule: schedule.kind is Kind.GEMV,
        lambda schedule: bytewise[schedule] == fewest,
        lambda schedule: _is_snug(work, schedule),
        lambda schedule: schedule in four_by_four,
        lambda schedule: schedule.tile[0] >= least_rows,
        lambda schedule: _fills_lanes(work, schedule, target),
        lambda schedule: _reads_whole_lines(work, schedule),
        lambda schedule: _keeps_fragments_apart(work, schedule),
        lambda schedule: not (large and has_tma) or schedule.kind is Kind.PERSISTENT or schedule.split_k > 1,
        lambda schedule: not streams or count_programs(work, schedule) >= 0.95 * target.units,
    )
    for rule in rules:
        found = [each for each in found if rule(each[0])] or found
    return found


def _is_snug(work: Work, schedule: Schedule) -> bool:
    """Whether the tile is no larger than the problem, or than the smallest tile."""
    sizes = zip(schedule.tile, (cdiv(work.m, work.groups), work.n), work.multiples, strict=False)
    return all(side <= max(next_power_of_two(size), MIN_SIDE, least) for side, size, least in sizes)


def _reads_whole_lines(work: Work, schedule: Schedule) -> bool:
    """False where few rows stream quantised weights in pieces of under 128 bytes, which Triton pipelines badly."""
    codes = [rhs for loop in work.loops for rhs in loop.rhs if rhs.k_contiguous and 0 < rhs.bytes < work.operand_bytes]
    return work.m > 32 or all(rhs.bytes * schedule.tile[2] >= 128 and schedule.warps <= WARP_GROUP for rhs in codes)


def _fills_lanes(work: Work, schedule: Schedule, target: Target) -> bool:
    """Whether the larger operand's tile has 16 bytes for every lane to load."""
    m, n, k = schedule.tile
    return max(m, n) * k * work.operand_bytes >= 16 * schedule.warps * target.arch.warp_size


def _keeps_fragments_apart(work: Work, schedule: Schedule) -> bool:
    """With few rows, packed weights go straight to registers only if no two warps need the same columns."""
    packed = any(rhs.swizzled for loop in work.loops for rhs in loop.rhs)
    return not packed or work.m > MIN_SIDE or schedule.tile[1] >= MIN_SIDE * schedule.warps


def _suits_4x4(work: Work, schedule: Schedule, target: Target) -> bool:
    """AMD's 4x4 instruction multiplies no padding. Its programs are single waves, so it takes many of them."""
    plain = work.operand_bytes == 2 and not any(o.computed for loop in work.loops for o in (loop.lhs, *loop.rhs))
    enough = schedule.split_k == 1 and count_programs(work, schedule) >= 4 * target.units
    return plain and enough and not target.arch.loads_into_lds  # those copies are 4 bytes wide in its layout
