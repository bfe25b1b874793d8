"""A tile's indices, and the offsets and masks that follow from them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..ir.indexing import Access, SubAxis, Term
from ..ir.sizes import Size
from .text import atom, count_tiles, plus, show, times

_SCALAR_AXES = {"b": "batch", "g": "group", "s": "split"}


@dataclass(frozen=True)
class Axis:
    """The positions `first` to `first + tile` of m, n or k, as the kernel names them."""

    index: str
    tile: int
    first: Size | str
    end: Size | str
    mask: str | None  # None where the tile provably divides the size
    loop: str | None = None  # inside a K loop, the variable that counts how far it has moved
    aligned: bool = True  # `first` is a multiple of `tile`


@dataclass(frozen=True)
class Frame:
    """A tile. `axes` is in the order of its dimensions."""

    axes: dict[str, Axis]
    cast: str = ""  # widens an index where offsets may need 64 bits

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(axis.tile for axis in self.axes.values())

    def pick(self, names: Sequence[str]) -> "Frame":
        return Frame({name: self.axes[name] for name in names}, self.cast)

    def with_axis(self, name: str, axis: Axis) -> "Frame":
        return Frame({**self.axes, name: axis}, self.cast)

    def arange(self, size: int) -> str:
        return f"tl.arange(0, {size}){self.cast}"

    def orient(self, name: str, vector: str) -> str:
        return f"{atom(vector)}[{', '.join(':' if each == name else 'None' for each in self.axes)}]"

    def coarse(self, name: str, grain: int) -> "Frame":
        """The same tile, counted in runs of `grain` positions along one axis."""
        axis = self.axes[name]
        if grain == 1:
            return self
        first = 0 if axis.first == 0 else f"{atom(axis.first)} // {grain}"
        index = show(plus(first, self.arange(axis.tile // grain)))
        loop = axis.loop and f"{axis.loop} // {grain}"
        end = count_tiles(axis.end, grain)
        whole = isinstance(end, int) and end % (axis.tile // grain) == 0 and axis.first == 0
        mask = None if whole or not axis.mask else f"{index} < {atom(end)}" + (f" - {loop}" if loop else "")
        return self.with_axis(name, Axis(index, axis.tile // grain, first, end, mask, loop))

    def is_overrun_by(self, subaxis: SubAxis) -> bool:
        """Whether a tensor goes on past the end of this axis, as one that is padded with zeros does."""
        end = self.axes[subaxis.axis].end if subaxis.axis in self.axes else None
        return isinstance(end, int) and isinstance(subaxis.extent, int) and subaxis.extent > end

    def padded(self, name: str, multiple: int) -> "Frame":
        """The same tile over a tensor that is padded with zeros, so that masks change only per `multiple`."""
        axis = self.axes[name]
        if not axis.mask:
            return self
        end = times(count_tiles(axis.end, multiple), multiple)
        mask = f"{axis.index} < {atom(end)}" + (f" - {axis.loop}" if axis.loop else "")
        return self.with_axis(name, replace(axis, mask=mask))

    def offsets(self, access: Access, *, moving: bool = False) -> tuple[list[Size | str], list[Size | str]]:
        """An offset's scalar and vector terms. `moving` counts the K loop's progress in."""
        scalars: list[Size | str] = []
        vectors: list[Size | str] = []
        for term in access.terms:
            name = term.subaxis.axis
            if name in _SCALAR_AXES:
                scalars.append(_term(_SCALAR_AXES[name], term))
                continue
            axis = self.axes[name]
            index = f"{axis.loop} + {axis.index}" if moving and axis.loop else axis.index
            vectors.append(_term(self.orient(name, index), term))
        return [*scalars, access.offset], vectors

    def mask(self, names: frozenset[str] | set[str]) -> str | None:
        masks = [self.orient(name, axis.mask) for name, axis in self.axes.items() if name in names and axis.mask]
        return " & ".join(masks) or None


def _term(index: str, term: Term) -> Size | str:
    subaxis = term.subaxis
    if subaxis.step != 1:
        index = f"{atom(index)} // {atom(subaxis.step)}"
    if not subaxis.leading:
        index = f"{index} % {atom(subaxis.extent)}"
    return times(index, term.stride)
