"""Lets the steps of an unrolled loop share one kernel.

In `for x in xs: h = (x + h @ w).tanh()`, step t reads `xs` at an offset of its own, and a region holds its offsets as
constants. Where regions differ only so, each is passed a window of the tensor instead, which starts at that offset.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

from torch.fx import Node

from ...ir.indexing import Access
from ...ir.program import Memory
from ...ir.region import Buffer, Region
from ...ir.relayout import memories_of, with_buffer
from ...ir.sizes import Size, is_static, normal
from ..custom_ops.window import Window
from ..fuse.form import Decisions


def share_kernels(decisions: Decisions) -> dict[Node, dict[int, Window]]:
    """Returns, for each call that changes, the windows that stand for some of its inputs, by their positions."""
    alike: dict[Region, dict[Node, dict[int, Window]]] = defaultdict(dict)
    calls_of: dict[Region, list[Node]] = defaultdict(list)
    for call, claimed in decisions.claimed.items():
        calls_of[claimed.fused.region].append(call)
    for region, calls in calls_of.items():
        windows = {i: found for i, buffer in enumerate(region.inputs) if (found := _window(region, buffer))}
        alike[_through(region, windows)] |= dict.fromkeys(calls, windows)
    passed = {}
    for steps in alike.values():
        first = next(iter(steps.values()))
        positions = {i for windows in steps.values() for i, window in windows.items() if window != first[i]}
        for call, windows in steps.items():
            if varying := {i: window for i, window in windows.items() if i in positions}:
                claimed = decisions.claimed[call]
                fused = replace(claimed.fused, region=_through(claimed.fused.region, varying))
                decisions.claimed[call], passed[call] = replace(claimed, fused=fused), varying
    return passed


def _window(region: Region, buffer: Buffer) -> Window | None:
    """The stretch of a tensor's storage that the region reads."""
    memories = memories_of(region, buffer.name)
    if not memories or region.types.scaling or any(each.tiles or each.gather for each in memories):
        return None
    starts, ends = [each.access.offset for each in memories], [each.span for each in memories]
    if not all(is_static(normal(size - sizes[0])) for sizes in (starts, ends) for size in sizes):
        return None
    start, end = _extreme(min, starts), _extreme(max, ends)
    if is_static(start):
        # The region keeps what is left, so that its plan knows how wide its loads can be.
        start -= start % max(Access(each.access.terms).vector_width(16 // buffer.dtype.bytes) for each in memories)
    return Window(buffer.shape, buffer.strides, start, normal(end - start))


def _extreme(pick: Callable[..., int], sizes: list[Size]) -> Size:
    """Of sizes that differ by constants."""
    return normal(sizes[0] + pick(normal(size - sizes[0]) for size in sizes))


def _through(region: Region, windows: dict[int, Window]) -> Region:
    for i, window in windows.items():

        def moved(memory: Memory, start: Size = window.start) -> Memory:
            return replace(memory, access=replace(memory.access, offset=normal(memory.access.offset - start)))

        region = with_buffer(region, replace(region.inputs[i], shape=(window.length,), strides=(1,)), moved)
    return region
