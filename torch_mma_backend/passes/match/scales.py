"""The scales of `_scaled_mm`: for a tensor, a row or a column, for blocks of 128, MX or NVFP4."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node

from ...errors import Cause, Refusal
from ...ir.dtype import DType
from ...ir.indexing import Access, Dimension, IndexMap, SubAxis, broadcast_from, spread
from ...ir.program import Memory
from ...ir.region import Scaling
from ...ir.sizes import Size, cdiv, is_static, normal, prod, quotient
from ..graph.nodes import argument, aten_name, fake
from ..graph.scope import Scope
from .contraction import Contraction, Placed

SCALED_GROUPS = ("_scaled_grouped_mm", "_scaled_grouped_mm_v2")
SCALED = ("_scaled_mm", "_scaled_mm_v2", *SCALED_GROUPS)

# torch.nn.functional.ScalingType
_TENSOR, _LINE, _NVFP4, _MX, _BLOCK_1X128, _BLOCK_128X128 = range(6)
_BLOCK = Scaling.BLOCK.block_size


@dataclass(frozen=True)
class _Scales:
    """One operand's scales. `axis` is the one of m and n that it runs along."""

    node: Node
    axis: str
    size: Size
    recipe: int | None  # the first version of the operator leaves it to the shape
    swizzled: bool
    outer: Node | None = None  # NVFP4's second level, for the whole tensor


def with_scales(found: Contraction, scope: Scope) -> Contraction:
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
    lists: Any = scale, recipe, swizzle
    levels, recipes, swizzles = lists
    if not levels or len(levels) != len(recipes) or list(recipes[1:]) not in ([], [_TENSOR]):
        raise Refusal(Cause.STRUCTURE, "its second level of scales is not one for the whole tensor")
    return _Scales(levels[0], axis, size, recipes[0], any(swizzles), *levels[1:])


def _of_groups(scales: _Scales, found: Contraction, scope: Scope) -> Placed:
    """A scale for each row or column. Where each group has its own lines, it has its own scales too."""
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
        raise Refusal(
            Cause.TYPES, "in a grouped product we take fp8, with a float32 scale for each row and each column"
        )
    return Placed(scales.node, index_map)


def _nvfp4(found: Contraction, both: list[_Scales], scope: Scope) -> Contraction:
    outer, arch = [scales.outer for scales in both if scales.outer], found.target.arch
    if any(fake(each).dtype != torch.float32 or prod(scope.shape(each)) != 1 for each in outer):
        raise Refusal(Cause.TYPES, "its second level of scales is not one float32")
    found = _along_k(found, Scaling.NVFP4, [_mx(scales, _static_k(found), Scaling.NVFP4, scope) for scales in both])
    found = replace(found, scales=tuple(Placed(each, ((),) * fake(each).dim()) for each in outer))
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
    raise Refusal(
        Cause.SIZES, f"the shape of its scales, {list(shape)}, is not provably that of a tensor's, a line's or blocks'"
    )


def _mx(scales: _Scales, k: int, scaling: Scaling, scope: Scope) -> Memory:
    """Whatever their shape, MX scales are one contiguous run of bytes: one for each 32 of K in each line.
    NVFP4's are laid out alike, with one for each 16.

    A line is a row of the left operand or a column of the right. Unswizzled, line follows line, so with K = 256 the
    scale of line 200 and k = 160, which is the line's scale 5, is byte 200 * 8 + 5.

    Swizzled, as cuBLAS wants them, they are tiles of 128 lines by 4 scales, and a tile is laid out as
    [line % 32][line // 32][scale]. The same scale is then in tile (1, 1) of 2 x 2, where it is scale 1 of line 72:
    byte (1 * 2 + 1) * 512 + (72 % 32) * 16 + (72 // 32) * 4 + 1.
    """
    axis, count, block = scales.axis, prod(scope.shape(scales.node)), scaling.block_size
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
        raise Refusal(
            Cause.LAYOUT, f"its MX scales are not provably one contiguous run of {width} for each padded line"
        )
    if scales.swizzled:
        subaxes: Dimension = (
            SubAxis(axis, 128, tiles), SubAxis("k", 4 * block, width // 4),
            SubAxis(axis, 1, 32, False), SubAxis(axis, 32, 4, False), SubAxis("k", block, 4, False),
        )  # fmt: skip
    else:
        subaxes = (SubAxis(axis, 1, scales.size), SubAxis("k", block, width))
    start = scope.memory(scales.node, ((),) * fake(scales.node).dim())
    return replace(start, access=Access.of((subaxes,), (1,), start.access.offset))


def _unpacked(found: Contraction) -> Contraction:
    """A byte of fp4 holds two positions of K."""
    pairs = (SubAxis("k", 2, found.k),)
    lhs, rhs = (*spread("m", found.m), pairs), (pairs, *spread("n", found.n))
    return replace(found, k=normal(2 * found.k), lhs=Placed(found.lhs.node, lhs), rhs=Placed(found.rhs.node, rhs))
