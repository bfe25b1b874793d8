"""Reductions: within one tile, or with a state that is carried from tile to tile."""

import torch

from ...ir import Combine, DType, Reduction
from ..kernel_ir import ops
from ..kernel_ir.nodes import Expr, Global, Shape, Type, Var, binary
from .emitter import Emitter
from .frame import Frame

_COMBINERS = {Combine.MAX: "greater_or_nan", Combine.MIN: "lesser_or_nan"}
_NO_SCORE = -(2**31)  # below every value of `ordered_bits`


def _identity(combine: Combine, dtype: DType) -> float:
    if combine is Combine.SUM:
        return 0
    if dtype.is_float:
        return float("-inf" if combine is Combine.MAX else "inf")
    limits = torch.iinfo(dtype.torch)
    return limits.min if combine is Combine.MAX else limits.max


def reduce_along(value: Expr, dim: int, combine: Combine) -> Expr:
    gives = Type(value.dtype, value.shape[:dim] + value.shape[dim + 1 :])
    if combine is Combine.SUM:
        return ops.call("tl.sum", value, dim, gives=gives, dtype=None if value.dtype.bits >= 32 else value.dtype)
    return ops.call("tl.reduce", value, dim, Global(_COMBINERS[combine]), gives=gives)


def without_masked(value: Expr, axis: str, combine: Combine, frame: Frame) -> Expr:
    """Fills the tile with the value, and puts the reduction's identity in the lanes past the end of the axis."""
    value = ops.fill(value, frame.shape)
    mask = frame.mask(axis)
    return ops.where(mask, value, ops.full(_identity(combine, value.dtype), value.dtype)) if mask else value


def reduce_runs(value: Expr, reduction: Reduction, frame: Frame) -> Expr:
    """Reduces each run to one element. Runs of 64 along n take a 16x128 tile to 16x2x64, and then to 16x2."""
    dim, shape = list(frame.spans).index(reduction.axis), frame.shape
    before, runs, after = shape[:dim], shape[dim] // reduction.extent, shape[dim + 1 :]
    value = without_masked(value, reduction.axis, reduction.combine, frame)
    if runs == 1:
        return ops.place(reduce_along(value, dim, reduction.combine), 1 - dim, 2)
    return reduce_along(ops.reshape(value, (*before, runs, reduction.extent, *after)), dim + 1, reduction.combine)


class Carried:
    """The state of a reduction that takes several tiles. A loop updates it with each, and reads its result at the end.

    This one is for a sum, a maximum or a minimum. Each lane combines its own elements, and the lanes meet only once.
    """

    def __init__(self, out: Emitter, reduction: Reduction, dtype: DType, shape: Shape) -> None:
        """In `shape`, a tile's, the reduced axis comes last."""
        self.out = out
        self.reduction = reduction
        self.state = self._start(dtype, shape)

    def _start(self, dtype: DType, shape: Shape) -> Var:
        return self.out.let("lane_totals", ops.full(_identity(self.reduction.combine, dtype), dtype, shape))

    def update(self, value: Expr, frame: Frame) -> None:
        combine = self.reduction.combine
        value = without_masked(value, self.reduction.axis, combine, frame)
        total = binary("+", self.state, value)
        if combine is not Combine.SUM:
            total = ops.call(_COMBINERS[combine], self.state, value, gives=total.type)
        self.out.update(self.state, total)

    def result(self) -> Expr:
        return reduce_along(self.state, 1, self.reduction.combine)


class _Best(Carried):
    """A running top-k. A row's places hold keys, each a value and its position as one int64 that sorts as they do."""

    def _start(self, dtype: DType, shape: Shape) -> Var:
        keys = Type(DType.I64, (shape[0], self.reduction.width))
        return self.out.let("best", ops.call("no_keys", *keys.shape, gives=keys))

    def update(self, value: Expr, frame: Frame) -> None:
        axis = self.reduction.axis
        largest = self.reduction.combine is Combine.LARGEST
        bits = ops.call("ordered_bits", ops.fill(value, frame.shape), largest, gives=Type(DType.I32, frame.shape))
        if mask := frame.mask("mn"):
            bits = ops.where(mask, bits, ops.full(_NO_SCORE, DType.I32))
        bits = self.out.let("bits", bits if axis == "n" else ops.transpose(bits))
        merged = self.state, bits, frame.spans[axis].first, self.reduction.count
        self.out.update(self.state, ops.call("keep_best", *merged, gives=self.state.type))

    def result(self) -> Expr:
        return self.state


def carry(out: Emitter, reduction: Reduction, dtype: DType, shape: Shape) -> Carried:
    """Emits a reduction's state as it is before the first tile."""
    is_top_k = reduction.combine in (Combine.LARGEST, Combine.SMALLEST)
    return (_Best if is_top_k else Carried)(out, reduction, dtype, shape)
