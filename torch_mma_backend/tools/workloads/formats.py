"""The layouts in which 4-bit checkpoints ship, each with the plain PyTorch that unpacks it to an [N, K] weight.

The compiler knows none of them. `explain`, `bench` and `gpu-check` use them to stand for a checkpoint.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ...runtime.reference import E2M1_VALUES


@dataclass(frozen=True)
class Layer:
    """Makes a layer's random tensors, whose weights are near `k ** -0.5`. The device may be "meta"."""

    n: int
    k: int
    group: int
    dtype: torch.dtype
    device: str | torch.device

    def integers(self, dtype: torch.dtype, *shape: int) -> Tensor:
        limits = torch.iinfo(dtype)
        return torch.randint(limits.min, limits.max + 1, shape, dtype=dtype, device=self.device)

    def scales(self, *shape: int) -> Tensor:
        return (torch.rand(shape, device=self.device) + 0.5) * self.k**-0.5 / 4


@dataclass(frozen=True)
class Format:
    unpack: Callable[..., Tensor]
    tensors: Callable[[Layer], tuple[Tensor, ...]]
    group: int  # the usual number of weights that share a scale

    def random(self, n: int, k: int, dtype: torch.dtype, device: str | torch.device) -> tuple[Tensor, ...]:
        return self.tensors(Layer(n, k, self.group, dtype, device))

    def linear(self, x: Tensor, *tensors: Tensor) -> Tensor:
        return F.linear(x, self.unpack(*tensors).reshape(-1, x.shape[-1]).to(x.dtype))


def _fields(words: Tensor, order: Callable[[Tensor], Tensor] = lambda j: j) -> Tensor:
    """The eight codes of each int32, along the last dimension."""
    shifts = order(torch.arange(8, dtype=torch.int32, device=words.device)) * 4
    return (words[..., None] >> shifts & 15).flatten(-2)


def _nibbles(packed: Tensor) -> Tensor:
    return torch.stack((packed & 15, packed >> 4), -1).flatten(-2)


def _gptq(packed: Tensor, zeros: Tensor, scales: Tensor) -> Tensor:
    codes = _fields(packed.T).unflatten(1, (len(scales), -1))
    return (codes - (_fields(zeros) + 1).T[..., None]) * scales.T[..., None]


def _gptq_tensors(layer: Layer) -> tuple[Tensor, ...]:
    n, k, groups = layer.n, layer.k, layer.k // layer.group
    packed, zeros = layer.integers(torch.int32, k // 8, n), layer.integers(torch.int32, groups, n // 8)
    return packed, zeros, layer.scales(groups, n).to(layer.dtype)


def _act_order(packed: Tensor, zeros: Tensor, scales: Tensor, g_idx: Tensor) -> Tensor:
    return (_fields(packed.T) - (_fields(zeros) + 1)[g_idx].T) * scales[g_idx].T


def _act_order_tensors(layer: Layer) -> tuple[Tensor, ...]:
    return *_gptq_tensors(layer), torch.randperm(layer.k, dtype=torch.int32, device=layer.device) // layer.group


def _awq(packed: Tensor, zeros: Tensor, scales: Tensor) -> Tensor:
    codes, zeros = (_fields(each, lambda j: j // 2 + j % 2 * 4) for each in (packed, zeros))  # 0 4 1 5 2 6 3 7
    return ((codes.unflatten(0, (len(scales), -1)) - zeros[:, None]) * scales[:, None]).flatten(0, 1).T


def _awq_tensors(layer: Layer) -> tuple[Tensor, ...]:
    return layer.integers(torch.int32, layer.k, layer.n // 8), *_gptq_tensors(layer)[1:]


def _compressed_tensors(packed: Tensor, scales: Tensor) -> Tensor:
    return (_fields(packed) - 8).unflatten(1, (scales.shape[1], -1)) * scales[..., None]


def _compressed_tensors_tensors(layer: Layer) -> tuple[Tensor, ...]:
    scales = layer.scales(layer.n, layer.k // layer.group).to(layer.dtype)
    return layer.integers(torch.int32, layer.n, layer.k // 8), scales


def _nf4(packed: Tensor, absmax: Tensor, table: Tensor) -> Tensor:
    codes = torch.stack((packed >> 4, packed & 15), -1)
    return table[codes.long()].view(len(absmax), -1) * absmax[:, None]


def _nf4_tensors(layer: Layer) -> tuple[Tensor, ...]:
    """The table has the normal distribution's quantiles, which NF4's is close to."""
    weights, quantiles = layer.n * layer.k, torch.linspace(0.03, 0.97, 16, device="cpu")
    table = torch.special.ndtri(quantiles).to(layer.device, layer.dtype)
    return layer.integers(torch.uint8, weights // 2), layer.scales(weights // layer.group) * 4, table


def _e2m1(layer: Layer) -> Tensor:
    return torch.tensor(E2M1_VALUES, dtype=layer.dtype, device=layer.device)


def _nvfp4(packed: Tensor, scales: Tensor, outer: Tensor, table: Tensor) -> Tensor:
    return table[_nibbles(packed).long()].view(*scales.shape, -1) * (scales.to(outer.dtype) * outer)[..., None]


def _nvfp4_tensors(layer: Layer) -> tuple[Tensor, ...]:
    scales = (layer.scales(layer.n, layer.k // layer.group) * layer.k**0.5).to(torch.float8_e4m3fn)
    return layer.integers(torch.uint8, layer.n, layer.k // 2), scales, layer.scales(1) * 4, _e2m1(layer)


def _mxfp4(blocks: Tensor, exponents: Tensor, table: Tensor) -> Tensor:
    return torch.ldexp(table[_nibbles(blocks).long()], exponents.int()[..., None] - 127)


def _mxfp4_tensors(layer: Layer) -> tuple[Tensor, ...]:
    blocks = layer.n, layer.k // layer.group
    exponents = (layer.scales(*blocks).log2() + 127.5).to(torch.uint8)
    return layer.integers(torch.uint8, *blocks, layer.group // 2), exponents, _e2m1(layer)


FORMATS = {
    "gptq": Format(_gptq, _gptq_tensors, 128),
    "gptq-act-order": Format(_act_order, _act_order_tensors, 128),
    "awq": Format(_awq, _awq_tensors, 128),
    "compressed-tensors": Format(_compressed_tensors, _compressed_tensors_tensors, 128),
    "nf4": Format(_nf4, _nf4_tensors, 64),
    "nvfp4": Format(_nvfp4, _nvfp4_tensors, 16),
    "mxfp4": Format(_mxfp4, _mxfp4_tensors, 32),
}
