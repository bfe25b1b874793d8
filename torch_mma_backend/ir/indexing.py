"""Index maps: where a tensor's elements lie in a matmul's iteration space.

The axes are b (batch), m, n and k; g is the group of a grouped matmul and s the split of K. A view never moves data,
so it only regroups sub-axes, which are pieces `axis // step % extent`. A sub-axis of _ is always 0, and leaves a gap.
An axis that is named by a number stands still at that number, as in `w[:, 3]`. The axis p picks one of two paired
columns (`pairs.py`), and h one of two weights in a dot (`families/gemm/one_dot.py`).

For `y = x @ w` with m = 18 and n = 24, `y.view(2, 9, 4, 6).permute(0, 2, 1, 3)` has the index map

    (m // 9,  n // 6,  m % 9,  n % 6)

and a tensor of that shape with strides (216, 54, 6, 1) has the access

    m // 9 * 216 + m % 9 * 6 + n // 6 * 54 + n % 6
"""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from .sizes import Size, divides, is_static, normal, prod, quotient


@dataclass(frozen=True)
class SubAxis:
    """A piece of an axis, `axis // step % extent`. The leading subaxis of an axis needs no `%`."""

    axis: str
    step: Size
    extent: Size
    leading: bool = True

    @property
    def fixed_position(self) -> int:
        """The index that the subaxis always has, if its axis is named by a number."""
        position = int(self.axis)
        return position and position // self.step % self.extent

    def joined(self, minor: "SubAxis") -> "SubAxis | None":
        """Returns one subaxis for this one and `minor`, if that is the next smaller of the same axis."""
        if self.axis != minor.axis or self.step != normal(minor.step * minor.extent):
            return None
        return SubAxis(self.axis, minor.step, normal(self.extent * minor.extent), self.leading)

    def split(self, minor: Size) -> "tuple[SubAxis, SubAxis] | None":
        major = quotient(self.extent, minor)
        if major is None:
            return None
        return (
            SubAxis(self.axis, normal(self.step * minor), major, self.leading),
            SubAxis(self.axis, self.step, minor, False),
        )


Dimension = tuple[SubAxis, ...]  # slowest first; empty where the index is always 0
IndexMap = tuple[Dimension, ...]


def spread(axis: str, *extents: Size) -> IndexMap:
    """Returns dimensions of these sizes that together, in row-major order, count through `axis`.

    `spread("m", 2, 9)` is the index map `(m // 9, m % 9)`.
    """
    return tuple(
        () if extent == 1 else (SubAxis(axis, prod(extents[i + 1 :]), extent, all(e == 1 for e in extents[:i])),)
        for i, extent in enumerate(extents)
    )


def _join(subaxes: Iterable[SubAxis]) -> list[SubAxis]:
    joined: list[SubAxis] = []
    for subaxis in subaxes:
        if joined and (both := joined[-1].joined(subaxis)):
            joined[-1] = both
        else:
            joined.append(subaxis)
    return joined


def reshape(index_map: IndexMap, shape: Sequence[Size]) -> IndexMap | None:
    """Returns the index map after a reshape, or None if the new shape cuts across a subaxis."""
    subaxes = _join(subaxis for dimension in index_map for subaxis in dimension)
    result: list[Dimension] = []
    for size in reversed(shape):
        taken: list[SubAxis] = []
        while size != 1:
            if not subaxes:
                return None
            subaxis = subaxes.pop()
            if (rest := quotient(size, subaxis.extent)) is not None:
                size = rest
            elif halves := subaxis.split(size):
                subaxes.append(halves[0])
                subaxis, size = halves[1], 1
            else:
                return None
            taken.append(subaxis)
        result.append(tuple(reversed(taken)))
    return None if subaxes else tuple(reversed(result))


def broadcast_from(index_map: IndexMap, shape: Sequence[Size]) -> IndexMap:
    """Returns the index map of a tensor of `shape` that is broadcast to `index_map`."""
    trailing = index_map[len(index_map) - len(shape) :]
    return tuple(() if size == 1 else dimension for size, dimension in zip(shape, trailing, strict=True))


@dataclass(frozen=True)
class Term:
    subaxis: SubAxis
    stride: Size

    @property
    def is_linear(self) -> bool:
        return self.subaxis.leading and self.subaxis.step == 1


@dataclass(frozen=True)
class Access:
    """An element's offset is `offset` plus each subaxis times its stride."""

    terms: tuple[Term, ...] = ()
    offset: Size = 0

    @staticmethod
    def of(index_map: IndexMap, strides: Sequence[Size], offset: Size = 0) -> "Access":
        terms = []
        for dimension, stride in zip(index_map, strides, strict=True):
            for subaxis in reversed(dimension):
                if subaxis.axis.isdigit():
                    offset = normal(offset + subaxis.fixed_position * stride)
                elif stride != 0 and subaxis.axis != "_":
                    terms.append(Term(subaxis, stride))
                stride = normal(stride * subaxis.extent)
        return Access.of_terms(terms, offset)

    @staticmethod
    def of_terms(terms: Sequence[Term], offset: Size = 0) -> "Access":
        """Sorts the terms by axis, and joins the subaxes that lie next to each other in memory too."""
        for major, minor in itertools.permutations(terms, 2):
            both = major.subaxis.joined(minor.subaxis)
            if both and major.stride == normal(minor.stride * minor.subaxis.extent):
                others = [term for term in terms if term is not major and term is not minor]
                return Access.of_terms([*others, Term(both, minor.stride)], offset)
        return Access(tuple(sorted(terms, key=lambda term: "sgbmkn".find(term.subaxis.axis))), offset)

    @property
    def axes(self) -> frozenset[str]:
        return frozenset(term.subaxis.axis for term in self.terms)

    @property
    def sizes(self) -> list[Size]:
        return [self.offset, *(s for t in self.terms for s in (t.stride, t.subaxis.step, t.subaxis.extent))]

    @property
    def span(self) -> Size:
        """One more than the largest offset."""
        return normal(1 + self.offset + sum((t.subaxis.extent - 1) * t.stride for t in self.terms))

    def plus(self, other: "Access", times: Size = 1) -> "Access":
        terms = [Term(t.subaxis, normal(t.stride * times)) for t in other.terms if times != 0]
        return Access.of_terms([*self.terms, *terms], normal(self.offset + other.offset * times))

    def along(self, axis: str) -> tuple[Term, ...]:
        return tuple(term for term in self.terms if term.subaxis.axis == axis)

    def stride(self, axis: str) -> Size | None:
        """Returns the axis's one stride, or None if it takes several subaxes."""
        terms = self.along(axis)
        if not terms:
            return 0
        return terms[0].stride if len(terms) == 1 and terms[0].is_linear else None

    def advance(self, axis: str, by: int) -> Size | None:
        """Returns how far the offset moves when `axis` grows by `by`, if that is the same everywhere.

        `n // 6 * 54 + n % 6` moves by 108 when n grows by 12. For 4 there is no one answer.
        """
        moved = 0
        for term in self.along(axis):
            subaxis = term.subaxis
            period = subaxis.step if subaxis.leading else normal(subaxis.step * subaxis.extent)
            if not is_static(period) or by % period:
                return None
            moved += by // period * term.stride if subaxis.leading else 0
        return normal(moved)

    def window(self, axis: str, start: int, size: int) -> "Access | None":
        """Returns the access to `size` positions of `axis` from `start`, counted from 0."""
        moved = self.advance(axis, start)
        if moved is None or self.advance(axis, size) is None:
            return None
        window = self.map_subaxes(axis, lambda sub: replace(sub, extent=size // sub.step) if sub.leading else sub)
        return replace(window, offset=normal(self.offset + moved))

    def coarse(self, axis: str, grain: int) -> "Access":
        """Returns the same access where `axis` counts runs of `grain` positions, which must divide its steps."""
        return self.map_subaxes(axis, lambda sub: replace(sub, step=sub.step // grain)) if grain > 1 else self

    def map_subaxes(self, axis: str, change: Callable[[SubAxis], SubAxis]) -> "Access":
        terms = (Term(change(term.subaxis), term.stride) if term.subaxis.axis == axis else term for term in self.terms)
        return Access(tuple(terms), self.offset)

    def batched(self, rows: Size) -> "Access | None":
        """Returns the same access where m is cut into a batch of runs of `rows`: the old m is `b * rows + m`."""
        terms = [term for term in self.terms if term.subaxis.axis != "m"]
        for term in self.along("m"):
            old = term.subaxis
            if (step := quotient(old.step, rows)) is not None:
                terms.append(Term(replace(old, axis="b", step=step), term.stride))
            elif (runs := quotient(rows, normal(old.step * old.extent))) is not None:
                terms.append(Term(replace(old, leading=runs == 1), term.stride))
            elif (inner := quotient(rows, old.step)) is not None and (halves := old.split(inner)):
                terms.append(Term(replace(halves[0], axis="b", step=1), normal(term.stride * inner)))
                terms.append(Term(replace(halves[1], leading=True), term.stride))
            else:
                return None
        return Access.of_terms(terms, self.offset)

    def contiguous_axis(self) -> str | None:
        return next((t.subaxis.axis for t in self.terms if t.stride == 1 and t.subaxis.step == 1), None)

    def vector_width(self, limit: int) -> int:
        """Returns the most elements, up to `limit`, that one aligned load can take.

        A symbol counts as aligned: the launcher checks it, and has a slower kernel where it isn't.
        """
        first = next((t for t in self.terms if t.stride == 1 and t.subaxis.step == 1), None)
        if first is None:
            return 1
        sizes = [self.offset, first.subaxis.extent, *(t.stride for t in self.terms if t is not first)]
        while not all(divides(limit, size) for size in sizes if is_static(size)):
            limit //= 2
        return limit

    def at(self, point: Mapping[str, int]) -> Size:
        """Returns the offset at one point of the iteration space."""
        subaxes = (point[t.subaxis.axis] // t.subaxis.step % t.subaxis.extent * t.stride for t in self.terms)
        return self.offset + sum(subaxes)
