"""The resources and the time of a back-to-back GEMM.

No timing of one has been fitted. The resources were compared with machine code, which has the last word.
"""

import itertools
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

from ...analysis.problem import Cost, Estimate, Problem, Resources
from ...analysis.work import Operand, SectionWork, Work
from ...codegen.config import Config
from ...ir import Program
from ...ir.chains import loaded, stored
from ...ir.sizes import cdiv
from ...targets import Intrinsic, Opcode, emitted
from ..timing import ProgramWork, matrix_rate, predict_grid
from .layout import MAX_HELD, Walk, pieces, walks

_BASE_REGISTERS = 32
_FRAGMENT_REGISTERS = 48  # the most that a warp holds of a weight, where instructions read it from registers


@dataclass(frozen=True)
class DotWork:
    """One `tl.dot` of the kernel's source, over all of the tile's rows."""

    section: int
    columns: int
    depth: int
    rounds: int  # of the loops around it
    in_loop: bool
    weight: Operand


@lru_cache(maxsize=16)
def _chain_work(problem: Problem) -> Work:
    """Returns the problem's work, in which an intermediate costs no traffic unless it is stored for someone else."""
    chain = problem.region
    work = problem.work
    passed = chain.passed_on
    parts, seen = [], set[Program]()
    for section, part in zip(chain.sections, work.sections, strict=True):
        loops = []
        for (first, *_), loop in zip(section.loops(), part.loops, strict=True):
            is_held = passed & set(loaded(first.lhs)) or (first.lhs in seen and loop.k <= MAX_HELD)
            loops.append(replace(loop, lhs=replace(loop.lhs, bytes=0)) if is_held else loop)
            seen.add(first.lhs)
        unwritten = sum(chain.buffer(name).dtype.bytes for name in stored(section) if name in chain.on_chip)
        unread = sum(chain.buffer(name).dtype.bytes for name in loaded(section.epilogue) if name in passed)
        traffic, written = part.traffic - unwritten - unread, part.stored_bytes - unwritten
        parts.append(replace(part, loops=tuple(loops), traffic=traffic, stored_bytes=written))
    return replace(work, sections=tuple(parts))


class BackToBackEstimate(Estimate):
    def __init__(self, problem: Problem, config: Config) -> None:
        self.problem = problem
        self.work = _chain_work(problem)
        self.config = config
        self.chain = problem.region
        self.target = problem.target

    def _sides(self, width: int) -> list[int]:
        return [piece.size for piece in pieces(width, self.chain, self.target)]

    def _columns(self, i: int) -> tuple[list[int], int]:
        """Returns the widths that a section computes at once, and how many times it does so."""
        n, n_chunk = self.work.sections[i].n, self.config.tile[1]
        return (self._sides(n), 1) if walks(self.chain)[i] is Walk.HELD else ([n_chunk], cdiv(n, n_chunk))

    @cached_property
    def dots(self) -> list[DotWork]:
        found: list[DotWork] = []
        _, n_chunk, depth = self.config.tile
        every = walks(self.chain)
        for i, (section, part) in enumerate(zip(self.chain.sections, self.work.sections, strict=True)):
            columns, n_chunks = self._columns(i)
            in_chunks = set(stored(self.chain.sections[i - 1])) if i and every[i - 1] is Walk.CHUNKS else set()
            for (first, *_), loop in zip(section.loops(), part.loops, strict=True):
                step = n_chunk if in_chunks & set(loaded(first.lhs)) else depth if loop.k > MAX_HELD else 0
                depths, steps = ([step], cdiv(loop.k, step)) if step else (self._sides(loop.k), 1)
                in_loop = bool(step) or every[i] is not Walk.HELD
                sides = itertools.product(columns, depths, loop.rhs)
                found += (DotWork(i, n, k, n_chunks * steps, in_loop, rhs) for n, k, rhs in sides)
        return found

    def _intrinsic(self, dot: DotWork) -> Intrinsic | None:
        selection, config = self.problem.selection, self.config
        types = (selection.lhs, selection.rhs, selection.accumulator)
        tile = (config.tile[0], dot.columns, dot.depth)
        return emitted(self.target, *types, tile, config.warps, config.mfma_size)

    @cached_property
    def intrinsic(self) -> Intrinsic | None:
        """This is the commonest instruction in the assembly, or None if any dot would be plain multiply-adds."""
        counts = Counter[Intrinsic]()
        for dot in self.dots:
            if (intrinsic := self._intrinsic(dot)) is None:
                return None
            counts[intrinsic] += dot.columns * dot.depth // (intrinsic.n * intrinsic.k)
        return counts.most_common(1)[0][0]

    @property
    def is_miscompiled(self) -> bool:
        """Triton miscompiles two dots into one accumulator in tensor memory, if they share a loop."""
        if not any(found and found.opcode is Opcode.TCGEN05 for found in map(self._intrinsic, self.dots)):
            return False
        looped = Counter(dot.section for dot in self.dots if dot.in_loop)
        return any(count > self.work.sections[i].accumulators for i, count in looped.items())

    @cached_property
    def resources(self) -> Resources:
        every = range(len(self.work.sections))
        shared, registers = max(map(self._shared, every)), int(max(map(self._registers, every)))
        found = Resources.of(self.target, self.config.warps, shared, registers)
        if not (self.intrinsic and self.intrinsic.opcode is Opcode.TCGEN05):
            return found
        # The left operand is in tensor memory too.
        columns = max(2 * self._sums(i) for i in every) * max(self.config.tile[0] // 128, 1)
        return found._replace(resident=min(found.resident, self.target.arch.tensor_memory_columns // columns))

    def _together(self, i: int) -> list[int]:
        """Returns the sections whose work is interleaved with this one's."""
        return [i, i + 1] if walks(self.chain)[i] is Walk.CHUNKS else [i]

    def _sums(self, i: int) -> int:
        """Counts the columns of sums that are live during a section."""
        return sum(sum(self._columns(j)[0]) * self.work.sections[j].accumulators for j in self._together(i))

    def _held(self, i: int) -> tuple[int, int]:
        """Counts the live columns during a section: those of intermediates, and those of operands from memory."""
        sections, passed = self.chain.sections, self.chain.passed_on
        wanted = set(loaded(*(program for section in sections[i:] for program in section.programs)))
        made = [j for j in range(i) if wanted & set(stored(sections[j]))]
        before, after = ({(p.lhs, p.k) for s in some for p in s.products} for some in (sections[: i + 1], sections[i:]))
        operands = [k for lhs, k in before & after if k <= MAX_HELD and not passed & set(loaded(lhs))]
        return sum(sum(self._columns(j)[0]) for j in made), sum(sum(self._sides(k)) for k in operands)

    def _shared(self, i: int) -> int:
        rows, _, depth = self.config.tile
        arch = self.target.arch
        size = self.work.operand_bytes
        reads_shared = self.intrinsic is not None and not self.intrinsic.opcode.in_registers
        buffers = self.config.stages if reads_shared or arch.loads_into_lds else max(self.config.stages - 1, 1)
        dots = [dot for dot in self.dots if dot.section in self._together(i)]
        looped = sum(dot.columns * dot.depth for dot in dots if dot.in_loop)
        looped += rows * depth * any(loop.k > MAX_HELD and loop.lhs.bytes for loop in self.work.sections[i].loops)
        straight = [dot.columns * dot.depth for dot in dots if not dot.in_loop] or [0]
        weights = max(looped * buffers, sum(straight) if reads_shared else max(straight))
        operands = rows * self._held(i)[1]
        return (weights + operands if reads_shared else max(weights, operands)) * size + arch.platform.barrier_bytes

    def _registers(self, i: int) -> float:
        config, arch, size = self.config, self.target.arch, self.work.operand_bytes
        lanes, part = config.warps * arch.warp_size, self.work.sections[i]
        in_registers = self.intrinsic is None or self.intrinsic.opcode.in_registers
        per_column = config.tile[0] / lanes
        made, operands = self._held(i)
        held = per_column * (made + (operands if in_registers else 0)) * size / 4
        loading = 0.0
        for dot in (dot for dot in self.dots if dot.section in self._together(i)):
            lane_bytes = dot.columns * dot.depth * dot.weight.bytes / lanes
            loading += lane_bytes / min(dot.weight.load_bytes, 4) * (0.5 if dot.in_loop else 1)
        if in_registers:
            loading += min(max(self._columns(i)[0]) * size * 16 / arch.warp_size, _FRAGMENT_REGISTERS)
        epilogue = per_column * max(self._columns(i)[0]) * _epilogue_registers(part)
        return _BASE_REGISTERS + per_column * self._sums(i) + held + max(loading, epilogue)

    def predict(self, resources: Resources) -> Cost:
        work = self.work
        config = self.config
        rows, _, depth = self.config.tile
        program, multiplying = ProgramWork(), 0.0
        for dot in self.dots:
            elements, alone = dot.rounds * dot.columns * dot.depth, (rows, dot.columns, dot.depth)
            rate = matrix_rate(work, config.but(tile=alone), self._intrinsic(dot), self.target)
            program.flops += 2 * rows * elements
            multiplying += 2 * rows * elements / rate
            program.fetched += elements * dot.weight.bytes * max(8 / dot.weight.load_bytes, 1)
            program.arithmetic += elements * dot.weight.arithmetic
        for i, part in enumerate(work.sections):
            columns, n_chunks = self._columns(i)
            program.arithmetic += rows * sum(columns) * n_chunks * part.arithmetic
            program.stored += min(rows, work.m) * part.n * part.traffic
            for loop in part.loops:
                passes = n_chunks if loop.k > MAX_HELD else 1
                fetched = passes * min(rows, work.m) * loop.k * loop.lhs.bytes
                program.fetched += fetched * max(8 / loop.lhs.load_bytes, 1)
                program.arithmetic += passes * rows * loop.k * loop.lhs.arithmetic
                program.steps += n_chunks * (cdiv(loop.k, depth) if loop.k > MAX_HELD and loop.lhs.bytes else 1)
            program.stalls += 1  # for its first weights
        weights = sum(part.n * loop.k * rhs.bytes for part in work.sections for loop in part.loops for rhs in loop.rhs)
        moved = work.batch * (work.m * work.row_bytes + weights)
        programs, rate = work.batch * cdiv(work.m, rows), program.flops / multiplying
        return predict_grid(work, program, programs, moved, rate, config, resources, self.target)


def _epilogue_registers(part: SectionWork) -> float:
    """Returns the registers that each element of a piece needs beside its sum."""
    return 0.25 + part.traffic / 4 + (0.5 if part.arithmetic > 16 else 0)
