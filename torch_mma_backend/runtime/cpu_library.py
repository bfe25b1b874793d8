"""What a generated file finds under the name `torch` when its tensors are on the CPU.

It is torch, but for the GEMMs that only a GPU has: those with a wider result, and those with scales.
"""

from functools import partialmethod
from typing import Any

import torch
from torch import Tensor

from ..ir.dtype import DType
from ..ir.sizes import cdiv
from .reference import E2M1_VALUES


class CpuLibrary:
    def __init__(self, swizzled_scales: bool) -> None:
        self._swizzled_scales = swizzled_scales

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)

    def _gemm(self, name: str, *tensors: Tensor, out_dtype: torch.dtype | None = None, **options: Any) -> Tensor:
        return getattr(torch, name)(*(each.to(out_dtype or each.dtype) for each in tensors), **options)

    mm = partialmethod(_gemm, "mm")
    bmm = partialmethod(_gemm, "bmm")
    addmm = partialmethod(_gemm, "addmm")
    baddbmm = partialmethod(_gemm, "baddbmm")

    def _scaled_mm(
        self, a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, *, out: Tensor, bias: Any = 0, **unused: object
    ) -> Tensor:
        a, b = _widened(a), _widened(b.T)
        scale_b = scale_b.T if scale_b.dim() == 2 else scale_b
        scale_a, scale_b = self._spread(scale_a, *a.shape), self._spread(scale_b, *b.shape)
        return out.copy_(((a * scale_a) @ (b * scale_b).T).float() + bias)

    def _scaled_grouped_mm(
        self, a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, offs: Tensor | None = None, **unused: object
    ) -> Tensor:
        a, b = a.double() * scale_a[..., None], b.double() * scale_b[:, None]
        if offs is None:
            return (a @ b).bfloat16()
        *groups, rest = a.tensor_split(offs.tolist())
        unwritten = rest.new_full((len(rest), b.shape[-1]), torch.nan)
        return torch.cat([*(rows @ weight for rows, weight in zip(groups, b, strict=True)), unwritten]).bfloat16()

    def _spread(self, scales: Tensor, lines: int, k: int) -> Tensor:
        """A scale for each element of an operand."""
        if scales.dtype == torch.float32:
            scales = torch.atleast_2d(scales)
            height = 1 if len(scales) == lines else lines if len(scales) == 1 else 128
            depth = k if scales.shape[1] == 1 else 128
            return scales.repeat_interleave(height, 0).repeat_interleave(depth, 1)[:lines, :k]
        block = 16 if scales.dtype == torch.float8_e4m3fn else 32
        scales, width = scales.float(), cdiv(k, 4 * block) * 4
        if self._swizzled_scales:
            scales = scales.view(-1, width // 4, 32, 4, 4).permute(0, 3, 2, 1, 4)
        return scales.reshape(-1, width).repeat_interleave(block, 1)[:lines, :k]


def _widened(operand: Tensor) -> Tensor:
    if operand.dtype != DType.E2M1.torch:
        return operand.double()
    codes = operand.view(torch.uint8).long()
    return torch.tensor(E2M1_VALUES, dtype=torch.float64)[torch.stack((codes & 15, codes >> 4), -1).flatten(1)]
