"""A tile's indices, and the offsets and masks that follow from them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from ...ir import Access, SubAxis
from ..kernel_ir import ops
from ..kernel_ir.nodes import Expr, Index, Shape, Type, Var, binary
from .emitter import Emitter


@dataclass(frozen=True)
class Span:
    """The positions `first` to `first + size` of m, n or k. The axis itself ends at `end`."""

    index: Expr
    first: Index
    end: Index
    mask: Expr | None  # None where the tile provably divides the axis
    moved: Index = 0  # inside a K loop, how far it has come; `index` stays where the loop began
    stride: int = 0  # how far a round of the K loop moves, if that is further than `size`
    aligned: bool = True  # `first` is a multiple of `size`
    half: Expr | None = None  # where the tile holds two weights side by side: 0 or 1, the axis "h"

    @property
    def size(self) -> int:
        return self.index.shape[0]

    def at(self, out: Emitter, places: Expr) -> "Span":
        """Returns the span of some of these positions, which `places` counts from the first."""
        index = out.let("n", self.first + places)
        return replace(self, index=index, mask=self.mask and out.let("n_mask", binary("<", index, self.end)))


@dataclass(frozen=True)
class Frame:
    """The indices of a tile. `spans` is in the order of its dimensions, and `scalars` has its batch, group and split.

    An epilogue's frame has spans for m and n. A K loop adds one for k, and `pick("mk")` is then the left operand's.
    """

    out: Emitter
    spans: Mapping[str, Span]
    scalars: Mapping[str, Index]
    statistics: tuple[Var, ...] = ()  # of its rows
    row_sums: tuple[Var, ...] = ()  # in their place, while the K loop is still summing them
    row_indices: Mapping[int, Expr] = field(default_factory=dict)  # values of the epilogue that its subtiles share

    @property
    def shape(self) -> Shape:
        return tuple(span.size for span in self.spans.values())

    def pick(self, axes: Iterable[str]) -> "Frame":
        return replace(self, spans={axis: self.spans[axis] for axis in axes})

    def with_span(self, axis: str, span: Span) -> "Frame":
        return replace(self, spans={**self.spans, axis: span})

    def orient(self, axis: str, vector: Expr) -> Expr:
        return ops.place(vector, list(self.spans).index(axis), len(self.spans))

    def coarse(self, axis: str, grain: int) -> "Frame":
        """Counts the same tile in runs of `grain` positions along one axis: 128 of k are 64 bytes of nibbles."""
        span = self.spans[axis]
        if grain == 1:
            return self
        first, moved, end = span.first // grain, span.moved // grain, ops.count_tiles(span.end, grain)
        index = first + self.out.arange(span.size // grain)
        whole = isinstance(end, int) and end % (span.size // grain) == 0 and span.first == 0
        mask = None if whole or not span.mask else binary("<", index, end - moved)
        return self.with_span(axis, Span(index, first, end, mask, moved, span.stride // grain))

    def cut(self, axis: str, width: int) -> list["Frame"]:
        """Cuts a round of a K loop into pieces of `width` positions."""
        out = self.out
        span = self.spans[axis]
        pieces = []
        for start in range(0, span.size, width):
            index = out.let(axis, span.first + start + out.arange(width))
            mask = span.mask and out.let(f"{axis}_mask", binary("<", index, span.end - span.moved))
            piece = replace(span, index=index, first=span.first + start, mask=mask, stride=span.size)
            pieces.append(self.with_span(axis, piece))
        return pieces

    def interleaved(self) -> "Frame":
        """Returns the frame with two neighbouring columns for each of these. `split_interleaved` parts them again."""
        span = self.spans["n"]
        doubled = make_span(self.out, "n", 2 * span.first, 2 * span.size, 2 * span.end, whole=not span.mask)
        return self.with_span("n", doubled)

    def is_overrun_by(self, subaxis: SubAxis) -> bool:
        """Says whether a tensor goes on past the end of this axis, as one that is padded with zeros does."""
        end = self.spans[subaxis.axis].end if subaxis.axis in self.spans else None
        return isinstance(end, int) and isinstance(subaxis.extent, int) and subaxis.extent > end

    def padded(self, axis: str, multiple: int) -> "Frame":
        """Masks the tile only from the next `multiple` on, for a tensor that is padded with zeros up to there."""
        span = self.spans[axis]
        if not span.mask:
            return self
        end = ops.count_tiles(span.end, multiple) * multiple
        return self.with_span(axis, replace(span, mask=binary("<", span.index, end - span.moved)))

    def offsets(self, access: Access, *, moving: bool = False) -> tuple[list[Index], list[Index]]:
        """Returns an offset's scalar terms and its vector terms. `moving` adds how far the K loop has come."""
        scalars: list[Index] = []
        vectors: list[Index] = []
        for term in access.terms:
            axis = term.subaxis.axis
            index = self.scalars[axis] if axis in self.scalars else self._positions(axis, moving)
            index //= ops.size(term.subaxis.step)
            if not term.subaxis.leading:
                index %= ops.size(term.subaxis.extent)
            (scalars if axis in self.scalars else vectors).append(index * ops.size(term.stride))
        return [*scalars, ops.size(access.offset)], vectors

    def mask(self, axes: Iterable[str]) -> Expr | None:
        return ops.both(self.orient(axis, span.mask) for axis, span in self.spans.items() if axis in axes and span.mask)

    def _positions(self, axis: str, moving: bool) -> Expr:
        if axis == "h" and (half := self.spans["n"].half):
            return self.orient("n", half)
        span = self.spans[axis]
        return self.orient(axis, span.moved + span.index if moving else span.index)


def make_span(out: Emitter, axis: str, first: Index, size: int, end: Index, *, whole: bool) -> Span:
    """Emits the indices of `size` positions, and their mask unless `whole` says that they end within the axis."""
    index = out.let(axis, first + out.arange(size))
    return Span(index, first, end, None if whole else out.let(f"{axis}_mask", binary("<", index, end)))


def split_columns(out: Emitter, tile: Expr, parts: int = 2) -> list[Expr]:
    """Splits a tile into a power of two of equal parts, from left to right."""
    pieces = [tile]
    while len(pieces) < parts:
        half = Type(tile.dtype, (tile.shape[0], pieces[0].shape[1] // 2))
        halves = (out.unpack(ops.call("split_columns", piece), left=half, right=half) for piece in pieces)
        pieces = [piece for pair in halves for piece in pair]
    return pieces


def split_interleaved(out: Emitter, tile: Expr) -> tuple[Var, ...]:
    """Splits a tile into its even columns and its odd ones."""
    half = Type(tile.dtype, (tile.shape[0], tile.shape[1] // 2))
    return out.unpack(ops.call("tl.split", ops.reshape(tile, (*half.shape, 2))), even=half, odd=half)
