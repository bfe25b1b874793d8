"""What a case is made of."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ...ir.dtype import DType
from ...targets import Target

Candidate = str | int  # a value of `mma.candidate`
Sizes = tuple[int, int, int]  # M, N and K

PLANNED = 0  # the first rank. With "auto", only the kernel that wins the timing would be held to float64.
LAST = 999  # the last rank, which is a refinement of the planned schedule, such as PDL


class NotOnTarget(Exception):
    """The target has no instruction for a case, which is then skipped."""


@dataclass(frozen=True)
class Draw:
    """Makes a case's random tensors. The device may be "meta"."""

    target: Target
    device: str
    dtype: torch.dtype

    def normal(self, *shape: int, scale: float = 1.0, dtype: torch.dtype | None = None) -> Tensor:
        return (torch.randn(shape, device=self.device) * scale).to(dtype or self.dtype)

    def scales(self, *shape: int, near: float = 1.0, dtype: torch.dtype | None = None) -> Tensor:
        return ((torch.rand(shape, device=self.device) + 0.5) * near).to(dtype or self.dtype)

    def integers(self, low: int, high: int, *shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
        """`high` is included."""
        return torch.randint(low, high + 1, shape, dtype=dtype, device=self.device)

    def fp8(self, *shape: int) -> Tensor:
        """In the kind of E4M3 that the target multiplies."""
        for kind in DType.E4M3, DType.E4M3FNUZ:
            if self.target.arch.reachable(kind, kind):
                return self.normal(*shape, dtype=kind.torch)
        raise NotOnTarget(f"{self.target.name} has no fp8 instruction")


@dataclass(frozen=True)
class Call:
    """`function(*tensors)` is compiled. The oracle is `exact`, or else `function`, with every float in float64."""

    function: Callable[..., Any]
    tensors: tuple[Tensor, ...]
    exact: Callable[..., Any] | None = None


Recipe = Callable[[Draw, int, int, int], Call]


@dataclass(frozen=True)
class Case:
    """One row of the table."""

    name: str
    recipe: Recipe
    sizes: Sizes
    reaches: str = ""  # what the plan for an H100 must use, of: wgmma, tma, split-k, swap, gemv, chained
    candidates: tuple[Candidate, ...] = (PLANNED, "vendor", 1, "auto")
    dtype: torch.dtype = torch.bfloat16
    options: Mapping[str, Any] = field(default_factory=dict)  # of torch.compile; coverage is "all" unless given
    more_rows: tuple[int, ...] = ()  # later calls, which make M dynamic
    backward: bool = False
    tf32: bool = False
    precision: float | None = None  # the relative error allowed, where the tensors' types don't tell

    def calls(self, target: Target, device: str, reduced: bool = False) -> list[Call]:
        draw, (m, n, k) = Draw(target, device, self.dtype), self.sizes
        sizes = [(rows, n, k) for rows in (m, *self.more_rows)]
        return [self.recipe(draw, *(_reduced(each) if reduced else each)) for each in sizes]


def _reduced(sizes: Sizes) -> Sizes:
    """Small enough for the interpreter, and as ragged as before."""
    m, n, k = sizes
    return min(m, 32 + m % 16), min(n, 128 + n % 128), min(k, 256 + k % 128)


def dense(function: Callable[..., Any], shapes: str) -> Recipe:
    """Normal tensors, each with a word of `shapes`: "mk nk n" is a linear layer's input, weight and bias.

    A digit is a size of its own, as in "4mk". A tensor with both n and k is scaled so that products are near 1.
    """

    def recipe(draw: Draw, m: int, n: int, k: int) -> Call:
        sizes = {"m": m, "n": n, "k": k}
        tensors = (
            draw.normal(*(sizes.get(axis) or int(axis) for axis in word), scale=k**-0.5 if {*"nk"} <= {*word} else 1)
            for word in shapes.split()
        )
        return Call(function, tuple(tensors))

    return recipe
