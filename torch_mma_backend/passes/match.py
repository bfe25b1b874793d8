"""Finds contractions, and maps their tensors and their scales onto the axes b, m, n and k."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node

from ..errors import Cause, Refusal
from ..ir import Access, Dimension, DType, Follows, IndexMap, Memory, Scaling, Size, SubAxis, Types
from ..ir.indexing import broadcast_from, spread
from ..ir.sizes import cdiv, is_static, normal, prod, quotient
from ..targets import Target
from .graph.nodes import RECOMPUTED, argument, aten_name, dtype_of, fake, is_backward
from .graph.scope import Scope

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
_FLOATS = (DType.F16, DType.BF16, DType.F32, DType.F64)
SCALED_GROUPS = ("_scaled_grouped_mm", "_scaled_grouped_mm_v2")
SCALED = ("_scaled_mm", "_scaled_mm_v2", *SCALED_GROUPS)

# torch.nn.functional.ScalingType
_TENSOR, _LINE, _NVFP4, _MX, _BLOCK_1X128, _BLOCK_128X128 = range(6)
_BLOCK = Scaling.BLOCK.block_size


@dataclass(frozen=True)
class Placed:
    node: Node
    index_map: IndexMap


@dataclass(frozen=True)
class Contraction:
    """A matmul of any kind, which computes `node = alpha * scales * (lhs @ rhs) + beta * bias`."""

    node: Node
    target: Target
    types: Types
    batch: Size
    m: Size
    n: Size
    k: Size
    lhs: Placed
    rhs: Placed
    result: IndexMap
    bias: Placed | None = None
    alpha: float = 1
    beta: float = 1
    scales: tuple[Placed, ...] = ()
    block_scales: tuple[Memory, ...] = ()  # those that vary along K
    groups: tuple[Node, int, str] | None = None  # their ends, their count and their axis

    @property
    def widens_nvfp4(self) -> bool:
        """Whether the chip has no instruction for it, so that prologues apply the block scales."""
        return bool(self.block_scales) and self.types.scaling is None


def is_contraction(node: Node) -> bool:
    name = aten_name(node)
    return name in OPERANDS and (name != "convolution" or _is_matmul(node))


def operands(node: Node) -> tuple[Node, Node, Node | None]:
    lhs, rhs, bias = (argument(node, name) for name in OPERANDS[aten_name(node)])
    return lhs, rhs, bias


def match(node: Node, scope: Scope) -> Contraction:
    lhs, rhs, bias = operands(node)
    device = fake(node).device
    target = scope.settings.targets.get(device)
    if target is None:
        raise Refusal(Cause.TARGET, f"it runs on {device}, for which there is no target")
    if any(fake(operand).device != device for operand in (lhs, rhs, bias) if operand):
        raise Refusal(Cause.STRUCTURE, "its operands are on different devices")
    blank = Contraction(node, target, _types(node, scope), 1, 1, 1, 1, Placed(lhs, ()), Placed(rhs, ()), ())
    name = aten_name(node)
    place = _convolution if name == "convolution" else _grouped if name in ("_grouped_mm", *SCALED_GROUPS) else _matmul
    found = place(blank, scope)
    if name in SCALED:
        found = _with_scales(found, scope)
    alpha, beta = (1 if (given := argument(node, key)) is None else given for key in ("alpha", "beta"))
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
    lhs = dtype_of(left)
    rhs = dtype_of(right)
    result = dtype_of(node)
    name = aten_name(node)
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
    given = ", ".join(str(fake(operand).dtype) for operand in (left, right, bias) if operand)
    raise Refusal(Cause.TYPES, f"no matrix instruction takes these types to {fake(node).dtype}: {given}")


def _precision(node: Node, lhs: DType, rhs: DType, result: DType, scope: Scope) -> Types:
    if (of_forward_pass := node.meta.get(RECOMPUTED)) is not None:
        return of_forward_pass.types(lhs, rhs, result, Follows.FORWARD_PASS)
    follows = Follows.CONVOLUTIONS if aten_name(node) == "convolution" else Follows.MATMULS
    types = scope.settings.precision.types(lhs, rhs, result, follows)
    target = scope.settings.targets[fake(node).device]
    return replace(types, as_bf16=lhs is DType.F16 and target.arch.flushes_f16 and is_backward(node))


def _placed(blank: Contraction, lhs: IndexMap, rhs: IndexMap, result: IndexMap, **rest: Any) -> Contraction:
    return replace(blank, lhs=Placed(blank.lhs.node, lhs), rhs=Placed(blank.rhs.node, rhs), result=result, **rest)


def _matrices(blank: Contraction, m: Size, n: Size, k: Size, *leading: IndexMap, **rest: Any) -> Contraction:
    """Place an [m, k] by [k, n] product. `leading` has any earlier dimensions of the two operands and the result."""
    lhs, rhs, result = leading or ((), (), ())
    lhs += spread("m", m) + spread("k", k)
    rhs += spread("k", k) + spread("n", n)
    return _placed(blank, lhs, rhs, result + spread("m", m) + spread("n", n), m=m, n=n, k=k, **rest)


def _common_k(k: Size, other: Size) -> Size:
    if k != other and is_static(k) and is_static(other):
        raise Refusal(Cause.SIZES, "the operands disagree about K")
    return other if is_static(other) else k


def _matmul(blank: Contraction, scope: Scope) -> Contraction:
    *batch, m, n = scope.shape(blank.node)
    k = _common_k(scope.shape(blank.lhs.node)[-1], scope.shape(blank.rhs.node)[-2])
    if not batch:
        return _matrices(blank, m, n, k)
    (count,) = batch
    (depth,) = spread("k", k)
    # An operand that every batch shares makes the batch part of the other's rows or columns.
    if scope.strides(blank.rhs.node)[0] == 0:
        rows = spread("m", count, m)
        (columns,) = spread("n", n)
        return _placed(blank, (*rows, depth), ((), depth, columns), (*rows, columns), m=normal(count * m), n=n, k=k)
    if scope.strides(blank.lhs.node)[0] == 0:
        (row,) = spread("m", m)
        outer, inner = spread("n", count, n)
        result = outer, row, inner
        return _placed(blank, ((), row, depth), (outer, depth, inner), result, m=m, n=normal(count * n), k=k)
    b = spread("b", count)
    return _matrices(blank, m, n, k, b, b, b, batch=count)


def _grouped(blank: Contraction, scope: Scope) -> Contraction:
    ends = argument(blank.node, "offs")
    left = scope.shape(blank.lhs.node)
    right = scope.shape(blank.rhs.node)
    if operands(blank.node)[2] is not None:
        raise Refusal(Cause.STRUCTURE, "eager takes no bias in a grouped product")
    if not isinstance(ends, Node):
        return _matmul(blank, scope)
    (count,) = scope.shape(ends)
    if len(left) == 3:
        raise Refusal(Cause.STRUCTURE, "its groups divide the columns, and we divide only rows or K")
    if not is_static(count) or count == 0 or (count > 1 and scope.strides(ends) != (1,)):
        raise Refusal(Cause.LAYOUT, "the number of groups is dynamic, or their offsets are not contiguous")
    sizes = left[0], right[-1], _common_k(left[1], right[-2])
    if len(right) == 3:
        return _matrices(blank, *sizes, (), spread("g", count), (), groups=(ends, count, "m"))
    return _matrices(blank, *sizes, (), (), spread("b", count), batch=count, groups=(ends, count, "k"))


def _per_spatial_dim(node: Node, name: str) -> list[int]:
    sizes = argument(node, name)
    return list(sizes) * (fake(node).dim() - 2 if len(sizes) == 1 else 1)


def _is_matmul(node: Node) -> bool:
    """Whether the convolution's windows don't overlap, as in a 1x1 or a patch embedding."""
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
    windows = zip(kernel, _per_spatial_dim(blank.node, "stride"), strict=True)
    gaps = [spread("_", step // size)[0] for size, step in windows]
    pixels = (position + gap + offset for position, gap, offset in zip(positions, gaps, offsets, strict=True))
    (column,), bias = spread("n", n), operands(blank.node)[2]
    return _placed(
        blank, (image, channel, *pixels), (column, channel, *offsets), (image, column, *positions),
        m=prod([images, *places]), n=n, k=prod([channels, *kernel]), bias=bias and Placed(bias, (column,)),
    )  # fmt: skip


@dataclass(frozen=True)
class _Scales:
    """One operand's scales. `axis` is the one of m and n that it runs along."""

    node: Node
    axis: str
    size: Size
    recipe: int | None  # the first version of the operator leaves it to the shape
    swizzled: bool
    outer: Node | None = None  # NVFP4's second level, for the whole tensor


def _with_scales(found: Contraction, scope: Scope) -> Contraction:
    """Add the scales of `_scaled_mm`: for a tensor, a row or a column, for blocks of 128, MX or NVFP4."""
    node = found.node
    if argument(node, "scale_result") is not None or argument(node, "contraction_dim"):
        raise Refusal(Cause.STRUCTURE, "it scales its result, or names the dimensions to contract")
    both = [_scales_of(found, "a", "m", found.m), _scales_of(found, "b", "n", found.n)]
    dtypes = {fake(scales.node).dtype for scales in both}
    if any(fake(scales.node).device != fake(node).device for scales in both):
        raise Refusal(Cause.STRUCTURE, "its scales are on another device")
    if aten_name(node) in SCALED_GROUPS:
        return replace(found, scales=tuple(_of_groups(scales, found, scope) for scales in both))
    is_fp4 = found.types.lhs is DType.E2M1
    if is_fp4 and dtypes == {torch.float8_e4m3fn} and all(scales.recipe in (None, _NVFP4) for scales in both):
        return _nvfp4(_unpacked(found), both, scope)
    if any(scales.outer for scales in both):
        raise Refusal(Cause.STRUCTURE, "it has two levels of scales, which we take only for NVFP4")
    if dtypes == {torch.float8_e8m0fnu} and all(scales.recipe in (None, _MX) for scales in both):
        found = _unpacked(found) if is_fp4 else found
        return _along_k(found, Scaling.MX, [_mx(scales, _static_k(found), Scaling.MX, scope) for scales in both])
    if dtypes != {torch.float32} or is_fp4:
        given = " and ".join(sorted(map(str, dtypes)))
        raise Refusal(Cause.TYPES, f"its scales are {given}, and we take float32 with fp8, MX or NVFP4")
    if all(scales.recipe in (None, _TENSOR, _LINE) and _is_outside_k(scales, scope) for scales in both):
        return replace(found, scales=tuple(_outside_k(scales, found.result, scope) for scales in both))
    return _along_k(found, Scaling.BLOCK, [_block(scales, _static_k(found), scope) for scales in both])


def _scales_of(found: Contraction, letter: str, axis: str, size: Size) -> _Scales:
    scale, recipe, swizzle = (argument(found.node, f"{name}_{letter}") for name in ("scale", "recipe", "swizzle"))
    if isinstance(scale, Node):
        swizzled = found.target.arch.platform.swizzles_mx_scales or fake(scale).dtype == torch.float8_e4m3fn
        return _Scales(scale, axis, size, None, swizzled)
    if not scale or len(scale) != len(recipe) or list(recipe[1:]) not in ([], [_TENSOR]):
        raise Refusal(Cause.STRUCTURE, "its second level of scales is not one for the whole tensor")
    return _Scales(scale[0], axis, size, recipe[0], any(swizzle), *scale[1:])


def _of_groups(scales: _Scales, found: Contraction, scope: Scope) -> Placed:
    """Place a scale for each row or column. Where each group has its own lines, it has its own scales too."""
    line = found.result[-2 if scales.axis == "m" else -1]
    if found.groups is None:
        index_map: IndexMap = (found.result[0], line)
    elif found.groups[2] == "k":
        index_map = (found.result[0] + line,)
    else:
        index_map = (line,) if scales.axis == "m" else (*spread("g", found.groups[1]), line)
    shape = tuple(prod(subaxis.extent for subaxis in dimension) for dimension in index_map)
    is_plain = fake(scales.node).dtype == torch.float32 and scales.recipe in (None, _LINE) and not scales.outer
    if not is_plain or found.types.lhs is DType.E2M1 or scope.shape(scales.node) != shape:
        reason = "in a grouped product we take fp8, with a float32 scale for each row and each column"
        raise Refusal(Cause.TYPES, reason)
    return Placed(scales.node, index_map)


def _nvfp4(found: Contraction, both: list[_Scales], scope: Scope) -> Contraction:
    outer, arch = [scales.outer for scales in both if scales.outer], found.target.arch
    if any(fake(scale).dtype != torch.float32 or prod(scope.shape(scale)) != 1 for scale in outer):
        raise Refusal(Cause.TYPES, "its second level of scales is not one float32")
    found = _along_k(found, Scaling.NVFP4, [_mx(scales, _static_k(found), Scaling.NVFP4, scope) for scales in both])
    found = replace(found, scales=tuple(Placed(scale, ((),) * fake(scale).dim()) for scale in outer))
    if arch.block_scaled(DType.E2M1, Scaling.NVFP4.block_size):
        return found
    if not arch.converts(DType.E4M3):
        raise Refusal(Cause.TARGET, f"Triton can't convert its e4m3 scales on {found.target.name}")
    return replace(found, types=replace(found.types, lhs=DType.BF16, rhs=DType.BF16, scaling=None))


def _static_k(found: Contraction) -> int:
    if not is_static(found.k):
        raise Refusal(Cause.SIZES, "its scales are for blocks of a dynamic K")
    return found.k


def _along_k(found: Contraction, scaling: Scaling, memories: list[Memory]) -> Contraction:
    return replace(found, types=replace(found.types, scaling=scaling), block_scales=tuple(memories))


def _is_outside_k(scales: _Scales, scope: Scope) -> bool:
    shape = scope.shape(scales.node)
    return prod(shape) == 1 or shape == ((scales.size, 1) if scales.axis == "m" else (1, scales.size))


def _outside_k(scales: _Scales, result: IndexMap, scope: Scope) -> Placed:
    shape = scope.shape(scales.node)
    return Placed(scales.node, broadcast_from(result, shape) if len(shape) <= 2 else ((),) * len(shape))


def _block(scales: _Scales, k: int, scope: Scope) -> Memory:
    shape, steps = scope.shape(scales.node), cdiv(k, _BLOCK)
    k_first = scales.recipe == _BLOCK_128X128 or (scales.recipe is None and scales.axis == "n")
    if len(shape) == 2 and scales.recipe in (None, _BLOCK_1X128, _BLOCK_128X128):
        depth, lines = shape if k_first else shape[::-1]
        each_line = lines == scales.size and scales.recipe != _BLOCK_128X128
        blocked = is_static(scales.size) and lines == cdiv(scales.size, _BLOCK) and scales.recipe != _BLOCK_1X128
        padded_steps = cdiv(steps, 4) * 4 if scales.recipe == _BLOCK_128X128 else steps
        if (each_line or blocked) and depth in (steps, padded_steps):
            index_map = (SubAxis("k", _BLOCK, steps),), (SubAxis(scales.axis, 1 if each_line else _BLOCK, lines),)
            return scope.memory(scales.node, index_map if k_first else index_map[::-1])
    reason = f"the shape of its scales, {list(shape)}, is not provably that of a tensor's, a line's or blocks'"
    raise Refusal(Cause.SIZES, reason)


def _mx(scales: _Scales, k: int, scaling: Scaling, scope: Scope) -> Memory:
    """Place MX scales. Whatever their shape, they are contiguous bytes: one for each 32 of K in each line.
    NVFP4's are laid out alike, with one for each 16.

    A line is a row of the left operand or a column of the right. Unswizzled, line follows line, so with K = 256 the
    scale of line 200 and k = 160, which is the line's scale 5, is byte 200 * 8 + 5.

    Swizzled, as cuBLAS wants them, they are tiles of 128 lines by 4 scales, and a tile is laid out as
    [line % 32][line // 32][scale]. The same scale is then in tile (1, 1) of 2 x 2, where it is scale 1 of line 72:
    byte (1 * 2 + 1) * 512 + (72 % 32) * 16 + (72 // 32) * 4 + 1.
    """
    count, block = prod(scope.shape(scales.node)), scaling.block_size
    width = cdiv(k, 4 * block) * 4
    if k % block or not (scales.swizzled or width * block == k):
        raise Refusal(Cause.SIZES, f"K={k} is not whole rows of MX scales")
    # For a dynamic size the scales' own count stands in. Eager raises where the two disagree.
    tiles = cdiv(scales.size, 128) if is_static(scales.size) else quotient(count, 128 * width) or count
    counts = [tiles * 128 * width] if is_static(scales.size) else [count]
    if not scales.swizzled:
        counts.append(scales.size * width)  # the lines need no padding
    dense = tuple(prod(scope.shape(scales.node)[i + 1 :]) for i in range(fake(scales.node).dim()))
    placed = zip(scope.shape(scales.node), scope.strides(scales.node), dense, strict=True)
    if any(size != 1 and stride != wanted for size, stride, wanted in placed) or count not in counts:
        reason = f"its MX scales are not provably one contiguous run of {width} for each padded line"
        raise Refusal(Cause.LAYOUT, reason)
    if scales.swizzled:
        subaxes: Dimension = (
            SubAxis(scales.axis, 128, tiles), SubAxis("k", 4 * block, width // 4),
            SubAxis(scales.axis, 1, 32, False), SubAxis(scales.axis, 32, 4, False), SubAxis("k", block, 4, False),
        )  # fmt: skip
    else:
        subaxes = (SubAxis(scales.axis, 1, scales.size), SubAxis("k", block, width))
    start = scope.memory(scales.node, ((),) * fake(scales.node).dim())
    return replace(start, access=Access.of((subaxes,), (1,), start.access.offset))


def _unpacked(found: Contraction) -> Contraction:
    """Count K in values and not in bytes, since a byte of fp4 holds two."""
    pairs = (SubAxis("k", 2, found.k),)
    lhs, rhs = (*spread("m", found.m), pairs), (pairs, *spread("n", found.n))
    return replace(found, k=normal(2 * found.k), lhs=Placed(found.lhs.node, lhs), rhs=Placed(found.rhs.node, rhs))
