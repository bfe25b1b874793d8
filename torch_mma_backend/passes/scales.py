"""The scales of `_scaled_mm`: for a tensor, a row or a column, for blocks of 128, or MX."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node

from ..compat import graph as ops
from ..ir.dtype import DType
from ..ir.indexing import Access, Dimension, IndexMap, SubAxis, broadcast_from, spread
from ..ir.program import Memory
from ..ir.region import Scaling
from ..ir.sizes import Size, cdiv, is_static, normal, prod, quotient
from .contraction import Contraction, Placed, Refusal
from .scope import Scope, aten_name, value

SCALED = ("_scaled_mm", "_scaled_mm_v2")

# torch.nn.functional.ScalingType
_TENSOR, _LINE, _MX, _BLOCK_1X128, _BLOCK_128X128 = 0, 1, 3, 4, 5
_BLOCK = Scaling.BLOCK.block_size


@dataclass(frozen=True)
class _Side:
    """One operand's scales. `axis` is the one of m and n that it runs along."""

    node: Node
    axis: str
    size: Size
    recipe: int | None  # the first version of the operator leaves it to the shape
    swizzled: bool


def with_scales(found: Contraction, scope: Scope) -> Contraction:
    node = found.node
    if ops.argument(node, "scale_result") is not None or ops.argument(node, "contraction_dim"):
        raise Refusal("it scales its result, or names the dimensions to contract")
    sides = [_side(found, "a", "m", found.m), _side(found, "b", "n", found.n)]
    dtypes = {value(side.node).dtype for side in sides}
    if any(value(side.node).device != value(node).device for side in sides):
        raise Refusal("its scales are on another device")
    if dtypes == {torch.float8_e8m0fnu} and all(side.recipe in (None, _MX) for side in sides):
        found = _unpacked(found) if found.types.lhs is DType.E2M1 else found
        return _along_k(found, Scaling.MX, [_mx(side, _static_k(found), scope) for side in sides])
    if dtypes != {torch.float32} or found.types.lhs is DType.E2M1:
        raise Refusal(f"its scales are {' and '.join(sorted(map(str, dtypes)))}, and we take float32 with fp8, or MX")
    if all(side.recipe in (None, _TENSOR, _LINE) and _is_outside_k(side, scope) for side in sides):
        return replace(found, scales=tuple(_outside_k(side, found.result, scope) for side in sides))
    return _along_k(found, Scaling.BLOCK, [_block(side, _static_k(found), scope) for side in sides])


def _side(found: Contraction, letter: str, axis: str, size: Size) -> _Side:
    scale, recipe, swizzle = (ops.argument(found.node, f"{name}_{letter}") for name in ("scale", "recipe", "swizzle"))
    if aten_name(found.node) == "_scaled_mm":
        assert isinstance(scale, Node)
        return _Side(scale, axis, size, None, swizzled=found.target.arch.vendor == "nvidia")
    lists: Any = scale, recipe, swizzle
    if len(lists[0]) != 1 or len(lists[1]) != 1:
        raise Refusal("it has two levels of scales, as NVFP4 has, and we take one")
    return _Side(lists[0][0], axis, size, lists[1][0], any(lists[2]))


def _static_k(found: Contraction) -> int:
    if not is_static(found.k):
        raise Refusal("its scales are for blocks of a dynamic K")
    return found.k


def _along_k(found: Contraction, scaling: Scaling, memories: list[Memory]) -> Contraction:
    return replace(found, types=replace(found.types, scaling=scaling), block_scales=tuple(memories))


def _is_outside_k(side: _Side, scope: Scope) -> bool:
    shape = scope.shape(side.node)
    return prod(shape) == 1 or shape == ((side.size, 1) if side.axis == "m" else (1, side.size))


def _outside_k(side: _Side, result: IndexMap, scope: Scope) -> Placed:
    shape = scope.shape(side.node)
    return Placed(side.node, broadcast_from(result, shape) if len(shape) <= 2 else ((),) * len(shape))


def _block(side: _Side, k: int, scope: Scope) -> Memory:
    shape, steps = scope.shape(side.node), cdiv(k, _BLOCK)
    k_first = side.recipe == _BLOCK_128X128 or (side.recipe is None and side.axis == "n")
    if len(shape) == 2 and side.recipe in (None, _BLOCK_1X128, _BLOCK_128X128):
        depth, lines = shape if k_first else shape[::-1]
        each_line = lines == side.size and side.recipe != _BLOCK_128X128
        blocked = is_static(side.size) and lines == cdiv(side.size, _BLOCK) and side.recipe != _BLOCK_1X128
        if (each_line or blocked) and depth in (steps, steps + -steps % 4 * (side.recipe == _BLOCK_128X128)):
            index_map = (SubAxis("k", _BLOCK, steps),), (SubAxis(side.axis, 1 if each_line else _BLOCK, lines),)
            return scope.memory(side.node, index_map if k_first else index_map[::-1])
    raise Refusal(f"the shape of its scales, {list(shape)}, is not provably that of a tensor's, a line's or blocks'")


def _mx(side: _Side, k: int, scope: Scope) -> Memory:
    """Whatever their shape, the scales are one run of bytes. NVIDIA's is cut into tiles of 128 lines by 4 scales."""
    axis, count, run = side.axis, prod(scope.shape(side.node)), Scaling.MX.block_size
    width = cdiv(k, 4 * run) * 4
    if k % run or not (side.swizzled or width * run == k):
        raise Refusal(f"K={k} is not whole rows of MX scales")
    # For a dynamic size the scales' own count stands in. Eager raises where the two disagree.
    tiles = cdiv(side.size, 128) if is_static(side.size) else quotient(count, 128 * width) or count
    counts = [tiles * 128 * width, *[side.size * width] * (not side.swizzled)] if is_static(side.size) else [count]
    dense = tuple(prod(scope.shape(side.node)[i + 1 :]) for i in range(value(side.node).dim()))
    placed = zip(scope.shape(side.node), scope.strides(side.node), dense, strict=True)
    if any(size != 1 and stride != wanted for size, stride, wanted in placed) or count not in counts:
        raise Refusal(f"its MX scales are not provably one contiguous run of {width} for each padded line")
    if side.swizzled:
        subaxes: Dimension = (
            SubAxis(axis, 128, tiles), SubAxis("k", 4 * run, width // 4),
            SubAxis(axis, 1, 32, False), SubAxis(axis, 32, 4, False), SubAxis("k", run, 4, False),
        )  # fmt: skip
    else:
        subaxes = (SubAxis(axis, 1, side.size), SubAxis("k", run, width))
    start = scope.memory(side.node, ((),) * value(side.node).dim())
    return replace(start, access=Access.of((subaxes,), (1,), start.access.offset))


def _unpacked(found: Contraction) -> Contraction:
    """A byte of fp4 holds two positions of K."""
    pairs = (SubAxis("k", 2, found.k),)
    lhs, rhs = (*spread("m", found.m), pairs), (pairs, *spread("n", found.n))
    return replace(found, k=normal(2 * found.k), lhs=Placed(found.lhs.node, lhs), rhs=Placed(found.rhs.node, rhs))
