"""A chain's layers one after another, through memory: the rival of a back-to-back GEMM."""

from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache

from ..analysis.problem import Cost, Problem
from ..codegen.steps import Allocate, KernelStep, Release, Step
from ..errors import Cause, Refusal
from ..ir.chains import renamed, unchained
from .schedule import Schedule, Search


class LayerByLayer(Schedule):
    """Its parts are a schedule for each layer. Layers that share their rows stay fused horizontally."""

    strategy = "layer by layer"
    kind = "unchained"
    is_rival = True

    @classmethod
    def refusal(cls, problem: Problem) -> Refusal | None:
        if problem.region.softmax:
            return Refusal(Cause.STRUCTURE, "attention's rival is the vendor's path, with no matmul kernel of ours")
        return None if problem.region.is_chain else Refusal(Cause.STRUCTURE, "it has only one layer")

    @classmethod
    def offers(cls, problem: Problem, search: Search) -> Iterable[Schedule]:
        yield cls(parts=tuple(search.planned(_anonymous(layer)) for layer in layers_of(problem)))

    def steps(self, problem: Problem) -> Iterable[Step]:
        on_chip = problem.region.on_chip
        layers = layers_of(problem)
        for i, (layer, schedule) in enumerate(zip(layers, self.parts, strict=True)):
            yield from (Allocate(buffer) for buffer in layer.region.outputs if buffer.name in on_chip)
            for step in schedule.steps(layer):
                yield replace(step, suffix=f"_part{i}{step.suffix}") if isinstance(step, KernelStep) else step
            wanted = {buffer for later in layers[i + 1 :] for buffer in later.region.inputs}
            yield from (Release(read) for read in layer.region.inputs if read.name in on_chip and read not in wanted)

    def is_valid(self, problem: Problem) -> bool:
        if self.kernel or self.refusal(problem) or len(self.parts) != len(layers := layers_of(problem)):
            return False
        return all(schedule.is_valid(layer) for layer, schedule in zip(layers, self.parts, strict=True))

    def why(self, problem: Problem, cost: Cost, rivals: int) -> str:
        return "at these sizes, the cost model prefers a kernel for each layer"

    def describe(self, *more: str) -> str:
        return f"unchained ({super().describe(*more)})"


@lru_cache(maxsize=16)
def layers_of(problem: Problem) -> list[Problem]:
    return [problem.on(layer) for layer in unchained(problem.region)]


def _anonymous(layer: Problem) -> Problem:
    """The layer with its tensors numbered, so that equal layers are planned once."""
    return layer.on(renamed(layer.region, {buffer.name: f"t{i}" for i, buffer in enumerate(layer.region.buffers)}))
