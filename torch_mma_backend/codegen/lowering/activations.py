"""Computes an activation with the hardware's approximate `exp2` and reciprocal. See `analysis/activations.py`."""

import math

from ...analysis.activations import Activation, Curve
from ...ir import DType
from ..kernel_ir import ops
from ..kernel_ir.nodes import Expr, binary
from .emitter import Emitter

_LOG2_E = math.log2(math.e)
_TANH_SERIES_END = 2.0**-4  # where the series and the quotient both have a relative error of about 5e-6


def approximate(out: Emitter, activation: Activation, x: Expr) -> Expr:
    """Returns the activation of `x`. As in eager, a gated one turns the infinity at which its gate is 0 into NaN."""
    factor = x if activation.gated else ops.full(1.0, DType.F32)
    match activation.curve:
        case Curve.SIGMOID:
            value = _over_one_plus_exp2(factor, _argument(activation, x, -_LOG2_E))
        case Curve.NORMAL_CDF:
            value = binary("*", factor, ops.call("normal_cdf", _argument(activation, x), gives=x.type))
        case Curve.TANH:
            value = _tanh(out, out.name("argument", _argument(activation, x)))
    return value if activation.scale == 1 else binary("*", value, float(activation.scale))


def _argument(activation: Activation, x: Expr, factor: float = 1.0) -> Expr:
    """Returns the curve's argument, times a factor."""
    linear = activation.linear * factor
    if activation.cubic:
        return binary("*", x, _fma(binary("*", x, x), activation.cubic * factor, linear))
    return x if linear == 1 else binary("*", x, linear)


def _over_one_plus_exp2(dividend: Expr, exponent: Expr) -> Expr:
    divisor = binary("+", ops.call("tl.exp2", exponent, gives=exponent.type), 1.0)
    return ops.call("libdevice.fast_dividef", dividend, divisor, gives=divisor.type)


def _tanh(out: Emitter, x: Expr) -> Expr:
    """Returns `1 - 2 / (1 + exp(2 * x))`, or the start of the series near 0, where those two terms cancel."""
    sigmoid = out.let("sigmoid", _over_one_plus_exp2(ops.full(1.0, DType.F32), binary("*", x, 2 * _LOG2_E)))
    square = out.let("square", binary("*", x, x))
    series = binary("*", x, _fma(square, -1 / 3, 1.0))
    return ops.where(binary("<", square, _TANH_SERIES_END**2), series, _fma(sigmoid, -2.0, 1.0))


def _fma(value: Expr, factor: float, addend: float) -> Expr:
    return ops.call("tl.fma", value, factor, addend, gives=value.type)
