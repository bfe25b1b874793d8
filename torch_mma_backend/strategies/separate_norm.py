"""A separate norm: a first kernel normalises the rows once, where a fused prologue would do so in every tile."""

from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache

from ..analysis.problem import Problem
from ..codegen.steps import Allocate, KernelStep, Step, StepRole
from ..errors import Cause, Refusal
from ..families.pointwise import Pointwise, Streaming
from ..ir import Buffer, Builder, DType, Memory, Op, Region, Section, Size, Store
from ..ir.program import map_memory
from .fission import reads_statistics, whole, with_sections
from .schedule import Schedule, Search


class SeparateNorm(Schedule):
    """Its one part is any schedule for the region without its norm."""

    strategy = "separate norm"
    trait = "after a kernel that normalises the rows"

    @classmethod
    def refusal(cls, problem: Problem) -> Refusal | None:
        if problem.region.is_chain or not any(reads_statistics(product.lhs) for product in problem.region.products):
            return Refusal(Cause.STRUCTURE, "no operand is normalised, or the region has several layers")
        return None

    @classmethod
    def offers(cls, problem: Problem, search: Search) -> Iterable[Schedule]:
        return (cls(parts=(rest,)) for rest in search.schedules(_without_norm(problem)))

    def steps(self, problem: Problem) -> Iterable[Step]:
        yield from _normalising(problem, any(config.dependent_launch for config in self.configs))
        yield from self.parts[0].steps(_without_norm(problem))

    def is_valid(self, problem: Problem) -> bool:
        is_whole = len(self.parts) == 1 and not self.kernel
        return is_whole and not self.refusal(problem) and self.parts[0].is_valid(_without_norm(problem))


@lru_cache(maxsize=16)
def _without_norm(problem: Problem) -> Problem:
    return problem.on(_split(problem.region)[1])


@lru_cache(maxsize=16)
def _normalising(problem: Problem, dependent_launch: bool) -> tuple[Step, ...]:
    norm, _ = _split(problem.region)
    work = problem.work
    loop = work.loops[0]
    moved = work.batch * work.m * loop.k * (loop.lhs.bytes + work.operand_bytes)
    config = Pointwise.of_whole_rows(norm, problem.sizes.m, dependent_launch)
    estimate = Streaming(problem.target, moved, waits=len(work.statistics))
    return *map(Allocate, norm.outputs), KernelStep(StepRole.NORMALISE, norm, config, "_rows", estimate)


@lru_cache(maxsize=256)
def _split(region: Region) -> tuple[Region, Region]:
    """The region that normalises the rows, and the one that multiplies them.

    The first's outputs are workspaces: each such operand, and each statistic that an epilogue reads.
    """
    operands = {product.lhs: product.k for product in region.products if reads_statistics(product.lhs)}
    wanted = dict.fromkeys(op for section in region.sections for op in section.epilogue if op.kind == "statistic")
    buffers: list[Buffer] = []

    def workspace(name: str, dtype: DType, **extents: Size) -> Op:
        buffers.append(Buffer.dense(name, dtype, *extents.values()))
        return Op("load", dtype, memory=whole(buffers[-1], extents))

    rows = {"b": region.batch, "m": region.m}
    loads = {lhs: workspace(f"rows{i}", lhs[-1].dtype, **rows, k=k) for i, (lhs, k) in enumerate(operands.items())}
    numbers = {op: workspace(f"statistic{op.index}", op.dtype, **rows) for op in wanted}
    writing = []
    for i, (lhs, k) in enumerate(operands.items()):
        builder = Builder()
        results = [(lhs, loads[lhs]), *(((op,), numbers[op]) for op in numbers if i == 0)]
        values = [builder.splice(map_memory(program, _along_n))[-1] for program, _ in results]
        memories = [_along_n(load.memory) for _, load in results if load.memory]
        writing.append(Section(k, (), tuple(builder.ops), tuple(map(Store, values, memories))))
    reading = (
        replace(
            section,
            products=tuple(replace(p, lhs=(loads[p.lhs],)) if p.lhs in loads else p for p in section.products),
            epilogue=tuple(numbers.get(op, op) for op in section.epilogue),
        )
        for section in region.sections
    )
    first = with_sections(region, writing, outputs=tuple(buffers))
    return first, with_sections(region, reading, inputs=(*region.inputs, *buffers))


def _along_n(memory: Memory) -> Memory:
    return memory.renamed({"m": "m", "k": "n"})
