"""Takes a row's scale out of an operand: `gain * (x * rsqrt(s))` is `rsqrt(s)` times `gain * x`."""

from dataclasses import dataclass

from .dtype import DType
from .program import Builder, Program, axes_of

WIDE_RANGE = (DType.BF16, DType.F32)  # an f16 could overflow or underflow without its scale


@dataclass(frozen=True)
class Factors:
    rows: Program  # reads no statistic, and is rounded once, to the operand's type
    scale: Program  # in f32, and the same all along k


def reading_statistics(program: Program) -> set[int]:
    found: set[int] = set()
    for i, op in enumerate(program):
        if op.kind == "statistic" or found.intersection(op.args):
            found.add(i)
    return found


def factor_row_scale(operand: Program) -> Factors | None:
    """None unless its statistics reach the operand only as a factor, which LayerNorm's mean does not."""
    builder, axes, scaled = Builder(), axes_of(operand), reading_statistics(operand)
    values, scale = builder.splice(operand), builder.constant(1, DType.F32)
    value, steps = len(operand) - 1, list[tuple[str, int]]()
    while value in scaled:
        op = operand[value]
        if op.dtype not in WIDE_RANGE or op.kind not in ("cast", "mul", "div"):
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
    rows = builder.cast(values[value], DType.F32)
    for kind, other in reversed(steps):
        rows = builder.apply(kind, rows, builder.cast(values[other], DType.F32))
    return Factors(builder.finish([builder.cast(rows, operand[-1].dtype)])[0], builder.finish([scale])[0])
