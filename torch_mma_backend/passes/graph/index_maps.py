"""Follows an index map through a view: a permute, a reshape, a broadcast, or a piece of one dimension."""

import operator
from dataclasses import dataclass

from torch.fx import Node

from ...ir import Dimension, IndexMap, SubAxis
from ...ir.indexing import broadcast_from, reshape
from ...ir.sizes import prod
from .nodes import argument, aten_name, fake, positional
from .scope import Symbols
from .views import RESHAPES, permutation, viewed


@dataclass(frozen=True)
class Piece:
    """`length` positions of a dimension of `size`, from `start` and `step` apart. A selection drops the dimension."""

    source: Node
    dim: int
    size: int
    start: int
    length: int
    step: int = 1
    is_selection: bool = False

    @property
    def count(self) -> int:
        """Return how many such pieces make up the dimension; 0 if they don't."""
        count, rest = divmod(self.size, self.length)
        is_even = self.start % self.length == 0 if self.step == 1 else self.start < self.step == count
        return count if is_even and not rest else 0

    @property
    def number(self) -> int:
        """Return which of the dimension's equal pieces this is: 1 for `x[4:8]`, and for `x[1::2]`."""
        return self.start // self.length if self.step == 1 else self.start

    def parted(self, index_map: IndexMap) -> tuple[Dimension, Dimension] | None:
        """Return the source's subaxes that say which piece, and those that count within it."""
        shape = (self.count, self.length) if self.step == 1 else (self.length, self.count)
        parts = reshape((index_map[self.dim],), shape) if self.count else None
        if parts is None:
            return None
        return (parts[0], parts[1]) if self.step == 1 else (parts[1], parts[0])

    def of_view(self, index_map: IndexMap, within: Dimension) -> IndexMap:
        """Return the view's index map, from the source's."""
        return *index_map[: self.dim], *(() if self.is_selection else (within,)), *index_map[self.dim + 1 :]

    def of_source(self, index_map: IndexMap) -> IndexMap | None:
        """Return the source's index map, from the view's."""
        if not self.count:
            return None
        within = () if self.is_selection else index_map[self.dim]
        which = (SubAxis(str(self.number), 1, self.count, leading=False),) if self.count > 1 else ()
        after = index_map[self.dim if self.is_selection else self.dim + 1 :]
        return *index_map[: self.dim], which + within if self.step == 1 else within + which, *after


def piece_of(view: Node) -> Piece | None:
    """Return the piece that a slice, a selection or a split takes, unless it is empty or has dynamic bounds."""
    cut = viewed(view) if view.target is operator.getitem else view
    if cut is None or (source := viewed(cut)) is None or (cut is view and aten_name(cut) not in ("slice", "select")):
        return None
    dim = argument(cut, "dim")
    name = aten_name(cut)
    number = positional(view)[1] if cut is not view else 0
    dim %= fake(source).dim()
    size, is_selection = fake(source).shape[dim], name in ("select", "unbind")
    length = 1 if is_selection else fake(view).shape[dim]
    if name in ("slice", "select"):
        start = argument(cut, "start" if name == "slice" else "index") or 0
    else:
        start = number if is_selection else sum(earlier.shape[dim] for earlier in fake(cut)[:number])
    step = argument(cut, "step") or 1
    if not (isinstance(size, int) and isinstance(length, int) and isinstance(start, int) and isinstance(step, int)):
        return None
    start = max(start + size, 0) if start < 0 else start
    return Piece(source, dim, size, start, length, step if length > 1 else 1, is_selection) if length else None


def view_index_map(view: Node, index_map: IndexMap, symbols: Symbols) -> IndexMap | None:
    """Return the index map of a view that keeps every element, given its source's."""
    if aten_name(view) == "permute":
        return tuple(index_map[dim] for dim in permutation(view))
    return reshape(index_map, symbols.shape(view)) if aten_name(view) in (*RESHAPES, "expand") else None


def source_index_map(view: Node, index_map: IndexMap, symbols: Symbols) -> IndexMap | None:
    """Return the index map of the tensor beneath a view that keeps every element, given the view's."""
    name = aten_name(view)
    if name == "permute":
        return tuple(index_map[permutation(view).index(dim)] for dim in range(len(index_map)))
    if name == "expand":
        return broadcast_from(index_map, symbols.shape(view.all_input_nodes[0]))
    is_reshape = name in RESHAPES and covers(index_map, view, symbols)
    return reshape(index_map, symbols.shape(view.all_input_nodes[0])) if is_reshape else None


def beneath(view: Node, index_map: IndexMap, symbols: Symbols) -> tuple[Node, IndexMap] | None:
    """Return the tensor beneath any view that an index map can follow, and that tensor's index map."""
    if (source := viewed(view)) is None:
        return None
    if piece := piece_of(view):
        found = piece.of_source(index_map) if covers(index_map, view, symbols) else None
    elif aten_name(view) in RESHAPES and symbols.shape(view) == symbols.shape(source):
        found = broadcast_from(index_map, symbols.shape(source))
    else:
        found = source_index_map(view, index_map, symbols)
    return None if found is None else (piece.source if piece else source, found)


def covers(index_map: IndexMap, node: Node, symbols: Symbols) -> bool:
    """Whether the index map reaches every element of the node."""
    return tuple(prod(subaxis.extent for subaxis in dimension) for dimension in index_map) == symbols.shape(node)
