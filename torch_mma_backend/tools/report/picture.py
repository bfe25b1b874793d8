"""Draws an encoding: which lane holds which element of a tile."""

import math

import torch

from ...ir.encoding import Encoding, unpack

_CELL = 15
_MOST_ROWS, _MOST_COLUMNS = 32, 64


def holders(encoding: Encoding, lanes: int, per_lane: int) -> list[list[int]]:
    """For each element of a tile, along `inner_tiles`: the lane whose load of `per_lane` elements brings it."""
    in_memory = torch.arange(math.prod(encoding.inner_tiles), device="cpu") // per_lane % lanes
    rows, columns = (encoding.inner_tiles[dim] for dim in encoding.inner_dims)
    tile = unpack(in_memory.view(1, 1, *encoding.memory_shape), encoding, rows, columns)
    return (tile.T if encoding.transposed else tile).tolist()


def draw(encoding: Encoding, lanes: int, per_lane: int) -> str:
    """An SVG of the tile's top left corner, with a lane's number and colour in each element."""
    grid = [row[:_MOST_COLUMNS] for row in holders(encoding, lanes, per_lane)[:_MOST_ROWS]]
    cells = (
        f'<rect x="{x * _CELL}" y="{y * _CELL}" width="{_CELL - 1}" height="{_CELL - 1}" '
        f'fill="hsl({lane * 360 // lanes} 65% {72 + 14 * (lane % 2)}%)"/>'
        f'<text x="{x * _CELL + 7}" y="{y * _CELL + 10}">{lane}</text>'
        for y, row in enumerate(grid)
        for x, lane in enumerate(row)
    )
    width, height = len(grid[0]) * _CELL, len(grid) * _CELL
    return f'<svg role="img" aria-label="lanes" width="{width}" viewBox="0 0 {width} {height}">{"".join(cells)}</svg>'
