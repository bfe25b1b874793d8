"""Top-k, as two kernels.

The best of each tile would be too many to write: 32 values and positions of 128 are as large as the scores. So in the
first kernel a program *sweeps* many tiles along the ranked axis, with its rows' best so far in registers. The second
kernel merges what the sweeps found. For the best 32 of a million scores in each of 1,024 rows, an H100 runs 64 sweeps
for every 128 rows, and they write 16 MB.
"""

from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache

from ..analysis.problem import Problem
from ..codegen.config import Scheduler
from ..codegen.lowering.schedulers import carried_over
from ..codegen.steps import Allocate, KernelStep, Step, StepRole
from ..errors import Cause, Refusal
from ..families import configs_for
from ..families.gemm.estimate import count_sweeps
from ..families.pointwise import Streaming
from ..families.top_k import TopKMerge
from ..ir import Buffer, Builder, DType, Op, Region, Section, Store
from .fission import whole
from .schedule import Schedule, Search

MOST_RANKS = 32
LEAST_SCORES = 32  # for each place that a row keeps; with fewer, the places are most of the work and of the bytes


class TopK(Schedule):
    strategy = "top-k"

    @classmethod
    def refusal(cls, problem: Problem) -> Refusal | None:
        return None if problem.region.carried else Refusal(Cause.STRUCTURE, "it has no top-k")

    @classmethod
    def offers(cls, problem: Problem, search: Search) -> Iterable[Schedule]:
        return (cls(config.but(scheduler=Scheduler.SWEEP)) for config in configs_for(problem))

    def steps(self, problem: Problem) -> Iterable[Step]:
        config = self.config
        sweeping, allocate, merging = _shared_steps(problem, count_sweeps(problem, config), config.dependent_launch)
        return allocate, KernelStep(StepRole.MULTIPLY, sweeping, config, "", config.estimate(problem)), merging

    def is_valid(self, problem: Problem) -> bool:
        if not self.kernel or self.kernel.scheduler is not Scheduler.SWEEP or self.refusal(problem):
            return False
        return self.kernel.but(scheduler=Scheduler.TILE_PER_PROGRAM).is_valid(problem)


@lru_cache(maxsize=64)
def _shared_steps(problem: Problem, sweeps: int, dependent_launch: bool) -> tuple[Region, Allocate, KernelStep]:
    """The region that sweeps, and the steps that are the same whatever its tile: the keys' workspace, and the merge."""
    region = problem.region
    (section,) = region.sections
    top_k, other, lines = carried_over(region)
    keys = Buffer.dense("keys", DType.I64, region.batch, lines, sweeps, top_k.width)

    builder = Builder()
    tops = [section.epilogue[store.value] for store in section.stores]
    scores = builder.splice(section.epilogue)[tops[0].args[0]]
    program, (best,) = builder.finish([builder.add(Op("keys", keys.dtype, (scores,), reduction=top_k))])
    written = whole(keys, {"b": region.batch, other: lines, "s": sweeps, top_k.axis: top_k.width})
    sweeping = replace(section, epilogue=program, stores=(Store(best, written),))

    rows = {"b": region.batch, "m": lines, "n": sweeps * top_k.width}
    load = Op("load", keys.dtype, memory=whole(Buffer.dense(keys.name, keys.dtype, *rows.values()), rows))
    merged = (replace(op, args=(0,), reduction=replace(top_k, axis="n")) for op in tops)
    axes = {other: "m", top_k.axis: "n"}
    stores = (Store(i, store.memory.renamed(axes)) for i, store in enumerate(section.stores, 1))
    merging = Section(rows["n"], (), (load, *merged), tuple(stores))
    second = Region(region.batch, lines, region.types, (merging,), (keys,), region.outputs)
    # Its keys are few beside the scores, so its time is that of a launch.
    estimate = Streaming(problem.target, 0)
    merge = KernelStep(StepRole.MERGE, second, TopKMerge.of(second, dependent_launch), "_merge", estimate)
    return replace(region, sections=(sweeping,), outputs=(keys,)), Allocate(keys), merge
