"""The reference's softmax and the product after it, for a block of rows and a part of the keys at a time."""

import math

import torch
from torch import Tensor

from ..ir import Types
from . import bounds
from .bounds import Bounded

_GREATEST_EXPONENT = 30  # of a weight's upper bound. It makes the row unknown, and its square is still finite.
_DEGREES = 1, 2, 0, 1, 2  # the power of the weights in each of `bounds.product_sums`


class RunningSoftmax:
    """Sums `exp(score - greatest) * value` and `exp(score - greatest)`, and rescales both when a greater score comes.

    Tensors lie along b, m and n. No weight is rounded to the operands' type.
    """

    def __init__(self, types: Types, sink: Bounded) -> None:
        """`sink` has a score for each row, in the type of the sums. It is -inf where attention has no sink."""
        self.types = types
        self.greatest = sink.value
        self.total = self._weights(sink.value)
        self.sums = torch.zeros_like(self.total)

    def add(self, scores: Bounded, values: Bounded) -> None:
        """Takes in the scores and the values of some more keys."""
        before = self.greatest
        self.greatest = torch.maximum(before, scores.value.amax(-1, keepdim=True))
        self._update(self._weights(before), self._weights(scores.value), scores, values)

    def result(self, *, is_safe: bool) -> Bounded:
        """Returns the weighted mean of the values, as an f32. With `is_safe`, a row that has no weight is 0."""
        return Bounded((self.sums / self._divisor(is_safe)).float())

    def _update(self, rescale: Tensor, weights: Tensor, scores: Bounded, values: Bounded) -> None:
        self.total = self.total * rescale + weights.sum(-1, keepdim=True)
        self.sums = self.sums * rescale + weights @ values.value

    def _weights(self, scores: Tensor) -> Tensor:
        return self._exponents(scores).exp()

    def _exponents(self, scores: Tensor) -> Tensor:
        return scores - torch.where(self.greatest.isneginf(), 0, self.greatest)

    def _divisor(self, is_safe: bool) -> Tensor:
        return torch.where(self.total == 0, 1, self.total) if is_safe else self.total


class BoundedSoftmax(RunningSoftmax):
    """Also bounds the result. An error of d in a score is one of `exp(d) - 1` in its weight, which is then rounded.

    The weights' errors reach the second product as any operand's do, and the divisor as their sum.
    """

    def __init__(self, types: Types, sink: Bounded) -> None:
        super().__init__(types, sink)
        self._limits = torch.finfo(types.lhs.torch)
        self._degrees = torch.tensor(_DEGREES, device=self.total.device).view(-1, 1, 1, 1)
        self._product_sums = torch.zeros_like(self.total)
        self._total_error = self._errors(self.total, sink)
        self._magnitudes = torch.zeros_like(self.total)  # of each column's values, summed

    def result(self, *, is_safe: bool) -> Bounded:
        value = super().result(is_safe=is_safe).value
        divisor = self._divisor(is_safe)
        error = bounds.of_product(self._product_sums / divisor**self._degrees, self.types, value).margin
        # Eager rounds the weights after the division, where those of f16 may be subnormal.
        error = error + self._magnitudes * (self._limits.tiny * self._limits.eps / 2)
        # This share counts twice, as equal scores have equal errors, which don't average out in the product.
        share = self._total_error / divisor
        error = torch.where(share < 0.5, (error + 2 * share * value.abs()) / (1 - share), math.inf)
        return bounds.bounded(value, error.float())

    def _update(self, rescale: Tensor, weights: Tensor, scores: Bounded, values: Bounded) -> None:
        super()._update(rescale, weights, scores, values)
        errors = self._errors(weights, scores)
        more = bounds.product_sums(Bounded(weights, errors), values)
        self._product_sums = self._product_sums * rescale**self._degrees + more
        self._total_error = self._total_error * rescale + errors.sum(-1, keepdim=True)
        self._magnitudes = self._magnitudes + values.value.abs().sum(-2, keepdim=True)

    def _errors(self, weights: Tensor, scores: Bounded) -> Tensor:
        """Returns how much more than its weight a kernel may give each score."""
        exponents = self._exponents(scores.value) + bounds.of_exponent(scores)
        greatest = exponents.nan_to_num(math.inf).clamp(max=_GREATEST_EXPONENT).exp()
        return greatest * (1 + self._limits.eps) - weights
