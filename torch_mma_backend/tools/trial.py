"""Runs a model through the backend, beside eager, and says how it went."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ..targets import Target, from_device, lookup
from .explain import explain

_DEFAULT = "gfx942"


@dataclass(frozen=True)
class Trial:
    target: Target
    on_gpu: bool

    @staticmethod
    def choose(name: str | None) -> "Trial":
        """On the GPU if it can run the named target's code, and otherwise in the interpreter."""
        own = from_device(torch.cuda.get_device_properties()) if torch.cuda.is_available() else None
        if own and (name is None or lookup(name).arch is own.arch):
            return Trial(own, on_gpu=True)
        return Trial(lookup(name or _DEFAULT), on_gpu=False)

    def __str__(self) -> str:
        if self.on_gpu:
            return f"It runs on the GPU: {self.target.chip} ({self.target.name})."
        return f"There is no {self.target.name} GPU here, so its kernels run in Triton's interpreter, on the CPU."

    def run(
        self, model: torch.nn.Module, inputs: Mapping[str, Any], dtype: torch.dtype, options: Mapping[str, Any]
    ) -> int:
        device = "cuda" if self.on_gpu else "cpu"
        model, inputs = model.to(device, dtype), {k: v.to(device, dtype) for k, v in inputs.items()}
        options = {"mma.target": self.target.name, "mma.coverage": "all", **options}
        with torch.no_grad():
            print(explain(model, options=options, **inputs))
            got = torch.compile(model, backend="mma", options=options)(**inputs)
            print("error against eager:", (got - model(**inputs)).abs().max().item())
        return 0
