"""A program with its inputs and its float64 reference, and the one way in which inputs are drawn."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from ...compat.dispatch import GroupsInFloat64, named_tensors
from ...ir import DType
from ...targets import TARGETS, Target
from ..distance import random_signs

Function = Callable[..., Any]


class NotOnTarget(Exception):
    """The target has no instruction for a program's format."""


@dataclass(frozen=True)
class Draw:
    """Makes random tensors. The device may be "meta"."""

    device: str | torch.device
    dtype: torch.dtype = torch.bfloat16
    target: Target = TARGETS["sm_90"]  # decides the fp8 type, and the layout of MX scales

    def normal(self, *shape: int, scale: float = 1.0, dtype: torch.dtype | None = None) -> Tensor:
        return torch.randn(shape, device=self.device).mul_(scale).to(dtype or self.dtype)

    def weight(self, *shape: int) -> Tensor:
        """Draws a weight whose last dimension is K, scaled so that its products are near 1."""
        return self.normal(*shape, scale=shape[-1] ** -0.5)

    def layers(self, *widths: int) -> list[Tensor]:
        """Draws the weight and the bias of each linear layer of an MLP."""
        return [tensor for k, n in pairwise(widths) for tensor in (self.weight(n, k), self.normal(n, scale=0.5))]

    def scales(self, *shape: int, near: float = 1.0, dtype: torch.dtype | None = None) -> Tensor:
        return ((torch.rand(shape, device=self.device) + 0.5) * near).to(dtype or self.dtype)

    def integers(self, low: int, high: int, *shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
        """Draws integers from `low` to `high`, both included."""
        return torch.randint(low, high + 1, shape, dtype=dtype, device=self.device)

    def codes(self, dtype: torch.dtype, *shape: int) -> Tensor:
        """Draws quantised values: all that an integer type holds, or normal ones in an fp8 type."""
        if dtype.is_floating_point:
            return self.normal(*shape, dtype=dtype)
        return self.integers(torch.iinfo(dtype).min, torch.iinfo(dtype).max, *shape, dtype=dtype)

    def permutation(self, count: int) -> Tensor:
        return torch.randperm(count, device=self.device)

    def fp8(self, *shape: int) -> Tensor:
        """Draws values in the kind of E4M3 that the target multiplies."""
        for kind in DType.E4M3, DType.E4M3FNUZ:
            if self.target.arch.reachable(kind, kind):
                return self.codes(kind.torch, *shape)
        raise NotOnTarget(f"{self.target.name} has no fp8 instruction")


@dataclass(frozen=True)
class Program:
    """One call to compile: `function(*tensors)`."""

    function: Function
    tensors: tuple[Tensor, ...]
    exact: Function | None = None  # computes the same in float64, where `function` can't take that type
    updated: int = 0  # how many of the first tensors it writes in place
    backward: bool = False

    def step(self, function: Function) -> Callable[..., list[Tensor]]:
        """Wraps `function` to list its outputs and then, with a backward pass, the gradient of each float input."""

        def forward(*tensors: Tensor) -> list[Tensor]:
            return list(named_tensors(function(*tensors), "").values())

        @torch.enable_grad()
        def with_gradients(*tensors: Tensor) -> list[Tensor]:
            inputs = [tensor.detach().requires_grad_(tensor.is_floating_point()) for tensor in tensors]
            outputs = forward(*inputs)
            seeds = random_signs(outputs) if outputs[0].dim() else None  # a loss needs none, so it can be captured
            leaves = [tensor for tensor in inputs if tensor.requires_grad]
            gradients = torch.autograd.grad(outputs, leaves, seeds, materialize_grads=True)
            return [tensor.detach() for tensor in (*outputs, *gradients)]

        return with_gradients if self.backward else forward

    def reference(self) -> list[Tensor]:
        """Returns what a step should give, computed in float64."""
        return (self.step(self.exact) if self.exact else in_float64(self.step(self.function)))(*self.tensors)

    def spare(self) -> "Program":
        """Returns a copy whose calls leave this program's tensors as they are."""
        written = (tensor.clone() for tensor in self.tensors[: self.updated])
        return replace(self, tensors=(*written, *self.tensors[self.updated :]))


Recipe = Callable[[Draw, int, int, int], Program]  # makes a program for an M, an N and a K


def in_float64(function: Function) -> Function:
    """Wraps `function` to widen its floats first, but for pairs of fp4 values, which can't be cast."""

    def widened(*tensors: Tensor) -> Any:
        with GroupsInFloat64():
            return function(
                *(x.double() if x.is_floating_point() and x.dtype != torch.float4_e2m1fn_x2 else x for x in tensors)
            )

    return widened


def dense(function: Function, shapes: str, updated: int = 0) -> Recipe:
    """Draws a normal tensor for each word of `shapes`: "mk nk n" is a linear layer's input, weight and bias.

    A digit is a size of its own, as in "4mk". A tensor with both n and k is scaled so that products are near 1.
    """

    def recipe(draw: Draw, m: int, n: int, k: int) -> Program:
        sizes = {"m": m, "n": n, "k": k}
        tensors = (
            draw.normal(*(sizes.get(axis) or int(axis) for axis in word), scale=k**-0.5 if {*"nk"} <= {*word} else 1)
            for word in shapes.split()
        )
        return Program(function, tuple(tensors), updated=updated)

    return recipe
