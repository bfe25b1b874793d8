"""Loads and stores through pointers: plain, packed and gathered."""

import math
from dataclasses import dataclass, replace

from ..ir.indexing import Access, SubAxis, Term
from ..ir.program import Memory, Tiles
from ..ir.sizes import Size, divisor
from .frame import Axis, Frame
from .text import plus, sequence, show, times

_WITHIN = "e"  # the axis along a packed tile's elements, in memory order


@dataclass(frozen=True)
class Block:
    """The block of pointers through which a tile is read or written."""

    memory: Memory
    tile: Frame
    frame: Frame  # of the pointers, which may be fewer than the tile's elements or in another order
    access: Access
    varies: frozenset[str]
    grain: int  # the positions of k that share one loaded element
    index: str | None = None  # a gather's
    index_axes: frozenset[str] = frozenset()

    @staticmethod
    def of(memory: Memory, tile: Frame, *, whole: bool = False) -> "Block":
        """`whole` asks for a pointer per element even along axes that the tensor is broadcast over."""
        access, tiles, grain = memory.access, memory.tiles, 1
        if tiles:
            axis, grain = tiles.axes[1], tiles.grain
            tile, access, tiles = tile.coarse(axis, grain), access.coarse(axis, grain), replace(tiles, grain=1)
        frame = tile
        if tiles and tiles.swizzled:
            frame, access = _packed(tile, access, tiles)
        elif tiles:
            for name in tiles.axes:
                frame = frame.padded(name, tiles.extent(name))
            access = _unswizzled(access, tiles)
        elif padded := [t.subaxis for t in access.terms if t.is_linear and tile.is_overrun_by(t.subaxis)]:
            frame = frame.padded(padded[0].axis, padded[0].extent)
        elif (terms := access.along("k")) and not memory.gather:
            grain = math.gcd(tile.axes["k"].tile, *(divisor(term.subaxis.step) for term in terms))
            grain = grain if tile.axes["k"].aligned else 1
            frame, access = tile.coarse("k", grain), access.coarse("k", grain)
        varies = frozenset(frame.axes) if whole or tiles else access.axes & set(frame.axes)
        return Block(memory, tile, frame, access, varies, grain)

    def gathering(self, index: str, axes: frozenset[str]) -> "Block":
        return replace(self, index=index, index_axes=axes, varies=self.varies | (axes & set(self.frame.axes)))

    @property
    def step(self) -> Size | None:
        """How far the pointers move in one round of the K loop; None if they must be recomputed."""
        return self.access.advance("k", self.frame.axes["k"].tile)

    def pointers(self, *, moving: bool = False) -> str:
        scalars, vectors = self.frame.offsets(self.access, moving=moving)
        if self.index and self.memory.gather:
            vectors.append(times(self.index, self.memory.gather.stride))
        if missing := self.varies - self.access.axes - self.index_axes:
            shape = (axis.tile if name in missing else 1 for name, axis in self.frame.axes.items())
            vectors.append(f"tl.zeros(({sequence(shape)}), tl.int32)")
        base = show(plus(self.memory.tensor, *scalars))
        return f"{base} + ({show(plus(*vectors))})" if len(vectors) > 1 else show(plus(base, *vectors))

    @property
    def mask(self) -> str | None:
        return self.frame.mask(self.varies)

    def load(self, pointers: str, other: str | None) -> str:
        masking = f", mask={self.mask}" + (f", other={other}" if other else "") if self.mask else ""
        value = f"tl.load({pointers}{masking})"
        if (tiles := self.memory.tiles) and tiles.swizzled:
            shape, order = self._swizzle(tiles)
            value = f"tl.reshape(tl.permute(tl.reshape({value}, {shape}), {order}), {self.tile.shape})"
        return f"repeat_columns({value}, {self.grain})" if tiles and "k" not in tiles.axes and self.grain > 1 else value

    def store(self, value: str) -> str:
        if (tiles := self.memory.tiles) and tiles.swizzled:
            shape, order = self._swizzle(tiles)
            logical = tuple(shape[position] for position in order)
            back = tuple(map(order.index, range(len(order))))
            value = f"tl.reshape(tl.permute(tl.reshape({value}, {logical}), {back}), {self.frame.shape})"
        return f"tl.store({self.pointers()}, {value}{f', mask={self.mask}' if self.mask else ''})"

    def _swizzle(self, tiles: Tiles) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The block's factors in memory order, and the permutation to the tile's order."""
        encoding = tiles.encoding
        split = next(i for i in range(len(encoding.expanded) + 1) if _is_first_axis(tiles, i))
        factors = {tiles.axes[0]: encoding.inverse[:split], tiles.axes[1]: encoding.inverse[split:]}
        outer = list(self.frame.axes)
        order = (
            position for name in self.tile.axes for position in (outer.index(name), *(2 + f for f in factors[name]))
        )
        return (*self.frame.shape[:2], *encoding.memory_shape), tuple(order)


def _is_first_axis(tiles: Tiles, count: int) -> bool:
    return math.prod(tiles.encoding.expanded[:count]) == tiles.encoding.inner_tiles[0]


def _packed(tile: Frame, access: Access, tiles: Tiles) -> tuple[Frame, Access]:
    """Pointers as [tiles along K, tiles along M or N, elements], so that each wave reads one run."""
    frame = tile.pick(tiles.axes[::-1])
    for name in tiles.axes:
        frame, access = frame.coarse(name, tiles.extent(name)), access.coarse(name, tiles.extent(name))
    size = math.prod(tiles.encoding.inner_tiles)
    frame = frame.with_axis(_WITHIN, Axis(frame.arange(size), size, 0, size, None))
    return frame, Access((*access.terms, Term(SubAxis(_WITHIN, 1, size), 1)), access.offset)


def _unswizzled(access: Access, tiles: Tiles) -> Access:
    rows, columns = tiles.encoding.inner_tiles
    within = (
        Term(SubAxis(tiles.axes[0], 1, rows, False), columns),
        Term(SubAxis(tiles.axes[1], 1, columns, False), 1),
    )
    return Access(access.terms + within, access.offset)
