"""An analytical model of a schedule's time: traffic, waves, occupancy, padding and launches.

Its times only rank, and are not measurements. The constants marked "fitted", here and in `targets`, were fitted to half
of the published timings that `python -m benchmarks.planner` reads; it reports on the other half.

A unit is an SM or a CU, and a program is one of the grid's, a thread block or a workgroup.
"""

import math
from dataclasses import dataclass, replace

from ..ir.dtype import DType
from ..ir.plan import Kind, Schedule
from ..ir.sizes import cdiv
from ..targets import Family, Intrinsic, Target
from .quantised import instructions_for_each_weight
from .resources import Resources, widens_mx
from .work import Loop, Operand, Work

LAUNCH = 2e-6  # seconds between two dependent kernels
_STEP = 40e-9  # a round of a K loop, with its barrier
_STORE_RATE = 32  # bytes that a unit writes to L2 in a clock
_SIMDS = 4
_LINE = 128  # bytes
_WIDENING = 4  # instructions that scale an MX element and make it a bf16, at the least

# Fitted
_EXPOSED_LATENCY = 0.15  # the share of a load's latency that a round waits for, with one stage in flight
_UNREAD_LINE = 0.55  # what the unread part of a cache line costs, as a share of reading it
_OVERLAP_LOSS = 0.43  # of the shorter of a unit's and the memory's times, the share that the longer doesn't hide
_CONVERSION = 2  # instructions that widen and repack a computed operand's element, beside its program's own
_LONE_WARP = 0.56  # the share of a SIMD's vector rate that one warp reaches, as each instruction waits for the last
_FRAGMENT_READS = 11  # the accumulators in a lane at which reading fragments takes as long as multiplying them
_RESTAGING = 0.2e-6  # seconds in each round that wgmma waits for a computed operand to be stored to shared memory
_PARTIAL_SUMS = 2.6  # times as long as a stream of the same bytes, since they are short writes and a strided sum


@dataclass(frozen=True)
class Cost:
    seconds: float
    programs: int
    waves: float
    padding: float  # the share of multiplications that are on masked lanes
    bound: str


def count_programs(work: Work, schedule: Schedule) -> int:
    work, rows = work.under(schedule), cdiv(work.m, schedule.tile[0])
    if work.groups > 1:
        rows = min(work.m, work.groups) * cdiv(cdiv(work.m, work.groups), schedule.tile[0])
    return work.batch * rows * schedule.split_k * sum(cdiv(part.n, schedule.tile[1]) for part in work.sections)


@dataclass(slots=True)
class ProgramWork:
    """What one program does. Where sections differ, this is their average."""

    steps: float = 0
    flops: float = 0
    fetched: float = 0  # bytes from L2, as `_weighted_bytes` counts them
    stored: float = 0  # bytes
    arithmetic: float = 0  # vector instructions, in prologues and the epilogue
    restagings: float = 0  # steps that store a computed operand to shared memory for wgmma
    stalls: float = 0  # loads that no loop fetches ahead


def predict(work: Work, schedule: Schedule, intrinsic: Intrinsic | None, resources: Resources, target: Target) -> Cost:
    """A launch, a first load's latency, and the longer of the busiest unit's time and the memory's.

    Take 16x4096x4096 in bf16 on an H100, with tiles of 16x32x256, 4 warps and 4 stages.
    There are 128 programs for 132 SMs, so each SM runs at most one, of 16 steps.

        multiplying   4.2 MFLOP at 1.1 TFLOP/s, since 4 sums in a lane mostly read fragments     3.7 us
        fetching      16 x 24 KB from L2, at 127 GB/s                                            3.1 us
        the SM        the longer of those, a tenth of the other, and 16 barriers                 4.7 us
        the memory    33.8 MB at 3.35 TB/s, of which 6.3 MB in flight reach 94%                 10.8 us
        in all        2 to launch + 0.7 of latency + 10.8 + 0.43 x 4.7                          15.5 us
    """
    if schedule.unfused and work.unfused:
        rest = predict(work.unfused, schedule, intrinsic, resources, target)
        return replace(rest, seconds=rest.seconds + normalising_seconds(work, target))
    work = work.under(schedule)
    program, rate = _program_work(work, schedule, intrinsic, target), matrix_rate(work, schedule, intrinsic, target)
    return predict_grid(work, program, count_programs(work, schedule), work.bytes, rate, schedule, resources, target)


def predict_grid(
    work: Work, program: ProgramWork, programs: int, moved: float, rate: float,
    schedule: Schedule, resources: Resources, target: Target,
) -> Cost:  # fmt: skip
    """So many programs, which between them move `moved` bytes over the memory bus, and multiply at `rate`."""
    units, platform = target.units, target.arch.platform
    per_unit = cdiv(programs, units)  # the programs of the busiest unit
    resident = 1 if schedule.kind is Kind.PERSISTENT else max(min(resources.resident, per_unit), 1)
    waves, ahead = cdiv(per_unit, resident), max(schedule.stages - 1, 1)

    simds_used = min(resident * schedule.warps / _SIMDS, 1)
    vector_share = 1 if resident * schedule.warps > _SIMDS else _LONE_WARP * simds_used
    multiplying = program.flops / (rate / units * simds_used)
    fetching = program.fetched / target.unit_l2_rate
    # With one stage and one program on a unit, loads and products largely take turns.
    alone = max(multiplying, fetching) + (0.1 if ahead * resident > 1 else 0.5) * min(multiplying, fetching)
    alone += program.arithmetic / (target.unit_vector_rate / 2 * vector_share)
    alone += program.stored / (_STORE_RATE * target.megahertz * 1e6)
    alone += len(work.statistics) * platform.load_latency  # the K loop can't start before them
    waiting = program.steps * (_STEP + _EXPOSED_LATENCY * platform.load_latency / ahead)
    barriers = program.steps * _STEP + program.restagings * _RESTAGING  # which other programs on the unit fill
    barriers += program.stalls * platform.load_latency
    on_unit = max(per_unit * alone, waves * waiting) + per_unit * barriers / resident

    whole_waves, rest = divmod(programs, units * resident)
    in_flight = min(ahead / max(program.steps, 1), 1)
    in_memory = whole_waves * _wave_seconds(units * resident, moved / programs, in_flight, target) if programs else 0
    in_memory += _wave_seconds(rest, moved / max(programs, 1), in_flight, target)

    seconds = LAUNCH + platform.load_latency + max(on_unit, in_memory) + _OVERLAP_LOSS * min(on_unit, in_memory)
    if schedule.kind is not Kind.PERSISTENT:
        seconds += platform.load_latency * (waves - 1) / resident  # each new program starts with an empty pipeline
    if schedule.split_k > 1:
        seconds += platform.second_launch + _PARTIAL_SUMS * partial_sum_bytes(work, schedule) / target.bandwidth
    padding = 1 - work.flops / (program.flops * programs) if program.flops * programs else 0
    bound = "memory" if in_memory > on_unit else "compute" if multiplying > fetching else "L2"
    return Cost(seconds, programs, programs / (units * resident), max(padding, 0), bound)


def partial_sum_bytes(work: Work, schedule: Schedule) -> int:
    """What a split of K writes, and reads again."""
    return 2 * schedule.split_k * work.batch * work.m * sum(part.n * part.accumulators for part in work.sections) * 4


def normalising_seconds(work: Work, target: Target) -> float:
    """The time of a first kernel that reads the rows, takes their statistics, and writes the operand."""
    platform, loop = target.arch.platform, work.loops[0]
    moved = work.batch * work.m * loop.k * (loop.lhs.bytes + work.operand_bytes)
    return platform.second_launch + len(work.statistics) * platform.load_latency + moved / target.bandwidth


def _wave_seconds(programs: int, program_bytes: float, in_flight: float, target: Target) -> float:
    """The memory's time for a wave. By Little's law, with too small a share of it `in_flight` the bus isn't full."""
    total = programs * program_bytes
    if not total:
        return 0
    saturation = total * in_flight / math.hypot(total * in_flight, target.bandwidth * target.arch.platform.load_latency)
    return total / min(target.bandwidth * saturation, programs * target.unit_l2_rate)


def _program_work(work: Work, schedule: Schedule, intrinsic: Intrinsic | None, target: Target) -> ProgramWork:
    (m, n, k), program = schedule.tile, ProgramWork()
    rows, all_columns = min(m, cdiv(work.m, work.groups)), max(sum(cdiv(part.n, n) for part in work.sections), 1)
    for loop in work.statistics:
        program.fetched += loop.k * rows * loop.lhs.bytes
        program.arithmetic += loop.k * m * (loop.lhs.arithmetic + 1)
    for part in work.sections:
        weight, columns = cdiv(part.n, n) / all_columns, min(n, part.n)
        program.stored += weight * rows * columns * part.traffic
        if schedule.split_k == 1:
            program.arithmetic += weight * m * n * part.arithmetic
        for loop in part.loops:
            steps = weight * cdiv(loop.k, k * schedule.split_k)
            program.steps += steps
            program.flops += steps * 2 * m * n * k * len(loop.rhs)
            program.fetched += steps * k * rows * _weighted_bytes(loop.lhs, m, k)
            program.arithmetic += steps * k * m * _prologue(loop.lhs, not schedule.swap, schedule, intrinsic)
            for rhs in loop.rhs:
                program.fetched += steps * k * columns * _weighted_bytes(rhs, n, k)
                if schedule.dequantises:
                    program.arithmetic += steps * k * n * instructions_for_each_weight(work, schedule, target)
                else:
                    program.arithmetic += steps * k * n * _prologue(rhs, schedule.swap, schedule, intrinsic)
            if widens_mx(work, intrinsic):
                program.arithmetic += steps * k * (m + n * len(loop.rhs)) * _WIDENING
            if _restages(loop, schedule, intrinsic):
                program.restagings += steps
    return program


def _restages(loop: Loop, schedule: Schedule, intrinsic: Intrinsic | None) -> bool:
    """wgmma and tcgen05 read their right operand from shared memory only."""
    on_the_right = loop.lhs if schedule.swap else loop.rhs[0]
    return on_the_right.computed and intrinsic is not None and not intrinsic.family.in_registers


def _prologue(operand: Operand, on_the_left: bool, schedule: Schedule, intrinsic: Intrinsic | None) -> float:
    """Instructions for each element of an operand, counting every warp that computes it."""
    if not operand.computed:
        return operand.arithmetic
    instructions = operand.arithmetic + _CONVERSION
    if intrinsic is None:
        return instructions
    if not intrinsic.family.in_registers:
        return instructions if on_the_left else 2 * instructions  # it is also stored again
    m, n = schedule.tile[1::-1] if schedule.swap else schedule.tile[:2]
    copies = schedule.warps * intrinsic.m * intrinsic.n / (m * n)  # warps with no sums of their own repeat others
    if intrinsic.family is Family.MMA_SYNC:
        # Each warp converts its own fragments. Triton lays 4 warps out 2 by 2 on 64x64, and 1 by 4 on 16x128.
        down = min(2 ** math.ceil(math.log2(schedule.warps * m / n) / 2), schedule.warps, m / intrinsic.m)
        copies = max(copies, schedule.warps / max(down, 1) if on_the_left else down)
    return instructions * max(copies, 1)


def _weighted_bytes(operand: Operand, side: int, depth: int) -> float:
    """Bytes, weighted by how many load instructions they take, and by the cache lines that they leave half read."""
    row = _LINE if operand.swizzled or side == 1 else operand.bytes * (depth if operand.k_contiguous else side)
    return operand.bytes * max(8 / operand.load_bytes, 1) * (1 + _UNREAD_LINE * (_LINE / min(max(row, 16), _LINE) - 1))


def matrix_rate(work: Work, schedule: Schedule, intrinsic: Intrinsic | None, target: Target) -> float:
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
    if target.arch.has_tma and schedule.kind is not Kind.PERSISTENT:
        rate *= 0.95
    return rate * lane_tile / (lane_tile + _FRAGMENT_READS)
