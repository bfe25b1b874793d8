"""Estimates of the shared memory and registers that Triton will give a schedule.

They keep the planner away from what won't fit. The machine code has the last word: the runtime moves on
to the next schedule if the first spills.
"""

from dataclasses import dataclass

from ..ir.dtype import DType
from ..ir.plan import Kind, Schedule
from ..ir.region import Scaling
from ..targets import Family, Intrinsic, Target
from .quantised import loop_registers
from .work import Loop, Operand, SectionWork, Work

_BASE_REGISTERS = 24
# Registers for each MX element that a lane widens, counted in compiled kernels. A fragment's nibble takes twice this.
_WIDENED_TILE, _WIDENED_MMA_FRAGMENT, _WIDENED_MFMA_FRAGMENT = 0.7, 0.25, 0.15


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
        arch.shared_per_unit // max(shared_bytes + arch.platform.reserved_shared_bytes, 1) or 1,
    )


def estimate(work: Work, schedule: Schedule, intrinsic: Intrinsic | None, target: Target) -> Resources:
    work = work.under(schedule)
    shared = max(_shared(work, part, schedule, intrinsic, target) for part in work.sections)
    registers = max(_registers(work, part, schedule, intrinsic, target) for part in work.sections)
    resident = resident_programs(target, schedule.warps, shared, registers)
    if intrinsic and intrinsic.family is Family.TCGEN05:
        rows, columns = schedule.tile[1::-1] if schedule.swap else schedule.tile[:2]
        columns *= max(part.accumulators for part in work.sections) * max(rows // 128, 1)
        if schedule.kind is Kind.PERSISTENT:
            columns *= 2  # the next tile's sums begin during this tile's epilogue
        resident = min(resident, target.arch.tensor_memory_columns // columns)
    return Resources(shared, registers, resident)


def _operands(loop: Loop, schedule: Schedule) -> list[tuple[Operand, int]]:
    """Each operand of a loop, with the elements of its tile."""
    m, n, k = schedule.tile
    return [(loop.lhs, m * k), *((rhs, n * k) for rhs in loop.rhs)]


def _converts_fragments(operand: Operand, intrinsic: Intrinsic, target: Target) -> bool:
    """Whether a computed operand waits in shared memory as it was stored, and is converted a fragment at a time."""
    whole_bytes = operand.bytes >= 1 and operand.load_bytes >= 4 and not operand.swizzled
    return operand.computed and whole_bytes and intrinsic.family.in_registers and target.arch.platform.has_cp_async


def widens_mx(work: Work, intrinsic: Intrinsic | None) -> bool:
    """Whether both operands are scaled and widened to bf16 in registers, for want of an instruction that takes them."""
    return work.scaling is Scaling.MX and intrinsic is not None and not intrinsic.scaled


def _shared(work: Work, part: SectionWork, schedule: Schedule, intrinsic: Intrinsic | None, target: Target) -> int:
    if schedule.kind is Kind.GEMV:
        return 1024
    # The stage that is being multiplied needs no buffer if its fragments are in registers.
    reads_shared = intrinsic is not None and not intrinsic.family.in_registers
    if reads_shared and widens_mx(work, intrinsic):
        m, n, k = schedule.tile
        codes = sum(elements * operand.bytes for operand, elements in _operands(part.loops[0], schedule))
        return int(codes * max(schedule.stages - 1, 1)) + (m if schedule.swap else n) * k * DType.BF16.bytes
    if reads_shared or schedule.kind is Kind.PERSISTENT or target.arch.loads_into_lds:
        buffers = schedule.stages
    else:
        buffers = max(schedule.stages - 1, 1)

    def staged(operand: Operand, elements: int) -> float:
        size = elements * max(operand.bytes, 0.5) * buffers
        if schedule.dequantises or (intrinsic and _converts_fragments(operand, intrinsic, target)):
            return size
        if operand.computed or operand.swizzled or (work.operand_bytes != 2 and not operand.k_contiguous):
            size += elements * work.operand_bytes  # it is stored again, as the instruction takes it
        return size

    total = max(sum(staged(*each) for each in _operands(loop, schedule)) for loop in part.loops)
    if widens_mx(work, intrinsic):
        total += sum(elements for _, elements in _operands(part.loops[0], schedule)) / Scaling.MX.block_size
    if schedule.kind is Kind.PERSISTENT:
        total += schedule.tile[0] * schedule.tile[1] // schedule.subtiles * part.traffic
    return int(total) + target.arch.platform.barrier_bytes


def _registers(work: Work, part: SectionWork, schedule: Schedule, intrinsic: Intrinsic | None, target: Target) -> int:
    m, n, k = schedule.tile
    lanes = schedule.warps * target.arch.warp_size
    words = max(schedule.accumulator.bytes / 4, 0.5)
    tile = m * n * (k if schedule.kind is Kind.GEMV else 1) / lanes
    accumulators = part.accumulators * tile * words
    in_loop = max(_loading(work, loop, schedule, intrinsic, target) for loop in part.loops)
    if work.scaling is Scaling.BLOCK or (work.promotes and target.arch.truncates_fp8_sums):
        in_loop += tile  # a step's own sum
    if intrinsic is None or intrinsic.family is not Family.TCGEN05:  # whose sums are in tensor memory
        in_loop += accumulators
    in_epilogue = accumulators
    if schedule.split_k == 1 and schedule.kind is not Kind.GEMV:
        in_epilogue += tile * _epilogue_registers(part) / schedule.subtiles
    return int(_BASE_REGISTERS + max(in_loop, in_epilogue))


def _epilogue_registers(part: SectionWork) -> float:
    """For each element of the tile, beside its sum. Loaded tiles arrive all at once."""
    registers = 0.25 + (part.traffic - part.stored_bytes) / 4
    if part.tiles > 2:
        registers += 0.25
    if part.load_bytes < 8:
        registers += 1.5  # elements that are stored one by one each need an address
    if part.reductions > 1:
        registers += 0.5  # the tile outlives its first reduction
    if part.arithmetic > 16:
        registers += 0.25
    return registers


def _loading(work: Work, loop: Loop, schedule: Schedule, intrinsic: Intrinsic | None, target: Target) -> float:
    """The registers that a K loop needs beside its accumulators."""
    if schedule.dequantises:
        return len(loop.rhs) * loop_registers(work, schedule, target)
    m, n, k = schedule.tile
    arch, platform, total = target.arch, target.arch.platform, 0.0
    lanes = schedule.warps * arch.warp_size
    for operand, elements in _operands(loop, schedule):
        lane_bytes = elements * operand.bytes / lanes
        if schedule.kind is not Kind.PERSISTENT:
            total += lane_bytes / operand.load_bytes * platform.address_registers
        in_flight = lane_bytes / min(operand.load_bytes, 4)
        if not platform.has_cp_async:
            total += in_flight * max(schedule.stages - 1, 1)
            if not (operand.k_contiguous or arch.loads_into_lds) and schedule.kind is not Kind.GEMV:
                total += in_flight / 2  # it is transposed in registers, on its way to LDS
        elif operand.load_bytes < 4 or schedule.kind is Kind.GEMV:
            total += in_flight
        if intrinsic and _converts_fragments(operand, intrinsic, target):
            total += elements / lanes * min(intrinsic.k / k, 1)
        elif operand.computed:
            total += elements / lanes
        if operand.swizzled and platform.has_cp_async:
            total += elements / lanes / 2  # it comes back from shared memory to be reordered
    if schedule.kind is Kind.GEMV or (intrinsic and not intrinsic.family.in_registers):
        return total + (_WIDENED_TILE * (m + n) * k / lanes if widens_mx(work, intrinsic) else 0)
    if intrinsic is None:
        return total + 3 * (m * n / lanes) ** 0.5 * min(k, 16) * work.operand_bytes / 4
    # Fragments: each warp holds its rows of A and its columns of B for a stretch of K.
    side = (m * n / schedule.warps) ** 0.5
    rows = min(side, m, n)
    columns = m * n / schedule.warps / rows
    if widens_mx(work, intrinsic):
        each = _WIDENED_MMA_FRAGMENT if intrinsic.family is Family.MMA_SYNC else _WIDENED_MFMA_FRAGMENT
        total += each / max(loop.lhs.bytes, loop.rhs[0].bytes, 0.5) * (rows + columns) * k / arch.warp_size
    # LLVM reads twice as far ahead, unless Triton's ping-pong schedule cuts the tile of 8 warps into slices.
    reads_ahead = not (
        platform.has_cp_async
        or arch.loads_into_lds
        or (schedule.warps == 8 and schedule.kpack == 1 and schedule.mfma_size)
    )
    depth = min(k * work.operand_bytes, 128 if reads_ahead else 64)
    copies = (
        intrinsic.layouts.a.per_lane * arch.warp_size / (intrinsic.m * intrinsic.k * intrinsic.blocks)
        if intrinsic.layouts
        else 1
    )
    return total + (rows + columns * len(loop.rhs)) * depth / 4 / arch.warp_size * copies
