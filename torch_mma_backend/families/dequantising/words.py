"""Loads codes as 32-bit words, so that each lane gets those whose weights the matrix instruction wants from it.

Along K: four lanes share a row of the instruction's left operand, and each takes a quarter of a k_group's words.
The shapes here lead Triton to that layout. Any other would be right too, but would send the
widened weights through shared memory.

Along N, as in AWQ: a register still wants two neighbours along K.
Each word is loaded as two 16-bit halves. A half and the same half of the next k make a register, which holds a pair
for each of four columns (two, of 8-bit codes). A shift that depends on the row brings that row's pair to the bottom.

The dot's rows are in the order (field, word, half). For AWQ's 16 columns in two words, that is 0 1 8 9, 2 3 10 11,
4 5 12 13, 6 7 14 15. Neighbouring lanes then want neighbouring halves, which `ldmatrix.trans` gives them. Each group's
values are put in that order too, and the sums are put back after the loop.
"""

from dataclasses import replace

from ...codegen.config import Config
from ...codegen.kernel_ir import ops
from ...codegen.kernel_ir.nodes import Expr, Induction, Type, binary
from ...codegen.kernel_ir.ops import Bits
from ...codegen.lowering.emitter import Emitter
from ...codegen.lowering.frame import Frame
from ...codegen.lowering.pointers import Pointers
from ...ir import DType, Fields, Memory
from .reading import LANES, MAX_K_GROUP, Words, pair_gap


def load_words(packing: Words, frame: Frame, k_group: int) -> list[Expr]:
    """Loads the words of each k_group of the round, as [n, words]."""
    out, memory, in_word = frame.out, packing.memory, len(packing.fields.order)
    if packing.fields.dtype is not DType.I32:
        memory = replace(memory, tensor=out.viewed_as(memory.tensor, DType.I32))
    if out.config.mfma_size:
        along_k = memory.access.along("k")[0].stride == 1
        load = _load_by_lane if along_k else load_tile
        return [load(memory, part) for part in frame.cut("k", k_group)]
    depth = frame.shape[1] if is_split_for_wgmma(packing, out.config) else min(MAX_K_GROUP, frame.shape[1])
    loaded = [load_tile(memory, part) for part in frame.cut("k", depth)]
    return [piece for words in loaded for piece in _split(out, words, k_group // in_word)]


def is_split_for_wgmma(packing: Words, config: Config) -> bool:
    """Says whether words and their short scales are loaded for a whole round, and then split into k_groups.

    Two loads that meet in the weights compete for their layout. For wgmma, Triton finds the right one only if it has
    to split both; for mma.sync, only if it splits neither, and the words are loaded first.
    """
    return bool(packing.short_scale) and config.uses_wgmma


def load_tile(memory: Memory, frame: Frame) -> Expr:
    pointers = Pointers.of(memory, frame, whole=True)
    return frame.out.let("words", pointers.load(pointers.in_loop(), 0, frame.out.config.weight_cache_hint))


def _split(out: Emitter, words: Expr, width: int) -> list[Expr]:
    """Splits a load into k_groups of `width` words.

    With the columns and the lanes innermost, they leave shared memory as wanted.
    """
    columns, count = words.shape[0], words.shape[1] // width
    if count == 1:
        return [words]
    by_lane = ops.permute(ops.reshape(words, (columns, count, LANES, width // LANES)), (3, 0, 2, 1))
    pieces = [ops.reshape(by_lane, (*by_lane.shape[:3], *(2,) * (count.bit_length() - 1)))]
    while len(pieces) < count:
        half = Type(DType.I32, pieces[0].shape[:-1])
        halves = [out.unpack(ops.call("tl.split", piece), even=half, odd=half) for piece in pieces]
        pieces = [pair[i] for i in range(2) for pair in halves]
    return [out.let("words", ops.reshape(ops.permute(piece, (1, 2, 0)), (columns, width))) for piece in pieces]


def _load_by_lane(memory: Memory, frame: Frame) -> Expr:
    """Loads a k_group's words for MFMA, so that they pass through neither LDS nor shuffles.

    Triton deals the rows of a load to lanes in order. So the load has a row for each lane: of 64, lane i takes column
    `i % 16` of the weights, and quarter `i // 16` of its words.
    """
    out = frame.out
    columns = frame.shape[0]
    (along_k,) = memory.access.along("k")
    words = frame.coarse("k", along_k.subaxis.step).spans["k"]
    lane, per_lane = out.let("lane", out.arange(columns * LANES)), words.size // LANES
    rows = frame.with_span("n", frame.spans["n"].at(out, lane // 64 * 16 + lane % 16))
    start = lane // 16 % LANES * per_lane
    assert isinstance(start, Expr)
    word = out.let("word", words.first + ops.place(start, 0, 2) + ops.place(out.arange(per_lane), 1, 2))
    first = Pointers.of(memory.without("k"), rows).addresses() + word
    pointers = out.let("word_ptrs", Induction(first, words.stride, first.type))
    mask = ops.both([rows.mask("n"), words.mask and binary("<", word, words.end - words.moved)])
    loaded = ops.load(pointers, mask, 0, cache_modifier=out.config.weight_cache_hint)
    by_lane = ops.reshape(loaded, (columns // 16, LANES, 16, per_lane))
    return out.let("words", ops.reshape(ops.permute(by_lane, (0, 2, 1, 3)), (columns, words.size)))


def load_pairs(packing: Words, frame: Frame, k_group: int) -> list[Expr]:
    """Loads [rows, k_group / 2] words for each k_group. The lowest field of each half is a code of that row."""
    out, fields = frame.out, packing.fields
    in_half = len(fields.order) // 2
    memory = replace(packing.memory, tensor=out.viewed_as(packing.memory.tensor, DType.I16))
    shifts = sum(field * fields.bits << 8 * i for i, field in enumerate(f for f in fields.order if f < in_half))
    shift = out.let("shift", binary("&", binary(">>", Bits(shifts), ops.arange(in_half) * 8), 255))
    k_groups: list[Expr] = []
    for part in frame.coarse("n", in_half).cut("k", k_group):
        halves = load_tile(memory, part)
        pairs = ops.call("pair_neighbours", halves, gives=Type(DType.I32, (1, part.shape[0], k_group // 2)))
        shifted = binary(">>", pairs, ops.place(shift, 0, 3))
        k_groups.append(out.let("words", ops.reshape(shifted, (frame.shape[0], k_group // 2))))
    return k_groups


def in_row_order(tile: Expr, fields: Fields) -> Expr:
    """Reorders a tile that has a row for each column of the weights into the order of the dot's rows."""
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
