"""The arithmetic of a softmax that is taken in parts, which the attention kernel and the merge share.

A part of a row is known by its maximum, and by the sum of `exp(score - maximum)`. The maximum is subtracted before
anything is multiplied by log2(e). One multiply-add would be shorter, but it overflows for a mask of -3.4e38, and for
scores of 1e9 its rounding error alone overflows the exponential.

A NaN or +inf among the scores makes the sum NaN, so the maximum need not carry it.
"""

import math

from ...codegen.kernel_ir import ops
from ...codegen.kernel_ir.nodes import Expr, binary
from ...codegen.lowering.emitter import Emitter

_LOG2_E = math.log2(math.e)


def greater(left: Expr, right: Expr) -> Expr:
    return ops.call("tl.maximum", left, right, gives=binary("+", left, right).type)


def shift_for(out: Emitter, maximum: Expr) -> Expr:
    """Returns what to subtract from a row's scores. That is 0 while all are -inf, whose difference would be NaN."""
    return out.let("shift", ops.where(binary("==", maximum, -math.inf), 0.0, maximum))


def weight(score: Expr, shift: Expr, scale: float = 1.0) -> Expr:
    """Returns `exp((score - shift) * scale)`."""
    exponent = binary("*", binary("-", score, shift), scale * _LOG2_E)
    return ops.call("tl.exp2", exponent, gives=exponent.type)


def normaliser(out: Emitter, maximum: Expr, total: Expr, sink: Expr | None, *, is_safe: bool) -> Expr:
    """Returns the factor that turns a row's weighted sum of values into its result."""
    decay: Expr | float = 1.0
    if sink is not None:
        shift = shift_for(out, out.let("maximum_with_sink", greater(maximum, sink)))
        decay = out.let("decay", weight(maximum, shift))
        total = out.let("sum_with_sink", binary("*", total, decay) + weight(sink, shift))
    if is_safe:
        total = ops.where(binary("==", total, 0.0), 1.0, total)
    return out.let("normaliser", binary("/", decay, total))
