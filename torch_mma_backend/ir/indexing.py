"""Where a tensor's elements lie in a matmul's iteration space.

The axes are b (batch), m, n and k; g is the group of a grouped matmul and s the split of K. A digit of
the axis _ is always 0, and only leaves a gap.
A view never moves data, so it only regroups *digits* of those axes. For `y = x @ w` with m = 18 and
n = 24, `y.view(2, 9, 4, 6).permute(0, 2, 1, 3)` has the placement

    (m // 9,  n // 6,  m % 9,  n % 6)

and a tensor of that shape with strides (216, 54, 6, 1) has the access

    m // 9 * 216 + m % 9 * 6 + n // 6 * 54 + n % 6
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from .sizes import Size, divides, is_static, normal, product, quotient


@dataclass(frozen=True)
class Digit:
    """`axis // step % extent`. The leading digit of an axis needs no `%`."""

    axis: str
    step: Size
    extent: Size
    leading: bool = True

    def joined(self, minor: "Digit") -> "Digit | None":
        """One digit for this one and the next smaller of the same axis."""
        if self.axis != minor.axis or self.step != normal(minor.step * minor.extent):
            return None
        return Digit(self.axis, minor.step, normal(self.extent * minor.extent), self.leading)

    def split(self, minor: Size) -> "tuple[Digit, Digit] | None":
        major = quotient(self.extent, minor)
        if major is None:
            return None
        return (
            Digit(self.axis, normal(self.step * minor), major, self.leading),
            Digit(self.axis, self.step, minor, False),
        )


Dimension = tuple[Digit, ...]  # slowest first; empty where the index is always 0
Placement = tuple[Dimension, ...]


def spread(axis: str, *extents: Size) -> Placement:
    """Dimensions of these sizes that together, in row-major order, count through `axis`."""
    return tuple(
        () if extent == 1 else (Digit(axis, product(extents[i + 1 :]), extent, all(e == 1 for e in extents[:i])),)
        for i, extent in enumerate(extents)
    )


def _join(digits: Iterable[Digit]) -> list[Digit]:
    joined: list[Digit] = []
    for digit in digits:
        if joined and (both := joined[-1].joined(digit)):
            joined[-1] = both
        else:
            joined.append(digit)
    return joined


def reshape(placement: Placement, shape: Sequence[Size]) -> Placement | None:
    """The placement after a reshape, or None if the new shape cuts across a digit."""
    digits = _join(digit for dimension in placement for digit in dimension)
    result: list[Dimension] = []
    for size in reversed(shape):
        taken: list[Digit] = []
        while size != 1:
            if not digits:
                return None
            digit = digits.pop()
            if (rest := quotient(size, digit.extent)) is not None:
                size = rest
            elif halves := digit.split(size):
                digits.append(halves[0])
                digit, size = halves[1], 1
            else:
                return None
            taken.append(digit)
        result.append(tuple(reversed(taken)))
    return None if digits else tuple(reversed(result))


def broadcast_from(placement: Placement, shape: Sequence[Size]) -> Placement:
    """The placement of a tensor of `shape` that is broadcast to `placement`."""
    trailing = placement[len(placement) - len(shape) :]
    return tuple(() if size == 1 else dimension for size, dimension in zip(shape, trailing, strict=True))


@dataclass(frozen=True)
class Term:
    digit: Digit
    stride: Size

    @property
    def is_linear(self) -> bool:
        return self.digit.leading and self.digit.step == 1


@dataclass(frozen=True)
class Access:
    """An element's offset: `offset` plus each digit times its stride."""

    terms: tuple[Term, ...] = ()
    offset: Size = 0

    @staticmethod
    def of(placement: Placement, strides: Sequence[Size], offset: Size = 0) -> "Access":
        terms = []
        for dimension, stride in zip(placement, strides, strict=True):
            for digit in reversed(dimension):
                if stride != 0 and digit.axis != "_":
                    terms.append(Term(digit, stride))
                stride = normal(stride * digit.extent)
        return Access(_merge(terms), offset)

    @property
    def axes(self) -> frozenset[str]:
        return frozenset(term.digit.axis for term in self.terms)

    @property
    def sizes(self) -> list[Size]:
        return [self.offset, *(s for t in self.terms for s in (t.stride, t.digit.step, t.digit.extent))]

    @property
    def span(self) -> Size:
        """One more than the largest offset."""
        return normal(1 + self.offset + sum((t.digit.extent - 1) * t.stride for t in self.terms))

    def along(self, axis: str) -> tuple[Term, ...]:
        return tuple(term for term in self.terms if term.digit.axis == axis)

    def stride(self, axis: str) -> Size | None:
        """The axis's one stride; None where it takes several digits."""
        terms = self.along(axis)
        if not terms:
            return 0
        return terms[0].stride if len(terms) == 1 and terms[0].is_linear else None

    def advance(self, axis: str, by: int) -> Size | None:
        """How far the offset moves when `axis` grows by `by`, if that is the same everywhere."""
        moved = 0
        for term in self.along(axis):
            digit = term.digit
            period = digit.step if digit.leading else normal(digit.step * digit.extent)
            if not is_static(period) or by % period:
                return None
            moved += by // period * term.stride if digit.leading else 0
        return normal(moved)

    def window(self, axis: str, start: int, size: int) -> "Access | None":
        """The access to `size` positions of `axis` from `start`, counted from 0."""
        moved = self.advance(axis, start)
        if moved is None or self.advance(axis, size) is None:
            return None
        terms = tuple(
            Term(replace(t.digit, extent=size // t.digit.step), t.stride)
            if t.digit.axis == axis and t.digit.leading
            else t
            for t in self.terms
        )
        return Access(terms, normal(self.offset + moved))

    def coarse(self, axis: str, grain: int) -> "Access":
        """The same access, where `axis` counts runs of `grain` positions. That must divide its steps."""
        terms = (
            Term(replace(t.digit, step=t.digit.step // grain), t.stride) if t.digit.axis == axis and grain > 1 else t
            for t in self.terms
        )
        return Access(tuple(terms), self.offset)

    def contiguous_axis(self) -> str | None:
        return next((t.digit.axis for t in self.terms if t.stride == 1 and t.digit.step == 1), None)

    def run(self, limit: int) -> int:
        """The most elements, up to `limit`, that one aligned load can take.

        A symbol counts as aligned: the launcher checks it, and has a slower kernel where it isn't.
        """
        first = next((t for t in self.terms if t.stride == 1 and t.digit.step == 1), None)
        if first is None:
            return 1
        sizes = [self.offset, first.digit.extent, *(t.stride for t in self.terms if t is not first)]
        while not all(divides(limit, size) for size in sizes if is_static(size)):
            limit //= 2
        return limit

    def at(self, point: Mapping[str, int]) -> Size:
        """The offset at one point of the iteration space."""
        digits = (point[t.digit.axis] // t.digit.step % t.digit.extent * t.stride for t in self.terms)
        return self.offset + sum(digits)


def _merge(terms: list[Term]) -> tuple[Term, ...]:
    """Join the digits that lie next to each other in memory too."""
    for major in terms:
        for minor in terms:
            both = major is not minor and major.digit.joined(minor.digit)
            if both and major.stride == normal(minor.stride * minor.digit.extent):
                others = [term for term in terms if term is not major and term is not minor]
                return _merge([*others, Term(both, minor.stride)])
    return tuple(sorted(terms, key=lambda term: "sgbmkn".index(term.digit.axis)))
