"""What a generated file finds under the name `torch` when its tensors are on the CPU.

It is torch, but for the GEMMs that only a GPU has: those with a wider result, and those with scales.
"""

from dataclasses import dataclass
from functools import partialmethod
from typing import Any

import torch
from torch import Tensor

from ..ir import DType
from ..ir.sizes import cdiv
from .reference import E2M1_VALUES


@dataclass(frozen=True)
class CpuLibrary:
    swizzled_scales: bool

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)

    def _gemm(self, name: str, *tensors: Tensor, out_dtype: torch.dtype | None = None, **options: Any) -> Tensor:
        return getattr(torch, name)(*(tensor.to(out_dtype or tensor.dtype) for tensor in tensors), **options)

    mm = partialmethod(_gemm, "mm")
    bmm = partialmethod(_gemm, "bmm")
    addmm = partialmethod(_gemm, "addmm")
    baddbmm = partialmethod(_gemm, "baddbmm")

    def _scaled_mm(
        self, a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, *, out: Tensor, bias: Any = 0, **unused: object
    ) -> Tensor:
        a = self._scaled(_widened(a), scale_a)
        b = self._scaled(_widened(b.T), scale_b.T if scale_b.dim() == 2 else scale_b)
        return out.copy_((a @ b.T).float() + bias)

    def _scaled_grouped_mm(
        self, a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, offs: Tensor | None = None, **unused: object
    ) -> Tensor:
        a = a.double() * scale_a[..., None]
        b = b.double() * scale_b[:, None]
        if offs is None:
            return (a @ b).bfloat16()
        *groups, rest = a.tensor_split(offs.tolist())
        unwritten = rest.new_full((len(rest), b.shape[-1]), torch.nan)
        return torch.cat([*(rows @ weight for rows, weight in zip(groups, b, strict=True)), unwritten]).bfloat16()

    def _scaled(self, operand: Tensor, scales: Tensor) -> Tensor:
        """Multiplies each element of an operand by the scale of its row, or of its block."""
        lines, k = operand.shape
        if scales.dtype == torch.float32:
            scales = torch.atleast_2d(scales)
            height = 1 if len(scales) == lines else lines if len(scales) == 1 else 128
            depth = k if scales.shape[1] == 1 else 128
            return operand * scales.repeat_interleave(height, 0).repeat_interleave(depth, 1)[:lines, :k]
        block = 16 if scales.dtype == torch.float8_e4m3fn else 32
        width = cdiv(k, 4 * block) * 4
        scales = scales.float()
        if self.swizzled_scales:
            scales = scales.view(-1, width // 4, 32, 4, 4).permute(0, 3, 2, 1, 4)
        return operand * scales.reshape(-1, width).repeat_interleave(block, 1)[:lines, :k]


def _widened(operand: Tensor) -> Tensor:
    if operand.dtype != DType.E2M1.torch:
        return operand.double()
    codes = operand.view(torch.uint8).long()
    return torch.tensor(E2M1_VALUES, dtype=torch.float64)[torch.stack((codes & 15, codes >> 4), -1).flatten(1)]
