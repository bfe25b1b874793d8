"""Cases from a decoder layer: norms, rotary embeddings, caches, quantised activations and experts' stores."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from .program import Call, Draw, dense
from .quantised import group_by_group, group_ends

_HEAD = 128

Product = Callable[..., Tensor]


def _rms(x: Tensor) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], eps=1e-6)


def _between_products(a: Tensor, wo: Tensor, x: Tensor, gain: Tensor, w: Tensor) -> tuple[Tensor, Tensor]:
    h = x + F.linear(a, wo)
    return h, (_rms(h) * gain) @ w


rms_norm = dense(lambda x, gain, w: F.linear(_rms(x) * gain, w), "mk k nk")
layer_norm = dense(lambda x, gain, shift, w: F.linear(F.layer_norm(x, x.shape[-1:], gain, shift), w), "mk k k nk")
norm_between_products = dense(_between_products, "mk nk mn n nk")


def rotary_into_a_cache(draw: Draw, m: int, n: int, k: int) -> Call:
    """Each head is normalised, rotated by halves, and written at its token's position."""

    def function(x: Tensor, w: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, cache: Tensor) -> Tensor:
        keys = _rms(F.linear(x, w).unflatten(1, (-1, _HEAD)))
        first, second = keys.chunk(2, -1)
        cache[:, positions] = (keys * cos + torch.cat((-second, first), -1) * sin).transpose(0, 1)
        return cache

    angles, positions = draw.normal(m, 1, _HEAD), torch.randperm(2 * m, device=draw.device)[:m]
    x, w, cache = draw.normal(m, k), draw.normal(n, k, scale=k**-0.5), draw.normal(n // _HEAD, 2 * m, _HEAD)
    return Call(function, (x, w, angles.cos(), angles.sin(), positions, cache))


def quantised_rows(draw: Draw, m: int, n: int, k: int) -> Call:
    """Each row's greatest value is 127 times its scale, so float64 rounds to the same codes."""

    def with_product(product: Product) -> Product:
        def function(x: Tensor, w: Tensor) -> Tensor:
            scale = x.abs().amax(-1, keepdim=True) / 127
            return product((x / scale).round().to(torch.int8), w.T) * scale

        return function

    x = draw.integers(-126, 126, m, k).index_fill(1, torch.tensor([3], device=draw.device), 127).float() / 64
    tensors = x, draw.integers(-128, 127, n, k, dtype=torch.int8)
    return Call(with_product(torch.ops.aten._int_mm), tensors, with_product(lambda a, b: a.double() @ b.double()))


def experts_unsorted(draw: Draw, m: int, n: int, k: int) -> Call:
    """Results go back to their tokens' order, times the router's weight."""

    def with_product(product: Product) -> Product:
        def function(x: Tensor, weights: Tensor, ends: Tensor, keys: Tensor, routed: Tensor) -> Tensor:
            order = keys.argsort()
            return (product(x, weights.mT, ends) * routed[order])[order.argsort()]

        return function

    ends, keys = group_ends(draw, m), torch.randperm(m, device=draw.device)
    tensors = draw.normal(m, k), draw.normal(len(ends), n, k, scale=k**-0.5), ends, keys, draw.scales(m, 1)
    return Call(with_product(torch.ops.aten._grouped_mm), tensors, with_product(group_by_group))
