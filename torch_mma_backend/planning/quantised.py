"""Planning for the K loop that scales after its dot (`codegen/loops/quantised.py`): its tiles, and what they cost."""

import itertools
from collections.abc import Iterator

from ..ir.dtype import DType
from ..ir.plan import Schedule
from ..ir.program import loads
from ..targets import Family, Target
from .dequantisation import LANES, Dequantisation
from .distribution import MNK
from .work import Work

_MOST_ROWS = 64  # with more, multiplying is the bound, and a tile's partial sums would double its registers
_MOST_SLABS = 8  # each is a dot in the unrolled round
# Instructions for each weight, counted in compiled loops
_UNPACKING, _LOOKUP, _PRESCALING, _CONVERTING = 1.4, 2.9, 0.7, 3
_SCALING = 2  # where an offset keeps the scale before the dot
_PERMUTING = 4  # for each activation


def quantised_tiles(work: Work, target: Target) -> Iterator[tuple[MNK, int]]:
    """Tiles as M x N x K, with their warps. Each warp takes its own 16 or 32 columns of the weights."""
    if not work.dequantisation or work.side("m") > _MOST_ROWS or work.multiples[2] > 1 or work.multiples[0] > 16:
        return
    reading, rows = _reading(work, target), max(work.side("m"), 16)
    for warps, columns, depth in itertools.product((2, 4, 8), (16, 32), (64, 128, 256)):
        suits_k = reading.depth <= depth <= _MOST_SLABS * reading.slab and depth < 2 * max(work.k, reading.depth)
        if suits_k and max(rows, work.multiples[1]) <= warps * columns <= max(work.side("n"), work.multiples[1], 64):
            yield (rows, warps * columns, depth), warps


def keeps_weights_in_registers(work: Work, schedule: Schedule, target: Target) -> bool:
    """With 32 columns for each warp, NVIDIA's compiler may take the weights' layout from a zero point or a short scale.

    They then go through shared memory, which doubles the loop.
    """
    reading, (_, columns, depth) = _reading(work, target), schedule.tile
    if not reading.words or schedule.mfma_size or columns < 32 * schedule.warps:
        return True
    if reading.words.short_scale:
        return not schedule.uses_wgmma
    return not (reading.words.zero or reading.offset or reading.wide_zero) or depth > reading.slab


def instructions_for_each_weight(work: Work, schedule: Schedule, target: Target) -> float:
    (rows, columns, _), reading = schedule.tile, _reading(work, target)
    unpacking = _CONVERTING if reading.words is None else _LOOKUP if reading.words.table else _UNPACKING
    if reading.words and reading.words.short_scale:
        unpacking += _PRESCALING
    if reading.offset or reading.wide_zero:
        unpacking += _SCALING
    return unpacking + rows / reading.slab + _PERMUTING * rows / columns


def loop_registers(work: Work, schedule: Schedule, target: Target) -> float:
    """Beside the accumulator, for one product: a round's codes, and a slab's weights, activations and partial sums."""
    (rows, columns, depth), lanes = schedule.tile, schedule.warps * target.arch.warp_size
    reading = _reading(work, target)
    bits = reading.words.fields.bits if reading.words else DType.I8.bits
    return (columns * (depth * bits / 32 + reading.slab / 2 + 2 * rows) + rows * depth / 2) / lanes


def k_width(reading: Dequantisation, schedule: Schedule, target: Target) -> int:
    """The neighbours along K that Triton gives a lane, of weights that were unpacked from words."""
    assert reading.words
    intrinsic = next(each for each in target.arch.intrinsics if each.name == schedule.intrinsic)
    width = intrinsic.k // LANES if intrinsic.family is Family.MFMA else 2
    if intrinsic.family is Family.MMA_SYNC:
        # It takes a joined operand for one that was packed two to an element of the narrowest tensor behind it.
        # From 3.8 it does so only if that is of bytes.
        has_bytes = any(op.dtype.bits == 8 for op, _ in loads(reading.words.zero or reading.words.short_scale or ()))
        width = 8 if has_bytes else 4 if target.triton < (3, 8) else 2
    return min(width, reading.slab // LANES)


def _reading(work: Work, target: Target) -> Dequantisation:
    assert work.dequantisation
    return work.dequantisation.on(target)
