"""The result of `compare`."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from .. import text
from ..measure import Measured
from ..text import amount, change, counted
from .counts import Call, Counts


@dataclass(frozen=True)
class Figure:
    """One thing that both sides have. Less is better."""

    name: str
    ours: int
    theirs: int
    is_bytes: bool = False

    @property
    def cells(self) -> list[str]:
        values = [amount(each) if self.is_bytes else f"{each:,}" for each in (self.ours, self.theirs)]
        return [self.name, *values, change(self.ours, self.theirs)]


@dataclass(frozen=True, repr=False)
class Comparison:
    """`str()` is a table, and `to_dict()` adds each call."""

    target: str
    mma: Counts
    inductor: Counts
    backward: bool = False
    graph_breaks: bool = False
    measured: Measured | None = None

    def to_dict(self) -> dict[str, Any]:
        found: dict[str, Any] = {"target": self.target, "mma": self._side("mma"), "inductor": self._side("inductor")}
        if self.measured:
            found["eager"] = {"microseconds": self.measured.microseconds["eager"]}
        return found

    def _side(self, name: str) -> dict[str, Any]:
        counts = getattr(self, name)
        side: dict[str, Any] = {**_totals(counts.calls), "peak_bytes": counts.peak_bytes}
        if self.backward:
            side["forward"] = _totals([call for call in counts.calls if not call.backward])
            side["backward"] = _totals([call for call in counts.calls if call.backward])
        if self.measured:
            side["microseconds"] = self.measured.microseconds[name]
            side["largest_difference"] = self.measured.differences[name].largest
        return side | {"calls": [asdict(call) for call in counts.calls]}

    @property
    def figures(self) -> list[Figure]:
        ours, theirs = self.mma, self.inductor
        return [
            Figure("Launches", ours.kernels, theirs.kernels),
            Figure("Bytes moved", ours.bytes, theirs.bytes, is_bytes=True),
            Figure("Peak memory", ours.peak_bytes, theirs.peak_bytes, is_bytes=True),
        ]

    @property
    def caption(self) -> str:
        """What the figures are, and are not."""
        passes = "the forward and backward pass" if self.backward else "one call"
        sentences = [f"Counted, not timed, for {passes} on {self.target}."]
        if second := self.mma.kernels - len(self.mma.calls):
            parts = counted(len(self.mma.calls), "call"), counted(second, "second pass", "second passes")
            sentences.append(f"Our launches are {' and '.join(parts)}.")
        if self.graph_breaks:
            sentences.append("What runs eagerly, at graph breaks, is left out.")
        return " ".join(sentences)

    def table(self) -> str:
        return text.grid(["", "mma", "Inductor", "change"], [each.cells for each in self.figures], numbers=3)

    def __str__(self) -> str:
        lines = [self.caption, *(self.measured.lines() if self.measured else [])]
        return "\n".join([self.table(), *map(text.paragraph, lines)])

    __repr__ = __str__


def _totals(calls: Sequence[Call]) -> dict[str, int]:
    return {
        "launches": len(calls),
        "second_passes": sum(call.second_passes for call in calls),
        "bytes": sum(call.bytes for call in calls),
    }
