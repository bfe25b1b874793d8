"""Runs a model through the backend, beside eager, and says how it went."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from statistics import median
from typing import Any

import torch

from ..compat import dynamo
from ..targets import Target, from_device, lookup
from .distance import Difference
from .measure import Step, graph_clock, measure
from .report.comparison import count_step
from .report.report import Report, report_on_run
from .text import Subject, paragraph


@dataclass(frozen=True)
class Trial:
    target: Target
    on_gpu: bool
    capturable: bool  # whether a CUDA graph can hold the step; if not, it is timed with its launches

    @staticmethod
    def choose(name: str | None, *, default: str = "gfx942", capturable: bool = False) -> "Trial":
        """Chooses the GPU if it can run the named target's code, and otherwise the interpreter."""
        own = from_device(torch.cuda.get_device_properties()) if torch.cuda.is_available() else None
        if own and (name is None or lookup(name).arch is own.arch):
            return Trial(own, True, capturable)
        return Trial(lookup(name or default), False, capturable)

    def __str__(self) -> str:
        if self.on_gpu:
            return f"It runs on the GPU: {self.target.chip} ({self.target.name})."
        return f"There is no {self.target.name} GPU here, so its kernels run in Triton's interpreter, on the CPU."

    @property
    def device(self) -> str:
        return "cuda" if self.on_gpu else "cpu"

    def run(
        self, step: Step, subject: Subject, options: Mapping[str, Any], *, compares: bool = False
    ) -> tuple[Report, str]:
        """Returns the report, and lines on the distance from eager and any speed-up. `step` is on `device`."""
        options = {"mma.target": self.target.name, **options}
        breaks = dynamo.breaks_so_far()
        if self.on_gpu:
            clock = (lambda call: median(graph_clock([call]))) if self.capturable else None
            lines = measure(step, options, clock).lines()
        else:
            difference = Difference.between(step.compiled(options, ours=True).results(), step.results())
            lines = [f"Largest error against eager {difference}"]
        compare = partial(count_step, step, options) if compares else None
        report = report_on_run(subject, compare, graph_breaks=dynamo.breaks_so_far() > breaks)
        entries = (entry for kind in ("matmuls", "attention") for entry in report.to_dict()[kind])
        found = dict.fromkeys(kernel["intrinsic"] for entry in entries for kernel in entry["kernels"])
        instructions = f"Matrix instructions in the assembly: {', '.join(filter(None, found)) or 'none'}"
        return report, "\n".join(map(paragraph, [str(self), instructions, *lines]))
