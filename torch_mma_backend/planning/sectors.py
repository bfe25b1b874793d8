"""What a strided access costs. Memory moves in sectors of 32 bytes, however few of them a kernel wants.

A tile of bf16 that is stored through `m * 49152 + n * 128 + b` has its elements 256 bytes apart. Each takes a sector
of its own, which is 16 times the bytes. The rest of each sector belongs to other programs, which run much later.
"""

from ..ir.program import Memory
from ..ir.sizes import cdiv, typical

_SECTOR = 32
_TILE = 128
_TYPICAL = 256


def waste(memory: Memory, element_bytes: int, axes: str) -> float:
    """How many times more sectors a tile over `axes` moves than a loop that is free to follow the tensor's layout."""
    if memory.tiles:
        return 1
    anywhere, in_tile = [], []
    for term in memory.access.terms:
        stride, extent = typical(term.stride, _TYPICAL), typical(term.subaxis.extent, _TYPICAL)
        anywhere.append((stride, extent))
        if term.subaxis.axis in axes:
            in_tile.append((stride, min(extent, cdiv(_TILE, typical(term.subaxis.step, _TYPICAL)))))
    if sum(extent > 1 for _, extent in in_tile) == 0:
        return 1  # one element serves the whole tile
    return max(_spread(in_tile, element_bytes) / _spread(anywhere, element_bytes), 1)


def _spread(dims: list[tuple[int, int]], element_bytes: int) -> float:
    """Bytes moved for each byte that is wanted, of a block with these strides and extents."""
    run = 1
    for stride, extent in sorted(dim for dim in dims if dim[1] > 1):
        if stride > run:
            return max(min(_SECTOR / element_bytes, stride) / run, 1)
        run = max(run, stride * extent)
    return 1
