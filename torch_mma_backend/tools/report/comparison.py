"""`compare`: what a program launches, moves and holds under our backend, beside plain Inductor."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch

from ...backend import read_options
from ...compat import require_triton
from ...options import Options, with_target
from ...targets import Target
from ..measure import Measured, Step, measure
from ..text import amount, change, counted, grid, paragraph
from .counts import Chosen, Counts, Recording, WrapperCall
from .tracing import target_for, trace


@dataclass(frozen=True)
class Figure:
    """One thing that both sides have. Less is better."""

    name: str
    ours: int
    theirs: int
    is_bytes: bool = False

    @property
    def cells(self) -> list[str]:
        values = [amount(value) if self.is_bytes else f"{value:,}" for value in (self.ours, self.theirs)]
        return [self.name, *values, change(self.ours, self.theirs)]


@dataclass(frozen=True, repr=False)
class Comparison:
    """The result of `compare`. Its `str()` is a table, and its `to_dict()` adds each call."""

    target: str
    mma: Counts
    inductor: Counts
    backward: bool = False
    graph_breaks: bool = False
    is_dynamic: bool = False
    measured: Measured | None = None

    def to_dict(self) -> dict[str, Any]:
        found: dict[str, Any] = {"target": self.target, "graph_breaks": self.graph_breaks}
        found |= {name: self._side(name) for name in ("mma", "inductor")}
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
        return [
            Figure("Launches", self.mma.kernels, self.inductor.kernels),
            Figure("Bytes moved", self.mma.bytes, self.inductor.bytes, is_bytes=True),
            Figure("Peak memory", self.mma.peak_bytes, self.inductor.peak_bytes, is_bytes=True),
        ]

    @property
    def caption(self) -> str:
        """Says what the figures are, and what they leave out."""
        passes = "the forward and backward pass" if self.backward else "one call"
        sizes = ", at the example's sizes" if self.is_dynamic else ""
        sentences = [f"Counted, not timed, for {passes} on {self.target}{sizes}."]
        sentences.append("Peak memory leaves out the weights and the inputs.")
        if second := self.mma.kernels - len(self.mma.calls):
            parts = counted(len(self.mma.calls), "call"), counted(second, "second pass", "second passes")
            sentences.append(f"Our launches are {' and '.join(parts)}.")
        if self.graph_breaks:
            sentences.append("What runs eagerly, at graph breaks, is left out.")
        return " ".join(sentences)

    def __str__(self) -> str:
        table = grid(["", "mma", "Inductor", "change"], [figure.cells for figure in self.figures], numbers=3)
        lines = [self.caption, *(self.measured.lines() if self.measured else [])]
        return "\n".join([table, *map(paragraph, lines)])

    __repr__ = __str__


def _totals(calls: Sequence[WrapperCall]) -> dict[str, int]:
    return {
        "launches": len(calls),
        "second_passes": sum(call.second_passes for call in calls),
        "bytes": sum(call.bytes for call in calls),
    }


def compare(
    fn: Callable[..., Any],
    *args: Any,
    target: str | None = None,
    options: Mapping[str, Any] | None = None,
    backward: bool = False,
    **kwargs: Any,
) -> Comparison:
    """Counts the launches, bytes and peak memory of `fn(*args, **kwargs)` on `target`, ours beside Inductor's.

    They are counted in the wrappers that Inductor writes for a GPU, so meta or CPU tensors will do. Without
    `backward` it is inference. With it, it is the forward and the backward pass of a training step.

    With tensors on the target's GPU it also runs `fn`, many times, to measure its time and its results.
    """
    require_triton()
    merged = with_target(options, target)
    step = Step(fn, args, kwargs, backward)
    result = count_step(step, merged)
    _, runs_here = target_for(step, read_options(merged)[0])
    return replace(result, measured=measure(step, merged)) if runs_here else result


def count_step(step: Step, options: Mapping[str, Any], chosen: Chosen | None = None) -> Comparison:
    ours, patches = read_options(options)
    target, _ = target_for(step, ours)
    recording = Recording()
    with torch.inference_mode(False), torch.set_grad_enabled(step.backward):
        broken = trace(step.fn, step.args, step.kwargs, False, recording.add, target)
    return count_both(recording, target, patches, ours, step.backward, broken, chosen)


def count_both(
    recording: Recording,
    target: Target,
    patches: Mapping[str, Any],
    options: Options,
    backward: bool,
    broken: bool,
    chosen: Chosen | None = None,
) -> Comparison:
    ours, theirs = (recording.count(target, patches, side, backward, chosen) for side in (options, None))
    is_dynamic = any(graph.is_dynamic for graph in recording.graphs)
    return Comparison(target.name, ours, theirs, backward, broken, is_dynamic)
