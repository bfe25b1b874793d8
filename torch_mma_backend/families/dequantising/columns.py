"""Codes that lie side by side along N, as AWQ's do, where a register wants two neighbours along K.

Each word is loaded as two 16-bit halves. A half and the same half of the next k make a register, which holds a pair
for each of four columns (two, of 8-bit codes). A shift that depends on the row brings that row's pair to the bottom.

The dot's rows are in the order (field, word, half). For AWQ's 16 columns in two words, that is 0 1 8 9, 2 3 10 11,
4 5 12 13, 6 7 14 15. Neighbouring lanes then want neighbouring halves, which `ldmatrix.trans` gives them. Each group's
values are put in that order too, and the sums are put back after the loop.
"""

from dataclasses import replace

from ...codegen.kernel_ir import ops
from ...codegen.kernel_ir.nodes import Expr, Type, binary
from ...codegen.kernel_ir.ops import Bits
from ...codegen.lowering.frame import Frame
from ...ir.bits import Fields
from ...ir.dtype import DType
from .reading import Words, pair_gap
from .words import load_tile


def load_pairs(packing: Words, frame: Frame, k_group: int) -> list[Expr]:
    """For each k_group of the round, [rows, k_group / 2] words. The lowest field of each half is a code of that row."""
    out, fields = frame.out, packing.fields
    in_half = len(fields.order) // 2
    memory = replace(packing.memory, tensor=out.viewed_as(packing.memory.tensor, DType.I16))
    shifts = sum(field * fields.bits << 8 * i for i, field in enumerate(f for f in fields.order if f < in_half))
    shift = out.let("shift", binary("&", binary(">>", Bits(shifts), ops.arange(in_half) * 8), 255))
    k_groups: list[Expr] = []
    for each in frame.coarse("n", in_half).cut("k", k_group):
        halves = load_tile(memory, each)
        pairs = ops.call("pair_neighbours", halves, gives=Type(DType.I32, (1, each.shape[0], k_group // 2)))
        shifted = binary(">>", pairs, ops.place(shift, 0, 3))
        k_groups.append(out.let("words", ops.reshape(shifted, (frame.shape[0], k_group // 2))))
    return k_groups


def in_row_order(tile: Expr, fields: Fields) -> Expr:
    """A tile with a row for each column of the weights, in the order of the dot's rows."""
    if not tile.shape or tile.shape[0] == 1:
        return tile
    return ops.reshape(ops.permute(ops.reshape(tile, _factors(tile, fields)), (1, 3, 0, 2, 4)), tile.shape)


def in_column_order(tile: Expr, fields: Fields) -> Expr:
    """Undoes `in_row_order`."""
    words, above, halves, below, width = _factors(tile, fields)
    by_field = ops.reshape(tile, (above, below, words, halves, width))
    return ops.reshape(ops.permute(by_field, (2, 0, 3, 1, 4)), tile.shape)


def _factors(tile: Expr, fields: Fields) -> tuple[int, ...]:
    """Within a word, one bit of a column's number says which half has it. The bits around that say which field."""
    in_word, gap = len(fields.order), pair_gap(fields.order, len(fields.order) // 2)
    assert gap
    return tile.shape[0] // in_word, in_word // (2 * gap), 2, gap, tile.shape[1]
