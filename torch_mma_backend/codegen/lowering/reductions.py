"""Reductions within a tile."""

import torch

from ...ir.dtype import DType
from ...ir.program import Combine, Reduction
from ..kernel_ir import ops
from ..kernel_ir.nodes import Expr, Global, Type, binary
from .frame import Frame

_COMBINERS = {Combine.MAX: "greater_or_nan", Combine.MIN: "lesser_or_nan"}


def identity(combine: Combine, dtype: DType) -> float:
    if combine is Combine.SUM:
        return 0
    if dtype.is_float:
        return float("-inf" if combine is Combine.MAX else "inf")
    limits = torch.iinfo(dtype.torch)
    return limits.min if combine is Combine.MAX else limits.max


def combined(left: Expr, right: Expr, combine: Combine) -> Expr:
    total = binary("+", left, right)
    return total if combine is Combine.SUM else ops.call(_COMBINERS[combine], left, right, gives=total.type)


def reduce_along(value: Expr, dim: int, combine: Combine) -> Expr:
    gives = Type(value.dtype, value.shape[:dim] + value.shape[dim + 1 :])
    if combine is Combine.SUM:
        return ops.call("tl.sum", value, dim, gives=gives, dtype=None if value.dtype.bits >= 32 else value.dtype)
    return ops.call("tl.reduce", value, dim, Global(_COMBINERS[combine]), gives=gives)


def without_masked(value: Expr, axis: str, combine: Combine, frame: Frame) -> Expr:
    """The whole tile, in which lanes past the end of the axis hold the identity."""
    value = ops.fill(value, frame.shape)
    mask = frame.mask(axis)
    return ops.where(mask, value, ops.full(identity(combine, value.dtype), value.dtype)) if mask else value


def reduce_runs(value: Expr, reduction: Reduction, frame: Frame) -> Expr:
    """One element for each run. Runs of 64 along n take a 16x128 tile to 16x2x64, and then to 16x2."""
    dim, shape = list(frame.spans).index(reduction.axis), frame.shape
    before, runs, after = shape[:dim], shape[dim] // reduction.extent, shape[dim + 1 :]
    value = without_masked(value, reduction.axis, reduction.combine, frame)
    if runs == 1:
        return ops.place(reduce_along(value, dim, reduction.combine), 1 - dim, 2)
    return reduce_along(ops.reshape(value, (*before, runs, reduction.extent, *after)), dim + 1, reduction.combine)
