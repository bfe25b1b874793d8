"""Runs a model through the backend, beside eager, and says how it went."""

from collections.abc import Mapping
from dataclasses import dataclass
from statistics import median
from typing import Any

import torch

from ..targets import Target, from_device, lookup
from .distance import Difference
from .measure import Step, graph_clock, measure
from .report.report import Report, what_ran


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

    def run(self, step: Step, options: Mapping[str, Any]) -> Report:
        """Prints the report, the distance from eager, and on a GPU the speed-up. `step` is on `device`."""
        # The interpreter is there to show our kernels, so it takes every matmul.
        everything = {} if self.on_gpu else {"mma.coverage": "all"}
        options = {"mma.target": self.target.name, **everything, **options}
        if self.on_gpu:
            clock = (lambda call: median(graph_clock([call]))) if self.capturable else None
            lines = measure(step, options, clock).lines()
        else:
            difference = Difference.between(step.compiled(options, ours=True).results(), step.results())
            lines = [f"Largest error against eager {difference}"]
        print(report := what_ran())
        kernels = (kernel for entry in report.to_dict()["matmuls"] for kernel in entry["kernels"])
        found = dict.fromkeys(kernel["intrinsic"] for kernel in kernels if kernel["intrinsic"])
        print(f"Matrix instructions in the assembly: {', '.join(found) or 'none'}", *lines, sep="\n")
        return report
