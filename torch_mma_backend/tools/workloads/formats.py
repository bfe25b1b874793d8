"""The layouts in which W4A16 checkpoints ship, each with the plain PyTorch that unpacks it to an [N, K] weight.

The compiler knows none of them. `explain`, `bench` and `gpu-check` use them to stand for a checkpoint.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ...runtime.reference import E2M1_VALUES
from .program import Draw

Tensors = tuple[Tensor, ...]


@dataclass(frozen=True)
class Format:
    unpack: Callable[..., Tensor]
    tensors: Callable[[Draw, int, int, int], Tensors]  # draws them for an N, a K and a group
    group: int  # the usual number of weights that share a scale

    def random(self, draw: Draw, n: int, k: int) -> Tensors:
        """Draws a layer's tensors, whose unpacked weights are near `k ** -0.5`."""
        return self.tensors(draw, n, k, self.group)

    def linear(self, x: Tensor, *tensors: Tensor) -> Tensor:
        return F.linear(x, self.unpack(*tensors).reshape(-1, x.shape[-1]).to(x.dtype))


def nibbles(packed: Tensor, high_first: bool = False) -> Tensor:
    """Returns the two codes of each byte, along a new last dimension."""
    return torch.stack((packed >> 4, packed & 15) if high_first else (packed & 15, packed >> 4), -1)


def e2m1_table(draw: Draw) -> Tensor:
    return torch.tensor(E2M1_VALUES, dtype=draw.dtype, device=draw.device)


def _fields(words: Tensor, order: Callable[[Tensor], Tensor] = lambda j: j) -> Tensor:
    """Returns the eight codes of each int32, along the last dimension."""
    shifts = order(torch.arange(8, dtype=torch.int32, device=words.device)) * 4
    return (words[..., None] >> shifts & 15).flatten(-2)


def _gptq(packed: Tensor, zeros: Tensor, scales: Tensor) -> Tensor:
    codes = _fields(packed.T).unflatten(1, (len(scales), -1))
    return (codes - (_fields(zeros) + 1).T[..., None]) * scales.T[..., None]


def _draw_gptq(draw: Draw, n: int, k: int, group: int) -> Tensors:
    packed = draw.codes(torch.int32, k // 8, n)
    return packed, draw.codes(torch.int32, k // group, n // 8), draw.scales(k // group, n, near=k**-0.5 / 4)


def _act_order(packed: Tensor, zeros: Tensor, scales: Tensor, g_idx: Tensor) -> Tensor:
    return (_fields(packed.T) - (_fields(zeros) + 1)[g_idx].T) * scales[g_idx].T


def _draw_act_order(draw: Draw, n: int, k: int, group: int) -> Tensors:
    return *_draw_gptq(draw, n, k, group), draw.permutation(k).int() // group


def _awq(packed: Tensor, zeros: Tensor, scales: Tensor) -> Tensor:
    codes, zeros = (_fields(words, lambda j: j // 2 + j % 2 * 4) for words in (packed, zeros))  # 0 4 1 5 2 6 3 7
    return ((codes.unflatten(0, (len(scales), -1)) - zeros[:, None]) * scales[:, None]).flatten(0, 1).T


def _draw_awq(draw: Draw, n: int, k: int, group: int) -> Tensors:
    return draw.codes(torch.int32, k, n // 8), *_draw_gptq(draw, n, k, group)[1:]


def _compressed(packed: Tensor, scales: Tensor) -> Tensor:
    return (_fields(packed) - 8).unflatten(1, (scales.shape[1], -1)) * scales[..., None]


def _draw_compressed(draw: Draw, n: int, k: int, group: int) -> Tensors:
    return draw.codes(torch.int32, n, k // 8), draw.scales(n, k // group, near=k**-0.5 / 4)


def _nf4(packed: Tensor, absmax: Tensor, table: Tensor) -> Tensor:
    return table[nibbles(packed, high_first=True).long()].view(len(absmax), -1) * absmax[:, None]


def _draw_nf4(draw: Draw, n: int, k: int, group: int) -> Tensors:
    """The table has the normal distribution's quantiles, which NF4's is close to."""
    table = torch.special.ndtri(torch.linspace(0.03, 0.97, 16, device="cpu")).to(draw.device, draw.dtype)
    return draw.codes(torch.uint8, n * k // 2), draw.scales(n * k // group, near=k**-0.5, dtype=torch.float32), table


def _nvfp4(packed: Tensor, scales: Tensor, outer: Tensor, table: Tensor) -> Tensor:
    factors = scales.to(outer.dtype) * outer
    return table[nibbles(packed).flatten(-2).long()].view(*scales.shape, -1) * factors[..., None]


def _draw_nvfp4(draw: Draw, n: int, k: int, group: int) -> Tensors:
    scales = draw.scales(n, k // group, near=1 / 4, dtype=torch.float8_e4m3fn)
    packed = draw.codes(torch.uint8, n, k // 2)
    return packed, scales, draw.scales(1, near=k**-0.5, dtype=torch.float32), e2m1_table(draw)


def _mxfp4(blocks: Tensor, exponents: Tensor, table: Tensor) -> Tensor:
    return torch.ldexp(table[nibbles(blocks).flatten(-2).long()], exponents.int()[..., None] - 127)


def _draw_mxfp4(draw: Draw, n: int, k: int, group: int) -> Tensors:
    exponents = (draw.scales(n, k // group, near=k**-0.5 / 4, dtype=torch.float32).log2() + 127.5).to(torch.uint8)
    return draw.codes(torch.uint8, n, k // group, group // 2), exponents, e2m1_table(draw)


FORMATS = {
    "gptq": Format(_gptq, _draw_gptq, 128),
    "gptq-act-order": Format(_act_order, _draw_act_order, 128),
    "awq": Format(_awq, _draw_awq, 128),
    "compressed-tensors": Format(_compressed, _draw_compressed, 128),
    "nf4": Format(_nf4, _draw_nf4, 64),
    "nvfp4": Format(_nvfp4, _draw_nvfp4, 16),
    "mxfp4": Format(_mxfp4, _draw_mxfp4, 32),
}
