"""Split K: several programs share each tile's K, and a second kernel adds their sums up and runs the epilogue once."""

from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache

from ..analysis.problem import Problem
from ..analysis.work import Work
from ..codegen.config import Context, Scheduler
from ..codegen.lowering.tile import count_statistic_rounds
from ..codegen.steps import Allocate, KernelStep, Step, StepRole
from ..errors import Cause, Refusal
from ..families import configs_for
from ..families.gemm import Gemm
from ..families.gemm.estimate import output_tiles
from ..families.pointwise import Pointwise, Streaming
from ..ir import Buffer, Combine, Memory, Op, Reduction, Region, Store
from ..ir.sizes import cdiv, is_static, normal
from .fission import StandIn, epilogue_alone, whole, with_sections
from .schedule import Schedule, Search

SPLITS = (2, 4, 8, 16, 32)
_LEAST_ROUNDS = 4  # of the K loop, in each split
_SHORT_K = 1024
_SUMMED_ELEMENTS = 512  # in a tile of the second kernel
# Fitted: partial sums take so many times as long as a stream of the same bytes, as short writes and a strided sum.
_PARTIAL_SUMS = 2.6


class SplitK(Schedule):
    strategy = "split K"

    @classmethod
    def refusal(cls, problem: Problem) -> Refusal | None:
        region = problem.region
        if region.groups or region.carried or region.is_chain:
            return Refusal(Cause.STRUCTURE, "it has groups, a reduction that spans tiles, or several layers")
        if any(store.memory.tiles for section in region.sections for store in section.stores):
            return Refusal(Cause.LAYOUT, "its result is packed")
        if not is_static(region.k) and problem.work.k <= _SHORT_K:
            return Refusal(Cause.COST, "K may be short, and then a second launch only costs")
        return None

    @classmethod
    def offers(cls, problem: Problem, search: Search) -> Iterable[Schedule]:
        """Splits each kernel that leaves units idle, up to four programs for each unit."""
        units = problem.target.units
        for config in configs_for(problem):
            if not isinstance(config, Gemm):
                continue
            if (programs := output_tiles(config.work(problem), config)) < units:
                most = min(4 * units // max(programs, 1), cdiv(problem.work.k, config.tile[2]) // _LEAST_ROUNDS)
                yield from [cls(config.but(split_k=count)) for count in SPLITS if count <= most]

    def steps(self, problem: Problem) -> Iterable[Step]:
        products, allocate, summing = _shared_steps(problem, self.config.split_k, self.config.dependent_launch)
        multiplying = KernelStep(StepRole.MULTIPLY, products, self.config, estimate=self.config.estimate(problem))
        return allocate, multiplying, summing

    def is_valid(self, problem: Problem) -> bool:
        config = self.kernel
        if not (config and config.split_k in SPLITS and config.scheduler is not Scheduler.SWEEP):
            return False
        return not self.refusal(problem) and config.but(split_k=1).is_valid(problem)


def partial_sum_bytes(work: Work, splits: int) -> int:
    """What a split of K writes, and reads again."""
    return 2 * splits * work.batch * work.m * sum(part.n * part.accumulators for part in work.sections) * 4


@lru_cache(maxsize=64)
def _shared_steps(problem: Problem, splits: int, dependent_launch: bool) -> tuple[Region, Allocate, KernelStep]:
    """The first kernel's region, and the steps that are the same whatever its tile."""
    products, rest, workspace = _split(problem.region, splits)
    config = Pointwise.of_elements(_SUMMED_ELEMENTS, rest, problem.sizes.m, dependent_launch)
    moved = _PARTIAL_SUMS * partial_sum_bytes(problem.work, splits)
    # No split sees a whole row, so the second kernel takes the statistics that the K loop would have summed.
    rounds = count_statistic_rounds(problem.work.k, Context(rest, config, problem.target))
    estimate = Streaming(problem.target, moved, waits=rounds * len(problem.work.row_sums))
    return products, Allocate(workspace), KernelStep(StepRole.SUM, rest, config, "_sum", estimate)


@lru_cache(maxsize=256)
def _split(region: Region, splits: int) -> tuple[Region, Region, Buffer]:
    """The region that writes partial sums, the one that adds them up, and their workspace."""
    dtype = next(op.dtype for op in region.ops() if op.kind == "product")
    columns = {}
    width = 0
    for i, section in enumerate(region.sections):
        for accumulator in sorted({product.accumulator for product in section.products}):
            columns[i, accumulator] = width
            width = normal(width + (section.n + -section.n % 4 if is_static(section.n) else section.n))
    workspace = Buffer.dense("partials", dtype, splits, region.batch, region.m, width)

    def memory(i: int, accumulator: int) -> Memory:
        extents = {"s": splits, "b": region.batch, "m": region.m, "n": region.sections[i].n}
        return whole(workspace, extents, columns[i, accumulator])

    def summing(partials: Memory) -> StandIn:
        total = Op("partials", dtype, memory=partials, reduction=Reduction(Combine.SUM, "s", splits))
        return lambda builder: builder.add(total)

    writing = []
    reading = []
    for i, section in enumerate(region.sections):
        own = [accumulator for j, accumulator in columns if j == i]
        sums = tuple(Op("product", dtype, index=accumulator) for accumulator in own)
        stores = tuple(Store(value, memory(i, accumulator)) for value, accumulator in enumerate(own))
        writing.append(replace(section, epilogue=sums, stores=stores))
        stand_ins = {value: summing(memory(i, index)) for index, value in section.accumulator_values.items()}
        reading.append(epilogue_alone(section, stand_ins))
    first = with_sections(region, writing, outputs=(workspace,))
    return first, with_sections(region, reading, inputs=(*region.inputs, workspace)), workspace
