"""Layers of random tensors in the 4-bit formats of checkpoints, which `bench` and `gpu-check` run."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ...models.checkpoints import formats
from .program import Draw


@dataclass(frozen=True)
class RandomLayer:
    format: formats.Format

    def random(self, draw: Draw, n: int, k: int) -> tuple[Tensor, ...]:
        """Draws a layer's tensors, whose unpacked weights are near `k ** -0.5`."""
        drawn = (self._draw(draw, role, stored, k) for role, stored in self.format.stored(n, k).items())
        return *drawn, *(constant.to(draw.device) for constant in self.format.constants().values())

    def linear(self, x: Tensor, *tensors: Tensor) -> Tensor:
        roles = [*self.format.stored(1, 1), *(["table"] if isinstance(self.format, _WITH_E2M1) else [])]
        k = x.shape[-1]
        n = 2 * tensors[0].numel() * tensors[0].dtype.itemsize // k
        return F.linear(x, self.format.unpack(dict(zip(roles, tensors, strict=True)), n, k, x.dtype))

    def _draw(self, draw: Draw, role: str, stored: formats.Stored, k: int) -> Tensor:
        dtype = stored.usual_dtype(draw.dtype)
        if role == "g_idx":
            assert isinstance(self.format, formats.Gptq)
            return draw.permutation(k).int() // self.format.group
        if role == "table":  # the normal distribution's quantiles, which NF4's values are close to
            return torch.special.ndtri(torch.linspace(0.03, 0.97, 16, device="cpu")).to(draw.device) / 2
        if role == "exponents":
            return (draw.scales(*stored.shape, near=k**-0.5 / 4, dtype=torch.float32).log2() + 127.5).to(dtype)
        if not dtype.is_floating_point:
            return draw.codes(dtype, *stored.shape)
        near = {torch.float8_e4m3fn: 1 / 4}.get(dtype, k**0.5 if role == "global_scale" else k**-0.5 / 4)
        return draw.scales(*stored.shape, near=near, dtype=dtype)


_WITH_E2M1 = (formats.Nvfp4, formats.Mxfp4)
_FORMATS = (
    formats.Gptq(),
    formats.Gptq(act_order=True),
    formats.Awq(),
    formats.PackedIntegers(),
    formats.Bitsandbytes(),
    formats.Nvfp4(),
    formats.Mxfp4(),
)
FORMATS = {layout.label: RandomLayer(layout) for layout in _FORMATS}
