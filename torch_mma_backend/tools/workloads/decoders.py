"""Whole decoders with random weights, built from the sizes of published models."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor

from .matmuls import Maker, Problem, normal, rope

_BF16 = torch.bfloat16
_PER_LAYER = 11


@dataclass(frozen=True)
class Config:
    width: int
    hidden: int
    heads: int
    kv_heads: int
    layers: int
    vocabulary: int


_LLAMA_8B = Config(4096, 14336, 32, 8, 32, 128256)
_LLAMA_1B = Config(2048, 8192, 32, 8, 16, 128256)
_SMOLLM2 = Config(576, 1536, 9, 3, 30, 49152)


@cache
def models() -> tuple[Problem, ...]:
    return (
        decoder("llama3-8b.model.decode.b1", _LLAMA_8B, 1, 1, 512),
        decoder("llama3-8b.model.decode.b16", _LLAMA_8B, 16, 1, 512),
        decoder("llama3-8b.model.prefill.t2048", _LLAMA_8B, 1, 2048, 2048),
        decoder("llama3.2-1b.model.decode.b1", _LLAMA_1B, 1, 1, 512),
        loss_step("llama3.2-1b.loss.train.t4096", _LLAMA_1B, 4096),
        decoder("smollm2-135m.model.decode.b1", _SMOLLM2, 1, 1, 512),
        decoder("smollm2-135m.model.prefill.t512", _SMOLLM2, 1, 512, 512),
    )


def decoder(name: str, config: Config, batch: int, tokens: int, context: int) -> Problem:
    """The last `tokens` of `context`, through every layer and the output head, with a static cache."""
    width, hidden, head = config.width, config.hidden, config.width // config.heads
    narrow = config.kv_heads * head
    shapes = [(width, width), (narrow, width), (narrow, width), (width, width), (hidden, width), (hidden, width)]
    shapes += [(width, hidden)]
    gain, past = partial(_ones, width), normal(_BF16, batch, config.kv_heads, context, head)
    layer: list[Maker] = [*(normal(_BF16, n, k, scale=k**-0.5) for n, k in shapes), gain, gain, past, past]
    makers = [normal(_BF16, batch, tokens, width), *[normal(_BF16, tokens, head, scale=0.7)] * 2]
    makers += [normal(_BF16, config.vocabulary, width, scale=width**-0.5), *layer * config.layers]
    weights = config.layers * sum(n * k for n, k in shapes) + config.vocabulary * width
    return Problem(
        name, "decode" if tokens == 1 else "prefill", 2 * batch * tokens * weights, _BF16,
        partial(_forward, lambda tensor: tensor), tuple(makers), 2 * weights, 2 * weights,
        exact=partial(_forward, Tensor.double),
    )  # fmt: skip


def loss_step(name: str, config: Config, tokens: int) -> Problem:
    """The output head and cross-entropy, forward and backward."""

    def loss(x: Tensor, head: Tensor, labels: Tensor) -> Tensor:
        logits = F.linear(x, head)
        return F.cross_entropy(logits.to(torch.promote_types(x.dtype, torch.float32)), labels)

    def labels(device: torch.device | str) -> Tensor:
        return torch.randint(config.vocabulary, (tokens,), device=device)

    x, head = normal(_BF16, tokens, config.width), normal(_BF16, config.vocabulary, config.width, scale=0.02)
    weights = config.vocabulary * config.width
    return Problem(
        name, "train", 6 * tokens * weights, _BF16, loss, (x, head, labels), 2 * weights, 4 * weights, trained=2
    )


def _ones(size: int, device: torch.device | str) -> Tensor:
    return torch.ones(size, dtype=_BF16, device=device)


def _forward(read: Callable[[Tensor], Tensor], *tensors: Tensor) -> Tensor:
    """`read` lets the float64 run widen one layer at a time."""
    x, cos, sin, output_head = map(read, tensors[:4])
    for first in range(4, len(tensors), _PER_LAYER):
        wq, wk, wv, wo, gate, up, down, gain, other_gain, keys, values = map(read, tensors[first : first + _PER_LAYER])
        h, tokens = F.rms_norm(x, gain.shape, gain, 1e-5), x.shape[1]
        q, k, v = (F.linear(h, w).unflatten(-1, (-1, cos.shape[-1])).transpose(1, 2) for w in (wq, wk, wv))
        keys[:, :, -tokens:], values[:, :, -tokens:] = rope(k, cos, sin), v
        attended = F.scaled_dot_product_attention(
            rope(q, cos, sin), keys, values, is_causal=tokens > 1, enable_gqa=True
        )
        x = x + F.linear(attended.transpose(1, 2).flatten(2), wo)
        h = F.rms_norm(x, gain.shape, other_gain, 1e-5)
        x = x + F.linear(F.silu(F.linear(h, gate)) * F.linear(h, up), down)
    return F.linear(F.rms_norm(x, x.shape[-1:], eps=1e-5), output_head)
