"""Split keys, or Flash-Decoding: several programs share each row's keys, and a second kernel merges their softmaxes.

One sequence of Llama-8B has 8 heads of keys, and so 8 programs for the 132 SMs of an H100. With its keys split 32 ways
it has 256. Each split writes the attention over its own keys, with the maximum and the sum of its scores. The merge
weighs each result by `sum * exp(maximum)`, adds the sink, and runs the epilogue.
"""

from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache

from ..analysis.problem import Problem
from ..codegen.steps import Allocate, KernelStep, Step, StepRole
from ..errors import Cause, Refusal
from ..families import configs_for
from ..families.attention import FlashAttention
from ..families.attention.merge import SoftmaxMerge
from ..families.pointwise import Streaming
from ..ir import Buffer, Builder, DType, Op, Region, Store
from ..ir.attention import parts_of
from ..ir.sizes import cdiv
from .fission import epilogue_alone, whole
from .schedule import Schedule, Search

SPLITS = (2, 4, 8, 16, 32, 64, 128)
_FEWEST_KEYS = 64  # in each split
_CHOICES = 2  # of splits that fill the chip


class SplitKeys(Schedule):
    strategy = "split keys"

    @classmethod
    def refusal(cls, problem: Problem) -> Refusal | None:
        if problem.batch_invariant:
            return Refusal(Cause.STRUCTURE, "how many splits pay depends on the batch")
        return FlashAttention.refusal(problem)

    @classmethod
    def offers(cls, problem: Problem, search: Search) -> Iterable[Schedule]:
        """Splits each kernel that leaves units idle until every unit has a program, or as far as the keys allow."""
        sizes = problem.sizes
        units = problem.target.units
        most = max((count for count in SPLITS if count * _FEWEST_KEYS <= sizes.keys), default=0)
        for config in configs_for(problem):
            programs = sizes.batch * cdiv(sizes.m, config.tile[0])
            if most and programs < units:
                filling = [count for count in SPLITS if count <= most and count * programs >= units] or [most]
                counts = (count for count in filling[:_CHOICES] if count * config.tile[1] <= sizes.keys)
                yield from (cls(config.but(split_k=count)) for count in counts)

    def steps(self, problem: Problem) -> Iterable[Step]:
        config = self.config
        splitting, allocations, merge = _shared_steps(problem, config.split_k, config.dependent_launch)
        return *allocations, KernelStep(StepRole.MULTIPLY, splitting, config, "", config.estimate(problem)), merge

    def is_valid(self, problem: Problem) -> bool:
        config = self.kernel
        if not isinstance(config, FlashAttention) or config.split_k not in SPLITS or self.refusal(problem):
            return False
        return config.but(split_k=1).is_valid(problem)


@lru_cache(maxsize=64)
def _shared_steps(problem: Problem, splits: int, dependent_launch: bool) -> tuple[Region, list[Allocate], KernelStep]:
    """The first kernel's region, and the steps that are the same whatever its tile."""
    splitting, merging = _split(problem.region, splits)
    written = splits * problem.sizes.batch * problem.sizes.m * (merging.n + 2) * DType.F32.bytes
    config = SoftmaxMerge.of(merging, splits, dependent_launch)
    merge = KernelStep(StepRole.MERGE, merging, config, "_merge", Streaming(problem.target, 2 * written))
    return splitting, [Allocate(buffer) for buffer in splitting.outputs], merge


@lru_cache(maxsize=256)
def _split(region: Region, splits: int) -> tuple[Region, Region]:
    """The region that attends to each split's keys, and the one that merges what it has written."""
    parts = parts_of(region)
    rows = {"b": region.batch, "m": region.m, "s": splits}
    extents = {"partials": rows | {"n": region.n}, "partial_maxima": rows, "partial_sums": rows}
    workspaces = tuple(Buffer.dense(name, DType.F32, *sizes.values()) for name, sizes in extents.items())
    memories = [whole(buffer, extents[buffer.name]) for buffer in workspaces]

    written = Op("product", DType.F32, index=0), *(Op("softmax_state", DType.F32, index=i) for i in range(2))
    stores = tuple(map(Store, range(len(written)), memories))
    split = replace(parts, epilogue=written, stores=stores, sink=None, is_safe=True)
    splitting = split.region(region.batch, region.m, region.types, region.inputs, workspaces)

    def merged(builder: Builder) -> int:
        assert region.softmax and region.softmax.reduction
        arguments = [builder.add(Op("load", DType.F32, memory=memory)) for memory in memories]
        arguments += builder.splice(parts.sink or ())[-1:]
        reduction = replace(region.softmax.reduction, axis="s", extent=splits)
        return builder.add(Op("merged", DType.F32, tuple(arguments), reduction=reduction))

    second = region.sections[1]
    section = epilogue_alone(second, {second.accumulator_values[0]: merged})
    inputs = *region.inputs, *workspaces
    return splitting, Region(region.batch, region.m, region.types, (section,), inputs, region.outputs)
