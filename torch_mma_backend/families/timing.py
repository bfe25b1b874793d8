"""An analytical model of a kernel's time: traffic, waves, occupancy, padding and launches.

Its times only rank, and are not measurements. The constants marked "fitted", here, in `gemm/estimate.py` and in
`targets`, were fitted to half of the published timings that `python -m benchmarks.planner` reads. It reports on the
other half. A unit is an SM or a CU, and a program is one of the grid's, a thread block or a workgroup.
"""

import math
from dataclasses import dataclass

from ..analysis.problem import LAUNCH, Cost, Resources
from ..analysis.work import Work
from ..codegen.config import Config
from ..ir.sizes import cdiv
from ..targets import Intrinsic, Opcode, Target

_STEP = 40e-9  # a round of a K loop, with its barrier
_STORE_RATE = 32  # bytes that a unit writes to L2 in a clock
_SIMDS = 4

# Fitted
_EXPOSED_LATENCY = 0.15  # the share of a load's latency that a round waits for, with one stage in flight
_OVERLAP_LOSS = 0.43  # of the shorter of a unit's and the memory's times, the share that the longer doesn't hide
_LONE_WARP = 0.56  # the share of a SIMD's vector rate that one warp reaches, as each instruction waits for the last
_FRAGMENT_READS = 11  # the accumulators in a lane at which reading fragments takes as long as multiplying them
_RESTAGING = 0.2e-6  # seconds in each round that wgmma waits for a computed operand to be stored to shared memory


@dataclass(slots=True)
class ProgramWork:
    """What one program does. Where sections differ, this is their average."""

    steps: float = 0
    flops: float = 0
    fetched: float = 0  # bytes from L2, weighted by how badly they are laid out
    stored: float = 0  # bytes
    arithmetic: float = 0  # vector instructions, in prologues and the epilogue
    restagings: float = 0  # steps that store a computed operand to shared memory for wgmma
    stalls: float = 0  # loads that no loop fetches ahead


def predict_grid(
    work: Work, program: ProgramWork, programs: int, moved: float, rate: float,
    config: Config, resources: Resources, target: Target,
) -> Cost:  # fmt: skip
    """Predicts the time of so many programs, which together move `moved` bytes of memory and multiply at `rate`.

    That is a launch, a first load's latency, and the longer of the busiest unit's time and the memory's.
    Take 16x4096x4096 in bf16 on an H100, with tiles of 16x32x256, 4 warps and 4 stages.
    There are 128 programs for 132 SMs, so each SM runs at most one, of 16 steps.

        multiplying   4.2 MFLOP at 1.1 TFLOP/s, since 4 sums in a lane mostly read fragments     3.7 us
        fetching      16 x 24 KB from L2, at 127 GB/s                                            3.1 us
        the SM        the longer of those, a tenth of the other, and 16 barriers                 4.7 us
        the memory    33.8 MB at 3.35 TB/s, of which 6.3 MB in flight reach 94%                 10.8 us
        in all        2 to launch + 0.7 of latency + 10.8 + 0.43 x 4.7                          15.5 us
    """
    units = target.units
    platform = target.arch.platform
    per_unit = cdiv(programs, units)  # the programs of the busiest unit
    resident = 1 if config.persistent else max(min(resources.resident, per_unit), 1)
    waves = cdiv(per_unit, resident)
    ahead = max(config.stages - 1, 1)

    simds_used = min(resident * config.warps / _SIMDS, 1)
    vector_share = 1 if resident * config.warps > _SIMDS else _LONE_WARP * simds_used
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
    if not config.persistent:
        seconds += platform.load_latency * (waves - 1) / resident  # each new program starts with an empty pipeline
    padding = 1 - work.flops / (program.flops * programs) if program.flops * programs else 0
    bound = "memory" if in_memory > on_unit else "compute" if multiplying > fetching else "L2"
    return Cost(seconds, programs, programs / (units * resident), max(padding, 0), bound)


def _wave_seconds(programs: int, program_bytes: float, in_flight: float, target: Target) -> float:
    """Returns the memory's time for a wave. By Little's law, the bus isn't full if too little of it is `in_flight`."""
    total = programs * program_bytes
    if not total:
        return 0
    saturation = total * in_flight / math.hypot(total * in_flight, target.bandwidth * target.arch.platform.load_latency)
    return total / min(target.bandwidth * saturation, programs * target.unit_l2_rate)


def matrix_rate(work: Work, config: Config, intrinsic: Intrinsic | None, target: Target) -> float:
    """Returns the FLOP/s that the whole chip reaches in this config's K loop."""
    m, n, _ = config.tile
    lane_tile = m * n / config.warps / target.arch.warp_size
    if intrinsic is None:
        return target.peak(config.accumulator) * lane_tile / (lane_tile + 16)
    rate = target.peak(intrinsic.a)
    if not intrinsic.opcode.in_registers:
        # Both operands come from shared memory for each instruction, so a narrow one waits for them.
        rate *= intrinsic.n / (intrinsic.n + 16) * (intrinsic.m / 128 if intrinsic.opcode is Opcode.TCGEN05 else 1)
        if work.promotes and target.arch.truncates_fp8_sums and config.tile[2] >= 256:
            rate *= 0.9  # it promotes its partial sum at every step, so no wgmma overlaps the next
        return rate * (1 if config.uses_tma else 0.88)
    if any(not other.opcode.in_registers for other in target.arch.reachable(intrinsic.a, intrinsic.b)):
        rate *= 0.6
    if intrinsic.opcode is Opcode.MFMA:
        # 32x32 reads half as many registers as 16x16, but on the chips of several XCDs it is limited by power.
        rate *= {4: 0.25, 32 if target.xcds > 1 else 16: 0.95}.get(intrinsic.m, 1)
    if target.arch.has_tma and not config.uses_tma:
        rate *= 0.95
    return rate * lane_tile / (lane_tile + _FRAGMENT_READS)
