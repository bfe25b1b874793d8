"""What one call of a region costs: its launches, the bytes that they read and write, and its workspaces."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache

from ...codegen.steps import Allocate, KernelStep, LibraryCall, View
from ...ir.program import Memory, axes_of
from ...ir.region import Buffer, Region
from ...ir.sizes import Size, evaluate, symbols_of
from ...planning.plan import Variant
from ...runtime.check import ranked_schedules
from ...runtime.spec import Spec
from ...strategies.schedule import Schedule
from ...strategies.vendor import VENDOR

Values = Mapping[str, int]  # of a region's symbols, by name


@dataclass(frozen=True)
class Traffic:
    launches: int
    bytes: int
    workspace_bytes: int


def variant_for(spec: Spec, values: Values) -> Variant:
    return spec.plan.variant_at({axis: evaluate(getattr(spec.region, axis), values) for axis in "mnk"})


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
    workspaces = [step.buffer for step in steps if isinstance(step, Allocate)]
    parts = [step.region for step in steps if isinstance(step, KernelStep)]
    buffers = {buffer.name: buffer for region in (*parts, spec.region) for buffer in region.buffers}
    buffers |= {buffer.name: buffer for buffer in workspaces}
    workspaces += [buffers[call.result.tensor] for call in calls if call.allocates]
    moved = sum(_kernel_bytes(part, values) for part in parts)
    moved += sum(_library_bytes(call, buffers, values) for call in calls)
    held = sum(evaluate(buffer.span, values) * buffer.dtype.torch.itemsize for buffer in workspaces)
    return Traffic(len(parts) + len(calls), moved, held)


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
    total = 0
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

    def indices(memory: Memory, axes: frozenset[str], n: Size) -> int:
        k = region.k if region.products else 1
        sizes = {"b": region.batch, "m": region.m, "n": n, "k": k}
        return math.prod(evaluate(sizes.get(axis, 1), values) for axis in axes - memory.access.axes)

    programs = [(statistic.program, 1) for statistic in region.statistics]
    programs += [(program, section.n) for section in region.sections for program in section.programs]
    for program, n in programs:
        for op, axes in zip(program, axes_of(program), strict=True):
            if op.memory and op.kind in ("load", "partials") and op.memory.tensor not in region.passed_on:
                yield op.memory, False, indices(op.memory, axes, n)
    for section in region.sections:
        varying = axes_of(section.epilogue)
        for store in (store for store in section.stores if store.memory.tensor not in region.on_chip):
            axes = frozenset[str]() if store.index is None else varying[store.index]
            yield store.memory, True, indices(store.memory, axes, section.n)


def _library_bytes(call: LibraryCall, buffers: Mapping[str, Buffer], values: Values) -> int:
    total = 0
    for view in dict.fromkeys([*call.arguments, *(value for _, value in call.options), call.result]):
        if isinstance(view, View):
            sizes = (size for size, stride in zip(view.shape, view.strides, strict=True) if stride != 0)
            total += evaluate(math.prod(sizes), values) * buffers[view.tensor].dtype.torch.itemsize
    return total
