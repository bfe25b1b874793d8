"""Views that take a part of one dimension: slices, selections, and the results of a split."""

import operator
from dataclasses import dataclass

from torch.fx import Node

from ...ir.indexing import Dimension, IndexMap, SubAxis, reshape
from .nodes import argument, aten_name, fake, viewed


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
        """How many such pieces make up the dimension; 0 if they don't."""
        count, rest = divmod(self.size, self.length)
        is_even = self.start % self.length == 0 if self.step == 1 else self.start < self.step == count
        return count if is_even and not rest else 0

    @property
    def number(self) -> int:
        """Which of those it is: 1 for `x[4:8]`, and for `x[1::2]`."""
        return self.start // self.length if self.step == 1 else self.start

    def parted(self, index_map: IndexMap) -> tuple[Dimension, Dimension] | None:
        """The source's subaxes that say which piece, and those that count within it."""
        shape = (self.count, self.length) if self.step == 1 else (self.length, self.count)
        parts = reshape((index_map[self.dim],), shape) if self.count else None
        if parts is None:
            return None
        return (parts[0], parts[1]) if self.step == 1 else (parts[1], parts[0])

    def of_view(self, index_map: IndexMap, within: Dimension) -> IndexMap:
        """The view's index map, from the source's."""
        return *index_map[: self.dim], *(() if self.is_selection else (within,)), *index_map[self.dim + 1 :]

    def of_source(self, index_map: IndexMap) -> IndexMap | None:
        """The source's index map, from the view's."""
        if not self.count:
            return None
        within = () if self.is_selection else index_map[self.dim]
        which = (SubAxis(str(self.number), 1, self.count, leading=False),) if self.count > 1 else ()
        after = index_map[self.dim if self.is_selection else self.dim + 1 :]
        return *index_map[: self.dim], which + within if self.step == 1 else within + which, *after


def piece_of(view: Node) -> Piece | None:
    """None for any other node, and for a piece that is empty or has dynamic bounds."""
    cut = viewed(view) if view.target is operator.getitem else view
    if cut is None or (source := viewed(cut)) is None or (cut is view and aten_name(cut) not in ("slice", "select")):
        return None
    dim, name, number = argument(cut, "dim"), aten_name(cut), view.args[1] if cut is not view else 0
    assert isinstance(dim, int) and isinstance(number, int)
    dim %= fake(source).dim()
    size, is_selection = fake(source).shape[dim], name in ("select", "unbind")
    length = 1 if is_selection else fake(view).shape[dim]
    if name in ("slice", "select"):
        start = argument(cut, "start" if name == "slice" else "index") or 0
    else:
        start = number if is_selection else sum(each.shape[dim] for each in fake(cut)[:number])
    step = argument(cut, "step") or 1
    if not (isinstance(size, int) and isinstance(length, int) and isinstance(start, int) and isinstance(step, int)):
        return None
    start = max(start + size, 0) if start < 0 else start
    return Piece(source, dim, size, start, length, step if length > 1 else 1, is_selection) if length else None
