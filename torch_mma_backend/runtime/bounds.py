"""Running error analysis: each value of the reference, with how far from it a correct kernel may be.

A correct kernel may sum in any order, skip a rounding to a narrower float, and use the hardware's approximate
functions. Each rule here bounds what that does to one operation. In `bf16(y) > 3`, for example, a `y` of 3.001 rounds
to 3 with an error of 0.002, so the comparison may go either way. With a `y` of 7 it is certain.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..ir import Combine, DType, Op, Takes, Types
from ..ir.operators import OPERATORS

_APPROXIMATION = 128  # units in the last place, of a function such as exp, or of a row's sum
_NEAR_A_ROOT = ("log", "log2", "log10", "sin", "cos")  # whose approximations have an absolute error too
_FLUSHED = 2.0**-100  # a GPU may flush a result near the subnormals to zero
_DEVIATIONS = 6  # independent errors in a sum stay within this many times the root of their squares
_LARGEST_EXACT = 256  # every accumulator, and bf16, holds the whole numbers up to this


@dataclass(frozen=True)
class Bounded:
    """A value, and an `error` that broadcasts to it: None if the value is exact, and infinite if it is unknown."""

    value: Tensor
    error: Tensor | None = None
    terms: Tensor | None = None  # of a sum over K: the root of its terms' squares

    def map(self, change: Callable[[Tensor], Tensor]) -> "Bounded":
        """Moves or picks the same elements of the value and of the error."""
        return Bounded(change(self.value), None if self.error is None else change(self.error.expand_as(self.value)))

    def expand(self, shape: Sequence[int]) -> "Bounded":
        return self.map(lambda tensor: tensor.expand(shape))

    @property
    def margin(self) -> Tensor:
        """The error as a tensor, which is zero for an exact value."""
        return torch.zeros((), device=self.value.device) if self.error is None else self.error

    def ends(self) -> list[Tensor]:
        """Returns the least and the greatest that the value may be. Numbers are widened."""
        if self.value.dtype is torch.bool:
            return [self.value & (self.margin == 0), self.value | (self.margin != 0)]
        value = widened(self.value)
        return [value] if self.error is None else [value - self.error, value + self.error]


def widened(value: Tensor) -> Tensor:
    """Converts a tensor to f32, or to f64 if f32 can't hold its type."""
    return value.float() if value.itemsize < 4 or value.dtype is torch.float32 else value.double()


def distance(first: Tensor, second: Tensor) -> Tensor:
    """Returns how far apart elements are. Equal infinities are 0 apart, and a NaN is infinitely far from anything."""
    first = widened(first)
    second = widened(second)
    return torch.where(first == second, 0, (first - second).abs().nan_to_num(math.inf, math.inf))


def bounded(value: Tensor, error: Tensor) -> Bounded:
    """Pairs a value with its error. An error of zero is dropped, which spares later operations their analysis."""
    return Bounded(value, error.nan_to_num(math.inf, math.inf) if error.any() else None)


def ulps(value: Tensor, count: float) -> Tensor:
    """Returns about `count` units in the last place of each element. An infinity has none."""
    return widened(value).abs().nan_to_num(0, 0) * (count * torch.finfo(value.dtype).eps)


def _at_the_ends(function: Callable[..., Tensor], args: Sequence[Bounded], result: Tensor) -> Tensor:
    """Returns the error of a function that is monotonic in each argument, over ranges as small as these."""
    error = torch.zeros((), device=result.device)
    if any(arg.error is not None for arg in args):
        for ends in itertools.product(*(arg.ends() for arg in args)):
            error = torch.maximum(error, distance(function(*ends), result))
    return error


def of_operation(op: Op, args: Sequence[Bounded], result: Tensor) -> Bounded:
    """Bounds the result of an operator, a cast or a bitcast."""
    if op.kind == "cast":
        return bounded(result, _of_cast(args[0], op.dtype, result))
    error = _rounding(op, args, result)
    if any(arg.error is not None for arg in args):
        error = error + _inherited(op, args, result)
    return bounded(result, error)


def _rounding(op: Op, args: Sequence[Bounded], result: Tensor) -> Tensor:
    """Returns an operator's own error. Additions have none, since IEEE 754 fixes their results."""
    if op.kind == "mul" and op.dtype.is_float:  # which a library may fuse with the addition after it
        exact = args[0].value.double() * args[1].value.double()
        own = ulps(result, 1) if op.dtype is DType.F64 else 2 * distance(exact, result).float()
        return own + _of_alpha(args[0], args[1].value)
    if op.kind in OPERATORS and op.dtype.is_float and OPERATORS[op.kind].cost > 1:
        absolute = 8 * torch.finfo(result.dtype).eps if op.kind in _NEAR_A_ROOT else _FLUSHED
        return ulps(result, _APPROXIMATION) + absolute
    return torch.zeros((), device=result.device)


def _of_alpha(total: Bounded, factor: Tensor) -> Tensor | float:
    """Returns the error of a GEMM's `alpha`, which a library may apply to parts of the sum, rounding each."""
    if total.terms is None or factor.numel() != 1 or not factor.frac() or factor.frexp().mantissa.abs() == 0.5:
        return 0.0
    return ulps(total.terms.to(factor.dtype) * factor, _DEVIATIONS)


def _inherited(op: Op, args: Sequence[Bounded], result: Tensor) -> Tensor:
    """Returns the error that the arguments' errors cause in the result."""
    if op.kind == "where":
        condition, first, second = args
        either = distance(first.value, second.value) + torch.maximum(first.margin, second.margin)
        return torch.where(condition.margin != 0, either, torch.where(condition.value, first.margin, second.margin))
    total = sum((arg.margin for arg in args[1:]), args[0].margin)
    if op.kind == "bitcast" or (OPERATORS[op.kind].takes is Takes.BITS and op.dtype is not DType.BOOL):
        return torch.where(total != 0, math.inf, 0.0)
    if OPERATORS[op.kind].is_test and args[0] is args[1]:  # a test for NaN
        return total.isinf().float()
    if OPERATORS[op.kind].is_test:
        return ((total != 0) & (distance(args[0].value, args[1].value) <= total)).float()
    if op.kind in ("abs", "sin", "cos"):  # which are not monotonic, and have no slope above 1
        return total
    error = _at_the_ends(OPERATORS[op.kind].reference, args, result)
    if op.kind == "div":
        error = torch.where(widened(args[1].value).abs() <= args[1].margin, math.inf, error)
    elif op.kind in ("tan", "pow", "fmod"):  # a change as large as the result has passed a pole or a jump
        error = torch.where(error > widened(result).abs(), math.inf, error)
    elif op.kind in ("add", "sub", "mul") and op.dtype.is_float:
        if op.dtype.bits < 32:  # the ends were computed in a wider type
            return error + torch.where(total != 0, ulps(result, 1), 0)
        if op.kind != "mul":  # an error too small to move its own value shows once the terms cancel
            return torch.where(total > ulps(result, 1), torch.maximum(error, total), error)
    return error


def _of_cast(source: Bounded, dtype: DType, result: Tensor) -> Tensor:
    if dtype is DType.BOOL:
        return ((source.margin != 0) & (widened(source.value).abs() <= source.margin)).float()
    error = _at_the_ends(lambda end: end.to(dtype.torch), [source], result)
    if not dtype.is_float and not source.value.is_floating_point():
        return error
    if not dtype.is_float:  # past its range, an integer wraps in torch and saturates on a GPU
        beyond = distance(source.value, result) + source.margin >= 2.0 ** (dtype.bits - 2)
        return torch.where(beyond, math.inf, error)
    if dtype.is_fp8:  # which is never skipped
        return error
    return torch.maximum(error, source.margin + 2 * distance(source.value, result))


def of_activation(activation: Bounded) -> Bounded:
    """Bounds an activation that a kernel computes as one approximate function, and not step by step."""
    return bounded(activation.value, activation.margin + ulps(activation.value, _APPROXIMATION) + _FLUSHED)


def of_exponent(score: Bounded) -> Tensor:
    """Returns the error of a softmax's exponent. A kernel may multiply by log2(e) before it subtracts the maximum."""
    return score.margin + ulps(score.value.float(), 8) + _APPROXIMATION * torch.finfo(torch.float32).eps


def of_combined(values: Bounded, combine: Combine, result: Tensor) -> Bounded:
    """Bounds a sum, a maximum or a minimum over the last dimension."""
    if combine is not Combine.SUM:
        extreme = torch.amax if combine is Combine.MAX else torch.amin
        return bounded(result, _at_the_ends(lambda end: extreme(end, -1, keepdim=True), [values], result))
    terms = values.margin.expand_as(values.value)
    if result.is_floating_point():
        terms = terms + ulps(values.value, _APPROXIMATION)
    return bounded(result, terms.sum(-1, keepdim=True))


PRODUCT_SUMS = 5


def product_sums(lhs: Bounded, rhs: Bounded) -> Tensor:
    """Stacks the sums that `of_product` needs over a part of K. Each adds up over the parts."""
    a = lhs.value
    b = rhs.value
    value = a @ b
    worst = squares = torch.zeros_like(value)
    if lhs.error is not None:
        error = lhs.error.expand_as(a).to(a.dtype)
        worst = worst + error @ (b.abs() + rhs.margin.to(b.dtype))
        squares = squares + error.square() @ (b.abs() + rhs.margin.to(b.dtype)).square()
    if rhs.error is not None:
        error = rhs.error.expand_as(b).to(b.dtype)
        worst = worst + a.abs() @ error
        squares = squares + a.square() @ error.square()
    fractions = (a.frac() != 0).any(-1, keepdim=True) | (b.frac() != 0).any(-2, keepdim=True)
    return torch.stack([value, a.square() @ b.square(), fractions.to(value.dtype), worst, squares])


def of_product(sums: Tensor, types: Types, result: Tensor) -> Bounded:
    """Bounds a sum over K. One of few and small whole numbers is exact, in any order and on any hardware."""
    value, squared_terms, fractions, worst, squares = sums
    error = torch.minimum(worst, _DEVIATIONS * squares.sqrt())
    length = squared_terms.sqrt()
    if types.lhs.is_float:
        is_exact = (fractions == 0) & (worst == 0) & (value.abs() + 4 * length <= _LARGEST_EXACT)
        error = error + torch.where(is_exact, 0, _precision(types) * (length + value.abs()))
    return replace(bounded(result, error), terms=length)


def _precision(types: Types) -> float:
    """Returns the error of a sum over K, relative to the root of its terms' squares."""
    if types.accumulator is DType.F16 or types.fast_accumulation:
        return 2.0**-4
    if types.lhs.bits <= 16:  # the vendor may round the partial sums of a split K to the result's type
        return 2.0**-6
    return {DType.TF32: 2.0**-8, DType.F32: 2.0**-13}.get(types.lhs, 2.0**-40)
