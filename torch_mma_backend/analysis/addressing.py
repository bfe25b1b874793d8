"""What an access allows and what it costs: TMA, 32-bit offsets, and the sectors that a stride wastes.

Memory moves in sectors of 32 bytes, however few of them a kernel wants.
A tile of bf16 that is stored through `m * 49152 + n * 128 + b` has its elements 256 bytes apart. Each takes a sector
of its own, which is 16 times the bytes. The rest of each sector belongs to other programs, which run much later.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from ..ir import Access, DType, Memory, Program, Region, Size, Term, TwoTensors, Types, guesses
from ..ir.program import axes_of
from ..ir.sizes import UNBOUNDED, bounds, cdiv, divides, is_static, monomials, normal, prod, typical
from ..targets import Target
from ..targets.hazards import SMALL_TMA_TENSOR

INT32_LIMIT = 2**31  # the first offset that needs 64 bits
# Indices run past a size by up to a tile before they are masked.
_TILE_MARGIN = 2**16
SMALL_TMA_BYTES = 128 * 1024
_SECTOR = 32
_TILE = 128


@dataclass(frozen=True)
class Matrix:
    """An access that TMA can describe: strided along its axes, and contiguous along the last."""

    axes: tuple[str, ...]
    strides: tuple[Size, ...]
    unproven: tuple[Size, ...]  # strides and offsets whose alignment only the launch can check
    runs: Term | None = None  # where columns come in evenly spaced runs, as half of each head does: which run
    halves: Size | None = None  # where one dot takes two weights: how far apart they lie


def as_matrix(memory: Memory | None, dtype: DType, axes: str) -> Matrix | None:
    if memory is None or memory.tiles or memory.gather or isinstance(memory, TwoTensors) or dtype is DType.BOOL:
        return None
    access, halves = memory.without("h").access, memory.access.stride("h") or None
    access, runs = _within_runs(access) if "k" in axes else (access, None)
    inner = access.contiguous_axis()
    if inner is None or inner not in axes or (halves and inner != "k") or not access.axes <= {"b", "g", *axes}:
        return None
    order = (*sorted(access.axes & {"b", "g"}), axes.replace(inner, ""), inner)
    strides = tuple(access.stride(axis) for axis in order)
    if any(stride in (None, 0) for stride in strides):
        return None
    doubtful = [
        size
        for size in (*strides[:-1], access.offset, runs.stride if runs else 0, halves or 0)
        if not divides(16 // dtype.bytes, size)
    ]
    return None if any(map(is_static, doubtful)) else Matrix(order, strides, tuple(doubtful), runs, halves)


def as_stored(memory: Memory, types: Types) -> Memory:
    """Returns an operand's memory with k counting stored elements, each of which holds two values of e2m1."""
    return replace(memory, access=memory.access.coarse("k", types.per_element))


def gathers_rows(operand: Program) -> bool:
    """Says whether a left operand is `table[rows]` and nothing more, with rows that take 16-byte loads."""
    load = operand[-1]
    if load.kind != "load" or not (load.memory and load.memory.gather) or "k" in axes_of(operand)[load.args[0]]:
        return False
    access = load.memory.access
    stride = load.memory.gather.stride
    width = 16 // load.dtype.bytes
    is_aligned = access.vector_width(width) == width and (divides(width, stride) or not is_static(stride))
    return access.contiguous_axis() == "k" and is_aligned


def _within_runs(access: Access) -> tuple[Access, Term | None]:
    """Rewrites `n // 64 * a + n % 64 * b` as `n * b`, and also returns the first term, which gets its own dimension."""
    columns = sorted(access.along("n"), key=lambda term: not term.subaxis.leading)
    if len(columns) != 2 or access.contiguous_axis() != "k":
        return access, None
    runs, within = columns
    length = within.subaxis.extent
    if (runs.subaxis.step, within.subaxis.step) != (length, 1) or not is_static(length) or length.bit_count() != 1:
        return access, None
    others = (term for term in access.terms if term not in columns)
    return Access((*others, Term(replace(within.subaxis, leading=True), within.stride)), access.offset), runs


def doubtful_tma_bytes(memory: Memory, dtype: DType, target: Target) -> Size | None:
    """Returns the bytes that a tensor spans, if it has gaps and may be small enough for `SMALL_TMA_TENSOR`."""
    span = normal(memory.access.span - memory.access.offset)
    is_dense = span == prod(term.subaxis.extent for term in memory.access.terms)
    spanned = normal(span * dtype.bytes)
    if is_dense or not SMALL_TMA_TENSOR.affects(target) or bounds(spanned)[0] > SMALL_TMA_BYTES:
        return None
    return spanned


def is_too_small_for_tma(memory: Memory, dtype: DType, target: Target) -> bool:
    """Says whether every call has the hazard `SMALL_TMA_TENSOR`. If only some calls may, the launch checks."""
    spanned = doubtful_tma_bytes(memory, dtype, target)
    return spanned is not None and bounds(spanned)[1] <= SMALL_TMA_BYTES


def large_offsets(region: Region, target: Target, *, tma: bool = False) -> list[Size]:
    """Returns the quantities that may reach 2**31, and then need 64-bit offsets. A static one does reach it.

    AMD's buffer instructions count in bytes; everything else counts in elements. Under `tma` the kernel computes no
    offset into experts' weights, so they may be of any size.
    """
    described = {product.rhs[-1].memory for product in region.products} if tma and region.groups else set()
    in_bytes = target.arch.platform.offsets_in_bytes
    spans = [
        normal(memory.span * (region.buffer(memory.tensor).dtype.bytes if in_bytes else 1) - 1)
        for memory in region.memories()
        if memory not in described
    ]
    spans += [normal(size + _TILE_MARGIN) for size in region.extents]
    spans = [span for span in spans if bounds(span)[1] >= INT32_LIMIT]
    if static := [span for span in spans if is_static(span)]:
        return [max(static)]
    return _envelope(spans)


def _envelope(sizes: list[Size]) -> list[Size]:
    """Returns fewer polynomials with the same maximum, or a slightly larger one, since each launch evaluates them."""
    merged: dict[frozenset[Size], dict[Size, int]] = {}
    for size in sizes:
        terms = {prod(factors): c for c, factors in monomials(size) if c > 0}
        largest = merged.setdefault(frozenset(terms) - {1}, {})
        largest.update({term: max(c, largest.get(term, 0)) for term, c in terms.items()})
    return [normal(sum(c * term for term, c in terms.items())) for terms in merged.values()]


def sectors(memory: Memory, element_bytes: int, axes: str) -> float:
    """Returns the bytes that a tile over `axes` moves for each byte that it wants."""
    terms = () if memory.tiles else (term for term in memory.access.terms if term.subaxis.axis in axes)
    return _spread(terms, element_bytes, _TILE)


def waste(memory: Memory, element_bytes: int, axes: str) -> float:
    """Returns the sectors that a tile moves, as a multiple of those of a loop that follows the tensor's layout."""
    return max(sectors(memory, element_bytes, axes) / _spread(memory.access.terms, element_bytes, UNBOUNDED), 1)


def _spread(terms: Iterable[Term], element_bytes: int, side: int) -> float:
    """Returns the bytes moved for each byte wanted, in a block of up to `side` positions along each axis."""
    dims = []
    for term in terms:
        extent = typical(term.subaxis.extent, guesses.MODERATE)
        step = typical(term.subaxis.step, guesses.MODERATE)
        dims.append((typical(term.stride, guesses.MODERATE), min(extent, cdiv(side, step))))
    run = 1  # of elements that lie side by side
    for stride, extent in sorted(dim for dim in dims if dim[1] > 1):
        if stride > run:
            return max(min(_SECTOR / element_bytes, stride) / run, 1)
        run = max(run, stride * extent)
    return 1
