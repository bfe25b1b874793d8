"""Reductions: within one tile, or with a state that is carried from tile to tile."""

import torch

from ...ir import Combine, DType, Program, Reduction
from ..kernel_ir import ops
from ..kernel_ir.nodes import Expr, Global, Shape, Type, Var, binary
from .emitter import Emitter
from .frame import Frame
from .peepholes import round_to_bf16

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
    """A running top-k. A row's places hold keys, each a value and its position as one int64 that sorts as they do.

    A tile is merged only if some score may beat its row's threshold, which is the worst value that the row keeps, or
    NaN while a place is empty. Rounding keeps order, so `update` takes and tests the scores before they are rounded.
    """

    def _start(self, dtype: DType, shape: Shape) -> Var:
        keys = Type(DType.I64, (shape[0], self.reduction.width))
        best = self.out.let("best", ops.call("no_keys", *keys.shape, gives=keys))
        self._dtype = dtype
        self._largest = self.reduction.combine is Combine.LARGEST
        self._threshold = self.out.let("threshold", self._threshold_of(best))
        return best

    def update(self, value: Expr, frame: Frame) -> None:
        out = self.out
        axis = self.reduction.axis
        scores = out.name("scores", ops.fill(value, frame.shape))
        with out.when(self._may_improve(scores, frame)):
            bits = ops.call("ordered_bits", self._rounded(scores), self._largest, gives=Type(DType.I32, frame.shape))
            if mask := frame.mask("mn"):
                bits = ops.where(mask, bits, ops.full(_NO_SCORE, DType.I32))
            bits = out.let("bits", bits if axis == "n" else ops.transpose(bits))
            merged = self.state, bits, frame.spans[axis].first, self.reduction.count
            out.update(self.state, ops.call("keep_best", *merged, gives=self.state.type))
            out.update(self._threshold, self._threshold_of(self.state))

    def _rounded(self, scores: Expr) -> Expr:
        if (scores.dtype, self._dtype) == (DType.F32, DType.BF16):
            return round_to_bf16(scores, self.out.target)
        return scores if scores.dtype is self._dtype else ops.cast(scores, self._dtype)

    def _may_improve(self, scores: Expr, frame: Frame) -> Expr:
        """Says whether any score is not known to lose. A tie loses to the earlier position; a NaN decides nothing."""
        threshold = frame.orient("m" if self.reduction.axis == "n" else "n", self._threshold)
        wide = scores if scores.dtype is DType.F32 else ops.cast(scores, DType.F32)
        loses = binary("<=" if self._largest else ">=", wide, threshold)
        contends = ops.call("~", loses, gives=loses.type)
        if mask := frame.mask("mn"):
            contends = binary("&", contends, mask)
        flags = ops.cast(self.out.let("contends", contends), DType.I32)
        return binary("!=", ops.call("tl.max", flags, gives=Type(DType.I32)), 0)

    def _threshold_of(self, best: Expr) -> Expr:
        lines = best.shape[:1]
        key = ops.call("key_to_beat", best, self.reduction.count, gives=Type(DType.I64, lines))
        return ops.call("key_value", key, self._largest, gives=Type(DType.F32, lines))

    def result(self) -> Expr:
        return self.state


def carry(out: Emitter, reduction: Reduction, dtype: DType, shape: Shape) -> Carried:
    """Emits a reduction's state as it is before the first tile."""
    is_top_k = reduction.combine in (Combine.LARGEST, Combine.SMALLEST)
    return (_Best if is_top_k else Carried)(out, reduction, dtype, shape)


def before_rounding(program: Program, scores: int) -> tuple[int, DType]:
    """Returns the f32 value that a top-k's scores are rounded from, or else the scores, and the type that they have."""
    op = program[scores]
    if op.kind == "cast" and op.dtype is DType.F32 and program[op.args[0]].dtype in (DType.F16, DType.BF16):
        return before_rounding(program, op.args[0])
    is_rounded = op.kind == "cast" and op.dtype.is_float and program[op.args[0]].dtype is DType.F32
    return op.args[0] if is_rounded else scores, op.dtype
