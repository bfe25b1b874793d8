"""The result of `compare`."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from .counts import Call, Counts
from .table import plain_table


@dataclass(frozen=True, repr=False)
class Comparison:
    """`str()` is a table, and `to_dict()` adds each call."""

    target: str
    mma: Counts
    inductor: Counts
    backward: bool = False
    graph_breaks: bool = False

    def to_dict(self) -> dict[str, Any]:
        return {"target": self.target, "mma": self._side(self.mma), "inductor": self._side(self.inductor)}

    def _side(self, counts: Counts) -> dict[str, Any]:
        side: dict[str, Any] = {**_totals(counts.calls), "peak_bytes": counts.peak_bytes}
        if self.backward:
            side["forward"] = _totals([call for call in counts.calls if not call.backward])
            side["backward"] = _totals([call for call in counts.calls if call.backward])
        return side | {"calls": [asdict(call) for call in counts.calls]}

    def __str__(self) -> str:
        ours, theirs = self._side(self.mma), self._side(self.inductor)
        keys = "launches", "second_passes", "bytes", "peak_bytes"
        rows = [{"": key, "mma": f"{ours[key]:,}", "Inductor": f"{theirs[key]:,}"} for key in keys]
        return plain_table(f"Counted for {self.target}", rows)

    __repr__ = __str__


def _totals(calls: Sequence[Call]) -> dict[str, int]:
    return {
        "launches": len(calls),
        "second_passes": sum(call.second_passes for call in calls),
        "bytes": sum(call.bytes for call in calls),
    }
