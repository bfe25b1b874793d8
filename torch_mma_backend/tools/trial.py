"""Runs a model through the backend, beside eager, and says how it went."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from statistics import median
from typing import Any

import torch

from ..compat.dispatch import map_tensors, named_tensors
from ..runtime.autotune import device_clock
from ..targets import Target, from_device, lookup
from .report import Report, what_ran
from .timing import Call, graph_clock


@dataclass(frozen=True)
class Trial:
    target: Target
    on_gpu: bool
    capturable: bool

    @staticmethod
    def choose(name: str | None, *, default: str = "gfx942", capturable: bool = False) -> "Trial":
        """On the GPU if it can run the named target's code, and otherwise in the interpreter."""
        own = from_device(torch.cuda.get_device_properties()) if torch.cuda.is_available() else None
        if own and (name is None or lookup(name).arch is own.arch):
            return Trial(own, True, capturable)
        return Trial(lookup(name or default), False, capturable)

    def __str__(self) -> str:
        if self.on_gpu:
            return f"It runs on the GPU: {self.target.chip} ({self.target.name})."
        return f"There is no {self.target.name} GPU here, so its kernels run in Triton's interpreter, on the CPU."

    def run(self, model: torch.nn.Module, inputs: Mapping[str, Any], options: Mapping[str, Any]) -> Report:
        """Print the report, the distance from eager, and on a GPU the times."""
        device = "cuda" if self.on_gpu else "cpu"
        model, inputs = model.to(device), map_tensors(lambda tensor: tensor.to(device), dict(inputs))
        # The interpreter is there to show our kernels, so it takes every matmul.
        everything = {} if self.on_gpu else {"mma.coverage": "all"}
        ours = torch.compile(model, backend="mma", options={"mma.target": self.target.name, **everything, **options})
        with torch.no_grad():
            (name, got), (_, want) = (
                next(iter(named_tensors(each(**inputs), "output").items())) for each in (ours, model)
            )
            print(report := what_ran())
            kernels = (kernel for entry in report.to_dict()["matmuls"] for kernel in entry["kernels"])
            found = dict.fromkeys(kernel["intrinsic"] for kernel in kernels if kernel["intrinsic"])
            print(f"Matrix instructions in the assembly: {', '.join(found) or 'none'}")
            error, size = (got.double() - want.double()).abs().max(), want.abs().max()
            print(f"Largest error against eager in {name}: {error:.3g}, where values reach {size:.3g}")
            if self.on_gpu:
                runners: dict[str, Any] = {"mma": ours, "eager": model, "Inductor": torch.compile(model)}
                for label, each in runners.items():
                    print(f"{label:>8}: {self._microseconds(partial(each, **inputs)):10.1f} us")
        return report

    def _microseconds(self, call: Call) -> float:
        """Not every model can be captured, so one that may not be is timed with its launches."""
        return median(graph_clock([call])) if self.capturable else device_clock(call)
