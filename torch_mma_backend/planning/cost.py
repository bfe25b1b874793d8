"""An analytical model of a schedule's time: traffic, waves, occupancy, padding and launches.

Its constants come from published figures, and its times only rank. They are not measurements.
"""

import math
from dataclasses import dataclass

from ..ir.dtype import DType
from ..ir.plan import Kind, Schedule
from ..ir.sizes import cdiv
from ..targets import Family, Intrinsic, Target
from .resources import Resources
from .work import Loop, Operand, Work

LAUNCH = 2e-6  # seconds between two dependent kernels
_LATENCY = 0.7e-6  # of a load from memory
_STEP = 40e-9  # a round of a K loop, with its barrier
_L2_SPEEDUP = 3  # an SM reads from L2 this many times its share of the memory's bandwidth
_SIMDS = 4
_LINE = 128  # bytes


@dataclass(frozen=True)
class Cost:
    seconds: float
    programs: int
    waves: float
    padding: float  # the share of multiplications that are on masked lanes
    bound: str


def count_programs(work: Work, schedule: Schedule) -> int:
    rows = cdiv(work.m, schedule.tile[0])
    if work.groups > 1:
        rows = min(work.m, work.groups) * cdiv(cdiv(work.m, work.groups), schedule.tile[0])
    return work.batch * rows * schedule.split_k * sum(cdiv(part.n, schedule.tile[1]) for part in work.sections)


def predict(work: Work, schedule: Schedule, intrinsic: Intrinsic | None, resources: Resources, target: Target) -> Cost:
    """The longer of a unit's own work and the memory's, plus the launch."""
    m, n, k = schedule.tile
    programs, units = count_programs(work, schedule), target.units
    rounds = cdiv(programs, units)
    resident = 1 if schedule.kind is Kind.PERSISTENT else max(min(resources.resident, rounds), 1)
    waves = cdiv(rounds, resident)

    # One average program.
    columns = [cdiv(part.n, n) for part in work.sections]
    steps = flops = fetched = arithmetic = 0.0
    for part, count in zip(work.sections, columns, strict=True):
        weight = count / max(sum(columns), 1)
        if schedule.split_k == 1:
            arithmetic += weight * m * n * part.arithmetic
        for loop in part.loops:
            length = weight * cdiv(loop.k, k * schedule.split_k)
            rows, wide = min(m, work.m), min(n, part.n)
            step_bytes = k * (rows * _effort(loop.lhs, m, k) + wide * sum(_effort(rhs, n, k) for rhs in loop.rhs))
            steps += length
            flops += length * 2 * m * n * k * len(loop.rhs)
            fetched += length * step_bytes
            prologues = m * loop.lhs.arithmetic + n * sum(rhs.arithmetic for rhs in loop.rhs)
            arithmetic += length * k * prologues * _repeats(loop, schedule, intrinsic)

    # A SIMD with one warp idles whenever that warp waits.
    busy = 1 if resident * schedule.warps > _SIMDS else 0.8 * resident * schedule.warps / _SIMDS
    vector_rate = target.vector_peak / 2 / units * busy
    multiplying = flops / (_rate(work, schedule, intrinsic, target) / units * busy)
    fetching = fetched / (_L2_SPEEDUP * target.bandwidth / units)
    # With one program on an SM, nothing hides its loads' latency but its own stages.
    ahead = max(schedule.stages - 1, 1) * resident
    hidden = 0.1 if ahead > 1 else 0.25
    each = max(multiplying, fetching) + hidden * min(multiplying, fetching) + arithmetic / vector_rate
    waiting = steps * (_STEP + _LATENCY / 2 / max(schedule.stages - 1, 1))
    on_chip = max(rounds * each, waves * waiting) + rounds * steps * _STEP / resident

    def streaming(count: int) -> float:
        """The time of a wave of `count` programs. By Little's law, too few loads in flight can't fill the bus."""
        share = work.bytes * count / programs
        in_flight = share * min(max(schedule.stages - 1, 1) / max(steps, 1), 1)
        needed = target.bandwidth * _LATENCY
        saturation = min(in_flight / math.hypot(in_flight, needed), _L2_SPEEDUP * count / units)
        return share / (target.bandwidth * saturation) if share else 0

    whole_waves, rest = divmod(programs, units * resident)
    memory = whole_waves * streaming(units * resident) + streaming(rest)

    seconds = LAUNCH + max(on_chip, memory) + 0.15 * min(on_chip, memory)
    seconds += _LATENCY
    if schedule.kind is not Kind.PERSISTENT:
        seconds += _LATENCY * 0.5 * (waves - 1) / resident
    if schedule.split_k > 1:
        partials = 2 * schedule.split_k * work.batch * work.m * sum(p.n * p.accumulators for p in work.sections) * 4
        seconds += LAUNCH + partials / target.bandwidth
    padding = 1 - work.flops / (flops * programs) if flops * programs else 0
    bound = "memory" if memory > on_chip else "compute" if multiplying > fetching else "L2"
    return Cost(seconds, programs, programs / (units * resident), max(padding, 0), bound)


def _repeats(loop: Loop, schedule: Schedule, intrinsic: Intrinsic | None) -> float:
    """How many times over a prologue costs: spare warps repeat it, and wgmma's right operand is stored again."""
    if intrinsic is None:
        return 1
    if intrinsic.family.in_registers:
        return max(schedule.warps * intrinsic.m * intrinsic.n / (schedule.tile[0] * schedule.tile[1]), 1)
    return 4 if (loop.lhs if schedule.swap else loop.rhs[0]).computed else 1


def _effort(operand: Operand, side: int, depth: int) -> float:
    """Bytes, weighted by how many load instructions they take, and by the cache lines that they leave half read."""
    row = _LINE if operand.swizzled or side == 1 else operand.bytes * (depth if operand.k_contiguous else side)
    return operand.bytes * max(8 / operand.load_bytes, 1) * (0.75 + 0.25 * _LINE / min(max(row, 16), _LINE))


def _rate(work: Work, schedule: Schedule, intrinsic: Intrinsic | None, target: Target) -> float:
    """The FLOP/s that the whole chip reaches in this schedule's K loop."""
    if schedule.kind is Kind.GEMV:
        # Each product needs its operands converted first.
        return target.peak(DType.F64) if work.operand_bytes == 8 else target.vector_peak / 2
    m, n, _ = schedule.tile
    lane_tile = m * n / schedule.warps / target.arch.warp_size
    if intrinsic is None:
        return target.peak(schedule.accumulator) * lane_tile / (lane_tile + 16)
    rate = target.peak(intrinsic.a)
    if not intrinsic.family.in_registers:
        # Both operands come from shared memory for each instruction, so a narrow one waits for them.
        rate *= intrinsic.n / (intrinsic.n + 16) * (intrinsic.m / 128 if intrinsic.family is Family.TCGEN05 else 1)
        if work.promotes and target.arch.truncates_fp8_sums and schedule.tile[2] >= 256:
            rate *= 0.9  # it promotes its partial sum at every step, so no wgmma overlaps the next
        return rate * (1 if schedule.kind is Kind.PERSISTENT else 0.88)
    if any(not other.family.in_registers for other in target.arch.reachable(intrinsic.a, intrinsic.b)):
        rate *= 0.6
    if intrinsic.family is Family.MFMA:
        # 32x32 reads half as many registers as 16x16, but on the chips of several XCDs it is limited by power.
        rate *= {4: 0.25, 32 if target.xcds > 1 else 16: 0.95}.get(intrinsic.m, 1)
    # A small tile for each warp spends its time reading fragments.
    return (
        rate
        * lane_tile
        / (lane_tile + 16)
        * (1 if schedule.kind is Kind.PERSISTENT or not target.arch.has_tma else 0.95)
    )
