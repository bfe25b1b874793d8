"""The answer that a report starts with: what is saved, where, and what is left to Inductor."""

import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from typing import Any

from ...ir.sizes import is_static
from ...strategies.vendor import VENDOR
from ..text import amount, counted, percent, printable
from .comparison import Comparison
from .entry import Entry
from .traffic import traffic

# Below this share of the FLOPs, launches or bytes, a gain is lost among the rest.
_LITTLE = 0.1
_MOST_ROWS, _MOST_NAMES = 6, 2
_CAST = "convert_element_type"
_SAVED_OVER = (
    "A row's savings are over the vendor's GEMM with separate kernels for what we fuse. Inductor merges some of those "
    "into their neighbours, so the rows can add up to more than the whole program saves."
)


@dataclass(frozen=True)
class Row:
    """Equal layers that are ours, or all that were left for one reason. A figure that we can't give is None."""

    count: int
    where: str
    why: str
    share: float | None
    launches_saved: int | None = None
    bytes_saved: int | None = None


@dataclass(frozen=True)
class Table:
    """The columns after the second hold numbers."""

    title: str
    heads: list[str]
    cells: list[list[str]]
    rows: list[Row]
    note: str = ""


@dataclass(frozen=True)
class Summary:
    entries: Sequence[Entry]
    comparison: Comparison | str | None = None  # or why there is none

    @cached_property
    def _arithmetic(self) -> list[Entry]:
        return [each for each in self.entries if each.finding.kind != "attention"]

    @cached_property
    def _flops(self) -> int | None:
        return _sum_of_flops(self._arithmetic)

    def _share(self, entries: Iterable[Entry]) -> float | None:
        flops = _sum_of_flops(entries)
        return None if flops is None or self._flops is None else flops / max(self._flops, 1)

    @property
    def flop_share(self) -> float | None:
        """Ours, of all matmul and convolution FLOPs."""
        return self._share(each for each in self.entries if each.spec)

    @property
    def verdict(self) -> str:
        ours, share = [each for each in self.entries if each.spec], self.flop_share
        if not ours:
            return "There is nothing to gain here: Inductor compiles all of it."
        is_minor = share is not None and share < _LITTLE
        minor = f"There is little to gain here: only {percent(share or 0)} of the arithmetic is ours."
        if not isinstance(self.comparison, Comparison):
            return minor if is_minor else ""
        nouns = ("launches", "fewer"), ("bytes moved", "fewer"), ("peak memory", "less")
        gains, losses = [], []
        for figure, (noun, fewer) in zip(self.comparison.figures, nouns, strict=True):
            saved = (figure.theirs - figure.ours) / max(figure.theirs, 1)
            if saved >= _LITTLE:
                gains.append(f"{saved:.0%} {fewer} {noun}")
            elif saved <= -_LITTLE:
                losses.append(f"{-saved:.0%} more {noun}")
        cost = f" The cost is {_listed(losses)}." if losses else ""
        if is_minor:
            return minor + (f" Against Inductor it has {_listed(gains)}." if gains else "") + cost
        if gains:
            return f"Against Inductor, it has {_listed(gains)}.{cost}"
        return f"Fusion saves little here. Any gain is in the kernels' own speed, which takes a GPU to measure.{cost}"

    @property
    def totals(self) -> str:
        matmuls = [each for each in self.entries if each.finding.kind == "matmul"]
        ours = [each for each in matmuls if each.spec]
        kernels = {(kernel["name"], kernel["source"]) for each in ours for kernel in each.kernels}
        claimed, everything = (sum(each.row["products"] for each in group) for group in (ours, matmuls))
        words = (
            f"{claimed} of {everything} matmuls are ours, in {len(ours)} launches of {len(kernels)} distinct kernels"
        )
        if self._flops and self.flop_share is not None:
            words += f": {percent(self.flop_share)} of the matmul and convolution FLOPs"
        sentences = [f"{words}."]
        if attention := [each for each in self.entries if each.finding.kind == "attention"]:
            more = self._share(attention) if self._flops else None
            size = "" if more is None else f", and adds {percent(more)} to those FLOPs"
            sentences.append(f"Attention, in {counted(len(attention), 'call')}, keeps its own kernels{size}.")
        if packed := sum(size for each in ours if isinstance(size := each.row["packed_bytes"], int)):
            sentences.append(f"Packed tensors take {packed / 2**20:.1f} MiB.")
        return " ".join(sentences)

    @cached_property
    def ours(self) -> list[Row]:
        """Equal layers are one row, and so are those that differ only in their numbers and sizes."""
        ours = [each for each in self.entries if each.spec]
        names = {id(each): re.sub(r"[\d*]+", "0", _where(group)) for group in distinct(ours) for each in group}
        rows = []
        for group in grouped(ours, lambda each: (names[id(each)], _what_is_fused(each))):
            launches, moved = (_total(each) for each in zip(*map(_saved, group), strict=True))
            rows.append(Row(len(group), _where(group), _what_is_fused(group[0]), self._share(group), launches, moved))
        return _shortened(rows, "more kinds of layer")

    @cached_property
    def left(self) -> list[Row]:
        groups = grouped((each for each in self._arithmetic if not each.spec), lambda each: each.finding.reason)
        rows = [Row(len(group), _where(group), group[0].finding.reason, self._share(group)) for group in groups]
        return _shortened(rows, "more reasons")

    def tables(self) -> list[Table]:
        found = []
        if self.ours:
            heads = ["Layers", "What is fused", "Count", "FLOPs", "Launches saved", "Bytes saved"]
            cells = [
                [*_cells(row), _shown(row.launches_saved, str), _shown(row.bytes_saved, amount)] for row in self.ours
            ]
            found.append(Table("Ours", heads, cells, self.ours, _SAVED_OVER))
        if self.left:
            heads = ["Layers", "Why", "Count", "FLOPs"]
            found.append(Table("Left to Inductor", heads, list(map(_cells, self.left)), self.left))
        return found


def _cells(row: Row) -> list[str]:
    return [row.where, row.why, str(row.count), _shown(row.share, percent)]


def _total(figures: Iterable[Any]) -> Any:
    known = [each for each in figures if each is not None]
    return sum(known) if known else None


def _shown(figure: float | None, words: Callable[[float], str]) -> str:
    return "-" if figure is None else words(figure)


def _sum_of_flops(entries: Iterable[Entry]) -> int | None:
    flops = [each.flops for each in entries]
    return sum(flops) if all(map(is_static, flops)) else None


def grouped(entries: Iterable[Entry], key: Callable[[Entry], Hashable]) -> list[list[Entry]]:
    """The groups with the most FLOPs first."""
    groups: dict[Hashable, list[Entry]] = {}
    for entry in entries:
        groups.setdefault(key(entry), []).append(entry)
    return sorted(groups.values(), key=lambda group: -sum(each.typical_flops for each in group))


def distinct(entries: Iterable[Entry]) -> list[list[Entry]]:
    """Entries grouped so that equal layers make one row."""
    return grouped(
        entries, lambda each: repr({**each.row, "modules": 0, "kernels": [hash(k["source"]) for k in each.kernels]})
    )


def _saved(entry: Entry) -> tuple[int | None, int | None]:
    """Launches and bytes, against the vendor's path for the same region."""
    spec = entry.spec
    if spec is None or spec.region.symbols or spec.vendor_refusal or not entry.choices:
        return None, None
    ((_, choice),) = entry.choices
    if choice.by_reference:
        return None, None
    ours, theirs = traffic(spec, choice.schedule, {}), traffic(spec, VENDOR, {})
    return theirs.launches - ours.launches, theirs.bytes - ours.bytes


def _what_is_fused(entry: Entry) -> str:
    products, fused = entry.row["products"], list(dict.fromkeys(entry.finding.fused))
    fused = [each for each in fused if each != _CAST] or ["a cast" for _ in fused]
    parts = [f"{products} matmuls"] if products > 1 else []
    parts += [*fused[:4], "..."] if len(fused) > 5 else fused
    words = ", ".join(parts) or "nothing"
    return f"{words} (backward)" if entry.finding.is_gradient else words


def _where(group: Sequence[Entry]) -> str:
    """`layers.0.mlp.up` and `layers.1.mlp.up` are `layers.*.mlp.up`. Siblings are `mlp.{gate, up}`."""
    alike: dict[str, list[str]] = {}
    for entry in group:
        name = _siblings(entry.finding.modules) or entry.finding.op
        alike.setdefault(re.sub(r"\d+", "0", name), []).append(name)
    names = [_pattern(each) for each in alike.values()]
    more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    return printable(", ".join(names[:_MOST_NAMES]) + more)


def _siblings(modules: Sequence[str]) -> str:
    names = list(dict.fromkeys(modules))
    if len(names) < 2:
        return "".join(names)
    levels = zip(*(name.split(".")[:-1] for name in names), strict=False)
    parent = "".join(f"{level[0]}." for level in takewhile(lambda level: len(set(level)) == 1, levels))
    return f"{parent}{{{', '.join(name.removeprefix(parent) for name in names)}}}"


def _pattern(names: Sequence[str]) -> str:
    columns = zip(*(re.split(r"(\d+)", name) for name in names), strict=True)
    return "".join(column[0] if len(set(column)) == 1 else "*" for column in columns)


def _shortened(rows: list[Row], noun: str) -> list[Row]:
    """The smallest rows as one, so that the answer fits a screen."""
    if len(rows) <= _MOST_ROWS:
        return rows
    rest = rows[_MOST_ROWS - 1 :]

    count, *figures = (
        _total(getattr(row, name) for row in rest) for name in ("count", "share", "launches_saved", "bytes_saved")
    )
    return [*rows[: _MOST_ROWS - 1], Row(count, f"{len(rest)} {noun}", "see below", *figures)]


def _listed(parts: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(parts[:-1]), parts[-1]]))
