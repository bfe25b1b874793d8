"""Counts what a program launches, moves and holds: a region by its steps, and the rest in Inductor's own wrappers."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import torch
from torch.fx import GraphModule

from ...analysis.ranges import Limits, sizes_at
from ...backend import compile_with_passes, devices_of
from ...codegen.steps import Allocate, KernelStep, LibraryCall, Release, View
from ...compat import dry_run, dynamo, inductor
from ...compat.stand_in import GPU, stand_in_gpu
from ...compat.traced import Traced
from ...errors import OptionError
from ...ir import Buffer, Memory, Region, Size, codec
from ...ir.program import axes_of
from ...ir.sizes import evaluate, symbols_of
from ...options import Options
from ...planning.plan import Variant
from ...runtime.check import ranked_schedules
from ...runtime.module import module_for
from ...runtime.shared_norms import as_planned
from ...runtime.spec import Spec
from ...strategies.schedule import Schedule
from ...strategies.vendor import VENDOR
from ...targets import Target
from ..measure import NO_GRADIENT
from .tracing import properties_of

Values = Mapping[str, int]  # of a region's symbols, by name
Chosen = Mapping[tuple[Region, Limits], Schedule]  # what serves a range of sizes, once its machine code is known


@dataclass(frozen=True)
class Traffic:
    launches: int
    bytes: int
    workspace_bytes: int


def variant_for(spec: Spec, values: Values) -> Variant:
    return spec.plan.variant_at(sizes_at(spec.region, values))


def planned_schedule(spec: Spec, variant: Variant) -> Schedule:
    """Returns the schedule that runs unless it spills or loses a timing."""
    if isinstance(spec.candidate, int):
        return ranked_schedules(spec, variant)[: spec.candidate + 1][-1]
    return VENDOR if spec.candidate == "vendor" and not spec.vendor_refusal else variant.schedule


@lru_cache(maxsize=1024)  # equal layers ask the same
def traffic(spec: Spec, schedule: Schedule, sizes: tuple[tuple[str, int], ...] = ()) -> Traffic:
    """Sums up a schedule's steps. `sizes` has the name and the value of each of the region's symbols."""
    values = dict(sizes)
    steps = list(schedule.steps(spec.problem(variant_for(spec, values))))
    calls = [step for step in steps if isinstance(step, LibraryCall)]
    parts = [step.region for step in steps if isinstance(step, KernelStep)]
    buffers = {buffer.name: buffer for region in (*parts, spec.region) for buffer in region.buffers}
    held: dict[str, int] = {}
    moved = most = 0
    for step in steps:
        if isinstance(step, Allocate) or (isinstance(step, LibraryCall) and step.allocates):
            buffer = step.buffer if isinstance(step, Allocate) else buffers[step.result.tensor]
            buffers[buffer.name] = buffer
            held[buffer.name] = evaluate(buffer.span, values) * buffer.dtype.torch.itemsize
            most = max(most, sum(held.values()))
        if isinstance(step, Release):
            del held[step.buffer.name]
        elif isinstance(step, LibraryCall):
            moved += _library_bytes(step, buffers, values)
            if step.is_copied:  # its result is read and written once more
                size = evaluate(math.prod(step.result.shape), values) * buffers[step.result.tensor].dtype.torch.itemsize
                moved += 2 * size
                most = max(most, sum(held.values()) + size)
    moved += sum(_kernel_bytes(part, values) for part in parts)
    return Traffic(len(parts) + len(calls) + sum(call.is_copied for call in calls), moved, most)


def unfused_traffic(spec: Spec) -> Traffic:
    """Counts the vendor's path of a region with static sizes, as a program would call the library itself.

    Some functions can't write into a given tensor. Within a region their result is then copied, and otherwise it isn't.
    Nor would the program have packed its tensors, so the copies out of our layouts and into them are left out.
    """
    rival = spec.rival
    total = traffic(rival, VENDOR)
    steps = list(VENDOR.steps(rival.problem(variant_for(rival, {}))))
    is_bare = all(op.kind in ("product", "cast") for section in rival.region.sections for op in section.epilogue)
    calls = (step for step in steps if isinstance(step, LibraryCall))
    copied = [call.result for call in calls if call.is_copied or (call.allocates and is_bare)]
    size = sum(math.prod(result.shape) for result in copied) * rival.region.types.result.bytes
    repacking = [step.region for step in steps if isinstance(step, KernelStep) and _only_repacks(step.region)]
    unneeded = 2 * size + sum(_kernel_bytes(part, {}) for part in repacking)
    return Traffic(total.launches - len(copied) - len(repacking), total.bytes - unneeded, total.workspace_bytes)


def _only_repacks(region: Region) -> bool:
    return all(op.kind == "load" for op in region.ops()) and any(memory.tiles for memory in region.memories())


def _kernel_bytes(region: Region, values: Values) -> int:
    """Counts the part of each tensor that is read and the part that is written, once, however many tiles share it.

    Q, K and V read one `x`, which counts once. A row of a KV cache counts as a row.
    """
    parts: dict[tuple[str, bool], dict[object, int]] = {}
    for memory, written, indices in _accesses(region, values):
        terms = memory.access.terms
        elements = math.prod(_extent(region, term.subaxis.axis, term.subaxis.extent, values) for term in terms)
        if memory.tiles:
            elements *= math.prod(memory.tiles.encoding.inner_tiles)
        if memory.gather:
            elements *= min(indices, evaluate(memory.gather.size, values))
        parts.setdefault((memory.tensor, written), {})[memory.access.offset, elements] = elements
    total = region.groups.count * region.buffer(region.groups.ends).dtype.bytes if region.groups else 0
    for (name, _), sizes in parts.items():
        buffer = region.buffer(name)
        elements = sum(sizes.values())
        if all(symbol.name in values for symbol in symbols_of(buffer.shape)):
            elements = min(elements, evaluate(math.prod(buffer.shape), values))
        total += 0 if buffer.on_host else elements * buffer.dtype.torch.itemsize
    return total


def _extent(region: Region, axis: str, extent: Size, values: Values) -> int:
    """Returns how much of an axis is read. With fewer rows than experts, some experts' weights never are."""
    size = evaluate(extent, values)
    return min(size, evaluate(region.m, values)) if axis == "g" else size


def _accesses(region: Region, values: Values) -> Iterator[tuple[Memory, bool, int]]:
    """Yields each memory, whether it is written, and how many indices pick from it if it is gathered or scattered."""

    def indices(memory: Memory, axes: frozenset[str], n: Size, k: Size = 1) -> int:
        sizes = {"b": region.batch, "m": region.m, "n": n, "k": k}
        return math.prod(evaluate(sizes.get(axis, 1), values) for axis in axes - memory.access.axes)

    programs = [(statistic.program, 1, statistic.reduction.extent) for statistic in region.statistics]
    for section in region.sections:
        programs += [(program, section.n, product.k) for product in section.products for program in product.programs]
        programs.append((section.epilogue, section.n, 1))
    for program, n, k in programs:
        for op, axes in zip(program, axes_of(program), strict=True):
            if op.memory and op.kind in ("load", "partials") and op.memory.tensor not in region.passed_on:
                yield op.memory, False, indices(op.memory, axes, n, k)
    for section in region.sections:
        varying = axes_of(section.epilogue)
        for store in (store for store in section.stores if store.memory.tensor not in region.on_chip):
            axes = frozenset[str]() if store.index is None else varying[store.index]
            yield store.memory, True, indices(store.memory, axes, section.n)


def _library_bytes(call: LibraryCall, buffers: Mapping[str, Buffer], values: Values) -> int:
    def operand(view: View) -> dry_run.Operand:
        shape, strides = (tuple(evaluate(size, values) for size in sizes) for sizes in (view.shape, view.strides))
        return dry_run.Operand((view.tensor, view.offset), shape, strides, buffers[view.tensor].dtype.torch.itemsize)

    return dry_run.library_bytes(call.function, list(map(operand, call.read)), list(map(operand, call.written)))


@dataclass(frozen=True)
class WrapperCall:
    """One call in a wrapper. One of ours may launch more than one kernel."""

    name: str
    bytes: int
    second_passes: int = 0
    backward: bool = False


@dataclass
class Counts:
    """What a dry run has seen so far. The run calls `launched`, `allocated` and `region` as it goes."""

    calls: list[WrapperCall] = field(default_factory=list)
    live_bytes: int = 0
    peak_bytes: int = 0
    in_backward: bool = False
    chosen: Chosen = field(default_factory=dict)

    @property
    def kernels(self) -> int:
        """Counts all launches: the wrapper's calls, and our second passes."""
        return sum(1 + call.second_passes for call in self.calls)

    @property
    def bytes(self) -> int:
        return sum(call.bytes for call in self.calls)

    def launched(self, name: str, moved: int, second_passes: int = 0) -> None:
        self.calls.append(WrapperCall(name, moved, second_passes, self.in_backward))

    def allocated(self, size: int) -> None:
        self.live_bytes += size
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)

    def region(self, spec: str) -> Callable[..., None]:
        parsed = as_planned(codec.loads(Spec, spec))
        region = parsed.region

        def call(*args: Any) -> None:
            values = dict(zip(map(str, region.symbols), args[len(region.buffers) :], strict=True))
            if all(evaluate(size, values) for size in (region.batch, region.m, region.n)):
                variant = variant_for(parsed, values)
                schedule = self.chosen.get((region, variant.limits)) or planned_schedule(parsed, variant)
                cost = traffic(parsed, schedule, tuple(values.items()))
                self.launched(module_for(parsed).generated.name, cost.bytes, cost.launches - 1)
                self.peak_bytes = max(self.peak_bytes, self.live_bytes + cost.workspace_bytes)

        return call


class Recording:
    """A program's graphs, and its calls of them, for counting now or later."""

    def __init__(self) -> None:
        self._calls: list[tuple[Traced, list[Any]]] = []

    @property
    def graphs(self) -> list[Traced]:
        """Lists the graph of each call. One in a loop, past a graph break, is there many times."""
        return [graph for graph, _ in self._calls]

    @property
    def needs_gradients(self) -> bool:
        return any(_needing_gradients(args) for _, args in self._calls)

    def add(self, gm: GraphModule, inputs: Sequence[Any]) -> Callable[..., None]:
        """Takes a graph from Dynamo. What it returns takes each call's arguments."""
        return self.calls_of(Traced(gm, inputs, devices_of(gm, inputs)))

    def calls_of(self, graph: Traced) -> Callable[..., None]:
        return lambda *args: self._calls.append((graph, graph.on_meta(args)))

    def count(
        self,
        target: Target,
        patches: Mapping[str, Any],
        options: Options | None,
        backward: bool,
        chosen: Chosen | None = None,
    ) -> Counts:
        """Counts the recorded calls under our backend, or with no `options` under plain Inductor.

        A range of sizes that is not in `chosen` is counted with its planned schedule.
        """
        counts = Counts(chosen=chosen or {})
        compiled: dict[Traced, Any] = {}
        kept = []
        gradients = []
        standing_in = stand_in_gpu(properties_of(target))
        with standing_in, dynamo.uncached(), dry_run.dry_wrappers(counts), torch.inference_mode(False):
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


def _compile(graph: Traced, target: Target, patches: dict[str, Any], options: Options | None) -> Any:
    with graph.on_gpu() as (gm, inputs):
        if options is None or inductor.needs_native_wrapper(patches):
            return inductor.compile_graph(gm, inputs, inductor.without_our_passes(patches) | inductor.PYTHON_WRAPPER)
        return compile_with_passes(gm, inputs, options, patches, {GPU: target}, lambda *found: None)


def _needing_gradients(values: Sequence[Any]) -> list[torch.Tensor]:
    return [value for value in values if isinstance(value, torch.Tensor) and value.requires_grad]
