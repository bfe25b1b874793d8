"""Moves one of a region's tensors to other strides, or to a window of its storage.

A dense [64, 24] that becomes columns of a [64, 100] has its access `m * 24 + n` turned into `m * 100 + n`. One that
was read flat, as `n`, becomes `n // 24 * 100 + n % 24`.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from .indexing import Access, Term
from .program import Memory
from .region import Buffer, Region
from .sizes import Size, bounds, is_static, normal, quotient


def dense_order(shape: Sequence[Size], strides: Sequence[Size]) -> list[int] | None:
    """Returns the dimensions longer than 1, outermost first, or None if the tensor has gaps or overlaps."""
    left, order, step = [dim for dim, size in enumerate(shape) if size != 1], list[int](), 1
    while left:
        if (dim := next((dim for dim in left if strides[dim] == step), None)) is None:
            return None
        left.remove(dim)
        order.insert(0, dim)
        step = normal(step * shape[dim])
    return order


def restrided(access: Access, shape: Sequence[Size], old: Sequence[Size], new: Sequence[Size]) -> Access | None:
    """Returns the access to the same elements of a dense tensor under `new` strides, if one provably reaches them."""
    if all(size == 1 or before == after for size, before, after in zip(shape, old, new, strict=True)):
        return access
    if (order := dense_order(shape, old)) is None or 0 in shape:
        return None
    reach, rest = {}, access.offset  # the greatest index along each dimension
    for dim in order:
        static = is_static(rest) and is_static(old[dim])
        reach[dim] = rest // old[dim] if static else quotient(rest, old[dim]) or 0
        rest = normal(rest - reach[dim] * old[dim])
    offset, terms, pending = normal(sum(reach[dim] * new[dim] for dim in order)), [], list(access.terms)
    while pending:
        term = pending.pop()
        dim, step = next((dim, step) for dim in order if (step := quotient(term.stride, old[dim])) is not None)
        subaxis = term.subaxis
        if not _is_below((subaxis.extent - 1) * step, shape[dim]):
            within = quotient(shape[dim], step)
            if not (halves := within is not None and within != 1 and subaxis.split(within)):
                return None
            pending.append(Term(halves[0], normal(term.stride * within)))
            subaxis = halves[1]
        reach[dim] += (subaxis.extent - 1) * step
        terms.append(Term(subaxis, normal(step * new[dim])))
    return Access.of_terms(terms, offset) if all(_is_below(reach[dim], shape[dim]) for dim in order) else None


def _is_below(index: Size, size: Size) -> bool:
    return bounds(normal(size - 1 - index))[0] >= 0


def memories_of(region: Region, tensor: str) -> list[Memory]:
    return [memory for memory in region.memories() if memory.tensor == tensor]


def with_buffer(region: Region, buffer: Buffer, change: Callable[[Memory], Memory]) -> Region:
    """Returns the region with `buffer` in place of the one of that name, and a change to its loads and stores."""
    return region.map_tensors(
        lambda other: buffer if other.name == buffer.name else other,
        lambda memory: change(memory) if memory.tensor == buffer.name else memory,
    )


def relaid(
    region: Region, tensor: str, shape: Sequence[Size], old: Sequence[Size], new: Sequence[Size]
) -> Region | None:
    """Moves a tensor, of which `shape` and `old` are a view, to `new` strides. Returns None if that can't be done."""
    memories = memories_of(region, tensor)
    accesses = {memory: restrided(memory.access, shape, old, new) for memory in memories}
    moves = any(size != 1 and before != after for size, before, after in zip(shape, old, new, strict=True))
    if not all(accesses.values()) or (moves and any(memory.tiles or memory.gather for memory in memories)):
        return None
    buffer = replace(region.buffer(tensor), shape=tuple(shape), strides=tuple(new))
    return with_buffer(region, buffer, lambda memory: replace(memory, access=accesses.get(memory) or memory.access))
