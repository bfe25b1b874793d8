"""Planning for the K loop that scales after its dot (`codegen/loops/quantised.py`): its tiles, and what they cost."""

import itertools
from collections.abc import Iterator

from ..ir.dtype import DType
from ..ir.plan import Schedule
from ..targets import Target
from .dequantisation import Dequantisation
from .distribution import Shape
from .work import Work

_MOST_ROWS = 64  # with more, multiplying is the bound, and a tile's partial sums would double its registers
_MOST_SLABS = 8  # each is a dot in the unrolled round
# Instructions for each weight, counted in compiled loops
_UNPACKING, _LOOKUP, _CONVERTING = 1.4, 2.9, 3
_PERMUTING = 4  # for each activation


def quantised_tiles(work: Work, target: Target) -> Iterator[tuple[Shape, int]]:
    """Tiles as M x N x K, with their warps. Each warp takes its own 16 or 32 columns of the weights."""
    if not work.dequantisation or work.side("m") > _MOST_ROWS or work.multiples[2] > 1 or work.multiples[0] > 16:
        return
    reading, rows = _reading(work, target), max(work.side("m"), 16)
    for warps, columns, depth in itertools.product((2, 4, 8), (16, 32), (64, 128, 256)):
        suits_k = reading.depth <= depth <= _MOST_SLABS * reading.slab and depth < 2 * max(work.k, reading.depth)
        if suits_k and max(rows, work.multiples[1]) <= warps * columns <= max(work.side("n"), work.multiples[1], 64):
            yield (rows, warps * columns, depth), warps


def instructions_for_each_weight(work: Work, schedule: Schedule, target: Target) -> float:
    (rows, columns, _), reading = schedule.tile, _reading(work, target)
    unpacking = _CONVERTING if reading.words is None else _LOOKUP if reading.words.table else _UNPACKING
    return unpacking + rows / reading.slab + _PERMUTING * rows / columns


def loop_registers(work: Work, schedule: Schedule, target: Target) -> float:
    """Beside the accumulator, for one product: a round's codes, and a slab's weights, activations and partial sums."""
    (rows, columns, depth), lanes = schedule.tile, schedule.warps * target.arch.warp_size
    reading = _reading(work, target)
    bits = reading.words.fields.bits if reading.words else DType.I8.bits
    return (columns * (depth * bits / 32 + reading.slab / 2 + 2 * rows) + rows * depth / 2) / lanes


def _reading(work: Work, target: Target) -> Dequantisation:
    assert work.dequantisation
    return work.dequantisation.on(target)
