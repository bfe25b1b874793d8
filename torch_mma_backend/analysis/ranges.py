"""Cuts dynamic sizes into ranges, so that each range can be planned as if its sizes were known."""

import itertools
from dataclasses import dataclass

from ..ir import Region, Size, guesses
from ..ir.sizes import bounds, is_static, typical

Limits = tuple[tuple[str, int], ...]
Bounds = tuple[int, int]  # the least and the most, both included

# The upper end of each range but the last. With several dynamic sizes, ranges multiply, so there are fewer.
_CUTS = {"m": (1, 16, 64, 256, 1024), "n": (1, 16, 64, 256, 1024), "k": (256, 2048)}
_COARSE_CUTS = {"m": (16, 256), "n": (16, 256), "k": (1024,)}


@dataclass(frozen=True)
class Sizes:
    """Concrete sizes that stand for a range of them. `n` and `k` replace only dynamic ones."""

    batch: int
    m: int
    n: int
    k: int


def _cuts(region: Region) -> dict[str, tuple[int, ...]]:
    dynamic = [size for size in (region.m, region.n, region.k) if not is_static(size)]
    return _CUTS if len(dynamic) == 1 else _COARSE_CUTS


def _ranges(axis: str, size: Size, cuts: tuple[int, ...]) -> list[tuple[Limits, int]]:
    low, high = bounds(size)
    inside = [(((axis, cut),), cut) for cut in cuts if low <= cut < high]
    return [*inside, ((), typical(size, guesses.LARGE))]


def size_ranges(region: Region) -> list[tuple[Limits, Sizes]]:
    """Returns each range's limits and the sizes that stand for it. A call belongs to the first that it fits.

    With only m dynamic and unbounded, they end at 1, 16, 64, 256 and 1024, each planned at its end; then come the rest.
    """
    sizes = {"m": region.m, "n": region.n, "k": region.k}
    cuts = _cuts(region)
    batch = typical(region.batch, guesses.BATCH)
    found = []
    for m, n, k in itertools.product(*(_ranges(axis, size, cuts[axis]) for axis, size in sizes.items())):
        found.append((m[0] + n[0] + k[0], Sizes(batch, m[1], max(n[1] // len(region.sections), 1), k[1])))
    return found


def bounds_within(region: Region, limits: Limits, axis: str) -> Bounds:
    """Returns a size's bounds in the range that has these limits. Calls up to the cut before go to earlier ranges."""
    low, high = bounds(getattr(region, axis))
    high = dict(limits).get(axis, high)
    return max([low, *(cut + 1 for cut in _cuts(region)[axis] if low <= cut < high)]), high


def condition(limits: Limits) -> str:
    """Prints a range's limits as Python, such as `m <= 16`."""
    return " and ".join(f"{axis} <= {limit}" for axis, limit in limits)


def sizes_near(region: Region, guess: int) -> Sizes:
    """Returns the region's sizes, with `guess` for those that are dynamic."""
    n = typical(region.sections[0].n, guess)
    return Sizes(typical(region.batch, guesses.BATCH), typical(region.m, guess), n, typical(region.k, guess))
