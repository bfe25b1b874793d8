"""Cuts dynamic sizes into ranges, so that each range can be planned as if its sizes were known."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from ..ir import Region, Size, guesses
from ..ir.sizes import bounds, evaluate, is_static, symbols_of, typical

Limits = tuple[tuple[str, int], ...]
Bounds = tuple[int, int]  # the least and the most, both included

# The upper end of each range but the last. With several dynamic sizes, ranges multiply, so there are fewer.
_CUTS = {"m": (1, 16, 64, 256, 1024), "n": (1, 16, 64, 256, 1024), "k": (256, 2048)}
_COARSE_CUTS = {"m": (16, 256), "n": (16, 256), "k": (1024,)}

# Attention with so few rows has a program for each of its batch. Its keys and its batch then decide how it is split.
FEW_QUERIES = 128
_QUERY_CUTS = 16, FEW_QUERIES, 1024
# The size that each range is planned for, by its upper end. The last has no end. A batch is planned for below its
# range's end, since too many splits cost little, and too few leave the chip idle.
_SPLIT_CUTS = {"batch": {16: 8, 64: 32, 256: 128, None: 512}, "keys": {512: 512, 4096: 4096, None: 8192}}
_COARSE_SPLIT_CUTS = {"batch": {64: 16, None: 128}, "keys": {1024: 1024, None: 4096}}


@dataclass(frozen=True)
class Sizes:
    """Concrete sizes that stand for a range of them. `n` and `k` replace only dynamic ones."""

    batch: int
    m: int
    n: int
    k: int
    keys: int = 0  # of attention


def _cuts(region: Region) -> dict[str, tuple[int, ...]]:
    if region.softmax:
        return {"m": _QUERY_CUTS, "n": (), "k": ()}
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
    if region.softmax:
        return list(_attention_ranges(region))
    sizes = {"m": region.m, "n": region.n, "k": region.k}
    cuts = _cuts(region)
    batch = typical(region.batch, guesses.BATCH)
    found = []
    for m, n, k in itertools.product(*(_ranges(axis, size, cuts[axis]) for axis, size in sizes.items())):
        found.append((m[0] + n[0] + k[0], Sizes(batch, m[1], max(n[1] // len(region.sections), 1), k[1])))
    return found


def _attention_ranges(region: Region) -> Iterator[tuple[Limits, Sizes]]:
    """Cuts the rows, and where those are few, the batch and the keys too: `m <= 16 and keys <= 1024`."""
    split_cuts = _SPLIT_CUTS if is_static(region.m) else _COARSE_SPLIT_CUTS
    keys_follow_rows = set(symbols_of([region.keys])) <= set(symbols_of([region.m]))  # as they do with no cache

    def cut(axis: str) -> list[tuple[Limits, int]]:
        size = getattr(region, axis)
        low, high = bounds(size)
        ends = [end for end in split_cuts[axis] if end is None or low <= end]
        last = next(end for end in ends if end is None or high <= end)
        inside = [(((axis, end),), typical(size, split_cuts[axis][end])) for end in ends if end and end < high]
        return [*inside, ((), typical(size, split_cuts[axis][last]))]

    for limits, m in _ranges("m", region.m, _QUERY_CUTS):
        batches: list[tuple[Limits, int]] = [((), typical(region.batch, guesses.BATCH))]
        lengths: list[tuple[Limits, int]] = [((), typical(region.keys, m if keys_follow_rows else guesses.LARGE))]
        if m <= FEW_QUERIES:
            batches = cut("batch")
            lengths = lengths if keys_follow_rows else cut("keys")
        for (of_batch, batch), (of_keys, keys) in itertools.product(batches, lengths):
            yield limits + of_batch + of_keys, Sizes(batch, m, region.n, region.k, keys)


def sizes_at(region: Region, values: Mapping[str, int]) -> dict[str, int]:
    """Returns each size that a range may limit, for a call whose symbols have these values."""
    return {axis: evaluate(getattr(region, axis), values) for axis in ("batch", "m", "n", "k", "keys")}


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
    batch = typical(region.batch, guesses.BATCH)
    m = typical(region.m, guess)
    if region.softmax:
        return Sizes(batch, m, region.n, region.k, typical(region.keys, guess))
    return Sizes(batch, m, typical(region.sections[0].n, guess), typical(region.k, guess))
