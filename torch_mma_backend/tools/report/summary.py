"""The answer that a report starts with: what is saved, where, and what is left to Inductor."""

import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from typing import Any

from ...ir.sizes import is_static
from ..text import Subject, amount, counted, percent, printable
from .comparison import Comparison
from .counts import traffic, unfused_traffic
from .entry import Entry

# Below this share of the FLOPs, launches or bytes, a gain is lost among the rest.
_LITTLE = 0.1
# Peak memory leaves out the weights. A change of under this share of the bytes moved is lost beside them.
_LITTLE_MEMORY = 0.01
_MOST_ROWS = 8
_MOST_NAMES = 2
_MOST_NUMBERS = 4
_MOST_WORDS = 5
_WRAPPERS = re.compile(r"^(?:[^\W\d]\w*\.){2,}(?=\w+\.\d)")  # such as "model.language_model." before "layers.0"
_CAST = "convert_element_type"
_SAVED_OVER = (
    "A row's savings are over the vendor's library with separate kernels for what we fuse. Inductor merges some of "
    "those, so the rows need not add up to the whole."
)
_REPEATED_KEYS = " What is saved by not repeating keys and values for each head shows only in the whole."
_PACKING = " No row is charged for packing, which runs on every call unless its tensor is a frozen weight."


@dataclass(frozen=True)
class SummaryRow:
    """Equal layers that are ours, or all that were left for one reason. A figure that we can't give is None."""

    count: int
    where: str
    why: str
    share: float | None
    launches_saved: int | None = None
    bytes_saved: int | None = None


@dataclass(frozen=True)
class Table:
    """A table of the first screen, whose columns after the second hold numbers."""

    title: str
    heads: list[str]
    cells: list[list[str]]
    rows: list[SummaryRow]
    note: str = ""


@dataclass(frozen=True)
class Summary:
    subject: Subject
    entries: Sequence[Entry]
    comparison: Comparison | str | None = None  # or why there is none
    graph_breaks: bool = False
    as_run: bool = False  # the entries are those of each graph that has run, however often it was called

    @cached_property
    def _arithmetic(self) -> list[Entry]:
        """Lists what the share of FLOPs is of. That leaves out attention with a fused kernel of the vendor's."""
        return [entry for entry in self.entries if entry.finding.kind != "attention" or entry.spec]

    @cached_property
    def _attention(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.finding.kind == "attention"]

    @property
    def share_includes(self) -> list[str]:
        is_any_ours = any(entry.spec for entry in self._attention)
        return ["matmuls", "convolutions", *["attention that is ours"] * is_any_ours]

    @cached_property
    def _claimed(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.spec]

    @cached_property
    def _flops(self) -> int | None:
        return _sum_of_flops(self._arithmetic)

    def _share(self, entries: Iterable[Entry]) -> float | None:
        flops = _sum_of_flops(entries)
        return None if flops is None or self._flops is None else flops / max(self._flops, 1)

    @property
    def flop_share(self) -> float | None:
        """Returns our share of the FLOPs of what `share_includes` lists."""
        return self._share(self._claimed)

    @property
    def verdict(self) -> str:
        if not self._claimed:
            return "There is nothing to gain here: Inductor compiles all of it."
        gains, losses = _changes(self.comparison) if isinstance(self.comparison, Comparison) else ("", "")
        cost = losses and f" The cost is {losses}."
        if (share := self.flop_share) is not None and share < _LITTLE:
            minor = f"There is little to gain here: only {percent(share)} of the arithmetic is ours."
            return minor + (gains and f" Against Inductor it has {gains}.") + cost
        if not isinstance(self.comparison, Comparison):
            return ""
        if gains:
            return f"Against Inductor, it has {gains}.{cost}"
        return f"Fusion saves little here. Any gain is in the kernels' own speed, which takes a GPU to measure.{cost}"

    @property
    def coverage(self) -> str:
        """Says what the entries leave out."""
        often = "each counted once" if self.as_run else "each as often as it is called"
        return f"It has graph breaks, so this covers only its compiled graphs, {often}." if self.graph_breaks else ""

    @property
    def totals(self) -> str:
        matmuls = [entry for entry in self.entries if entry.finding.kind == "matmul"]
        ours = [entry for entry in matmuls if entry.spec]
        kernels = {(kernel["name"], kernel["source"]) for entry in ours for kernel in entry.kernels}
        claimed, everything = (sum(entry.row["products"] for entry in group) for group in (ours, matmuls))
        launches = f"{counted(len(ours), 'launch', 'launches')} of {counted(len(kernels), 'distinct kernel')}"
        sentences = (
            [f"{claimed} of {everything} matmuls are ours, in {launches}."] if matmuls or not self._attention else []
        )
        if taken := [entry for entry in self._attention if entry.spec]:
            sentences.append(f"Attention is ours in {counted(len(taken), 'call')}.")
        if self._flops and self.flop_share is not None:
            whole = (
                "FLOPs of that attention and of all matmuls and convolutions"
                if taken
                else "matmul and convolution FLOPs"
            )
            sentences.append(
                f"That is {percent(self.flop_share)} of the {whole}{' in those graphs' * self.graph_breaks}."
            )
        if left := [entry for entry in self._attention if not entry.spec and entry.finding.products]:
            more = self._share(left) if self._flops else None
            size = "" if more is None else f", and adds {percent(more)} to those FLOPs"
            sentences.append(f"Attention, in {counted(len(left), 'call')}, keeps its own kernels{size}.")
        if written_out := sum(not entry.finding.products for entry in self._attention):
            calls = counted(written_out, "call")
            sentences.append(f"In {calls}, attention stays written out, as matmuls with their scores in memory.")
        if packed := sum(size for entry in ours if isinstance(size := entry.row["packed_bytes"], int)):
            sentences.append(f"Packed tensors take {packed / 2**20:.1f} MiB.")
        return " ".join(filter(None, [self.coverage, *sentences]))

    @cached_property
    def ours(self) -> list[SummaryRow]:
        """Lists a row for each kind of layer of ours. Layers that differ only in their numbers and sizes share one."""
        layers = distinct(self._claimed)
        names = {id(entry): re.sub(r"[\d*]+", "0", _where(group)) for group in layers for entry in group}
        rows = []
        for group in grouped(self._claimed, lambda entry: (names[id(entry)], _what_is_fused(entry))):
            launches, moved = map(_total, zip(*map(_saved, group), strict=True))
            fused = _what_is_fused(group[0])
            rows.append(SummaryRow(len(group), _where(group), fused, self._share(group), launches, moved))
        return _shortened(rows, "more kinds of layer")

    @cached_property
    def left(self) -> list[SummaryRow]:
        groups = grouped((entry for entry in self._arithmetic if not entry.spec), lambda entry: entry.finding.reason)
        rows = [SummaryRow(len(group), _where(group), _why_left(group), self._share(group)) for group in groups]
        groups = grouped((entry for entry in self._attention if not entry.spec), lambda entry: _why_left([entry]))
        groups.sort(key=lambda group: group[0].finding.is_gradient)
        beside = [SummaryRow(len(group), _where(group), _why_left(group), None) for group in groups]
        return _shortened(rows, "more reasons") + beside

    def tables(self) -> list[Table]:
        found = []
        if self.ours:
            heads = ["Layers", "What is fused", "Count", "FLOPs", "Launches saved", "Bytes saved"]
            cells = [
                [*_cells(row), _shown(row.launches_saved, str), _shown(row.bytes_saved, amount)] for row in self.ours
            ]
            note = _SAVED_OVER + _REPEATED_KEYS * any(entry.spec for entry in self._attention)
            note += _PACKING * any(entry.row["encodings"] for entry in self._claimed)
            found.append(Table("Ours", heads, cells, self.ours, note))
        if self.left:
            heads = ["Layers", "Why", "Count", "FLOPs"]
            found.append(Table("Left to Inductor", heads, list(map(_cells, self.left)), self.left))
        return found


def _changes(comparison: Comparison) -> tuple[str, str]:
    """Words the gains and the losses that are large enough to mention."""
    gains = []
    losses = []
    for figure, fewer in zip(comparison.figures, ("fewer", "fewer", "less"), strict=True):
        if figure.is_bytes and abs(figure.theirs - figure.ours) < _LITTLE_MEMORY * comparison.inductor.bytes:
            continue
        saved = (figure.theirs - figure.ours) / max(figure.theirs, 1)
        if saved >= _LITTLE:
            gains.append(f"{saved:.0%} {fewer} {figure.name.lower()}")
        elif saved <= -_LITTLE:
            losses.append(f"{-saved:.0%} more {figure.name.lower()}")
    return _listed(gains), _listed(losses)


def _cells(row: SummaryRow) -> list[str]:
    return [row.where, row.why, str(row.count), _shown(row.share, percent)]


def _total(figures: Iterable[Any]) -> Any:
    known = [figure for figure in figures if figure is not None]
    return sum(known) if known else None


def _shown(figure: float | None, words: Callable[[float], str]) -> str:
    return "-" if figure is None else words(figure)


def _sum_of_flops(entries: Iterable[Entry]) -> int | None:
    flops = [entry.flops for entry in entries]
    return sum(flops) if all(map(is_static, flops)) else None


def grouped(entries: Iterable[Entry], key: Callable[[Entry], Hashable]) -> list[list[Entry]]:
    """Groups entries by a key, and puts the groups with the most FLOPs first."""
    groups: dict[Hashable, list[Entry]] = {}
    for entry in entries:
        groups.setdefault(key(entry), []).append(entry)
    return sorted(groups.values(), key=lambda group: -sum(entry.typical_flops for entry in group))


def distinct(entries: Iterable[Entry]) -> list[list[Entry]]:
    """Groups entries so that equal layers make one row."""

    def key(entry: Entry) -> str:
        return repr({**entry.row, "modules": 0, "kernels": [hash(kernel["source"]) for kernel in entry.kernels]})

    return grouped(entries, key)


def _saved(entry: Entry) -> tuple[int | None, int | None]:
    """Returns the launches and the bytes that are saved over the vendor's path for the same region."""
    spec = entry.spec
    if spec is None or spec.region.symbols or spec.vendor_refusal or not entry.choices:
        return None, None
    ((_, choice),) = entry.choices
    if choice.by_reference:
        return None, None
    ours = traffic(spec, choice.schedule)
    theirs = unfused_traffic(spec)
    return theirs.launches - ours.launches, theirs.bytes - ours.bytes


def _what_is_fused(entry: Entry) -> str:
    products = entry.finding.products
    operators = dict.fromkeys(entry.finding.fused)
    fused = entry.computes or [name for name in operators if name != _CAST] or ["cast" for _ in operators]
    parts = [f"{products} matmuls"] if products > 1 and entry.finding.kind == "matmul" else []
    parts += [*fused[: _MOST_WORDS - 1], "..."] if len(fused) > _MOST_WORDS else fused
    words = ", ".join(parts) or "nothing"
    return f"{words} (backward)" if entry.finding.is_gradient else words


def _why_left(group: Sequence[Entry]) -> str:
    reason = group[0].finding.reason
    return f"{reason} (backward)" if all(entry.finding.is_gradient for entry in group) else reason


def _where(group: Sequence[Entry]) -> str:
    """Names a group's modules in short, as `layers.*.mlp.up`, or for a horizontal fusion as `mlp.{gate, up}`."""
    alike: dict[str, list[str]] = {}
    for entry in group:
        finding = entry.finding
        name = _WRAPPERS.sub("", _in_braces(finding.modules)) or (
            finding.kind if finding.kind == "attention" else finding.op
        )
        alike.setdefault(re.sub(r"\d+", "0", name), []).append(name)
    names = list(map(_pattern, alike.values()))
    more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    return printable(", ".join(names[:_MOST_NAMES]) + more)


def _in_braces(modules: Sequence[str]) -> str:
    names = list(dict.fromkeys(modules))
    if len(names) < 2:
        return "".join(names)
    levels = zip(*(name.split(".")[:-1] for name in names), strict=False)
    parent = "".join(f"{level[0]}." for level in takewhile(lambda level: len(set(level)) == 1, levels))
    return f"{parent}{{{', '.join(name.removeprefix(parent) for name in names)}}}"


def _pattern(names: Sequence[str]) -> str:
    """Puts `*` for the numbers that differ. Names that are only numbers, as in an `nn.Sequential`, are listed."""
    if not any(map(str.isalpha, names[0])):
        names = list(dict.fromkeys(names))
        return ", ".join([*names[:2], "...", names[-1]] if len(names) > _MOST_NUMBERS else names)
    columns = zip(*(re.split(r"(\d+)", name) for name in names), strict=True)
    return "".join(column[0] if len(set(column)) == 1 else "*" for column in columns)


def _shortened(rows: list[SummaryRow], noun: str) -> list[SummaryRow]:
    """Joins the smallest rows into one, so that the answer fits a screen."""
    if len(rows) <= _MOST_ROWS:
        return rows
    rest = rows[_MOST_ROWS - 1 :]
    columns = ("count", "share", "launches_saved", "bytes_saved")
    count, *figures = (_total(getattr(row, name) for row in rest) for name in columns)
    return [*rows[: _MOST_ROWS - 1], SummaryRow(count, f"{len(rest)} {noun}", "", *figures)]


def _listed(parts: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(parts[:-1]), *parts[-1:]]))
