"""Recognises contractions, and places their tensors in one iteration space."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

from ...errors import Cause, Refusal
from ...ir.dtype import DType
from ...ir.indexing import IndexMap, broadcast_from, spread
from ...ir.region import Follows, Types
from ...ir.sizes import Size, is_static, normal, prod
from ..graph.nodes import RECOMPUTED, argument, aten_name, dtype_of, fake, is_backward, namespace, op_name
from ..graph.scope import Scope
from .contraction import Contraction, Placed
from .scales import SCALED, SCALED_GROUPS, with_scales

# Each operator's names for its left operand, right operand and bias.
OPERANDS = {
    "mm": ("self", "mat2", ""),
    "bmm": ("self", "mat2", ""),
    "_int_mm": ("self", "mat2", ""),
    "addmm": ("mat1", "mat2", "self"),
    "baddbmm": ("batch1", "batch2", "self"),
    "_grouped_mm": ("self", "mat2", "bias"),
    "_scaled_mm": ("self", "mat2", "bias"),
    "_scaled_mm_v2": ("self", "mat2", "bias"),
    "_scaled_grouped_mm": ("self", "mat2", "bias"),
    "_scaled_grouped_mm_v2": ("self", "mat2", "bias"),
    "convolution": ("input", "weight", "bias"),
}
_MATMUL_WORDS = {"mm", "bmm", "addmm", "matmul", "gemm", "gemv", "linear", "qlinear"}
_FLOATS = (DType.F16, DType.BF16, DType.F32, DType.F64)


def is_contraction(node: Node) -> bool:
    name = aten_name(node)
    return name in OPERANDS and (name != "convolution" or _is_matmul(node))


def is_foreign_matmul(node: Node) -> bool:
    """An operator that is named like a matmul and that we can't look into, as quantised formats have."""
    if not namespace(node) or not _MATMUL_WORDS & set(op_name(node).split("_")):
        return False
    tensors = [fake(each) for each in (node, *node.all_input_nodes[:1])]
    return len(tensors) == 2 and all(isinstance(each, torch.Tensor) and each.dim() for each in tensors)


def operands(node: Node) -> tuple[Node, Node, Node | None]:
    lhs, rhs, bias = (argument(node, name) for name in OPERANDS[aten_name(node)])
    assert isinstance(lhs, Node) and isinstance(rhs, Node)
    return lhs, rhs, bias if isinstance(bias, Node) else None


def match(node: Node, scope: Scope) -> Contraction:
    lhs, rhs, bias = operands(node)
    device = fake(node).device
    target = scope.settings.target(device)
    if target is None:
        raise Refusal(Cause.TARGET, f"it runs on {device}, for which there is no target")
    if any(fake(each).device != device for each in (lhs, rhs, bias) if each):
        raise Refusal(Cause.STRUCTURE, "its operands are on different devices")
    blank = Contraction(node, target, _types(node, scope), 1, 1, 1, 1, Placed(lhs, ()), Placed(rhs, ()), ())
    name = aten_name(node)
    place = _convolution if name == "convolution" else _grouped if name in ("_grouped_mm", *SCALED_GROUPS) else _matmul
    found = place(blank, scope)
    if name in SCALED:
        found = with_scales(found, scope)
    alpha, beta = (1 if (each := argument(node, key)) is None else each for key in ("alpha", "beta"))
    if not isinstance(alpha, int | float) or not isinstance(beta, int | float):
        raise Refusal(Cause.STRUCTURE, "alpha or beta is not a plain number")
    if alpha == 0:
        raise Refusal(Cause.STRUCTURE, "alpha is 0, so eager doesn't multiply at all")
    if bias is not None and found.bias is None:
        shape, whole = scope.shape(bias), (*scope.shape(lhs)[:-1], scope.shape(rhs)[-1])
        if len(shape) > len(whole) or any(a not in (1, b) for a, b in zip(shape[::-1], whole[::-1], strict=False)):
            raise Refusal(Cause.SIZES, "the bias does not provably broadcast to the product")
        found = replace(found, bias=Placed(bias, broadcast_from(found.result, shape)))
    # With beta=0, eager ignores the bias, and its NaNs too.
    return replace(found, alpha=alpha, beta=beta, bias=found.bias if beta != 0 else None)


def _types(node: Node, scope: Scope) -> Types:
    left, right, bias = operands(node)
    lhs, rhs, result, name = dtype_of(left), dtype_of(right), dtype_of(node), aten_name(node)
    if fake(left).dtype == fake(right).dtype == DType.E2M1.torch and name in SCALED:
        lhs = rhs = DType.E2M1
    if lhs and rhs and result:
        if name in SCALED:
            valid = (lhs is DType.E2M1 or (lhs.is_fp8 and rhs.is_fp8)) and result in _FLOATS
        elif name == "_int_mm":
            valid = lhs is rhs is DType.I8
        else:
            valid = lhs is rhs and lhs in _FLOATS and (result is lhs or (result is DType.F32 and lhs.bits == 16))
        if valid and (bias is None or dtype_of(bias) in (_FLOATS if name in SCALED else (lhs, result))):
            types = _precision(node, lhs, rhs, result, scope)
            return replace(types, fast_accumulation=bool(argument(node, "use_fast_accum")))
    given = ", ".join(str(fake(each).dtype) for each in (left, right, bias) if each)
    raise Refusal(Cause.TYPES, f"no matrix instruction takes these types to {fake(node).dtype}: {given}")


def _precision(node: Node, lhs: DType, rhs: DType, result: DType, scope: Scope) -> Types:
    if (of_forward_pass := node.meta.get(RECOMPUTED)) is not None:
        return of_forward_pass.types(lhs, rhs, result, Follows.FORWARD_PASS)
    follows = Follows.CONVOLUTIONS if aten_name(node) == "convolution" else Follows.MATMULS
    types = scope.settings.precision.types(lhs, rhs, result, follows)
    target = scope.settings.target(fake(node).device)
    assert target
    return replace(types, as_bf16=lhs is DType.F16 and target.arch.flushes_f16 and is_backward(node))


def _placed(blank: Contraction, lhs: IndexMap, rhs: IndexMap, result: IndexMap, **rest: Any) -> Contraction:
    return replace(blank, lhs=Placed(blank.lhs.node, lhs), rhs=Placed(blank.rhs.node, rhs), result=result, **rest)


def _common_k(k: Size, other: Size) -> Size:
    if k != other and is_static(k) and is_static(other):
        raise Refusal(Cause.SIZES, "the operands disagree about K")
    return other if is_static(other) else k


def _matmul(blank: Contraction, scope: Scope) -> Contraction:
    *batch, m, n = scope.shape(blank.node)
    k = _common_k(scope.shape(blank.lhs.node)[-1], scope.shape(blank.rhs.node)[-2])
    rows, columns, depth = spread("m", m), spread("n", n), spread("k", k)
    if not batch:
        return _placed(blank, rows + depth, depth + columns, rows + columns, m=m, n=n, k=k)
    (count,) = batch
    # An operand that every batch shares makes the batch part of the other's rows or columns.
    if scope.strides(blank.rhs.node)[0] == 0:
        rows = spread("m", count, m)
        return _placed(blank, rows + depth, ((), *depth, *columns), rows + columns, m=normal(count * m), n=n, k=k)
    if scope.strides(blank.lhs.node)[0] == 0:
        outer, inner = spread("n", count, n)
        lhs, rhs, result = ((), *rows, *depth), (outer, *depth, inner), (outer, *rows, inner)
        return _placed(blank, lhs, rhs, result, m=m, n=normal(count * n), k=k)
    each = spread("b", count)
    return _placed(
        blank, each + rows + depth, each + depth + columns, each + rows + columns, batch=count, m=m, n=n, k=k
    )


def _grouped(blank: Contraction, scope: Scope) -> Contraction:
    ends, left, right = (
        argument(blank.node, "offs"),
        scope.shape(blank.lhs.node),
        scope.shape(blank.rhs.node),
    )
    if operands(blank.node)[2] is not None:
        raise Refusal(Cause.STRUCTURE, "eager takes no bias in a grouped product")
    if not isinstance(ends, Node):
        return _matmul(blank, scope)
    (count,) = scope.shape(ends)
    if len(left) == 3:
        raise Refusal(Cause.STRUCTURE, "its groups divide the columns, and we divide only rows or K")
    if not is_static(count) or count == 0 or (count > 1 and scope.strides(ends) != (1,)):
        raise Refusal(Cause.LAYOUT, "the number of groups is dynamic, or their offsets are not contiguous")
    m, n, k = left[0], right[-1], _common_k(left[1], right[-2])
    rows, columns, depth = spread("m", m), spread("n", n), spread("k", k)
    if len(right) == 3:
        rhs = spread("g", count) + depth + columns
        return _placed(blank, rows + depth, rhs, rows + columns, m=m, n=n, k=k, groups=(ends, count, "m"))
    result = spread("b", count) + rows + columns
    return _placed(blank, rows + depth, depth + columns, result, batch=count, m=m, n=n, k=k, groups=(ends, count, "k"))


def _per_spatial_dim(node: Node, name: str) -> list[int]:
    sizes = argument(node, name)
    assert isinstance(sizes, list | tuple)
    return list(sizes) * (fake(node).dim() - 2 if len(sizes) == 1 else 1)


def _is_matmul(node: Node) -> bool:
    """A convolution whose windows don't overlap: 1x1, or a patch embedding."""
    kernel = list(fake(operands(node)[1]).shape[2:])
    window = [_per_spatial_dim(node, name) for name in ("stride", "padding", "dilation")]
    if not all(isinstance(size, int) for sizes in (kernel, *window) for size in sizes):
        return False
    if argument(node, "transposed") or argument(node, "groups") != 1 or any(window[1]):
        return False
    return all(size == 1 or (size == step and gap == 1) for size, step, _, gap in zip(kernel, *window, strict=True))


def _convolution(blank: Contraction, scope: Scope) -> Contraction:
    images, n, *places = scope.shape(blank.node)
    _, channels, *kernel = scope.shape(blank.rhs.node)
    image, *positions = spread("m", images, *places)
    if fake(blank.rhs.node).stride(1) == 1 and math.prod(kernel) > 1:
        *offsets, channel = spread("k", *kernel, channels)  # channels last
    else:
        channel, *offsets = spread("k", channels, *kernel)
    # A position moves by the stride, even where the window is smaller than that.
    gaps = [
        spread("_", step // size)[0] for size, step in zip(kernel, _per_spatial_dim(blank.node, "stride"), strict=True)
    ]
    pixels = (position + gap + offset for position, gap, offset in zip(positions, gaps, offsets, strict=True))
    (column,), bias = spread("n", n), operands(blank.node)[2]
    return _placed(
        blank, (image, channel, *pixels), (column, channel, *offsets), (image, column, *positions),
        m=prod([images, *places]), n=n, k=prod([channels, *kernel]), bias=bias and Placed(bias, (column,)),
    )  # fmt: skip
