"""Runs a region with torch's own operators, one at a time.

This is what a region means. It is also the last resort, where Triton can build no kernel at all.
"""

import itertools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..ir.dtype import DType
from ..ir.encoding import unpack
from ..ir.operators import OPERATORS
from ..ir.program import Combine, Memory, Op, Program, Reduction, number
from ..ir.region import Product, Region, Scaling, Section
from ..ir.sizes import Size, evaluate
from ..planning.selection import accumulator_dtype

E2M1_VALUES = [sign * value for sign in (1.0, -1.0) for value in (0.0, 0.5, 1, 1.5, 2, 3, 4, 6)]

Positions = Mapping[str, Tensor]  # for each axis, its positions, shaped so that they broadcast


def run_reference(region: Region, *args: Any) -> None:
    """Takes what a generated file's `run` takes."""
    with torch.no_grad():
        evaluator = _Evaluator(region, args)
        for section in region.sections:
            evaluator.run(section)


def _combined(values: Tensor, combine: Combine) -> Tensor:
    """Over the last dimension."""
    function: Any = {Combine.SUM: torch.sum, Combine.MAX: torch.amax, Combine.MIN: torch.amin}[combine]
    return function(values, -1, keepdim=True).to(values.dtype)


def _reduced(value: Tensor, reduction: Reduction, at: Positions) -> Tensor:
    dim = list(at).index(reduction.axis)
    value = torch.broadcast_tensors(value, at[reduction.axis])[0].movedim(dim, -1)
    runs = [_combined(run, reduction.combine).expand_as(run) for run in value.split(reduction.extent, -1)]
    return torch.cat(runs, -1).movedim(-1, dim)


def _ranked(value: Tensor, op: Op, at: Positions) -> Tensor:
    assert op.ranking
    value, dim = torch.broadcast_tensors(value, *at.values())[0], list(at).index(op.ranking.axis)
    ordered = value.sort(dim=dim, descending=op.ranking.largest, stable=True)
    return (ordered.values if op.dtype.is_float else ordered.indices).narrow(dim, 0, op.ranking.count)


class _Evaluator:
    def __init__(self, region: Region, args: tuple[Any, ...]) -> None:
        names = [buffer.name for buffer in region.buffers] + [symbol.name for symbol in region.symbols]
        self.region, self.args = region, dict(zip(names, args, strict=True))
        self.device = self.args[region.outputs[0].name].device
        for buffer in map(region.buffer, region.on_chip):
            self.args[buffer.name] = torch.empty(self._size(buffer.span), dtype=buffer.dtype.torch, device=self.device)
        self.statistics: dict[int | None, Tensor] = {}
        for i, each in enumerate(region.statistics):
            at = self._positions(b=region.batch, m=region.m, k=each.k)
            values = torch.broadcast_tensors(self._values(each.program, at)[-1], at["k"])[0]
            self.statistics[i] = _combined(values, each.combine)

    def run(self, section: Section) -> None:
        sums: dict[int, Tensor] = {}
        for each in section.products:
            sums[each.accumulator] = sums.get(each.accumulator, 0) + self._product(section, each)
        at = self._positions(b=self.region.batch, m=self.region.m, n=section.n)
        if (groups := self.region.groups) and groups.axis == "m":
            group = torch.bucketize(at["m"], self.args[groups.ends], right=True)
            at = {**at, "g": group.clamp(max=groups.count - 1)}
        values = self._values(section.epilogue, at, sums)
        if ranking := self.region.ranking:
            at = {**at, ranking.axis: at[ranking.axis].narrow(list(at).index(ranking.axis), 0, ranking.count)}
        for store in section.stores:
            value, *index = (values[each] for each in store.values)
            offsets, value = torch.broadcast_tensors(self._offsets(store.memory, at, *index), value)
            self._flat(store.memory.tensor)[offsets] = value

    def _product(self, section: Section, each: Product) -> Tensor:
        region, groups = self.region, self.region.groups
        rows, columns = {"m": region.m, "k": each.k}, {"k": each.k, "n": section.n}
        if groups is None:
            lhs, rhs = self._operand(each, 0, b=region.batch, **rows), self._operand(each, 1, b=region.batch, **columns)
            total = lhs @ rhs
        else:
            lhs = self._operand(each, 0, b=1, **rows)[0]
            rhs = self._operand(each, 1, g=groups.count if groups.axis == "m" else 1, **columns)
            spans = [slice(*span) for span in itertools.pairwise([0, *self.args[groups.ends].tolist()])]
            if groups.axis == "k":
                total = torch.stack([lhs[:, span] @ rhs[0, span] for span in spans])
            else:
                total = lhs.new_zeros(1, len(lhs), rhs.shape[-1])
                for span, weight in zip(spans, rhs, strict=True):
                    total[0, span] = lhs[span] @ weight
        return (total if region.types.lhs.is_float else total.long()).to(accumulator_dtype(region.types.lhs).torch)

    def _operand(self, each: Product, side: int, **extents: Size) -> Tensor:
        """In a type whose products and sums are exact enough: a GPU has no integer matmul for every shape."""
        types, at = self.region.types, self._positions(**extents)
        value = self._values(each.operands[side], at)[-1]
        if types.lhs is DType.E2M1:
            value = torch.tensor(E2M1_VALUES, device=self.device)[value >> at["k"] % 2 * 4 & 15]
        value = value.to(torch.float32 if types.lhs.is_float and types.lhs.bits <= 16 else torch.float64)
        if each.scales:
            scale = self._values(each.scales[side], at)[-1]
            value = value * (scale.view(torch.float8_e8m0fnu).float() if types.scaling is Scaling.MX else scale.float())
        return value.expand([positions.numel() for positions in at.values()])

    def _values(self, program: Program, at: Positions, sums: Mapping[int, Tensor] | None = None) -> list[Tensor]:
        values: list[Tensor] = []
        for op in program:
            values.append(self._value(op, [values[arg] for arg in op.args], at, sums or {}).to(op.dtype.torch))
        return values

    def _value(self, op: Op, args: list[Tensor], at: Positions, sums: Mapping[Any, Tensor]) -> Tensor:
        if op.kind in OPERATORS:
            return OPERATORS[op.kind].reference(*args)
        if op.kind == "cast":
            return args[0]
        if op.kind == "bitcast":
            return args[0].view(op.dtype.torch)
        if op.kind == "product":
            return sums[op.index]
        if op.kind == "statistic":
            return self.statistics[op.index]
        if op.ranking:
            return _ranked(args[0], op, at)
        if op.reduction:
            return _reduced(args[0], op.reduction, at)
        if op.memory is None:
            value = number(op) if op.kind == "constant" else self._size(op.size)
            return torch.full((), value, dtype=op.dtype.torch, device=self.device)
        if op.kind == "scalar":
            return self.args[op.memory.tensor].to(self.device)
        offsets = self._offsets(op.memory, at, *args)
        return offsets if op.kind in ("position", "checked") else self._flat(op.memory.tensor)[offsets]

    def _positions(self, **extents: Size) -> Positions:
        ranges = (torch.arange(self._size(size), device=self.device) for size in extents.values())
        shapes = [-1, 1, 1], [1, -1, 1], [1, 1, -1]
        return {axis: each.view(shape) for axis, each, shape in zip(extents, ranges, shapes, strict=True)}

    def _offsets(self, memory: Memory, at: Positions, *index: Tensor) -> Tensor:
        offsets = torch.full((1, 1, 1), self._size(memory.access.offset), device=self.device)
        if dim := memory.gather:
            every, rows = torch.arange(self._size(dim.size), device=self.device), index[0].long()
            picked = every[rows] if dim.wraps else every.index_select(0, rows.flatten()).view(rows.shape)
            offsets = offsets + picked * self._size(dim.stride)
        for term in memory.access.terms:
            subaxis = at[term.subaxis.axis] // self._size(term.subaxis.step)
            subaxis = subaxis if term.subaxis.leading else subaxis % self._size(term.subaxis.extent)
            offsets = offsets + subaxis * self._size(term.stride)
        if tiles := memory.tiles:
            encoding, (first, second) = tiles.encoding, tiles.encoding.inner_tiles
            order = torch.arange(first * second, device=self.device).view(1, 1, *encoding.memory_shape)
            within = unpack(order, encoding, *(encoding.inner_tiles[dim] for dim in encoding.inner_dims))
            within = within.T if encoding.transposed else within
            offsets = offsets + within[at[tiles.axes[0]] % first, at[tiles.axes[1]] // tiles.grain % second]
        return offsets

    def _flat(self, name: str) -> Tensor:
        tensor = self.args[name]
        return tensor.as_strided([tensor.untyped_storage().nbytes() // tensor.itemsize - tensor.storage_offset()], [1])

    def _size(self, size: Size) -> int:
        return evaluate(size, self.args)
