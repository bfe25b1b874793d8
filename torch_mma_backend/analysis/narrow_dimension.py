"""The narrow dimension. Only proven ranges decide it; a symbol's hint is never looked at."""

from dataclasses import dataclass
from typing import Literal

from ..ir import Region, Size
from ..ir.sizes import UNBOUNDED, bounds, describe, is_static, next_power_of_two
from .ranges import Bounds, Limits, bounds_within


@dataclass(frozen=True)
class Narrow:
    axis: Literal["m", "n"] | None
    size: int  # its upper bound, rounded up to a power of two
    reason: str

    @property
    def pair(self) -> tuple[Literal["m", "n"], int] | None:
        return (self.axis, self.size) if self.axis else None


def narrow_dimension(m: Size, n: Size) -> Narrow:
    """A dynamic size is narrow only where its range proves it the smaller, or it alone has a bound."""
    return _narrow(m, n, bounds(m), bounds(n), f"M={describe(m)}, N={describe(n)}")


def narrow_in_range(region: Region, limits: Limits) -> Narrow:
    """Finds the narrow dimension of the calls that one size range serves.

    With a dynamic M and N=4096, the region's narrow dimension is N. In the range m <= 16 it is M, of size 16.
    """
    m, n = bounds_within(region, limits, "m"), bounds_within(region, limits, "n")
    return _narrow(region.m, region.n, m, n, f"{_describe('M', m)}, {_describe('N', n)}")


def _describe(name: str, size: Bounds) -> str:
    low, high = size
    if low == high:
        return f"{name}={low}"
    return f"{name}>={low}" if high == UNBOUNDED else f"{name}<={high}"


def _narrow(m: Size, n: Size, m_bounds: Bounds, n_bounds: Bounds, text: str) -> Narrow:
    (m_low, m_high), (n_low, n_high) = m_bounds, n_bounds

    def narrow(axis: Literal["m", "n"], why: str) -> Narrow:
        return Narrow(axis, next_power_of_two(m_high if axis == "m" else n_high), f"{text}: {axis.upper()} {why}")

    if m == n:
        return Narrow(None, 0, f"{text}: they are equal")
    if m_high <= n_low or n_high <= m_low:
        return narrow("m" if m_high <= n_low else "n", "is provably the smaller")
    if is_static(m) or is_static(n):
        return narrow("m" if is_static(m) else "n", "is static, and the other may be larger")
    if (m_high == UNBOUNDED) != (n_high == UNBOUNDED):
        return narrow("m" if n_high == UNBOUNDED else "n", "is bounded, and the other is not")
    return Narrow(None, 0, f"{text}: both are dynamic, and either may be larger")
