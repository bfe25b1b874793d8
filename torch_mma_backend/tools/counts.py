"""Counts what a program launches, moves and holds under one compiler, by a dry run of Inductor's own wrappers."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import GraphModule

from ..backend import compile_with_passes, devices_of
from ..compat import dry_run, dynamo, inductor, retarget
from ..compat.stand_in import device_properties, stand_in_gpu
from ..ir import codec
from ..ir.sizes import evaluate
from ..options import Options
from ..runtime.spec import Spec
from ..targets import Target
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
    """The observer of a dry run."""

    calls: list[Call] = field(default_factory=list)
    live_bytes: int = 0
    peak_bytes: int = 0
    in_backward: bool = False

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
                cost = traffic(parsed, planned_schedule(parsed, variant_for(parsed, values)), values)
                self.launched("mma_region", cost.bytes, cost.launches - 1)
                self.peak_bytes = max(self.peak_bytes, self.live_bytes + cost.workspace_bytes)

        return call


class DryRun:
    """One side of a comparison. With no `options`, it is plain Inductor."""

    def __init__(self, target: Target, patches: Mapping[str, Any], options: Options | None) -> None:
        self.target, self.options, self.patches = target, options, {**patches, **dry_run.PATCHES}
        self.counts = Counts()
        self._awaiting_backward: list[tuple[list[torch.Tensor], list[torch.Tensor]]] = []

    def compile(self, gm: GraphModule, inputs: Sequence[Any]) -> Callable[..., None]:
        """Dynamo's graph, as a function that counts one call of it."""
        source = retarget.main_device(devices_of(gm, inputs))
        with self._standing_in(), retarget.autocast_on_gpu(source):
            moved, fakes = retarget.on_gpu(gm, inputs, source)
            if self.options is None or inductor.needs_native_wrapper(self.patches):
                compiled = inductor.compile_graph(
                    moved, fakes, inductor.without_our_passes(self.patches) | inductor.PYTHON_WRAPPER
                )
            else:
                targets = {retarget.GPU: self.target}
                compiled = compile_with_passes(moved, fakes, self.options, self.patches, targets, lambda *found: None)
        on_gpu = [isinstance(each, torch.Tensor) and each.is_cuda for each in fakes]

        def call(*args: Any) -> None:
            given = [retarget.like(x, dry_run.META) if moves else x for x, moves in zip(args, on_gpu, strict=True)]
            with self._standing_in():
                results = compiled(*given)
            if differentiable := _needing_gradients(results):
                self._awaiting_backward.append((differentiable, _needing_gradients(given)))

        return call

    def backward(self) -> bool:
        """Count the backward pass of every call so far, the last one first. False if none has one."""
        self.counts.in_backward = found = bool(self._awaiting_backward)
        gradients = []  # held to the end, as a training step holds them
        with self._standing_in():
            while self._awaiting_backward:
                results, inputs = self._awaiting_backward.pop()
                seeds = [torch.empty_like(each) for each in results]
                gradients.append(torch.autograd.grad(results, inputs, seeds, allow_unused=True))
        return found

    @contextmanager
    def _standing_in(self) -> Iterator[None]:
        target = self.target
        capability = int(target.name.removeprefix("sm_")) if target.arch.vendor == "nvidia" else _AMD_AS
        properties = device_properties(target.chip, capability, target.units, target.l2_bytes, target.arch.shared_bytes)
        with stand_in_gpu(properties), dynamo.uncached(), dry_run.dry_wrappers(self.counts):
            yield


def _needing_gradients(values: Sequence[Any]) -> list[torch.Tensor]:
    return [each for each in values if isinstance(each, torch.Tensor) and each.requires_grad]
