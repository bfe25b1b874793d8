"""Made-up arguments for a region, at sizes that it has not been called with."""

import bisect
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch

from ..analysis.ranges import Sizes, sizes_at
from ..compat import shapes
from ..ir import Buffer, Region, Size, Symbol
from ..ir.sizes import cdiv, evaluate, is_static, symbols_of
from ..planning.plan import Plan, Variant

_LARGEST = 2**24  # rows with which any but the narrowest tensor needs 64-bit offsets
_ALIGNMENTS = 16, 24, 20, 18, 17  # one size for each power of two that may divide a stride
_MOST_VARIED = 3


@dataclass(frozen=True)
class Example:
    """A call, without its tensors. `free` has the values of the graph's own symbols, from which others follow."""

    region: Region
    device: torch.device
    free: Mapping[str, int]
    skews: tuple[int, ...] = ()  # how many elements past a multiple of 16 bytes each tensor starts

    @staticmethod
    def of(region: Region, args: Sequence[Any]) -> "Example":
        tensors = args[: len(region.buffers)]
        seen = list(zip(region.symbols, args[len(tensors) :], strict=True))
        for buffer, tensor in zip(region.buffers, tensors, strict=True):
            seen += zip((*buffer.shape, *buffer.strides), (*tensor.shape, *tensor.stride()), strict=False)
        free = {size.name: value for size, value in seen if isinstance(size, Symbol) and _formula(size) is None}
        skews = tuple(tensor.data_ptr() % 16 // tensor.itemsize for tensor in tensors)
        return Example(region, tensors[len(region.inputs)].device, free, skews)

    @property
    def values(self) -> dict[str, int]:
        """The value of every symbol of the region."""
        return {symbol.name: self._value(symbol) for symbol in self.region.example_symbols}

    def _value(self, symbol: Symbol) -> int:
        if (formula := _formula(symbol)) is None:
            return self.free.get(symbol.name, _nearest(symbol, _ALIGNMENTS[0]))
        return int(formula.xreplace({part: self.free.get(part.name, _ALIGNMENTS[0]) for part in formula.free_symbols}))

    def variant_of(self, plan: Plan) -> Variant:
        return plan.variant_at(sizes_at(self.region, self.values))

    def resized(self, sizes: Sizes) -> "Example":
        """Returns the example with m, n and k as large as they can be without passing these sizes.

        Attention's batch and keys are fitted too, by the symbols that its rows don't follow from.
        """
        example, region = self, self.region
        for size, limit in (region.m, sizes.m), (region.n, sizes.n * len(region.sections)), (region.k, sizes.k):
            example = example._fitted(size, limit)
        if region.softmax:
            example = example._fitted(region.batch, sizes.batch, kept=self._drivers([region.m])).with_keys(sizes.keys)
        return example

    def with_keys(self, keys: int) -> "Example":
        """Returns the example with up to so many of attention's keys, and the same batch and rows."""
        return self._fitted(self.region.keys, keys, kept=self._drivers([self.region.batch, self.region.m]))

    def with_positions(self, sizes: Sequence[Size], position: int) -> "Example":
        """Sets those symbols of `sizes` on which no tensor's layout and no address depends."""
        region = self.region
        layouts = [size for buffer in region.buffers for size in (*buffer.shape, *buffer.strides)]
        addresses = [size for memory in region.memories() for size in memory.sizes]
        kept = self._drivers([*region.extents, *layouts, *addresses])
        moved = {symbol.name: _nearest(symbol, position) for symbol in self._drivers(sizes) if symbol not in kept}
        return replace(self, free={**self.free, **moved})

    def _fitted(self, size: Size, limit: int, kept: Sequence[Symbol] = ()) -> "Example":
        """Moves a size to a limit. For m = batch * length, the larger moves first, and the other only if it must."""
        example = self
        movable = (symbol for symbol in self._drivers([size]) if symbol not in kept)
        for symbol in sorted(movable, key=lambda driver: -self.free.get(driver.name, 0)):
            example = example._largest_within(symbol, size, limit)
            if evaluate(size, example.values) <= limit:
                break
        return example

    def _largest_within(self, symbol: Symbol, size: Size, limit: int) -> "Example":
        choices = range(_nearest(symbol, 1), min(symbol.high, 16 * _LARGEST) + 1, symbol.multiple_of) or [symbol.low]
        fitting = bisect.bisect(choices, limit, key=lambda value: evaluate(size, self._with(symbol, value).values))
        return self._with(symbol, choices[max(fitting - 1, 0)])

    def _with(self, symbol: Symbol, value: int) -> "Example":
        """Sets a symbol. Attention's values and mask may have lengths of their own, which follow that of the keys."""
        names = [symbol.name]
        if symbol in self._drivers([self.region.keys]):
            before = self.free.get(symbol.name)
            sides = {driver.name for driver in self._drivers(self.region.extents)}
            names += (name for name, old in self.free.items() if old == before and name not in sides)
        return replace(self, free={**self.free, **dict.fromkeys(names, value)})

    def _drivers(self, sizes: Sequence[Size]) -> list[Symbol]:
        """Returns the free symbols that these sizes follow from."""
        known = {symbol.name: symbol for symbol in self.region.example_symbols}
        found = []
        for symbol in symbols_of(sizes):
            formula = _formula(symbol)
            names = sorted(part.name for part in formula.free_symbols) if formula is not None else [symbol.name]
            found += [known.get(name) or Symbol(name, low=1) for name in names]
        return list(dict.fromkeys(found))

    def specialisations(self, variant: Variant) -> Iterator["Example"]:
        """Yields calls that between them need all the machine code that the range's other sizes could.

        There is one for each alignment of the strides that follow from sizes, and in an open range one for 64 bits.
        """
        yield self
        drivers = self._drivers(self.region.extents)[:_MOST_VARIED]
        for values in itertools.product(_ALIGNMENTS, repeat=len(drivers)):
            example = self
            for symbol, value in zip(drivers, values, strict=True):
                example = example._with(symbol, _nearest(symbol, value))
            yield example
        for axis in "m", "keys":
            if not is_static(size := getattr(self.region, axis)) and axis not in dict(variant.limits):
                yield self._fitted(size, _LARGEST)

    def is_within_its_tensors(self) -> bool:
        """Returns False for sizes that reach past a tensor's end, by breaking a relation that only the graph knows."""
        values = self.values
        spans = ((memory.span, self.region.buffer(memory.tensor).span) for memory in self.region.memories())
        return all(evaluate(reached, values) <= evaluate(held, values) for reached, held in spans)

    def arguments(self, device: torch.device) -> list[Any]:
        """Returns arguments of zeros, on which no kernel is launched. A check takes only their layouts."""
        region, values = self.region, self.values

        def zeros(buffer: Buffer, skew: int) -> torch.Tensor:
            shape, strides = ([evaluate(size, values) for size in sizes] for sizes in (buffer.shape, buffer.strides))
            size = (skew + max(evaluate(buffer.span, values), 0)) * buffer.dtype.torch.itemsize
            flat = torch.zeros(size, dtype=torch.uint8, device="cpu" if buffer.on_host else device)
            return flat.view(buffer.dtype.torch).as_strided(shape, strides, skew)

        skews = self.skews or [0] * len(region.buffers)
        return [*map(zeros, region.buffers, skews), *(values[symbol.name] for symbol in region.symbols)]


@cache
def _formula(symbol: Symbol) -> Any:
    """Returns the graph's expression for a symbol such as `s0 // 2`, or None for one of the graph's own symbols."""
    formula = shapes.parse(symbol.origin) if symbol.origin else None
    return None if formula is None or formula.is_Symbol else formula


def _nearest(symbol: Symbol, value: int) -> int:
    """Returns the first value from `value` on that the symbol can have, or else its last."""
    step = symbol.multiple_of
    return min(cdiv(max(value, symbol.low), step) * step, symbol.high // step * step)
