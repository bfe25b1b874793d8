"""Operators that only dequantisation needs: views of bits, powers of two, integer division, and NVFP4's codes."""

from collections.abc import Callable

import torch
from torch.fx import Node

from ...ir import Access, Builder, DType, Memory, Op, Program, SubAxis
from ...ir.index_expressions import divided, is_never_negative, lies_within
from ...ir.substitution import expression_of, floor_divide, position_of, remainder
from ...ir.values import whole_range
from ..graph.nodes import argument, aten_name, dtype_of, fake, positional
from .translate import SHIFTS, position

Read = Callable[[Node], int]

_BIAS, _MANTISSA_BITS = 127, 23
_FARTHEST = 3 * _BIAS  # no f32 but 0 stays in range when its exponent moves this far


def translate(node: Node, builder: Builder, read: Read) -> int | None:
    """Translate a node that is one of these operators, and return None for any other."""
    name, dtype = aten_name(node), dtype_of(node)
    first, second, *_ = *positional(node), None, None
    if dtype is None or not isinstance(first, Node) or not isinstance(fake(first), torch.Tensor):
        return None
    if name == "convert_element_type" and fake(first).dtype is torch.float8_e8m0fnu:
        return builder.cast(_from_e8m0(builder, read(first)), dtype)
    if name == "ldexp" and dtype in (DType.F16, DType.BF16, DType.F32) and second and _is_integer(dtype_of(second)):
        return builder.cast(_ldexp(builder, builder.cast(read(first), DType.F32), read(second)), dtype)
    if not _is_integer(dtype):
        return None
    if name in ("div", "remainder", "fmod") and isinstance(second, int) and 0 < second <= torch.iinfo(dtype.torch).max:
        floors = name == "remainder" or argument(node, "rounding_mode") == "floor"
        return _divide(builder, builder.cast(read(first), dtype), second, int(name != "div"), floors=floors)
    if name in SHIFTS and isinstance(second, Node) and _is_integer(dtype_of(second)):
        by = expression_of(builder.ops[read(second)])
        if by and lies_within(by, 0, dtype.bits - 1):  # so it needs no guard
            return builder.apply(SHIFTS[name], builder.cast(read(first), dtype), position_of(builder, by, dtype))
    return None


def as_position(builder: Builder, value: int) -> int:
    """Fold integer arithmetic on positions into one, so that `arange(K) // 8` is an address and not a gather."""
    found, dtype = _expression(builder, value), builder.dtype(value)
    return value if found is None else position_of(builder, found, dtype)


def reinterpret(builder: Builder, value: int, dtype: DType) -> int:
    """Return the same bits, as another type of the same width."""
    if builder.dtype(value).is_float or dtype.is_float:
        return value if builder.dtype(value) is dtype else builder.apply("bitcast", value, dtype=dtype)
    return builder.cast(value, dtype)


def _expression(builder: Builder, value: int) -> Access | None:
    op = builder.ops[value]
    if not op.args or op.memory or not _is_integer(op.dtype):
        return expression_of(op)
    if op.kind not in ("cast", "add", "sub", "mul", "shl", "shr", "and"):
        return None
    right = _expression(builder, op.args[-1])
    left = right and _expression(builder, op.args[0])
    found, limits = left and right and _combined(op, left, right), torch.iinfo(op.dtype.torch)
    # A dynamic size has no proven bound, but it is an int64 itself.
    return found if found and (op.dtype is DType.I64 or lies_within(found, limits.min, limits.max)) else None


def _combined(op: Op, left: Access, right: Access) -> Access | None:
    if op.kind in ("cast", "add", "sub"):
        return left if op.kind == "cast" else left.plus(right, 1 if op.kind == "add" else -1)
    if op.kind in ("mul", "and") and not left.terms:
        left, right = right, left
    if right.terms or not isinstance(by := right.offset, int) or not (op.kind == "mul" or by >= 0) or abs(by) >= 2**31:
        return None
    if op.kind == "and":
        parts = divided(left, by + 1) if (by + 1).bit_count() == 1 else None
        return parts and parts[1]
    if op.kind == "shr":
        parts = divided(left, 2**by)
        return parts and parts[0]
    return Access().plus(left, by if op.kind == "mul" else 2**by) if op.kind == "mul" or by < 31 else None


def _divide(builder: Builder, value: int, by: int, part: int, *, floors: bool) -> int | None:
    """Return the quotient if `part` is 0, and the remainder if it is 1. Unless it `floors`, it rounds towards zero."""
    known, span = expression_of(builder.ops[value]), whole_range(tuple(builder.ops), value)
    is_natural = is_never_negative(known) if known else span is not None and span[0] >= 0
    if known and (floors or is_natural) and (parts := divided(known, by)):
        return position_of(builder, parts[part], builder.dtype(value))
    if is_natural or (floors and by.bit_count() == 1):
        return (floor_divide, remainder)[part](builder, value, by)
    return None


def _is_integer(dtype: DType | None) -> bool:
    return dtype is not None and not dtype.is_float and dtype is not DType.BOOL


def _power_of_two(builder: Builder, biased: int) -> int:
    """Make the f32 `2.0 ** (biased - 127)`, for 0 to 255. The least is a subnormal, and the greatest is infinite."""
    bits = builder.apply("shl", builder.cast(biased, DType.I32), builder.constant(_MANTISSA_BITS, DType.I32))
    bits = builder.apply("maximum", bits, builder.constant(1 << _MANTISSA_BITS - 1, DType.I32))
    return builder.apply("bitcast", bits, dtype=DType.F32)


def _from_e8m0(builder: Builder, byte: int) -> int:
    is_nan = builder.apply("eq", byte, builder.constant(255, DType.U8), dtype=DType.BOOL)
    return builder.apply("where", is_nan, builder.constant(float("nan"), DType.F32), _power_of_two(builder, byte))


def _ldexp(builder: Builder, value: int, exponent: int) -> int:
    """Scale by a power of two: in one factor for an e8m0 byte, whose NaN becomes infinity, and otherwise in three."""

    def clamped(value: int, limit: int) -> int:
        above = builder.apply("maximum", value, builder.constant(-limit, DType.I64))
        return builder.apply("minimum", above, builder.constant(limit, DType.I64))

    span, steps = whole_range(tuple(builder.ops), exponent), [exponent]
    if span is None or span[0] < -_BIAS or span[1] > _BIAS + 1:
        rest, steps = clamped(builder.cast(exponent, DType.I64), _FARTHEST), []
        for _ in range(3):
            steps.append(clamped(rest, _BIAS))
            rest = builder.apply("sub", rest, steps[-1])
    for step in steps:
        biased = builder.apply("add", builder.cast(step, DType.I32), builder.constant(_BIAS, DType.I32))
        value = builder.apply("mul", value, _power_of_two(builder, biased))
    return value


def widened_nvfp4(codes: Memory, scales: Memory) -> Program:
    """Return the prologue that widens NVFP4 to bf16, which holds each code times its scale exactly.

    A code's bits become the sign, the low exponent bits and the top mantissa bit of an f16: its value / 2**14.
    """
    builder = Builder()

    def bits(kind: str, value: int, other: int) -> int:
        return builder.apply(kind, value, builder.constant(other, DType.I32))

    byte = builder.cast(builder.add(Op("load", DType.U8, memory=codes)), DType.I32)
    half = position(builder, ((SubAxis("k", 1, 2, leading=False),),), DType.I32)
    code = builder.apply("shr", byte, bits("shl", half, 2))
    placed = builder.apply("or", bits("shl", bits("and", code, 7), 9), bits("shl", bits("and", code, 8), 12))
    small = builder.apply("bitcast", builder.cast(placed, DType.I16), dtype=DType.F16)
    scale = builder.cast(builder.add(Op("load", DType.E4M3, memory=scales)), DType.F32)
    factor = builder.apply("mul", scale, builder.constant(2**14, DType.F32))
    value = builder.apply("mul", builder.cast(small, DType.F32), factor)
    return builder.finish([builder.cast(value, DType.BF16)])[0]
