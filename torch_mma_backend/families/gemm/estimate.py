"""The shared memory, the registers and the work that one tile of a GEMM takes."""

import math
from dataclasses import astuple
from functools import cached_property, lru_cache
from itertools import starmap

from ...analysis.problem import Cost, Estimate, Problem, Resources
from ...analysis.work import Loop, Operand, SectionWork, Work
from ...codegen.config import Config, Scheduler
from ...codegen.lowering.schedulers import carried_over
from ...ir import DType, Scaling, guesses
from ...ir.sizes import cdiv, next_power_of_two, typical
from ...targets import Intrinsic, Opcode
from ..timing import ProgramWork, matrix_rate, predict_grid
from ..top_k import MOST_MERGED_KEYS
from .tiles import instruction_for

_BASE_REGISTERS = 24
_GATHER_REGISTERS = 32  # for the indices that a persistent loop carries through its stages, counted in compiled kernels
# Registers for each MX element that a lane widens, counted in compiled kernels. A fragment's nibble takes twice this.
_WIDENED_TILE, _WIDENED_MMA_FRAGMENT, _WIDENED_MFMA_FRAGMENT = 0.7, 0.25, 0.15
_WIDENING = 4  # instructions that scale an MX element and make it a bf16, at the least
_SQUARING = 0.19  # instructions of each warp for an element of `x @ x.T`, counted in compiled loops
_LINE = 128  # bytes
_PROGRAMS_PER_UNIT = 3  # or more in a top-k, so that the last wave is a small part of the time
_SHORTEST_SWEEP = 128  # scores for each place

# Fitted, as `timing.py` describes
_UNREAD_LINE = 0.55  # what the unread part of a cache line costs, as a share of reading it
_CONVERSION = 2  # instructions that widen and repack a computed operand's element, beside its program's own


class GemmEstimate(Estimate):
    """Families with another main loop override the public methods below `predict`."""

    def __init__(self, problem: Problem, work: Work, config: Config) -> None:
        self.problem = problem
        self.work = work
        self.config = config
        self.target = problem.target
        self.sections = (work.rounded_in_registers if config.tf32 and not self.config.uses_tma else work).sections
        self.intrinsic = _intrinsics(problem).get(config.intrinsic)
        if self.intrinsic and self.intrinsic.opcode is Opcode.TCGEN05:  # one name stands for all of its shapes
            self.intrinsic = instruction_for(config, problem.selection, self.target)
        self.reads_shared = self.intrinsic is not None and not self.intrinsic.opcode.in_registers
        # For want of an instruction that takes them, both operands are scaled and widened to bf16 in registers.
        self.widens_mx = work.scaling is Scaling.MX and self.intrinsic is not None and not self.intrinsic.scaled
        self.lanes = config.warps * self.target.arch.warp_size

    @property
    def programs(self) -> int:
        if self.config.scheduler is Scheduler.SWEEP:
            return _count_lines(self.problem, self.config) * count_sweeps(self.problem, self.config)
        return output_tiles(self.work, self.config) * self.config.split_k

    @cached_property
    def resources(self) -> Resources:
        if self.config.split_k == 1:
            return self._resources()
        return _resources_of_a_split(self.problem, self.config.but(split_k=2))

    def _resources(self) -> Resources:
        config = self.config
        shared = max(map(self.shared_bytes, self.sections))
        registers = _BASE_REGISTERS + int(max(map(self.registers, self.sections)))
        found = Resources.of(self.target, config.warps, shared, registers)
        if not (self.intrinsic and self.intrinsic.opcode is Opcode.TCGEN05):
            return found
        rows, columns = config.tile[1::-1] if config.swap else config.tile[:2]
        columns *= max(part.accumulators for part in self.sections) * max(rows // 128, 1)
        if config.persistent:
            columns *= 2  # the next tile's sums begin during this tile's epilogue
        return found._replace(resident=min(found.resident, self.target.arch.tensor_memory_columns // columns))

    def predict(self, resources: Resources) -> Cost:
        program = self._program_work()
        if self.config.scheduler is Scheduler.SWEEP:
            tiles = output_tiles(self.work, self.config) / self.programs
            program = ProgramWork(*(tiles * figure for figure in astuple(program)))
            program.stalls += max(tiles - 1, 0)  # each further tile starts with an empty pipeline
        grid = program, self.programs, self.work.bytes, self.rate()
        return predict_grid(self.work, *grid, self.config, resources, self.target)

    def rate(self) -> float:
        """Returns the FLOP/s that the whole chip reaches in the K loop."""
        return matrix_rate(self.work, self.config, self.intrinsic, self.target)

    def weight_instructions(self, weight: Operand) -> float:
        """Returns the vector instructions that each element of a right operand takes before its dot."""
        return self._prologue(weight, on_the_left=self.config.swap)

    def shared_bytes(self, part: SectionWork) -> int:
        config = self.config
        m, n, k = config.tile
        if self.reads_shared and self.widens_mx:
            codes = sum(elements * operand.bytes for operand, elements in self.tiles(part.loops[0]))
            return int(codes * max(config.stages - 1, 1)) + (m if config.swap else n) * k * DType.BF16.bytes
        # The stage that is being multiplied needs no buffer if its fragments are in registers.
        holds_every_stage = self.reads_shared or self.config.uses_tma or self.target.arch.loads_into_lds
        buffers = config.stages if holds_every_stage else max(config.stages - 1, 1)

        def staged(operand: Operand, elements: int) -> float:
            stored_again = self.is_stored_again(operand) * self.work.operand_bytes
            return elements * (max(operand.bytes, 0.5) * buffers + stored_again)

        total = max(sum(starmap(staged, self.tiles(loop))) for loop in part.loops)
        if self.widens_mx:
            total += sum(elements for _, elements in self.tiles(part.loops[0])) / Scaling.MX.block_size
        if self.config.uses_tma:
            total += m * n // config.subtiles * (part.traffic if config.split_k == 1 else DType.F32.bytes)
        return int(total) + self.target.arch.platform.barrier_bytes

    def is_stored_again(self, operand: Operand) -> bool:
        """Says whether an operand goes to shared memory a second time, as the instruction takes it."""
        is_transposed = self.work.operand_bytes != 2 and not operand.k_contiguous
        return (operand.computed or operand.swizzled or is_transposed) and not self._converts_fragments(operand)

    def registers(self, part: SectionWork) -> float:
        """Returns the registers that a lane needs for a section, in its K loops or in its epilogue."""
        config = self.config
        tile = config.tile[0] * config.tile[1] / self.lanes
        accumulators = part.accumulators * tile * max(config.accumulator.bytes / 4, 0.5)
        in_loop = max(map(self.loop_registers, part.loops)) + tile * self.sums_rounds_apart
        in_loop += self.row_sum_registers
        is_tcgen05 = self.intrinsic is not None and self.intrinsic.opcode is Opcode.TCGEN05
        if not is_tcgen05 or self.work.scaling is Scaling.BLOCK:  # otherwise the sums are in tensor memory
            in_loop += accumulators
        in_epilogue = tile * _epilogue_registers(part) / config.subtiles if config.split_k == 1 else 0
        if config.persistent and (rows := part.loops[0].lhs).gathered:  # the next tile's are loading meanwhile
            in_epilogue += _GATHER_REGISTERS + self._loading(rows, config.tile[0] * config.tile[2])
        return max(in_loop, accumulators + in_epilogue)

    @property
    def row_sum_registers(self) -> float:
        """A statistic that the K loop sums has a register for each element of the rows' tile, or of its own dot."""
        m, _, k = self.config.tile
        return sum(m * (m if is_a_dot else k) for is_a_dot, _ in self._row_sums()) / self.lanes

    def _row_sums(self) -> list[tuple[bool, float]]:
        """Says of each such statistic whether a dot takes it, and the instructions for each element of the rows."""
        config = self.config
        by_dot = [(sums.suits_a_dot and config.squares_by_dot, sums.arithmetic) for sums in self.work.row_sums]
        found = [(is_a_dot, _SQUARING * config.warps if is_a_dot else lanes) for is_a_dot, lanes in by_dot]
        return found if config.split_k == 1 else []

    @property
    def sums_rounds_apart(self) -> bool:
        """Says whether a round of the K loop has a sum of its own, beside the accumulator."""
        return self.work.scaling is Scaling.BLOCK or (self.work.promotes and self.target.arch.truncates_fp8_sums)

    def loop_registers(self, loop: Loop) -> float:
        """Returns the registers that a K loop needs beside its accumulators."""
        m, n, k = self.config.tile
        loading = sum(starmap(self._loading, self.tiles(loop)))
        if self.intrinsic is None:
            return loading + 3 * (m * n / self.lanes) ** 0.5 * min(k, 16) * self.work.operand_bytes / 4
        if self.reads_shared:
            return loading + (_WIDENED_TILE * (m + n) * k / self.lanes if self.widens_mx else 0)
        return loading + self._fragments(loop, self.intrinsic)

    def tiles(self, loop: Loop) -> list[tuple[Operand, int]]:
        """Pairs each operand of a loop with the number of elements in its tile."""
        m, n, k = self.config.tile
        return [(loop.lhs, m * k)] + [(rhs, n * k) for rhs in loop.rhs]

    def _loading(self, operand: Operand, elements: int) -> float:
        """Returns the registers for an operand's addresses, its loads in flight and its prologue."""
        arch = self.target.arch
        lane_elements = elements / self.lanes
        lane_bytes = lane_elements * operand.bytes
        is_described = self.config.uses_tma and not operand.gathered
        total = 0 if is_described else lane_bytes / operand.load_bytes * arch.platform.address_registers
        in_flight = lane_bytes / min(operand.load_bytes, 4)
        if not arch.platform.has_cp_async:
            total += in_flight * max(self.config.stages - 1, 1)
            if not (operand.k_contiguous or arch.loads_into_lds):
                total += in_flight / 2  # it is transposed in registers, on its way to LDS
        elif operand.load_bytes < 4:
            total += in_flight
        if self.intrinsic and self._converts_fragments(operand):
            total += lane_elements * min(self.intrinsic.k / self.config.tile[2], 1)
        elif operand.computed:
            total += lane_elements
        if operand.swizzled and arch.platform.has_cp_async:
            total += lane_elements / 2  # it comes back from shared memory to be reordered
        return total

    def _fragments(self, loop: Loop, intrinsic: Intrinsic) -> float:
        """Returns the registers in which a warp holds its rows of A and its columns of B for a stretch of K."""
        config = self.config
        arch = self.target.arch
        m, n, k = config.tile
        rows = min((m * n / config.warps) ** 0.5, m, n)
        columns = m * n / config.warps / rows
        # LLVM reads twice as far ahead, unless Triton's ping-pong schedule cuts the tile of 8 warps into slices.
        plays_ping_pong = config.warps == 8 and config.kpack == 1 and config.mfma_size
        reads_ahead = not (arch.platform.has_cp_async or arch.loads_into_lds or plays_ping_pong)
        depth = min(k * self.work.operand_bytes, 128 if reads_ahead else 64)
        total = (rows + columns * len(loop.rhs)) * depth / 4 / arch.warp_size
        if intrinsic.layouts:  # lanes may hold copies of each other's elements
            total *= intrinsic.layouts.a.per_lane * arch.warp_size / (intrinsic.m * intrinsic.k * intrinsic.blocks)
        if self.widens_mx:
            widened = _WIDENED_MMA_FRAGMENT if intrinsic.opcode is Opcode.MMA_SYNC else _WIDENED_MFMA_FRAGMENT
            total += widened / max(loop.lhs.bytes, loop.rhs[0].bytes, 0.5) * (rows + columns) * k / arch.warp_size
        return total

    def _converts_fragments(self, operand: Operand) -> bool:
        """Says whether a computed operand waits in shared memory as stored, and is converted a fragment at a time."""
        whole_bytes = operand.computed and operand.bytes >= 1 and operand.load_bytes >= 4 and not operand.swizzled
        return whole_bytes and bool(self.intrinsic) and not self.reads_shared and self.target.arch.platform.has_cp_async

    def _program_work(self) -> ProgramWork:
        config = self.config
        m, n, k = config.tile
        program = ProgramWork()
        rows = min(m, cdiv(self.work.m, self.work.groups))
        all_columns = max(sum(cdiv(part.n, n) for part in self.sections), 1)
        for loop in self.work.statistics:
            program.fetched += loop.k * rows * loop.lhs.bytes
            program.arithmetic += loop.k * m * (loop.lhs.arithmetic + 1)
        for part in self.sections:
            share = cdiv(part.n, n) / all_columns
            columns = min(n, part.n)
            program.stored += share * rows * columns * part.traffic
            if config.split_k == 1:
                program.arithmetic += share * m * n * part.arithmetic
            if config.persistent and self.work.groups > 1 and part.accumulators > 1:
                program.stalls += 2 * share  # with two dots the loop isn't flattened: its rows' indices, then operands
            for loop in part.loops:
                steps = share * cdiv(loop.k, k * config.split_k)
                program.steps += steps
                program.flops += steps * 2 * m * n * k * len(loop.rhs)
                program.fetched += steps * k * rows * _weighted_bytes(loop.lhs, m, k)
                program.arithmetic += steps * k * m * self._prologue(loop.lhs, on_the_left=not config.swap)
                program.arithmetic += steps * k * m * sum(instructions for _, instructions in self._row_sums())
                for rhs in loop.rhs:
                    program.fetched += steps * k * columns * _weighted_bytes(rhs, n, k)
                    program.arithmetic += steps * k * n * self.weight_instructions(rhs)
                if self.widens_mx:
                    program.arithmetic += steps * k * (m + n * len(loop.rhs)) * _WIDENING
                # wgmma and tcgen05 read their right operand from shared memory only.
                if self.reads_shared and (loop.lhs if config.swap else loop.rhs[0]).computed:
                    program.restagings += steps
        return program

    def _prologue(self, operand: Operand, *, on_the_left: bool) -> float:
        """Returns the instructions for each element of an operand, counting every warp that computes it."""
        if not operand.computed:
            return operand.arithmetic
        instructions: float = operand.arithmetic + _CONVERSION
        if (intrinsic := self.intrinsic) is None:
            return instructions
        if operand.packed and self.target.arch.has_packed_bf16:
            instructions = operand.packed / 2
        if self.reads_shared:
            return instructions if on_the_left else 2 * instructions  # it is also stored again
        warps = self.config.warps
        m, n = self.config.tile[1::-1] if self.config.swap else self.config.tile[:2]
        copies = warps * intrinsic.m * intrinsic.n / (m * n)  # warps with no sums of their own repeat others
        if intrinsic.opcode is Opcode.MMA_SYNC:
            # Each warp converts its own fragments. Triton lays 4 warps out 2 by 2 on 64x64, and 1 by 4 on 16x128.
            down = min(2 ** math.ceil(math.log2(warps * m / n) / 2), warps, m / intrinsic.m)
            copies = max(copies, warps / max(down, 1) if on_the_left else down)
        return instructions * max(copies, 1)


@lru_cache(maxsize=16)
def _resources_of_a_split(problem: Problem, config: Config) -> Resources:
    """Caches the resources of a split K kernel, which are the same for any number of splits."""
    estimate = config.estimate(problem)
    assert isinstance(estimate, GemmEstimate)
    return estimate._resources()


def output_tiles(work: Work, config: Config) -> int:
    m, n, _ = config.tile
    rows = min(work.m, work.groups) * cdiv(cdiv(work.m, work.groups), m) if work.groups > 1 else cdiv(work.m, m)
    return work.batch * rows * sum([cdiv(part.n, n) for part in work.sections])


def _count_lines(problem: Problem, config: Config) -> int:
    """Counts a top-k's tiles across the axis that it ranks. Each has sweeps of its own."""
    _, other, _ = carried_over(problem.region)
    return problem.work.batch * cdiv(getattr(problem.work, other), config.tile[other == "n"])


def count_sweeps(problem: Problem, config: Config) -> int:
    """Returns the power of two that fills the chip, unless a top-k's sweeps would be too short or its keys too many."""
    region = problem.region
    top_k, other, lines = carried_over(region)
    expected = typical(lines, problem.sizes.m if other == "m" else 1)
    tiles = typical(region.batch, 1) * cdiv(expected, config.tile[other == "n"])
    scores = typical(getattr(region, top_k.axis), guesses.UNLIMITED)
    most = min(MOST_MERGED_KEYS, scores // _SHORTEST_SWEEP) // top_k.width
    filling = cdiv(_PROGRAMS_PER_UNIT * problem.target.units, tiles)
    return min(next_power_of_two(filling), next_power_of_two(most // 2 + 1))


@lru_cache(maxsize=16)
def _intrinsics(problem: Problem) -> dict[str | None, Intrinsic]:
    """Maps names to the target's instructions. A name that several share stands for the one of the problem's types."""
    every = *problem.selection.intrinsics, *problem.target.arch.intrinsics
    return {intrinsic.name: intrinsic for intrinsic in reversed(every)}


def _epilogue_registers(part: SectionWork) -> float:
    """Returns the registers that each element of a tile needs beside its sum. Loaded tiles arrive all at once."""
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


def _weighted_bytes(operand: Operand, side: int, depth: int) -> float:
    """Weights an operand's bytes by the load instructions they take, and by the cache lines they leave half read."""
    row = _LINE if operand.swizzled or side == 1 else operand.bytes * (depth if operand.k_contiguous else side)
    return operand.bytes * max(8 / operand.load_bytes, 1) * (1 + _UNREAD_LINE * (_LINE / min(max(row, 16), _LINE) - 1))
