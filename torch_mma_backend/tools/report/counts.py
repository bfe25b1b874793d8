"""Counts what a program launches, moves and holds under one compiler, by a dry run of Inductor's own wrappers."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import GraphModule

from ...backend import compile_with_passes, devices_of
from ...compat import dry_run, dynamo, inductor, retarget
from ...compat.stand_in import device_properties, stand_in_gpu
from ...errors import OptionError
from ...ir import codec
from ...ir.sizes import evaluate
from ...options import Options
from ...passes.pipeline import Record
from ...runtime.module import module_for
from ...runtime.spec import Spec
from ...targets import Target
from ..measure import NO_GRADIENT
from .traffic import planned_schedule, traffic, variant_for

_AMD_AS = 90  # a CUDA build of Inductor writes no ROCm wrapper, so an AMD chip poses as sm_90 with its own CUs


@dataclass(frozen=True)
class Call:
    """One call in a wrapper. One of ours may launch more than one kernel."""

    name: str
    bytes: int
    second_passes: int = 0
    backward: bool = False


@dataclass
class Counts:
    """What a dry run has seen so far. The run calls `launched`, `allocated` and `region` as it goes."""

    calls: list[Call] = field(default_factory=list)
    live_bytes: int = 0
    peak_bytes: int = 0
    in_backward: bool = False

    @property
    def kernels(self) -> int:
        """Counts all launches: the wrapper's calls, and our second passes."""
        return sum(1 + call.second_passes for call in self.calls)

    @property
    def bytes(self) -> int:
        return sum(call.bytes for call in self.calls)

    def launched(self, name: str, moved: int, second_passes: int = 0) -> None:
        self.calls.append(Call(name, moved, second_passes, self.in_backward))

    def allocated(self, size: int) -> None:
        self.live_bytes += size
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)

    def region(self, spec: str) -> Callable[..., None]:
        parsed = codec.loads(Spec, spec)
        region = parsed.region

        def call(*args: Any) -> None:
            values = dict(zip(map(str, region.symbols), args[len(region.buffers) :], strict=True))
            if all(evaluate(size, values) for size in (region.batch, region.m, region.n)):
                cost = traffic(parsed, planned_schedule(parsed, variant_for(parsed, values)), tuple(values.items()))
                self.launched(module_for(parsed).generated.name, cost.bytes, cost.launches - 1)
                self.peak_bytes = max(self.peak_bytes, self.live_bytes + cost.workspace_bytes)

        return call


class Recording:
    """A program's graphs, and its calls of them, for counting now or later."""

    def __init__(self) -> None:
        self._calls: list[tuple[retarget.Traced, list[Any]]] = []

    def add(self, gm: GraphModule, inputs: Sequence[Any]) -> Callable[..., None]:
        """Takes a graph from Dynamo. What it returns takes each call's arguments."""
        graph = retarget.Traced(gm, inputs, devices_of(gm, inputs))
        return lambda *args: self._calls.append((graph, graph.on_meta(args)))

    def count(self, target: Target, patches: Mapping[str, Any], options: Options | None, backward: bool) -> Counts:
        """Counts the recorded calls under our backend, or with no `options` under plain Inductor."""
        counts = Counts()
        compiled: dict[retarget.Traced, Any] = {}
        kept = []
        gradients = []
        with _standing_in(target), dynamo.uncached(), dry_run.dry_wrappers(counts), torch.inference_mode(False):
            for graph, args in self._calls:
                if graph not in compiled:
                    compiled[graph] = _compile(graph, target, {**patches, **dry_run.PATCHES}, options)
                with torch.enable_grad():
                    given = graph.on_meta(args)  # new ones, since a graph may write to its inputs
                kept.append((_needing_gradients(compiled[graph](*given)), _needing_gradients(given)))
            counts.in_backward = True
            while backward and kept:
                results, inputs = kept.pop()
                if results:  # the gradients are held to the end, as a training step holds them
                    seeds = [torch.empty_like(result) for result in results]
                    gradients.append(torch.autograd.grad(results, inputs, seeds, allow_unused=True))
        if backward and not gradients:
            raise OptionError(NO_GRADIENT)
        return counts

    def run_passes(self, target: Target, patches: Mapping[str, Any], options: Options, record: Record) -> None:
        """Runs our passes alone, on each forward graph and its backward, as on a GPU.

        The meta device won't do for that: some operators, such as `nll_loss`, have no gradient there.
        """
        if not any(_needing_gradients(args) for _, args in self._calls):
            raise OptionError(NO_GRADIENT)
        with _standing_in(target), dynamo.uncached(), dynamo.backward_at_once():
            for graph in dict.fromkeys(graph for graph, _ in self._calls):
                with graph.on_gpu() as (gm, inputs):
                    targets = {retarget.GPU: target}
                    compile_with_passes(gm, inputs, options, patches, targets, record, inner_compile=dynamo.passes_only)


def _compile(graph: retarget.Traced, target: Target, patches: dict[str, Any], options: Options | None) -> Any:
    with graph.on_gpu() as (gm, inputs):
        if options is None or inductor.needs_native_wrapper(patches):
            return inductor.compile_graph(gm, inputs, inductor.without_our_passes(patches) | inductor.PYTHON_WRAPPER)
        return compile_with_passes(gm, inputs, options, patches, {retarget.GPU: target}, lambda *found: None)


def _standing_in(target: Target) -> AbstractContextManager[None]:
    capability = int(target.name.removeprefix("sm_")) if target.arch.vendor == "nvidia" else _AMD_AS
    return stand_in_gpu(
        device_properties(target.chip, capability, target.units, target.l2_bytes, target.arch.shared_bytes)
    )


def _needing_gradients(values: Sequence[Any]) -> list[torch.Tensor]:
    return [value for value in values if isinstance(value, torch.Tensor) and value.requires_grad]
