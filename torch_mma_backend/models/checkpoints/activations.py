"""Rounds a layer's input to the values that a W8A8 or W4A4 scheme can hold, as compressed-tensors does."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from .formats import FLOATS, Stored

_E4M3 = torch.float8_e4m3fn
_E4M3_MAX = 448.0
_E2M1_MAX = 6.0
_E4M3_EPSILON = 0.125


@dataclass(frozen=True)
class Activations:
    """`scaling` says where the scales come from.

    static   the checkpoint has one for the tensor
    dynamic  they are taken from the input's range
    nvfp4    they are dynamic e4m3s, under the checkpoint's one scale for the tensor
    mx       they are dynamic powers of two
    """

    is_float: bool
    bits: int
    symmetric: bool
    scaling: Literal["static", "dynamic", "nvfp4", "mx"]
    group: int | None  # of features that share a dynamic scale: WHOLE for a token, and None for the whole tensor

    def stored(self) -> dict[str, Stored]:
        found = {}
        if self.scaling == "nvfp4":
            found["input_global_scale"] = Stored("input_global_scale", (1,), (torch.float32, *FLOATS[:2]))
        if self.scaling == "static":
            found["input_scale"] = Stored("input_scale", (1,), FLOATS)
        if self.scaling == "static" and not self.symmetric:
            found["input_zero"] = Stored("input_zero_point", (1,), (torch.int8,))
        return found

    def rounded(self, x: Tensor, tensors: dict[str, Tensor]) -> Tensor:
        """Returns `x` quantised and widened again. Its gradient passes straight through."""
        if not x.numel():
            return x
        values = x.detach()
        if self.group and self.group > 0:
            values = values.unflatten(-1, (-1, self.group))
        scale, zero = self._scale_and_zero(values, tensors)
        scaled = values / scale if zero is None else values / scale + zero
        codes = self._nearest(scaled.clamp(*self._range))
        result = ((codes if zero is None else codes - zero) * scale).reshape(x.shape).to(x.dtype)
        return result + (x - x.detach()) if x.requires_grad else result

    @property
    def _range(self) -> tuple[float, float]:
        if self.is_float:
            most = _E4M3_MAX if self.bits == 8 else _E2M1_MAX
            return -most, most
        return -(2 ** (self.bits - 1)), 2 ** (self.bits - 1) - 1

    def _scale_and_zero(self, values: Tensor, tensors: dict[str, Tensor]) -> tuple[Tensor, Tensor | None]:
        if self.scaling == "static":
            zero = None if self.symmetric else tensors["input_zero"].to(values.dtype)
            return tensors["input_scale"].to(values.dtype), zero
        least, most = self._range
        dims = (-1,) if self.group else tuple(range(values.dim()))
        if not self.symmetric:
            low = values.amin(dims, keepdim=True).clamp(max=0)
            high = values.amax(dims, keepdim=True).clamp(min=0)
            scale = _above_zero((high - low) / (most - least), torch.finfo(values.dtype).eps)
            return scale, (least - low / scale).clamp(least, most).round()
        largest = values.abs().amax(dims, keepdim=True)
        if self.scaling == "mx":
            # The exponent is rounded up from a mantissa of 1.75, and leaves room for the largest code's own.
            biased = (largest.float().view(torch.int32) + (1 << 21) >> 23) - math.floor(math.log2(most))
            return _above_zero(torch.exp2(biased.clamp(min=0) - 127.0).to(values.dtype), 1.0), None
        scale = largest / ((most - least) / 2)
        if self.scaling == "nvfp4":
            outer = tensors["input_global_scale"].float()
            return _above_zero((outer * scale).clamp(max=_E4M3_MAX).to(_E4M3).float(), _E4M3_EPSILON) / outer, None
        return _above_zero(scale, torch.finfo(values.dtype).eps), None

    def _nearest(self, values: Tensor) -> Tensor:
        if not self.is_float:
            return values.round()
        if self.bits == 8:
            return values.to(_E4M3).to(values.dtype)
        step = torch.where(values.abs() < 2, 0.5, torch.where(values.abs() < 4, 1.0, 2.0)).to(values.dtype)
        return (values / step).round() * step


def _above_zero(scale: Tensor, otherwise: float) -> Tensor:
    return torch.where(scale == 0, otherwise, scale)
