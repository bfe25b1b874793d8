"""From 32-bit words of codes to 16-bit weights, two in each register, with no conversion instruction.

The two weights of a register are not neighbours along K. A dot doesn't mind, as long as both operands are in the same
order, so the activations are permuted to match: they are few, and the weights are many.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ...codegen.kernel_ir import ops
from ...codegen.kernel_ir.nodes import Expr, Type, binary, broadcast
from ...codegen.kernel_ir.ops import Bits
from ...codegen.lowering.emitter import Emitter
from ...ir import DType, Fields, Memory
from ...ir.factoring import HEADROOM
from ...ir.values import EXACT, whole_range
from .reading import LANES, Words

# For each type: the exponent of its least subnormal, and that of its greatest power of two.
_EXPONENTS = {DType.F16: (-24, 15), DType.BF16: (-133, 127)}


@dataclass(frozen=True)
class Unpacked:
    """`pairs[low, high]` has those fields of each word along its last axis. A weight is `pair * factor`."""

    pairs: dict[tuple[int, int], Expr]
    factor: Expr | None = None


@dataclass(frozen=True)
class Table:
    """16 values in registers: their low bytes as four words, their high bytes likewise, and what to multiply by."""

    planes: list[list[Expr]]
    factor: Expr | None


def unpack(out: Emitter, words: Expr, packing: Words, zero: Expr | None, dtype: DType, headroom: float) -> Unpacked:
    """Computes `(code - zero) / headroom`, rounded as eager rounds `code - zero`."""
    fields = packing.fields
    if fields.signed:  # flipping each sign bit adds half the range
        signs = sum(1 << (i + 1) * fields.bits - 1 for i in range(len(fields.order)))
        words = out.let("unsigned", binary("^", words, Bits(signs - 2**32)))
        half = float(2 ** (fields.bits - 1))
        zero = ops.full(half, dtype, (1, 1)) if zero is None else binary("+", zero, half)
    if dtype is DType.F16 or out.target.arch.has_packed_bf16:
        return codes_as_subnormals(out, words, fields.bits, zero, dtype, headroom)
    known = whole_range(packing.zero, len(packing.zero) - 1) if packing.zero else (0, 0)
    is_exact = known is not None and max(map(abs, known)) + 2**fields.bits <= EXACT[dtype]
    return codes_through_f32(out, words, fields, zero, headroom, is_exact=is_exact)


def codes_as_subnormals(
    out: Emitter, words: Expr, bits: int, zero: Expr | None, dtype: DType, headroom: float
) -> Unpacked:
    """Unpacks with a mask and a multiply-add for each two weights, on chips with packed arithmetic in the type.

    The bits of a code, with zeros above them, are the subnormal f16 `code * 2**-24`. One multiply-add takes that to
    `(code - zero) * 2**-9`, which is as far as an f16 factor reaches.
    """
    least, greatest = _EXPONENTS[dtype]
    exponent = min(least + greatest, -int(math.log2(headroom)))
    addend = ops.zeros((1, 1), dtype)
    if zero is not None:
        addend = out.let("addend", ops.cast(binary("*", ops.cast(zero, DType.F32), -(2.0**exponent)), dtype))
    upper, in_half = out.let("upper", binary(">>", words, 8)), 16 // bits
    pairs: dict[tuple[int, int], Expr] = {}
    for field in range(in_half):
        shift = field * bits % 8  # a byte's upper nibble stays where it is, and gets a smaller factor
        codes = binary("&", words if field * bits < 8 else upper, Bits((2**bits - 1 << shift) * 0x10001))
        pairs[field, field + in_half] = out.let("pair", _packed_fma(out, codes, exponent - least - shift, addend))
    factor = 2.0**-exponent / headroom
    return Unpacked(pairs, None if factor == 1 else ops.full(factor, DType.F32))


def codes_through_f32(
    out: Emitter, words: Expr, fields: Fields, zero: Expr | None, headroom: float, *, is_exact: bool
) -> Unpacked:
    """Unpacks bf16 with a mask and an f32 multiply-add for each weight, on chips with no bf16 arithmetic.

    A code in bits 8 to 23 of a word, with zeros around it, is the f32 `code * 2**(place - 149)`. The word's other codes
    get there by a rotation. If bf16 holds `code - zero` exactly, the weight is the upper half of the result.
    """
    bits = fields.bits
    addend: Expr | float = 0.0
    if zero is not None:
        addend = out.let("addend", binary("*", ops.cast(zero, DType.F32), -1 / HEADROOM))
    rotated = out.let("rotated", _permute(out, words, words, _selector(out, 2, 3, 0, 1)))

    def weight(field: int) -> Expr:
        place = field * bits
        source, place = (words, place) if 8 <= place < 24 else (rotated, (place + 16) % 32)
        code = ops.bitcast(binary("&", source, Bits(2**bits - 1 << place)), DType.F32)
        return out.let("weight", ops.call("tl.fma", code, 2.0 ** (149 - place) / HEADROOM, addend, gives=code.type))

    pairs: dict[tuple[int, int], Expr] = {}
    # Any two codes can share a register here, so along K they are neighbours, and the activations keep their order.
    neighbours = zip(fields.order[::2], fields.order[1::2], strict=True) if fields.axis == "k" else [(0, 16 // bits)]
    for first, second in neighbours:
        halves = [weight(first), weight(second)]
        if not is_exact and out.target.arch.rounds_bf16:
            pair = ops.cast(ops.join(*halves), DType.BF16)
        else:
            halves = halves if is_exact else [ops.call("nearest_bf16", half, gives=half.type) for half in halves]
            low, high = (ops.bitcast(half, DType.I32) for half in halves)
            pair = _halves(_permute(out, low, high, _selector(out, 2, 3, 6, 7)), DType.BF16)
        pairs[first, second] = out.let("pair", pair)
    return Unpacked(pairs, None if headroom == HEADROOM else ops.full(HEADROOM / headroom, DType.F32))


def look_up_in_registers(out: Emitter, words: Expr, table: Table, scale: Expr | None, dtype: DType) -> Unpacked:
    """Looks codes up in a table of 16 values, such as NF4's or MXFP4's, which stays in eight registers.

    A byte permute picks four of eight bytes at once. So the low bytes of four codes' values take three: one in each
    half of the table, and one between those by the codes' top bits. The high bytes take three more, and pairing two.
    `scale` has a column for each short group.
    """
    while scale and scale.shape[1] < words.shape[1]:
        # After a broadcast in place of these joins, Triton would send the weights through shared memory.
        scale = out.let("word_scale", ops.reshape(ops.join(scale, scale), (scale.shape[0], 2 * scale.shape[1])))
    selectors = _nibble_selectors if out.target.arch.platform.selector_bits == 4 else _byte_selectors
    pairs: dict[tuple[int, int], Expr] = {}
    for fields, within_half, between_halves in selectors(out, words):
        looked_up = []
        for name, plane in zip(("low_bytes", "high_bytes"), table.planes, strict=True):
            first, second = (_permute(out, plane[i], plane[i + 1], within_half) for i in (0, 2))
            looked_up.append(out.let(name, _permute(out, first, second, between_halves)))
        low, high = looked_up
        for i, j in (0, 2), (1, 3), (0, 1), (2, 3):
            if fields[j] == fields[i] + 2:
                pair = _permute(out, low, high, _selector(out, i, i + 4, j, j + 4))
                weights = _packed_mul(out, pair, scale) if scale else _halves(pair, dtype)
                pairs[fields[i], fields[j]] = out.let("pair", weights)
    return Unpacked(pairs, table.factor)


def in_dot_order(unpacked: Unpacked, activations: Expr, order: Sequence[int], run: int) -> tuple[Expr, Expr]:
    """Returns the weights as [n, k] and the activations as [k, m], in an order that leaves each lane its own words.

    `run` is how many neighbours along K Triton gives a lane. Another number is still right, but slow.
    """
    ks = {pair: (order.index(pair[0]), order.index(pair[1])) for pair in unpacked.pairs}
    (gap,) = {high - low for low, high in ks.values()}
    halves = [unpacked.pairs[pair] for pair in sorted(ks, key=ks.__getitem__)]
    columns = halves[0].shape[0]
    if len(halves) == 2:
        weights = ops.permute(ops.join(*halves), (0, 1, 3, 2))
    else:
        weights = ops.permute(ops.join(ops.join(*halves[:2]), ops.join(*halves[2:])), (0, 1, 4, 3, 2))
    rows, depth = activations.shape
    activations = ops.permute(ops.reshape(activations, (rows, depth // (2 * gap), 2, gap)), (0, 1, 3, 2))

    def dealt(tile: Expr, lines: int) -> Expr:
        by_lane = ops.reshape(tile, (lines, LANES, depth // LANES // run, run))
        return ops.reshape(ops.permute(by_lane, (0, 2, 1, 3)), (lines, depth))

    return dealt(weights, columns), ops.transpose(dealt(activations, rows))


def _nibble_selectors(out: Emitter, words: Expr) -> list[tuple[Sequence[int], Expr, Expr]]:
    """Returns for each four codes their fields, the selector within a half of the table, and the one between halves."""
    within = out.let("within", binary("&", words, Bits(0x77777777)))
    between = out.let("between", _and_or(out, binary(">>", words, 1), 0x44444444, 0x32103210))
    upper_within = out.let(f"upper_{within.name}", binary(">>", within, 16))
    upper_between = out.let(f"upper_{between.name}", binary(">>", between, 16))
    return [((0, 1, 2, 3), within, between), ((4, 5, 6, 7), upper_within, upper_between)]


def _byte_selectors(out: Emitter, words: Expr) -> list[tuple[Sequence[int], Expr, Expr]]:
    return [
        (
            range(field, 8, 2),
            out.let("within", binary("&", binary(">>", words, 4) if field else words, Bits(0x07070707))),
            out.let("between", _and_or(out, binary(">>", words, 4 * field + 1), 0x04040404, 0x03020100)),
        )
        for field in range(2)
    ]


def load_table(out: Emitter, table: Memory, dtype: DType, headroom: float, *, prescaled: bool) -> Table:
    assert table.gather
    pointers = out.tensor(table.tensor) + ops.size(table.access.offset) + ops.arange(16) * ops.size(table.gather.stride)
    values: Expr = out.let("table", ops.load(pointers, None))
    factor = None
    if dtype is DType.F16 and (prescaled or values.dtype is not dtype):  # its range may be too small
        values = out.let("table", ops.cast(values, DType.F32))
        factor = out.let("table_unit", ops.call("leading_power_of_two", values, gives=Type(DType.F32)))
        values = binary("/", values, factor)
    elif headroom != 1:
        values = binary("*", ops.cast(values, DType.F32), 1 / headroom)
    bits = out.let("table_bits", ops.cast(ops.bitcast(ops.cast(values, dtype), DType.I16), DType.I32))

    def word(first: int, shift: int) -> Expr:
        return out.let("plane", ops.call("four_bytes", bits, first, shift, gives=Type(DType.I32)))

    return Table([[word(first, shift) for first in range(0, 16, 4)] for shift in (0, 8)], factor)


def _packed_fma(out: Emitter, codes: Expr, exponent: int, addend: Expr) -> Expr:
    """Computes `codes * 2**exponent + addend` on both halves of each register."""
    dtype = addend.dtype
    if not out.target.arch.platform.allows_inline_assembly:
        pairs = _halves(codes, dtype)
        addend = ops.join(addend, addend) if addend.shape else addend
        return ops.call("tl.fma", pairs, ops.full(2.0**exponent, dtype), addend, gives=pairs.type)
    factor = exponent + 15 << 10 if dtype is DType.F16 else exponent + 127 << 7
    return _ptx_fma(dtype, codes, Bits(factor * 0x10001), _twice(addend))


def _packed_mul(out: Emitter, pairs: Expr, scale: Expr) -> Expr:
    dtype = scale.dtype
    if not out.target.arch.platform.allows_inline_assembly:
        wide = dtype if dtype is DType.F16 else DType.F32  # gfx950 rounds a cast in hardware, but no bf16 product
        product = binary("*", *(ops.cast(side, wide) for side in (_halves(pairs, dtype), ops.join(scale, scale))))
        return ops.cast(product, dtype)
    return _ptx_fma(dtype, pairs, _twice(scale), 0)


def _ptx_fma(dtype: DType, *registers: Expr | int) -> Expr:
    return _halves(_ptx(f"fma.rn.{dtype.short}x2 $0, $1, $2, $3;", *registers), dtype)


def _twice(value: Expr) -> Expr:
    return ops.call("twice", value, gives=Type(DType.I32, value.shape))


def _and_or(out: Emitter, value: Expr, mask: int, bits: int) -> Expr:
    if out.target.arch.platform.allows_inline_assembly:
        return _ptx("lop3.b32 $0, $1, $2, $3, 0xea;", value, Bits(mask), Bits(bits))
    hidden = out.let("bits", ops.call("in_vector_register", Bits(bits), gives=Type(DType.I32, (1, 1))))
    return binary("|", binary("&", value, Bits(mask)), hidden)


def _permute(out: Emitter, low: Expr, high: Expr, selector: Expr | int) -> Expr:
    """Each selector picks a byte: 0 to 3 of `low`, or 4 to 7 of `high`."""
    permuted = _ptx("prmt.b32 $0, $1, $2, $3;", low, high, selector)
    if out.target.arch.platform.allows_inline_assembly:
        return permuted
    return ops.call("v_perm", high, low, selector, gives=permuted.type)


def _selector(out: Emitter, *sources: int) -> int:
    return Bits(sum(byte << i * out.target.arch.platform.selector_bits for i, byte in enumerate(sources)))


def _ptx(instruction: str, *args: Expr | int) -> Expr:
    shape = broadcast(*(arg.shape for arg in args if isinstance(arg, Expr)))
    return ops.call("ptx", instruction, *args, gives=Type(DType.I32, shape))


def _halves(pairs: Expr, dtype: DType) -> Expr:
    return ops.call("halves", pairs, dtype, gives=Type(dtype, (*pairs.shape, 2)))
