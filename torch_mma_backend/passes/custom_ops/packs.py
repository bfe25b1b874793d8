"""The operators that pack and unpack tensors, and how a kernel reads and writes through them.

`unset_encoding(set_encoding(x))` is `x`. A kernel that absorbs the first reads tiles, and one that absorbs
the second writes them. Wherever none does, they are loops that Inductor fuses into their neighbours.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch.fx import Node

from ...compat import lowering
from ...compat.lowering import FloorDiv, Index, ModularIndexing
from ...encodings.packing import Request, materialise
from ...ir import Encoding, IndexMap, Memory, codec
from ...ir.encoding import pack, unpack
from ...targets import lookup
from ..graph.scope import Scope
from .region import LIBRARY


@dataclass(frozen=True)
class Tag:
    request: Request
    target: str


@lru_cache(maxsize=1024)
def encoding_of(tag: str) -> Encoding:
    parsed = codec.loads(Tag, tag)
    encoding = materialise(parsed.request, lookup(parsed.target))
    assert encoding
    return encoding


# `after` does nothing but keep freezing from folding the unpack, and so the pack, away.
LIBRARY.define("set_encoding(Tensor x, str tag) -> Tensor")
LIBRARY.define("unset_encoding(Tensor packed, str tag, SymInt rows, SymInt columns, Tensor? after) -> Tensor")
LIBRARY.define("hold(Tensor x, Tensor after) -> Tensor")
SET = torch.ops.mma.set_encoding.default
UNSET = torch.ops.mma.unset_encoding.default
HOLD = torch.ops.mma.hold.default


def _unset(packed: torch.Tensor, tag: str, rows: int, columns: int, after: torch.Tensor | None) -> torch.Tensor:
    return unpack(packed, encoding_of(tag), rows, columns).clone(memory_format=torch.contiguous_format)


def _set_fake(x: torch.Tensor, tag: str) -> torch.Tensor:
    encoding = encoding_of(tag)
    sizes = (x.shape[dim - 2] for dim in encoding.inner_dims)
    outer = ((size + tile - 1) // tile for size, tile in zip(sizes, encoding.inner_tiles, strict=True))
    return _dense(x, [*x.shape[:-2], *outer, *encoding.memory_shape])


def _unset_fake(packed: torch.Tensor, tag: str, rows: int, columns: int, after: torch.Tensor | None) -> torch.Tensor:
    return _dense(packed, [*packed.shape[: -2 - len(encoding_of(tag).expanded)], rows, columns])


def _dense(like: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """Make an empty tensor with explicit strides, so that nothing asks whether a count of tiles is 1."""
    strides = [math.prod(shape[i + 1 :]) for i in range(len(shape))]
    return torch.empty_strided(shape, strides, dtype=like.dtype, device=like.device)


def _weights(encoding: Encoding) -> list[tuple[int, int]]:
    """Return, for each factor of `expanded`, its axis of the tile and what one step of it is worth there."""
    found, left = [], math.prod(encoding.inner_tiles)
    for factor in encoding.expanded:
        axis = int(left <= encoding.inner_tiles[1])
        left //= factor
        found.append((axis, left if axis else left // encoding.inner_tiles[1]))
    return found


def _lower_set(x: Any, tag: str) -> Any:
    encoding, batch = encoding_of(tag), len(x.get_size()) - 2

    def source(index: Index) -> Index:
        at = [index[batch + axis] * tile for axis, tile in enumerate(encoding.inner_tiles)]
        for place, (axis, weight) in zip(encoding.inverse, _weights(encoding), strict=True):
            at[axis] += index[batch + 2 + place] * weight
        return [*index[:batch], *(at[dim] for dim in encoding.inner_dims)]

    tiles = zip(encoding.inner_dims, encoding.inner_tiles, strict=True)
    return lowering.rearrange(x, source, [batch + dim for dim, tile in tiles if x.get_size()[batch + dim] % tile != 0])


def _lower_unset(packed: Any, tag: str, *unused: object) -> Any:
    encoding = encoding_of(tag)

    def source(index: Index) -> Index:
        at = [index[dim - 2] for dim in encoding.inner_dims]
        factors = zip(_weights(encoding), encoding.expanded, strict=True)
        inner = [ModularIndexing(at[axis], weight, size) for (axis, weight), size in factors]
        outer = (FloorDiv(position, tile) for position, tile in zip(at, encoding.inner_tiles, strict=True))
        return [*index[:-2], *outer, *(inner[place] for place in encoding.order)]

    return lowering.rearrange(packed, source)


LIBRARY.impl("set_encoding", lambda x, tag: pack(x, encoding_of(tag)).clone(), "CompositeExplicitAutograd")
LIBRARY.impl("unset_encoding", _unset, "CompositeExplicitAutograd")
LIBRARY.impl("hold", lambda x, after: x.clone(), "CompositeExplicitAutograd")
torch.library.register_fake(SET, _set_fake, lib=LIBRARY)
torch.library.register_fake(UNSET, _unset_fake, lib=LIBRARY)
torch.library.register_fake(HOLD, lambda x, after: torch.empty_like(x), lib=LIBRARY)
lowering.register(SET, _lower_set)
lowering.register(UNSET, _lower_unset)


def packed_load(node: Node, index_map: IndexMap, scope: Scope) -> Memory | None:
    """Return the tiles behind an `unset_encoding`, if a kernel can read an operand from them."""
    if node.target is not UNSET or _request(node).role == "acc":
        return None
    return _tiles(node.all_input_nodes[0], node, index_map, scope)


def packed_store(node: Node, index_map: IndexMap, scope: Scope) -> Memory | None:
    """Return the tiles of a `set_encoding`, if a kernel can write its result as them."""
    return _tiles(node, node, index_map, scope) if node.target is SET and _request(node).role == "acc" else None


def _request(node: Node) -> Request:
    return codec.loads(Tag, str(node.args[1])).request


def _tiles(packed: Node, tagged: Node, index_map: IndexMap, scope: Scope) -> Memory | None:
    encoding = encoding_of(str(tagged.args[1]))
    role = _request(tagged).role
    batch = len(index_map) - 2
    axes = {"lhs": "mk", "acc": "mn"}.get(role, "kn")
    grain = max(8 // (_request(tagged).bits or 8), 1)
    for dimension in index_map[batch:]:
        if len(dimension) > 1 or not all(d.leading and d.step == (grain if d.axis == "k" else 1) for d in dimension):
            return None
    named = [dimension[0].axis if dimension else axis for dimension, axis in zip(index_map[batch:], axes, strict=True)]
    if "".join(named) not in (axes, "km" if role == "weight" else axes):
        return None
    shape, strides = scope.shape(packed), scope.strides(packed)
    return Memory.tiled(scope.name(packed), encoding, "".join(named), shape, strides, index_map[:batch], grain)
