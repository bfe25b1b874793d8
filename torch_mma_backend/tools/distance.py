"""How far a result is from a reference: the measures that the benchmark, `gpu-check`, `run` and `testing` share."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

GRADIENT = "gradient "  # starts the name of a result that is a gradient


def rms(values: Tensor) -> float:
    """Returns the root mean square, which is 0 for an empty tensor."""
    return float(values.double().square().mean().sqrt()) if values.numel() else 0.0


def relative_rms(got: Tensor, exact: Tensor) -> float:
    """Returns the root-mean-square error, as a share of the exact result's own root mean square."""
    return rms(got.double() - exact) / (rms(exact) or math.ulp(0))


def random_signs(outputs: Sequence[Tensor]) -> list[Tensor]:
    """Returns output gradients of 1 and -1, which are equal in every run and type. All ones would cancel in a norm."""
    generator = torch.Generator().manual_seed(0)
    return [(torch.randint(2, out.shape, generator=generator, device="cpu") * 2 - 1).to(out) for out in outputs]


@dataclass(frozen=True)
class Difference:
    """The largest absolute difference between two runs, the result that has it, and that result's largest value."""

    largest: float
    name: str
    size: float

    @staticmethod
    def between(got: Mapping[str, Tensor], want: Mapping[str, Tensor]) -> "Difference":
        """Finds the largest difference. A NaN or an infinity on one side alone is an infinite difference."""
        found = []
        for name in (name for name in want if name in got and want[name].numel()):
            ours, theirs = (run[name].to(torch.promote_types(run[name].dtype, torch.float32)) for run in (got, want))
            equal = (ours == theirs) | (ours.isnan() & theirs.isnan())
            error = (ours - theirs).abs().nan_to_num(math.inf, math.inf).masked_fill(equal, 0).max().item()
            size = theirs.abs().nan_to_num(0, 0).max().item()
            found.append(Difference(error, "a gradient" if name.startswith(GRADIENT) else name, size))
        return max(found, key=lambda difference: difference.largest, default=Difference(0, "output", 0))

    def __str__(self) -> str:
        return f"in {self.name}: {self.largest:.3g}, where values reach {self.size:.3g}"
