"""Arithmetic on indices that are known at compile time, such as `arange(K) // 128`. Each is an `Access`."""

import math
from collections.abc import Sequence
from itertools import pairwise

from .indexing import Access, Dimension, IndexMap, SubAxis, Term, reshape
from .sizes import Size, bounds, cdiv, is_static, normal, prod, quotient


def fixed(position: int, size: Size) -> Dimension:
    """Returns a dimension whose index stands still at one position."""
    return () if size == 1 else (SubAxis(str(position), 1, size, leading=False),)


def flat_index(index_map: IndexMap, shape: Sequence[Size]) -> Access:
    """Returns each element's position in the flattened tensor."""
    return Access.of(index_map, [prod(shape[i + 1 :]) for i in range(len(shape))])


def lies_within(index: Access, first: Size, last: Size) -> bool:
    """Returns whether the index provably stays between `first` and `last`, both included."""
    low = high = index.offset
    for term in index.terms:
        reach = (term.subaxis.extent - 1) * term.stride
        low, high = (low, high + reach) if bounds(term.stride)[0] >= 0 else (low + reach, high)
    return bounds(normal(low - first))[0] >= 0 and bounds(normal(last - high))[0] >= 0


def is_never_negative(index: Access) -> bool:
    """Returns whether the offset and every stride are at least 0, as in the access to a tensor."""
    return all(bounds(size)[0] >= 0 for size in index.sizes)


def divided(index: Access, by: Size) -> tuple[Access, Access] | None:
    """Returns `index // by` and `index % by`, if no sum of terms carries from one into the other.

    By 64, `n * 576 + k` is `n * 9 + k // 64` and `k % 64`. By 128 it has no such form.
    """
    if by == 1:
        return index, Access()
    if not is_static(index.offset) or (index.offset and not is_static(by)):
        return None
    high, low = (Access(offset=part) for part in (divmod(index.offset, by) if index.offset else (0, 0)))
    for term in index.terms:
        ratio = quotient(by, term.stride)
        if (stride := quotient(term.stride, by)) is not None:
            high = high.plus(_alone(term.subaxis), stride)
        elif ratio is not None and (halves := _split(term.subaxis, ratio)):
            high, low = high.plus(_alone(halves[0])), low.plus(_alone(halves[1]), term.stride)
        else:
            low = low.plus(_alone(term.subaxis), term.stride)
    return (high, low) if lies_within(low, 0, by - 1) else None


def _alone(subaxis: SubAxis) -> Access:
    return Access((Term(subaxis, 1),))


def _split(subaxis: SubAxis, minor: Size) -> tuple[SubAxis, SubAxis] | None:
    """Splits a subaxis as `SubAxis.split` does, except that the last run of a leading subaxis may be short."""
    if not (is_static(minor) and is_static(subaxis.extent)):
        return subaxis.split(minor) if bounds(minor)[0] > 0 and minor != subaxis.extent else None
    if not 0 < minor < subaxis.extent or (subaxis.extent % minor and not subaxis.leading):
        return None
    major = SubAxis(subaxis.axis, normal(subaxis.step * minor), cdiv(subaxis.extent, minor), subaxis.leading)
    return major, SubAxis(subaxis.axis, subaxis.step, minor, leading=False)


def as_dimension(index: Access, size: Size) -> Dimension | None:
    """Returns the index as the subaxes of a dimension of this size, with fixed ones in the gaps.

    `8 * k + 3`, in a dimension of 8 * K, is k followed by a subaxis of 8 positions that stands at 3.
    """
    offset, unit, found = index.offset, 1, list[SubAxis]()
    sizes = [size, *index.sizes]
    if not lies_within(index, 0, size - 1) or (offset != 0 and not all(map(is_static, sizes))):
        return None
    for term in (*sorted(index.terms, key=lambda term: bounds(term.stride)), None):
        gap = quotient(term.stride if term else size, unit)
        if gap is None or bounds(gap)[0] < 1:
            return None
        if gap != 1:
            found.append(SubAxis(str(offset), unit, gap, leading=False))
        if term:
            if offset and offset // term.stride % term.subaxis.extent:
                return None
            found.append(term.subaxis)
            unit = normal(term.stride * term.subaxis.extent)
    return tuple(reversed(found))


def fitted(values: Sequence[int], index_map: IndexMap) -> Access | None:
    """Returns the expression that gives these values of a flattened tensor, if there is one.

    For AWQ's 0 4 1 5 2 6 3 7 along n, it is `n % 2 * 4 + n // 2`.
    """
    extents: list[int] = []
    strides: list[int] = []
    while len(values) > 1:
        stride = values[1] - values[0]
        run = math.gcd(len(values), *(i for i, (a, b) in enumerate(pairwise(values), 1) if b - a != stride))
        if run == 1:
            return None
        extents.insert(0, run)
        strides.insert(0, stride)
        values = values[::run]
    digits = reshape(index_map, extents) if values else None
    return None if digits is None else Access.of(digits, strides, values[0])
