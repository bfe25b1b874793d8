"""Finds the softmax in the program of attention's probabilities, and returns what it is a softmax of.

Every spelling has the form `exp(scores - shifts) / (sum(exp(scores - shifts)) + exp(sink - shifts))`. The shifts are
maxima of the row, and cancel, so there may be any number: none in a softmax written by hand, and two in gpt-oss's. The
division may also be a product with a reciprocal, or a logarithm in the exponent.
"""

import math
from dataclasses import dataclass

from ...errors import Cause, Refusal
from ...ir import Combine, DType, Op
from ...ir.program import needed, number
from .scores import Expressions

_UNDERFLOW = -750.0  # below this, an exponential is 0 even in f64
_NOT_A_SOFTMAX = "its exponentials are not divided by their own sum"

Terms = tuple[tuple[float, int], ...]  # a sum of values, each with its coefficient


@dataclass(frozen=True)
class Softmax:
    scores: int  # an f32, as the sink is
    sink: int | None
    is_safe: bool  # a row of only -inf gives zeros


def find_softmax(probabilities: int, expressions: Expressions) -> Softmax:
    """Raises Refusal if the value is no softmax over the keys."""
    return _Matcher(expressions).softmax(probabilities)


class _Matcher:
    def __init__(self, expressions: Expressions) -> None:
        self.builder = expressions

    def softmax(self, probabilities: int) -> Softmax:
        probabilities, tested = self._without_empty_rows(probabilities)
        numerator, denominator = self._fraction(probabilities)
        early, shifts = self._exponent(numerator)
        if denominator is None:
            denominator, shifts = self._logarithm_among(shifts)
        for coefficient, shift in shifts:
            if coefficient >= 0 or self.builder.sources[shift] & {"max", "sum", "n", "k"} != {"max"}:
                raise Refusal(Cause.STRUCTURE, "its scores are shifted by something other than their maximum")
        summed, *others = sorted(self._addends(denominator), key=lambda value: self._op(value).kind != "reduce")
        total = self._op(summed)
        if not total.reduction or total.reduction.combine is not Combine.SUM or len(others) > 1:
            raise Refusal(Cause.STRUCTURE, _NOT_A_SOFTMAX)
        if self._exponent(total.args[0]) != (early, shifts):
            raise Refusal(Cause.STRUCTURE, _NOT_A_SOFTMAX)
        scores = self._sum(early)
        if "product" not in self.builder.sources[scores]:
            raise Refusal(Cause.STRUCTURE, _NOT_A_SOFTMAX)
        if tested is not None and self._uncast(tested) != self._uncast(scores):
            raise Refusal(Cause.STRUCTURE, "it zeroes rows by a test of something other than their scores")
        sink = self._sink(others[0], shifts) if others else None
        return Softmax(scores if shifts else self._with_underflow(scores), sink, tested is not None)

    def _uncast(self, value: int) -> int:
        """Return the value beneath its conversions between floats of 16 bits or more."""
        while (op := self.builder.ops[value]).kind == "cast":
            if not all(dtype.is_float and dtype.bits >= 16 for dtype in (op.dtype, self.builder.dtype(op.args[0]))):
                break
            value = op.args[0]
        return value

    def _op(self, value: int) -> Op:
        return self.builder.ops[self._uncast(value)]

    def _number(self, value: int) -> float | None:
        op = self.builder.ops[value]
        return float(number(op)) if op.kind == "constant" else None

    def _without_empty_rows(self, value: int) -> tuple[int, int | None]:
        """Return `p` and `x` of `where(all(x == -inf), 0, p)`, which is how torch spells SDPA's softmax."""
        selection = self._op(value)
        if selection.kind != "where" or self._number(selection.args[1]) != 0:
            return value, None
        test = selection.args[0]
        for kind in ("not", "reduce", "not"):
            if self._op(test).kind != kind:
                return value, None
            (test,) = self._op(test).args
        comparison = self._op(test)
        if comparison.kind != "eq" or self._number(comparison.args[1]) != -math.inf:
            return value, None
        return selection.args[2], comparison.args[0]

    def _fraction(self, value: int) -> tuple[int, int | None]:
        op = self._op(value)
        if op.kind == "div":
            return op.args[0], op.args[1]
        for numerator, factor in (op.args, op.args[::-1]) if op.kind == "mul" else ():
            inverse = self._op(factor)
            if inverse.kind == "mul" and self._number(inverse.args[1]) == 1:  # `1 / x` is `x.reciprocal() * 1`
                inverse = self._op(inverse.args[0])
            if inverse.kind == "div" and self._number(inverse.args[0]) == 1:
                return numerator, inverse.args[1]
        return value, None

    def _exponent(self, value: int) -> tuple[Terms, Terms]:
        """Return the terms of an exponential's argument: those that need no reduction, and the others."""
        op = self._op(value)
        if op.kind not in ("exp", "exp2"):
            reason = "more than a cast lies between its softmax and its second product, as dropout does"
            raise Refusal(Cause.STRUCTURE, reason)
        terms = self._terms(op.args[0], 1 if op.kind == "exp" else math.log(2))
        early = tuple(term for term in terms if not self.builder.is_late(term[1]))
        return early, tuple(sorted(term for term in terms if self.builder.is_late(term[1])))

    def _terms(self, value: int, coefficient: float) -> Terms:
        if not self.builder.is_late(value):
            return ((coefficient, value),)
        op = self._op(value)
        if op.kind in ("add", "sub"):
            sign = 1 if op.kind == "add" else -1
            return self._terms(op.args[0], coefficient) + self._terms(op.args[1], sign * coefficient)
        if op.kind in ("mul", "div") and (factor := self._number(op.args[1])) and math.isfinite(factor):
            return self._terms(op.args[0], coefficient * factor if op.kind == "mul" else coefficient / factor)
        return ((coefficient, self._uncast(value)),)

    def _logarithm_among(self, shifts: Terms) -> tuple[int, Terms]:
        """Return the sum whose logarithm is subtracted, as in `exp(x - logsumexp(x))`, and the other shifts."""
        for i, (coefficient, shift) in enumerate(shifts):
            if coefficient == -1 and self._op(shift).kind == "log":
                return self._op(shift).args[0], shifts[:i] + shifts[i + 1 :]
        raise Refusal(Cause.STRUCTURE, _NOT_A_SOFTMAX)

    def _addends(self, value: int) -> list[int]:
        op = self._op(value)
        is_sum = op.kind == "add" and self.builder.is_late(value)
        return [addend for arg in op.args for addend in self._addends(arg)] if is_sum else [value]

    def _sum(self, terms: Terms) -> int:
        builder = self.builder
        total = None
        for coefficient, value in terms:
            term = builder.cast(value, DType.F32)
            if coefficient != 1:
                term = builder.apply("mul", term, builder.constant(coefficient, DType.F32))
            total = term if total is None else builder.apply("add", total, term)
        return builder.constant(0.0, DType.F32) if total is None else total

    def _sink(self, addend: int, shifts: Terms) -> int:
        """Return the score whose exponential is the denominator's other term. In `1 + sum(exp(x))` that is 0."""
        constant = self._number(addend)
        if constant is not None and constant > 0 and not shifts:
            return self.builder.constant(math.log(constant), DType.F32)
        if self._op(addend).kind not in ("exp", "exp2"):
            raise Refusal(Cause.STRUCTURE, _NOT_A_SOFTMAX)
        early, its_shifts = self._exponent(addend)
        sink = self._sum(early)
        if its_shifts != shifts or not self.builder.sources[sink] <= {"b", "m"}:
            raise Refusal(Cause.STRUCTURE, _NOT_A_SOFTMAX)
        return sink

    def _with_underflow(self, scores: int) -> int:
        """Keep the NaN of a row that a large number masks wholly: with no shift, its exponentials are all 0."""
        builder = self.builder
        ops = [builder.ops[value] for value in needed(builder.ops, [scores])]
        constants = (number(op) for op in ops if op.kind == "constant")
        loads_floats = any(op.kind == "load" and op.dtype.is_float for op in ops)
        if not loads_floats and not any(-_UNDERFLOW < abs(constant) < math.inf for constant in constants):
            return scores
        underflows = builder.apply("lt", scores, builder.constant(_UNDERFLOW, DType.F32), dtype=DType.BOOL)
        return builder.apply("where", underflows, builder.constant(-math.inf, DType.F32), scores)
