"""Estimates of the shared memory and registers that Triton will give a schedule.

They keep the planner away from what won't fit. The machine code has the last word: the runtime moves on
to the next schedule if the first spills.
"""

from dataclasses import dataclass

from ..ir.plan import Kind, Schedule
from ..ir.region import Scaling
from ..targets import Family, Intrinsic, Target
from .work import Loop, Operand, SectionWork, Work

_BASE_REGISTERS = 24
_BARRIERS = 128


@dataclass(frozen=True)
class Resources:
    shared_bytes: int
    registers: int
    resident: int  # programs on one SM or CU; 0 if the schedule does not fit


def resident_programs(target: Target, warps: int, shared_bytes: int, registers: int) -> int:
    arch = target.arch
    if shared_bytes > arch.shared_bytes or registers > arch.registers_per_lane:
        return 0
    by_registers = arch.registers_per_unit // (max(registers, 1) * warps * arch.warp_size)
    return min(
        by_registers,
        arch.max_warps_per_unit // warps,
        arch.shared_per_unit // (shared_bytes + 1 + 1023 * (arch.vendor == "nvidia")) or 1,
    )


def estimate(work: Work, schedule: Schedule, intrinsic: Intrinsic | None, target: Target) -> Resources:
    shared = max(_shared(work, part, schedule, intrinsic, target) for part in work.sections)
    registers = max(_registers(work, part, schedule, intrinsic, target) for part in work.sections)
    resident = resident_programs(target, schedule.warps, shared, registers)
    if intrinsic and intrinsic.family is Family.TCGEN05:
        columns = max(part.accumulators for part in work.sections) * schedule.tile[0 if schedule.swap else 1]
        columns *= max(schedule.tile[1 if schedule.swap else 0] // 128, 1) * (1 + (schedule.kind is Kind.PERSISTENT))
        resident = min(resident, target.arch.tensor_memory_columns // columns)
    return Resources(shared, registers, resident)


def _operands(loop: Loop, schedule: Schedule) -> list[tuple[Operand, int]]:
    """Each operand of a loop, with the elements of its tile."""
    m, n, k = schedule.tile
    return [(loop.lhs, m * k), *((rhs, n * k) for rhs in loop.rhs)]


def _shared(work: Work, part: SectionWork, schedule: Schedule, intrinsic: Intrinsic | None, target: Target) -> int:
    if schedule.kind is Kind.GEMV:
        return 1024
    reads_shared = intrinsic is not None and not intrinsic.family.in_registers
    buffers = max(schedule.stages - (not reads_shared and schedule.kind is not Kind.PERSISTENT), 1)
    if target.arch.loads_into_lds:
        buffers = schedule.stages  # one more buffer ahead

    def staged(operand: Operand, elements: int) -> float:
        converted = operand.computed or operand.swizzled or (work.operand_bytes != 2 and not operand.k_contiguous)
        return elements * (max(operand.bytes, 0.5) * buffers + work.operand_bytes * converted)

    loops = max(sum(staged(*each) for each in _operands(loop, schedule)) for loop in part.loops)
    if schedule.kind is Kind.PERSISTENT:
        return int(loops + schedule.tile[0] * schedule.tile[1] // schedule.subtiles * part.traffic) + _BARRIERS
    return int(loops) + _BARRIERS * (target.arch.vendor == "nvidia")


def _registers(work: Work, part: SectionWork, schedule: Schedule, intrinsic: Intrinsic | None, target: Target) -> int:
    m, n, k = schedule.tile
    lanes = schedule.warps * target.arch.warp_size
    words = max(schedule.accumulator.bytes / 4, 0.5)
    tile = m * n * (k if schedule.kind is Kind.GEMV else 1) / lanes
    accumulators = part.accumulators * tile * words
    in_loop = max(_loading(work, loop, schedule, intrinsic, target) for loop in part.loops)
    if work.scaling is Scaling.BLOCK or (work.promotes and target.arch.truncates_fp8_sums):
        in_loop += tile  # a step's own sum
    in_tensor_memory = intrinsic is not None and intrinsic.family is Family.TCGEN05
    if schedule.split_k > 1 or schedule.kind is Kind.GEMV:
        after = 0.0
    else:
        # Loaded tiles arrive all at once, and elements stored one by one each need an address.
        loaded = (part.traffic - part.stored_bytes) / 4
        after = tile * (
            0.25 + loaded + 0.25 * (part.tiles > 2) + 1.5 * (part.load_bytes < 8) + 0.25 * (part.arithmetic > 16)
        )
        after /= schedule.subtiles
    return int(_BASE_REGISTERS + max(in_loop + accumulators * (not in_tensor_memory), accumulators + after))


def _loading(work: Work, loop: Loop, schedule: Schedule, intrinsic: Intrinsic | None, target: Target) -> float:
    """The registers that a K loop needs beside its accumulators."""
    m, n, k = schedule.tile
    arch, total = target.arch, 0.0
    lanes = schedule.warps * arch.warp_size
    for operand, elements in _operands(loop, schedule):
        lane_bytes = elements * operand.bytes / lanes
        if schedule.kind is not Kind.PERSISTENT:
            total += lane_bytes / operand.load_bytes * (2 if arch.vendor == "nvidia" else 1.5)
        # Only NVIDIA copies from global to shared memory without registers, and only 4 bytes or more.
        if arch.vendor == "amd" or operand.load_bytes < 4 or schedule.kind is Kind.GEMV:
            total += (
                lane_bytes / min(operand.load_bytes, 4) * max(schedule.stages - 1 if arch.vendor == "amd" else 1, 1)
            )
        total += elements / lanes * (operand.computed + 0.5 * operand.swizzled * (arch.vendor == "nvidia"))
    if schedule.kind is Kind.GEMV or (intrinsic and not intrinsic.family.in_registers):
        return total
    if intrinsic is None:
        return total + 3 * (m * n / lanes) ** 0.5 * min(k, 16) * work.operand_bytes / 4
    # Fragments: each warp holds its rows of A and its columns of B for a stretch of K.
    side = (m * n / schedule.warps) ** 0.5
    rows = min(side, m, n)
    columns = m * n / schedule.warps / rows
    depth = min(k * work.operand_bytes, 128 if arch.vendor == "amd" and not arch.loads_into_lds else 64)
    copies = (
        intrinsic.layouts.a.per_lane * arch.warp_size / (intrinsic.m * intrinsic.k * intrinsic.blocks)
        if intrinsic.layouts
        else 1
    )
    return total + (rows + columns * len(loop.rhs)) * depth / 4 / arch.warp_size * copies
