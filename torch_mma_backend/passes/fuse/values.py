"""The tensors that an epilogue has in registers, and how views and broadcasts rearrange them."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch.fx import Node

from ...ir import Dimension, IndexMap, Size
from ...ir.pairs import PAIR, has_pair
from ...ir.sizes import is_static
from ..graph.nodes import argument, aten_name, dim_of, fake


@dataclass(frozen=True)
class Value:
    """A member of a fusion group, or a view of one."""

    member: Node
    ops: tuple[int, ...]  # its place in the group's program; or, if its index map has a pair, each half's
    index_map: IndexMap
    run: int = 1  # after a reduction, how many positions of n share one of its elements

    def half(self, half: int) -> int:
        return self.ops[half % len(self.ops)]


def broadcast(values: Sequence[Value], shape: Sequence[Size], *, in_pairs: bool) -> IndexMap | None:
    """Return the index map of a pointwise result of this shape, if it has an element for each of one value's.

    A reduced value is repeated over its runs, and one half over a pair. Any other broadcast would compute a product
    many times over.
    """
    padded = [((),) * (len(shape) - len(value.index_map)) + value.index_map for value in values]
    result: list[Dimension] = []
    for size, dimensions in zip(shape, zip(*padded, strict=True), strict=True):
        found = set(dimensions) - {()}
        if not found and size == 2 and in_pairs:
            found = {(PAIR,)}
        if len(found) != (size != 1):
            return None
        result.append(found.pop() if found else ())
    unpaired = tuple(() if dimension == (PAIR,) else dimension for dimension in result)
    if sum(dim.count(PAIR) for dim in result) > 1 or (tuple(result) not in padded and unpaired not in padded):
        return None
    return tuple(result)


def concatenated(node: Node, values: Sequence[Value]) -> IndexMap | None:
    """Return the index map of a `cat` of two halves."""
    if len(values) != 2 or values[0].index_map != values[1].index_map or has_pair(values[0].index_map):
        return None
    index_map, dim = values[0].index_map, dim_of(node)
    return *index_map[:dim], (PAIR, *index_map[dim]), *index_map[dim + 1 :]


def swapped_dim(node: Node) -> int | None:
    """Return the dimension whose halves the node exchanges: a flip of two elements, or a roll by half."""
    name, shape = aten_name(node), fake(node).shape if aten_name(node) in ("rev", "flip", "index") else ()
    listed = node.args[1] if shape else None
    if not isinstance(listed, list | tuple):
        return None
    if name != "index":
        (dim, *others) = (entry for entry in listed if isinstance(entry, int)) if listed else (0, 0)
        return dim % len(shape) if not others and is_static(shape[dim]) and shape[dim] == 2 else None
    *before, index = listed
    size = shape[len(before)] if len(before) < len(shape) else None
    is_roll = not any(before) and is_static(size) and isinstance(index, Node) and _rolls_by_half(index, size)
    return len(before) if is_roll else None


def _rolls_by_half(index: Node, size: Size) -> bool:
    """Whether the index is `(arange(size) + size // 2) % size`, as torch decomposes a roll by half."""
    shifted = index.args[0] if aten_name(index) in ("fmod", "remainder") and index.args[1] == size else None
    if not isinstance(shifted, Node) or aten_name(shifted) != "add" or shifted.kwargs:
        return False
    counting, shift = shifted.args
    if not isinstance(counting, Node) or aten_name(counting) != "iota" or not isinstance(shift, int):
        return False
    return (2 * shift, counting.args[0], argument(counting, "start"), argument(counting, "step")) == (size, size, 0, 1)
