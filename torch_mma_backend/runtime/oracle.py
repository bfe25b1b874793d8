"""The reference as a judge: what a correct kernel writes, within what error, and how much that would tell."""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from ..ir import Combine, IndexedDim, Memory, Op, Region
from ..ir.attention import parts_of
from ..ir.sizes import cdiv
from . import bounds
from .bounds import Bounded, distance, widened
from .reference import Block, Evaluator
from .softmax import BoundedSoftmax

TIED = 0.125  # the error of a top-k's position among equal values: none, unless the candidate may order them freely
_TELLING = 4  # an element tells a wrong kernel from a right one if it is this many times its error
_ROUNDED_UP = 1 + 2**-7  # errors are kept in bf16
MOST_SCORES = 2**30  # of attention that are judged, which are all of them at 4,096 tokens and 64 heads
_SAMPLE = 16, 64, 1024  # positions along b, m and n, from which the share of scores that are not masked is taken
_MASKED = 1e4  # no mask adds less than this to a score, whichever its sign


class BadIndex(Exception):
    """A kernel would trap on these arguments, or might. Nothing has been launched."""


class Oracle(Evaluator):
    """Runs the reference with error bounds. The outputs then hold what is expected, and `errors` the bounds.

    For each tensor in `watched`, `read` then says which of its elements the region reads.
    """

    sums_of_a_product = bounds.PRODUCT_SUMS
    running_softmax = BoundedSoftmax

    def __init__(self, region: Region, args: Sequence[Any], watched: Collection[str] = ()) -> None:
        super().__init__(region, args)
        self.errors: dict[str, Tensor] = {}  # flat; a tensor that is exact has none
        self.read = {name: self._for_each_element(name, False) for name in watched}
        self.has_repeated_stores = False
        self._scattered: dict[str, Tensor] = {}  # which elements have been written through an index
        self._stored: Counter[str] = Counter()
        self._telling: Counter[str] = Counter()
        self._has_sums = not region.products
        scores = math.prod(map(self.size, (region.batch, region.m, region.keys)))
        self._judged_share = min(MOST_SCORES / max(scores, 1), 1)
        for memory in (store.memory for section in region.sections for store in section.stores):
            # A kernel may write anything into the padding of a packed result, and into blocks that are not judged.
            if memory.tiles or (self._judged_share < 1 and memory.tensor not in region.on_chip):
                self.errors[memory.tensor] = self._for_each_element(memory.tensor, math.inf)

    @property
    def shares(self) -> list[float]:
        """For each output, the share of its stores that are finite, clearly not zero, and certain."""
        names = (buffer.name for buffer in self.region.outputs if self._stored[buffer.name])
        return [self._telling[name] / self._stored[name] * self._has_sums for name in names]

    @torch.no_grad()
    def visible_share(self) -> float:
        """Returns about which share of attention's scores is not masked. It multiplies nothing. Raises BadIndex."""
        region = self.region
        sizes = map(self.size, (region.batch, region.m, region.keys))
        b, m, n = (range(size)[:: cdiv(size, count)] for size, count in zip(sizes, _SAMPLE, strict=True))
        zero = Bounded(torch.zeros((), device=self.device))
        products = dict.fromkeys(region.sections[0].accumulator_values, zero)
        scores = self._values(parts_of(region).scores, self._positions(b=b, m=m, n=n), products)[-1]
        return float((scores.value.abs() < _MASKED).float().mean())

    def chosen(self, blocks: list[Block]) -> list[Block]:
        """Attention's work grows with the square of its length. Past `MOST_SCORES`, evenly spaced blocks are judged."""
        count = max(int(len(blocks) * self._judged_share), 2)
        return blocks if count >= len(blocks) else [blocks[i * (len(blocks) - 1) // (count - 1)] for i in range(count)]

    def compute(self, op: Op, args: Sequence[Bounded]) -> Bounded:
        return bounds.of_operation(op, args, super().compute(op, args).value)

    def approximated(self, activation: Bounded) -> Bounded:
        return bounds.of_activation(activation)

    def combine(self, values: Bounded, combine: Combine) -> Bounded:
        return bounds.of_combined(values, combine, super().combine(values, combine).value)

    def multiply(self, lhs: Bounded, rhs: Bounded) -> Tensor:
        return bounds.product_sums(lhs, rhs)

    def accumulator(self, sums: Tensor) -> Bounded:
        self._has_sums = self._has_sums or bool(sums[0].any())
        return bounds.of_product(sums, self.region.types, super().accumulator(sums).value)

    def scores(self, values: Sequence[Bounded]) -> Bounded:
        """A score of -inf has no weight, even if only a rounding made it infinite, unless a condition is in doubt."""
        scores = values[-1]
        if scores.error is None or any(value.error is not None for value in values if value.value.dtype is torch.bool):
            return scores
        return Bounded(scores.value, torch.where(scores.value.isneginf(), 0, scores.error))

    def rows(self, index: Bounded, dim: IndexedDim) -> Tensor:
        size = self.size(dim.size)
        ends = index.ends()
        if not ((ends[0] >= (-size if dim.wraps else 0)) & (ends[-1] < size)).all():
            raise BadIndex
        return index.value.long() % size

    def load(self, memory: Memory, offsets: Tensor, *index: Bounded) -> Bounded:
        name = memory.tensor
        if name in self.read:
            self.read[name][offsets] = True
        error = self.errors[name][offsets].float() if name in self.errors else None
        if index and index[0].error is not None:
            error = torch.where(index[0].error != 0, math.inf, 0.0 if error is None else error)
        return Bounded(super().load(memory, offsets).value, error)

    def store(self, memory: Memory, offsets: Tensor, value: Bounded, *index: Bounded) -> None:
        name = memory.tensor
        if index and index[0].error is not None:
            raise BadIndex
        super().store(memory, offsets, value)
        error = (value.margin * _ROUNDED_UP).bfloat16().expand(offsets.shape)
        if value.error is not None or name in self.errors:
            self._errors_of(name)[offsets] = error
        if index:
            error = self._without_repeated_stores(name, offsets, value.value, error)
        size = widened(value.value).abs()
        self._stored[name] += offsets.numel()
        self._telling[name] += int((size.isfinite() & (size > _TELLING * error)).sum())

    def _without_repeated_stores(self, name: str, offsets: Tensor, value: Tensor, error: Tensor) -> Tensor:
        """Makes the error infinite where two stores meet, since the order of a kernel's programs decides there."""
        if name not in self._scattered:
            self._scattered[name] = self._for_each_element(name, False)
        lost = self._scattered[name][offsets] | (distance(self.flat(name)[offsets], value) != 0)
        if name in self.errors:
            lost |= self.errors[name][offsets] != error
        self._scattered[name][offsets] = True
        if not lost.any():
            return error
        self.has_repeated_stores = True
        self._errors_of(name)[offsets[lost]] = math.inf
        return self.errors[name][offsets]

    def places(self, best: Bounded, positions: Tensor) -> Bounded:
        """Bounds a top-k's positions. One is certain if its value is clear of both neighbours, or if all are exact."""
        gaps = distance(best.value[..., 1:], best.value[..., :-1])
        doubt = torch.where(gaps <= 2 * best.margin, torch.where(best.margin != 0, math.inf, TIED), 0.0)
        doubt = torch.nn.functional.pad(doubt, (1, 1))
        return bounds.bounded(positions, torch.maximum(doubt[..., 1:], doubt[..., :-1]))

    def _errors_of(self, name: str) -> Tensor:
        if name not in self.errors:
            self.errors[name] = self._for_each_element(name, 0.0)
        return self.errors[name]

    def _for_each_element(self, name: str, value: bool | float) -> Tensor:
        dtype = torch.bool if isinstance(value, bool) else torch.bfloat16
        return torch.full(self.flat(name).shape, value, dtype=dtype, device=self.device)
