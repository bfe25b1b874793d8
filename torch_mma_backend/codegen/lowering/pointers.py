"""Loads and stores through pointers: plain, packed and indexed."""

import math
from dataclasses import dataclass, replace

from ...analysis.work import FEW_ROWS
from ...ir import Access, DType, Memory, SubAxis, Term, Tiles, TwoTensors
from ...ir.sizes import divisor
from ..kernel_ir import ops
from ..kernel_ir.nodes import Expr, Induction, Shape, broadcast
from .frame import Frame, Span

_WITHIN = "e"  # the axis along a packed tile's elements, in memory order


@dataclass(frozen=True)
class Pointers:
    """The block of pointers through which a tile is read or written."""

    memory: Memory
    tile: Frame
    frame: Frame  # of the pointers, which may be fewer than the tile's elements or in another order
    access: Access
    varies: frozenset[str]
    index: Expr | None = None  # along an indexed dimension

    @staticmethod
    def of(memory: Memory, tile: Frame, *, whole: bool = False, by_runs: bool = True) -> "Pointers":
        """Lays out a tile's pointers. With `whole`, it has one for each element even along a broadcast axis.

        With `by_runs`, what is the same over runs of k, as a group's scale or a byte of two nibbles, gets a pointer for
        each run.
        """
        access, tiles = memory.access, memory.tiles
        if tiles:
            axis, grain = tiles.axes[1], tiles.grain
            tile, access, tiles = tile.coarse(axis, grain), access.coarse(axis, grain), replace(tiles, grain=1)
        frame = tile
        if tiles and tiles.swizzled:
            frame, access = _packed(tile, access, tiles)
        elif tiles:
            for axis in tiles.axes:
                frame = frame.padded(axis, tiles.extent(axis))
            access = _unswizzled(access, tiles)
        elif padded := [t.subaxis for t in access.terms if t.is_linear and tile.is_overrun_by(t.subaxis)]:
            frame = frame.padded(padded[0].axis, padded[0].extent)
        elif access.along("k") and by_runs and tile.spans["k"].aligned:
            grain = grain_along(access, "k", tile)
            frame, access = tile.coarse("k", grain), access.coarse("k", grain)
        varies = frozenset(frame.spans) if whole or tiles else access.axes & set(frame.spans)
        if varies == {"k"} and not memory.gather and tile.out.target.arch.loads_into_lds:
            # Such as a norm's weight. As a matrix of one row it would go through LDS, which fails in some layouts.
            frame = frame.pick(("k",))
        return Pointers(memory, tile, frame, access, varies)

    def wide_enough_to_pipeline(self, dtype: DType) -> "Pointers":
        """Repeats the load of a vector along k for several rows, until each lane has the 4 bytes that cp.async needs.

        Otherwise every round would wait for it. 128 of a norm's bf16 weights are loaded as 2 x 128, for 4 warps.
        """
        out = self.tile.out
        arch = out.target.arch
        rows = self.tile.spans["m"].size
        wanted = 4 * out.config.warps * arch.warp_size // (self.frame.spans["k"].size * dtype.bytes)
        if not (arch.platform.has_cp_async and out.config.stages > 1 and 1 < wanted <= rows <= FEW_ROWS):
            return self
        copies = Span(out.arange(wanted), 0, wanted, None)
        return replace(self, frame=self.frame.with_span("m", copies), varies=frozenset("mk"))

    def indexed_by(self, index: Expr, axes: frozenset[str]) -> "Pointers":
        """Adds a gather's or a scatter's index, which varies along `axes`."""
        return replace(self, index=index, varies=self.varies | (axes & set(self.frame.spans)))

    @property
    def mask(self) -> Expr | None:
        return self.frame.mask(self.varies)

    def addresses(self, *, moving: bool = False) -> Expr:
        scalars, vectors = self.frame.offsets(self.access, moving=moving)
        if self.index and self.memory.gather:
            vectors.append(self.index * ops.size(self.memory.gather.stride))
        shapes = [vector.shape for vector in vectors if isinstance(vector, Expr)]
        sides = zip(self.frame.spans.items(), broadcast((1,) * len(self.frame.spans), *shapes), strict=True)
        missing = tuple(span.size if axis in self.varies and side == 1 else 1 for (axis, span), side in sides)
        if math.prod(missing) > 1 or (self.varies and not vectors):
            vectors.append(ops.zeros(missing, DType.I32))
        base = ops.total([self._base(), *scalars])
        assert isinstance(base, Expr)
        return base + ops.total(vectors)

    def in_loop(self) -> Expr:
        """Returns the addresses in this round of a K loop."""
        along_k = self.frame.spans["k"]
        if isinstance(along_k.moved, int):  # a short statistic takes no loop
            return self.addresses()
        if (step := self.access.advance("k", along_k.stride or along_k.size)) is None:  # the step is not constant
            return self.addresses(moving=True)
        first = self.addresses()
        moving = Induction(first, ops.size(step), first.type) if step != 0 else first
        return self.frame.out.let(f"{self.memory.tensor}_ptrs", moving)

    def load(self, addresses: Expr, other: float | None, cache: str | None = None) -> Expr:
        value = ops.load(addresses, self.mask, other, cache_modifier=cache)
        if (tiles := self.memory.tiles) and tiles.swizzled:
            shape, order = self._swizzle(tiles)
            return ops.reshape(ops.permute(ops.reshape(value, shape), order), self.tile.shape)
        return self.tile.orient("k", value) if len(self.frame.spans) < len(self.tile.spans) else value

    def store(self, value: Expr, allowed: Expr | None = None) -> Expr:
        if (tiles := self.memory.tiles) and tiles.swizzled:
            shape, order = self._swizzle(tiles)
            value = ops.reshape(ops.fill(value, self.tile.shape), [shape[position] for position in order])
            value = ops.reshape(ops.permute(value, [order.index(dim) for dim in range(len(order))]), self.frame.shape)
        else:
            value = ops.repeat_to(value, self.frame.shape)
        return ops.store(self.addresses(), value, ops.both([self.mask, allowed]))

    def _base(self) -> Expr:
        out, memory = self.frame.out, self.memory
        first = out.tensor(memory.tensor)
        if not isinstance(memory, TwoTensors) or (half := self.frame.spans["n"].half) is None:
            return first
        half = self.frame.orient("n", half)
        both = map(out.aligned, (memory.tensor, memory.second))
        return ops.call("either_tensor", *both, half, gives=replace(first.type, shape=half.shape))

    def _swizzle(self, tiles: Tiles) -> tuple[Shape, tuple[int, ...]]:
        """Returns the block's factors in memory order, and the permutation to the tile's order."""
        encoding = tiles.encoding
        expanded, first_side = encoding.expanded, encoding.inner_tiles[0]
        split = next(i for i in range(len(expanded) + 1) if math.prod(expanded[:i]) == first_side)
        factors = {tiles.axes[0]: encoding.inverse[:split], tiles.axes[1]: encoding.inverse[split:]}
        outer = list(self.frame.spans)
        order = (dim for axis in self.tile.spans for dim in (outer.index(axis), *(2 + f for f in factors[axis])))
        return (*self.frame.shape[:2], *encoding.memory_shape), tuple(order)


def grain_along(access: Access, axis: str, tile: Frame) -> int:
    """Returns the length of the runs of a tile's positions that share one element: 2 for `k // 2`."""
    return math.gcd(tile.spans[axis].size, *(divisor(term.subaxis.step) for term in access.along(axis)))


def _packed(tile: Frame, access: Access, tiles: Tiles) -> tuple[Frame, Access]:
    """Lays pointers out as [tiles along K, tiles along M or N, elements], so that each wave reads one run."""
    frame = tile.pick(tiles.axes[::-1])
    for axis in tiles.axes:
        frame, access = frame.coarse(axis, tiles.extent(axis)), access.coarse(axis, tiles.extent(axis))
    size = math.prod(tiles.encoding.inner_tiles)
    frame = frame.with_span(_WITHIN, Span(frame.out.arange(size), 0, size, None))
    return frame, Access((*access.terms, Term(SubAxis(_WITHIN, 1, size), 1)), access.offset)


def _unswizzled(access: Access, tiles: Tiles) -> Access:
    rows, columns = tiles.encoding.inner_tiles
    within = Term(SubAxis(tiles.axes[0], 1, rows, False), columns), Term(SubAxis(tiles.axes[1], 1, columns, False), 1)
    return Access(access.terms + within, access.offset)
