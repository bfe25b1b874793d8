"""Runs a region with torch's own operators, one at a time.

This is what a region means, so every kernel is checked against it. It is also the last resort, where Triton can build
no kernel at all. It works on a block of the result and a part of K at a time, and so needs little memory at any size.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..analysis.accumulator import accumulator_dtype
from ..analysis.activations import find_activations
from ..ir import Combine, DType, IndexedDim, Memory, Op, Product, Program, Reduction, Region, Scaling, Section, Size
from ..ir.attention import parts_of
from ..ir.encoding import unpack
from ..ir.operators import OPERATORS
from ..ir.program import number
from ..ir.sizes import evaluate
from .bounds import Bounded
from .softmax import RunningSoftmax

E2M1_VALUES = [sign * value for sign in (1.0, -1.0) for value in (0.0, 0.5, 1, 1.5, 2, 3, 4, 6)]

_SIDE = 1024  # no value of a block has more elements than a square of this side

Positions = Mapping[str, Tensor]  # for each axis, its positions, shaped so that they broadcast
Block = tuple[range, range, range]  # along b, m and n


def run_reference(region: Region, *args: Any) -> None:
    """Runs a region on the arguments that a generated file's `run` takes."""
    Evaluator(region, args).run()


def _pieces(whole: range, size: int) -> list[range]:
    return [whole[start : start + size] for start in range(0, len(whole), size)]


def _fitting(*others: int) -> int:
    """Returns the longest side that a block can have beside each of these sides, as a power of two."""
    return 1 << max(_SIDE**2 // max(*others, 1), 1).bit_length() - 1


def _extreme_tested(program: Program, op: Op) -> Reduction | None:
    """Returns the reduction, if the op asks whether a value is the greatest or least of its run, as an argmax does."""
    for value, extreme in itertools.permutations(op.args if op.kind == "eq" else (), 2):
        reduction = program[extreme].reduction
        if reduction and reduction.combine is not Combine.SUM and program[extreme].args == (value,):
            return reduction
    return None


def _joined(parts: Sequence[Bounded], dim: int) -> Bounded:
    value = torch.cat([part.value for part in parts], dim)
    if all(part.error is None for part in parts):
        return Bounded(value)
    return Bounded(value, torch.cat([part.margin.expand_as(part.value) for part in parts], dim))


class Evaluator:
    """Runs a region with no error bounds. `oracle.Oracle` adds them, by overriding the public methods below `run`."""

    sums_of_a_product = 1
    running_softmax = RunningSoftmax

    def __init__(self, region: Region, args: Sequence[Any]) -> None:
        names = [buffer.name for buffer in region.buffers] + [symbol.name for symbol in region.symbols]
        self.region = region
        self.args = dict(zip(names, args, strict=True))
        self.device = self.args[region.outputs[0].name].device
        # Attention's first section runs inside its second, so that its probabilities are never stored.
        self._sections = region.sections[1:] if region.softmax else region.sections
        for buffer in map(region.buffer, () if region.softmax else region.on_chip):
            self.args[buffer.name] = torch.empty(self.size(buffer.span), dtype=buffer.dtype.torch, device=self.device)
        self._ends = self.args[region.groups.ends].tolist() if region.groups else []
        self._statistics: list[Bounded] = []
        self._best: dict[object, tuple[Bounded, Tensor]] = {}  # a "top" op's values and positions in the blocks so far

    @torch.no_grad()
    def run(self) -> None:
        for statistic in self.region.statistics:
            self._statistics.append(self._statistic(statistic.program, statistic.reduction))
        for section in self._sections:
            for block in self.chosen(list(self._blocks(section))):
                self._run_block(section, *block)

    def chosen(self, blocks: list[Block]) -> list[Block]:
        """Returns those of a section's blocks that are run."""
        return blocks

    def compute(self, op: Op, args: Sequence[Bounded]) -> Bounded:
        """Applies an operator, a cast or a bitcast."""
        values = [arg.value for arg in args]
        if op.kind == "bitcast":
            return Bounded(values[0].view(op.dtype.torch))
        return Bounded((values[0] if op.kind == "cast" else OPERATORS[op.kind].reference(*values)).to(op.dtype.torch))

    def approximated(self, activation: Bounded) -> Bounded:
        """Returns the value of an activation that a kernel may approximate."""
        return activation

    def combine(self, values: Bounded, combine: Combine) -> Bounded:
        """Reduces the last dimension."""
        function: Any = {Combine.SUM: torch.sum, Combine.MAX: torch.amax, Combine.MIN: torch.amin}[combine]
        return Bounded(function(values.value, -1, keepdim=True).to(values.value.dtype))

    def multiply(self, lhs: Bounded, rhs: Bounded) -> Tensor:
        """Returns the `sums_of_a_product` over a part of K, stacked."""
        return (lhs.value @ rhs.value)[None]

    def accumulator(self, sums: Tensor) -> Bounded:
        """Returns the accumulator that has these sums over all of K."""
        lhs = self.region.types.lhs
        return Bounded((sums[0] if lhs.is_float else sums[0].long()).to(accumulator_dtype(lhs).torch))

    def scores(self, values: Sequence[Bounded]) -> Bounded:
        """Returns what enters a softmax, given all the values of the program that computes it."""
        return values[-1]

    def rows(self, index: Bounded, dim: IndexedDim) -> Tensor:
        """Returns the positions that an index stands for. One that is out of range fails as it does in eager."""
        every = torch.arange(self.size(dim.size), device=self.device)
        rows = index.value.long()
        return every[rows] if dim.wraps else every.index_select(0, rows.flatten()).view(rows.shape)

    def load(self, memory: Memory, offsets: Tensor, *index: Bounded) -> Bounded:
        return Bounded(self.flat(memory.tensor)[offsets])

    def store(self, memory: Memory, offsets: Tensor, value: Bounded, *index: Bounded) -> None:
        """Writes `value` to `offsets`, which have the same shape."""
        self.flat(memory.tensor)[offsets] = value.value

    def places(self, best: Bounded, positions: Tensor) -> Bounded:
        """Returns the positions of a top-k, whose values are in order along the last dimension."""
        return Bounded(positions)

    def flat(self, name: str) -> Tensor:
        tensor = self.args[name]
        return tensor.as_strided([tensor.untyped_storage().nbytes() // tensor.itemsize - tensor.storage_offset()], [1])

    def size(self, size: Size) -> int:
        return evaluate(size, self.args)

    def _statistic(self, program: Program, reduction: Reduction) -> Bounded:
        k = self.size(reduction.extent)

        def of(batch: range, rows: range) -> Bounded:
            at = self._positions(b=batch, m=rows, k=range(k))
            return self.combine(self._whole(self._values(program, at)[-1], at), reduction.combine)

        m = range(self.size(self.region.m))
        batches = _pieces(range(self.size(self.region.batch)), _fitting(len(m) * k))
        return _joined([_joined([of(batch, rows) for rows in _pieces(m, _fitting(k))], 1) for batch in batches], 0)

    def _blocks(self, section: Section) -> Iterator[Block]:
        """Cuts a section's result into blocks along b, m and n, which hold whole runs of each reduction."""
        region = self.region
        b, m, n = (range(self.size(size)) for size in (region.batch, region.m, section.n))
        depth = min(max((self.size(product.k) for product in section.products), default=1), _SIDE)
        least = max((op.reduction.width for op in section.epilogue if op.reduction), default=1)
        width = max(_fitting(min(len(m), _SIDE), depth), region.tile_multiple("n"), least)
        columns = min(width, len(n))
        height = max(_fitting(columns, depth), region.tile_multiple("m"), least)
        rows = min(height, len(m))
        is_by_group = region.groups and region.groups.axis == "k"
        count = 1 if is_by_group else _fitting(rows * columns, rows * depth, depth * columns)
        return itertools.product(_pieces(b, count), _pieces(m, height), _pieces(n, width))

    def _run_block(self, section: Section, b: range, m: range, n: range) -> None:
        accumulators = (self._attended if self.region.softmax else self._accumulators)(section, b, m, n)
        at = self._positions(b=b, m=m, n=n)
        if (groups := self.region.groups) and groups.axis == "m":
            group = torch.bucketize(at["m"], self.args[groups.ends], right=True)
            at = {**at, "g": group.clamp(max=groups.count - 1)}
        values = self._values(section.epilogue, at, accumulators)
        for store in section.stores:
            value, *index = (values[i] for i in store.values)
            if (over := section.epilogue[store.value].reduction) and over.extent is None:  # it shortens its axis
                at = self._positions(**{"b": b, "m": m, "n": n, over.axis: range(over.count)})
            offsets = torch.broadcast_tensors(self._offsets(store.memory, at, *index), value.value)[0]
            self.store(store.memory, offsets, value.expand(offsets.shape), *index)

    def _accumulators(self, section: Section, b: range, m: range, n: range) -> dict[int, Bounded]:
        sums: dict[int, Tensor] = {}
        for product in section.products:
            sums[product.accumulator] = sums.get(product.accumulator, 0) + self._product(product, b, m, n)
        return {i: self.accumulator(total) for i, total in sums.items()}

    def _attended(self, section: Section, b: range, m: range, n: range) -> dict[int, Bounded]:
        """Returns a block of attention's second product, for which it goes through the keys in parts."""
        region = self.region
        parts = parts_of(region)
        (weighing,) = section.products

        def filled(scores: Bounded, at: Positions) -> Bounded:
            return self._whole(Bounded(scores.value.to(self._wide), scores.error), at)

        rows = self._positions(b=b, m=m, n=range(1))
        no_sink = Bounded(torch.full((), -math.inf, device=self.device))
        sink = self.scores(self._values(parts.sink, rows)) if parts.sink else no_sink
        softmax = self.running_softmax(region.types, filled(sink, rows))
        for keys in _pieces(range(self.size(region.keys)), _fitting(len(b) * len(m), len(b) * len(n))):
            at = self._positions(b=b, m=m, n=keys)
            scores = self.scores(self._values(parts.scores, at, self._accumulators(region.sections[0], b, m, keys)))
            softmax.add(filled(scores, at), self._operand(weighing, 1, b=b, k=keys, n=n))
        return {weighing.accumulator: softmax.result(is_safe=parts.is_safe)}

    def _product(self, product: Product, b: range, m: range, n: range) -> Tensor:
        groups = self.region.groups
        k = range(self.size(product.k))
        sums = torch.zeros(self.sums_of_a_product, len(b), len(m), len(n), dtype=self._wide, device=self.device)
        spans = list(itertools.pairwise([0, *self._ends]))
        if groups is None:
            parts = [(m, k, {"b": b})]
        elif groups.axis == "k":
            parts = [(m, k[slice(*spans[b.start])], {"g": range(1)})]
        else:
            overlaps = (range(max(start, m.start), min(end, m.stop)) for start, end in spans)
            parts = [(rows, k, {"g": range(group, group + 1)}) for group, rows in enumerate(overlaps) if rows]
        for rows, depth, batch in parts:
            for part in _pieces(depth, _fitting(len(b) * len(rows), len(b) * len(n))):
                lhs = self._operand(product, 0, b=range(1) if groups else b, m=rows, k=part)
                rhs = self._operand(product, 1, **batch, k=part, n=n)
                sums[:, :, rows.start - m.start : rows.stop - m.start] += self.multiply(lhs, rhs)
        return sums

    @property
    def _wide(self) -> torch.dtype:
        """A type whose products and sums are exact enough: a GPU has no integer matmul for every shape."""
        lhs = self.region.types.lhs
        return torch.float32 if lhs.is_float and lhs.bits <= 16 else torch.float64

    def _operand(self, product: Product, side: int, **ranges: range) -> Bounded:
        types = self.region.types
        at = self._positions(**ranges)
        operand = self._values(product.operands[side], at)[-1]
        value = operand.value
        if types.lhs is DType.E2M1:
            value = torch.tensor(E2M1_VALUES, device=self.device)[value >> at["k"] % 2 * 4 & 15]
        operand = Bounded(value.to(self._wide), operand.error)
        if product.scales:
            scale = self._values(product.scales[side], at)[-1]
            factor = (scale.value.view(torch.float8_e8m0fnu) if types.scaling is Scaling.MX else scale.value).float()
            operand = self.compute(Op("mul", DType.F32), [operand, Bounded(factor, scale.error)])
        return self._whole(operand, at)

    def _values(self, program: Program, at: Positions, sums: Mapping[int, Bounded] | None = None) -> list[Bounded]:
        values: list[Bounded] = []
        activations = find_activations(program)
        for i, op in enumerate(program):
            value = self._value(op, [values[arg] for arg in op.args], at, sums or {})
            if value.value.dtype != op.dtype.torch:
                value = self.compute(Op("cast", op.dtype), [value])
            if value.error is not None and (reduction := _extreme_tested(program, op)):
                # A run's maximum is one of its values, so that is certain if no other comes near.
                near = self._reduced(Bounded(value.error), replace(reduction, combine=Combine.SUM), at).value
                value = Bounded(value.value, value.error * (near > 1))
            values.append(self.approximated(value) if i in activations else value)
        return values

    def _value(self, op: Op, args: list[Bounded], at: Positions, sums: Mapping[Any, Bounded]) -> Bounded:
        if op.kind in OPERATORS or op.kind in ("cast", "bitcast"):
            return self.compute(op, args)
        if op.kind == "product":
            return sums[op.index]
        if op.kind == "statistic":
            return self._statistics[op.index or 0].map(lambda rows: rows[at["b"], at["m"], 0])
        if op.reduction:
            return self._best_so_far(args[0], op, at) if op.kind == "top" else self._reduced(args[0], op.reduction, at)
        if op.memory is None:
            value = number(op) if op.kind == "constant" else self.size(op.size)
            return Bounded(torch.full((), value, dtype=op.dtype.torch, device=self.device))
        if op.kind == "scalar":
            return Bounded(self.args[op.memory.tensor].to(self.device))
        offsets = self._offsets(op.memory, at, *args)
        if op.kind in ("position", "checked"):
            return Bounded(offsets, args[0].error if args else None)
        return self.load(op.memory, offsets, *args)

    def _reduced(self, value: Bounded, reduction: Reduction, at: Positions) -> Bounded:
        dim = list(at).index(reduction.axis)
        line = value.map(lambda tensor: torch.broadcast_tensors(tensor, at[reduction.axis])[0].movedim(dim, -1))
        length = line.value.shape[-1]
        split = length - length % reduction.extent

        def runs(start: int, stop: int, extent: int) -> Bounded:
            grouped = line.map(lambda tensor: tensor[..., start:stop].unflatten(-1, (-1, extent)))
            return self.combine(grouped, reduction.combine).map(lambda run: run.expand_as(grouped.value).flatten(-2))

        parts = (0, split, reduction.extent), (split, length, length - split)
        return _joined([runs(*part) for part in parts if part[1] > part[0]], -1).map(lambda run: run.movedim(-1, dim))

    def _best_so_far(self, value: Bounded, op: Op, at: Positions) -> Bounded:
        """Merges a block into its rows' running top-k. One more is kept than is asked for, to see how close it came."""
        assert op.reduction
        count = op.reduction.count
        largest = op.reduction.combine is Combine.LARGEST
        dim = list(at).index(op.reduction.axis)
        line = self._whole(value, at).map(lambda tensor: tensor.movedim(dim, -1))
        positions = at[op.reduction.axis].flatten().expand_as(line.value)
        key = op, *(int(at[axis].min()) for axis in "bmn" if axis != op.reduction.axis)
        if key in self._best:
            line = _joined([self._best[key][0], line], -1)
            positions = torch.cat([self._best[key][1], positions], -1)
        order = line.value.argsort(dim=-1, descending=largest, stable=True)[..., : count + 1]
        best = Bounded(line.value.gather(-1, order), None if line.error is None else line.error.amax(-1, keepdim=True))
        self._best[key] = best, positions.gather(-1, order)
        result = best if op.dtype.is_float else self.places(*self._best[key])
        return result.map(lambda tensor: tensor[..., :count].movedim(-1, dim))

    def _positions(self, **ranges: range) -> Positions:
        shapes = [-1, 1, 1], [1, -1, 1], [1, 1, -1]
        return {
            axis: torch.arange(span.start, span.stop, span.step, device=self.device).view(shape)
            for (axis, span), shape in zip(ranges.items(), shapes, strict=True)
        }

    @staticmethod
    def _whole(value: Bounded, at: Positions) -> Bounded:
        return value.expand(torch.broadcast_shapes(*(positions.shape for positions in at.values())))

    def _offsets(self, memory: Memory, at: Positions, *index: Bounded) -> Tensor:
        offsets = torch.full((1, 1, 1), self.size(memory.access.offset), device=self.device)
        if dim := memory.gather:
            offsets = offsets + self.rows(index[0], dim) * self.size(dim.stride)
        for term in memory.access.terms:
            subaxis = at[term.subaxis.axis] // self.size(term.subaxis.step)
            subaxis = subaxis if term.subaxis.leading else subaxis % self.size(term.subaxis.extent)
            offsets = offsets + subaxis * self.size(term.stride)
        if tiles := memory.tiles:
            encoding = tiles.encoding
            first, second = encoding.inner_tiles
            order = torch.arange(first * second, device=self.device).view(1, 1, *encoding.memory_shape)
            within = unpack(order, encoding, *(encoding.inner_tiles[dim] for dim in encoding.inner_dims))
            within = within.T if encoding.transposed else within
            offsets = offsets + within[at[tiles.axes[0]] % first, at[tiles.axes[1]] // tiles.grain % second]
        return offsets
