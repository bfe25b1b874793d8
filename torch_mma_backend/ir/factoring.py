"""Takes a scale that is the same all along K out of an operand, so that it can be applied once, after the sum.

The sum must not overflow where eager's, which has the scale in it, doesn't. So in the types that have the range of the
f32 accumulator, a power of two stays in the operand, which rounds nothing.
"""

from dataclasses import dataclass

from .dtype import DType
from .program import Builder, Program, axes_of, number
from .values import holds_exactly

WIDE_RANGE = (DType.BF16, DType.F32)  # an f16 could overflow or underflow without its scale
HEADROOM = 2.0**16  # how much smaller a sum is kept, where its scale is not yet known
_EXPONENT_BITS = 0x7F800000
_LEAST_POWER = 2.0**-100  # bf16 still holds every code times this


@dataclass(frozen=True)
class Factors:
    rows: Program  # reads no statistic, and is rounded once, to the operand's type
    scale: Program  # in f32, and the same all along k; it is HEADROOM times larger for the rows being so much smaller


def reading_statistics(program: Program) -> set[int]:
    found: set[int] = set()
    for i, op in enumerate(program):
        if op.kind == "statistic" or found.intersection(op.args):
            found.add(i)
    return found


def factor_row_scale(operand: Program, in_loop: DType | None = None) -> Factors | None:
    """Splits a normalised operand into rows and a scale: `gain * (x * rsqrt(s))` is `rsqrt(s)` times `gain * x`.

    Returns None unless the statistics reach the operand only as a factor, which LayerNorm's mean does not.
    `in_loop` is the type of rows that a K loop computes. If that is f32, it can stand for an f16 operand too.
    """
    dtype = in_loop or operand[-1].dtype
    skipped = (operand[-1].dtype, DType.F32) if in_loop in WIDE_RANGE else WIDE_RANGE  # these roundings are not made
    builder, axes, scaled = Builder(), axes_of(operand), reading_statistics(operand)
    values, scale = builder.splice(operand), builder.constant(1, DType.F32)
    value, steps = len(operand) - 1, list[tuple[str, int]]()
    while value in scaled:
        op = operand[value]
        if op.dtype not in skipped or op.kind not in ("cast", "mul", "div"):
            return None
        if op.kind == "cast":
            value = op.args[0]
            continue
        first, second = op.args
        if op.kind == "mul" and ("k" not in axes[first] or (first not in scaled and "k" in axes[second])):
            first, second = second, first
        if second not in scaled:
            steps.append((op.kind, second))
        elif "k" not in axes[second]:
            scale = builder.apply(op.kind, scale, builder.cast(values[second], DType.F32))
        else:
            return None
        value = first
    rows, headroom = builder.cast(values[value], DType.F32), builder.constant(HEADROOM, DType.F32)
    factors = [(kind, builder.cast(values[other], DType.F32)) for kind, other in reversed(steps)]
    # The first factor takes the headroom. That is usually the norm's weight, so it costs nothing for each element.
    gain = factors.pop(0)[1] if factors and factors[0][0] == "mul" else builder.constant(1, DType.F32)
    rows = builder.apply("mul", rows, _with_headroom(builder, gain, in_loop))
    for kind, factor in factors:
        rows = builder.apply(kind, rows, factor)
    scale = builder.apply("mul", scale, headroom)
    return Factors(builder.finish([builder.cast(rows, dtype)])[0], builder.finish([scale])[0])


def _with_headroom(builder: Builder, gain: int, in_loop: DType | None) -> int:
    """Divides an f32 gain by the headroom. For a K loop a bf16 stays one, for the packed multiplication."""
    op = builder.ops[gain]
    if in_loop and op.kind == "constant":
        return builder.constant(number(op) / HEADROOM, DType.F32)
    smaller = builder.apply("mul", gain, builder.constant(1 / HEADROOM, DType.F32))
    is_bf16 = in_loop is DType.BF16 and op.kind == "cast" and builder.dtype(op.args[0]) is DType.BF16
    return builder.cast(builder.cast(smaller, DType.BF16), DType.F32) if is_bf16 else smaller


def hoist_scales(lhs: Program, rhs: Program) -> tuple[Program, Program, dict[int, Program]]:
    """Turns `x @ (codes * scale)` into `(x @ codes) * scale`, and returns the new operands and each side's scale.

    Where x may be near the end of f32's range, a scale of 0.01 is cut into 2**-7, which the codes keep, and 1.28.
    """
    places = [_codes_and_scale(operand) for operand in (lhs, rhs)]
    may_overflow = lhs[-1].dtype in WIDE_RANGE and not all(places)
    operands = [lhs, rhs]
    scales = {}
    for side, place in enumerate(places):
        if place is None:
            continue
        builder, dtype = Builder(), operands[side][-1].dtype
        values = builder.splice(operands[side])
        codes, scale = builder.cast(values[place[0]], dtype), values[place[1]]
        if may_overflow:
            scale = builder.cast(scale, DType.F32)
            power = _power_of_two_in(builder, scale)
            codes = _times(builder, codes, power)
            scale = builder.apply("div", scale, power)
        operands[side] = builder.finish([codes])[0]
        scales[side] = builder.finish([scale])[0]
    return operands[0], operands[1], scales


def shrunk(operand: Program, by: float) -> Program:
    """Returns the operand divided by a power of two."""
    builder = Builder()
    return builder.finish([_times(builder, builder.splice(operand)[-1], builder.constant(1 / by, DType.F32))])[0]


def _codes_and_scale(operand: Program) -> tuple[int, int] | None:
    """Finds the factors of `codes * scale`, if the scale is constant along K and the operand's type holds the codes."""
    dtype, axes, last = operand[-1].dtype, axes_of(operand), operand[-1]
    if last.kind == "cast":  # the rounding to the operand's own type is the only one that may be skipped
        last = operand[last.args[0]]
    if last.kind != "mul" or dtype not in (DType.F16, *WIDE_RANGE) or not last.dtype.is_float:
        return None
    for codes, scale in last.args, last.args[::-1]:
        if last.dtype.bits >= dtype.bits and not axes[scale] & {"k", "g"} and holds_exactly(dtype, operand, codes):
            return codes, scale
    return None


def _power_of_two_in(builder: Builder, scale: int) -> int:
    """Returns an f32 scale without its sign and its mantissa, and at most 1."""
    bits = builder.apply("bitcast", scale, dtype=DType.I32)
    exponent = builder.apply("and", bits, builder.constant(_EXPONENT_BITS, DType.I32))
    power = builder.apply("bitcast", exponent, dtype=DType.F32)
    power = builder.apply("maximum", power, builder.constant(_LEAST_POWER, DType.F32))
    return builder.apply("minimum", power, builder.constant(1, DType.F32))


def _times(builder: Builder, value: int, power: int) -> int:
    """Multiplies in the value's own type, spelled as the translation of ATen's multiplication is."""
    dtype = builder.dtype(value)
    factors = (builder.cast(builder.cast(factor, dtype), DType.F32) for factor in (value, power))
    return builder.cast(builder.apply("mul", *factors), dtype)
