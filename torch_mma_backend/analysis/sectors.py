"""What a strided access costs. Memory moves in sectors of 32 bytes, however few of them a kernel wants.

A tile of bf16 that is stored through `m * 49152 + n * 128 + b` has its elements 256 bytes apart. Each takes a sector
of its own, which is 16 times the bytes. The rest of each sector belongs to other programs, which run much later.
"""

from collections.abc import Iterable

from ..ir import guesses
from ..ir.indexing import Term
from ..ir.program import Memory
from ..ir.sizes import UNBOUNDED, cdiv, typical

_SECTOR = 32
_TILE = 128


def sectors(memory: Memory, element_bytes: int, axes: str) -> float:
    """The bytes that a tile over `axes` moves for each byte that it wants."""
    terms = () if memory.tiles else (term for term in memory.access.terms if term.subaxis.axis in axes)
    return _spread(terms, element_bytes, _TILE)


def waste(memory: Memory, element_bytes: int, axes: str) -> float:
    """How many times more sectors that is than a loop moves which is free to follow the tensor's layout."""
    return max(sectors(memory, element_bytes, axes) / _spread(memory.access.terms, element_bytes, UNBOUNDED), 1)


def _spread(terms: Iterable[Term], element_bytes: int, side: int) -> float:
    """For a block that has up to `side` positions along each axis."""
    dims = []
    for term in terms:
        stride, step, extent = (
            typical(each, guesses.MODERATE) for each in (term.stride, term.subaxis.step, term.subaxis.extent)
        )
        dims.append((stride, min(extent, cdiv(side, step))))
    run = 1  # of elements that lie side by side
    for stride, extent in sorted(dim for dim in dims if dim[1] > 1):
        if stride > run:
            return max(min(_SECTOR / element_bytes, stride) / run, 1)
        run = max(run, stride * extent)
    return 1
