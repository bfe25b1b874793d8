"""Under PDL, a kernel asks L2 for its first weights while the kernel before is still running.

That is safe whoever writes them, since every later load and store goes through L2 too. It takes one pointer for each
cache line: for a tile of 64 columns of bf16 weights, 128 deep with 4 stages, 64 x 8 of them.
"""

import math
from dataclasses import replace

from ...ir import Access, Memory, Section, SubAxis, Term, guesses
from ...ir.program import loads
from ...ir.sizes import bounds, divisor, next_power_of_two, typical
from ..kernel_ir import ops
from ..kernel_ir.nodes import Effect, Index
from .emitter import Emitter
from .frame import Frame, Span
from .k_loop import share_of_k
from .tile import TilePlace

_LINE = 128  # bytes
_MOST_LINES = 1024

Sampling = dict[str, tuple[int, int]]  # for each axis, how many positions there are, and every how many to take


def prefetch_weights(out: Emitter, section: Section, place: TilePlace) -> None:
    """Prefetches the tiles that fill the first K loop's pipeline, unless the kernel before may choose the group."""
    config = out.config
    if not (config.dependent_launch and section.products) or out.region.groups:
        return
    products = section.loops()[0]
    k, frame = products[0].k, Frame(out, {}, place.scalars)
    if bounds(k)[0] <= 0:
        return
    ranges = {"n": (place.n_start, ops.size(section.n)), "k": share_of_k(frame, k, None)[:2]}
    for op, memory in (load for product in products for load in loads(product.rhs)):
        if memory.gather or not memory.access.axes >= {"k", "n"}:
            continue
        depth = min(config.tile[2] * next_power_of_two(config.stages), next_power_of_two(typical(k, guesses.UNLIMITED)))
        sampling = _sampling(memory, {"n": out.context.columns(section), "k": depth}, _LINE // op.dtype.bytes)
        if not sampling:
            continue
        while depth > 1 and math.prod(max(size // step, 1) for size, step in sampling.values()) > _MOST_LINES:
            depth //= 2
            sampling["k"] = depth, sampling["k"][1]
        _prefetch(frame, memory, sampling, ranges)


def _sampling(memory: Memory, sizes: dict[str, int], line: int) -> Sampling | None:
    """Chooses the positions that touch each cache line once. `line` is in elements.

    For 64 columns of bf16 that are contiguous along k, 512 deep, it is `{"n": (64, 1), "k": (512, 64)}`. In a packed
    tensor, the axis "e" counts the elements of one packed tile. None if the memory is contiguous along neither n nor k.
    """
    if tiles := memory.tiles:
        within = math.prod(tiles.encoding.inner_tiles), line
        return {**{axis: (size, tiles.extent(axis)) for axis, size in sizes.items()}, "e": within}
    inner = next((term.subaxis for term in memory.access.terms if term.stride == 1), None)
    if inner is None or inner.axis not in sizes:
        return None
    # Many positions may share an element: 8 of k are one word of int4 codes.
    steps = {axis: math.gcd(*(divisor(t.subaxis.step) for t in memory.access.along(axis)), 2**16) for axis in sizes}
    steps[inner.axis] *= line
    return {axis: (sizes[axis], steps[axis]) for axis in sorted(sizes, key=lambda axis: axis == inner.axis)}


def _prefetch(frame: Frame, memory: Memory, sampling: Sampling, ranges: dict[str, tuple[Index, Index]]) -> None:
    out = frame.out
    access = memory.access
    spans = {}
    for axis, (size, step) in sampling.items():
        first, end = ranges.get(axis, (0, size))
        index = out.arange(max(size // step, 1)) * step + first
        assert not isinstance(index, int)
        if axis in ranges:
            index = ops.call("tl.minimum", index, end - 1, gives=index.type)
        else:
            access = Access((*access.terms, Term(SubAxis(axis, 1, size), 1)), access.offset)
        spans[axis] = Span(out.let(f"{axis}_lines", index), first, end, None)
    scalars, vectors = replace(frame, spans=spans).offsets(access)
    out.add(Effect(ops.call("prefetch_l2", ops.total([out.tensor(memory.tensor), *scalars]) + ops.total(vectors))))
