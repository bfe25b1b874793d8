"""Decoders with random weights: single layers, and whole models with the sizes of published ones."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .layers import rope
from .program import Draw, Program

_HEAD = 64
_PER_LAYER = 11  # tensors of a decoder


class Block(nn.Module):
    """A decoder layer: causal attention, then a gated feed-forward network."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(width)
        self.feed_forward_norm = nn.LayerNorm(width)
        self.query, self.key, self.value, self.output = (nn.Linear(width, width) for _ in range(4))
        self.gate, self.up = (nn.Linear(width, 3 * width, bias=False) for _ in range(2))
        self.down = nn.Linear(3 * width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        h = self.attention_norm(x)
        q, k, v = (layer(h).unflatten(-1, (-1, _HEAD)).transpose(1, 2) for layer in (self.query, self.key, self.value))
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.output(attended.transpose(1, 2).flatten(2))
        h = self.feed_forward_norm(x)
        return x + self.down(F.silu(self.gate(h)) * self.up(h))


class LlamaLayer(nn.Module):
    """The demo's decoder layer, with RMSNorm, a rotary embedding and no biases."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_norm, self.feed_forward_norm = (nn.RMSNorm(width, 1e-5) for _ in range(2))
        self.query, self.key, self.value, self.output = (nn.Linear(width, width, bias=False) for _ in range(4))
        self.gate, self.up = (nn.Linear(width, 3 * width, bias=False) for _ in range(2))
        self.down = nn.Linear(3 * width, width, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        h = self.attention_norm(x)
        q, k, v = (layer(h).unflatten(-1, (-1, _HEAD)).transpose(1, 2) for layer in (self.query, self.key, self.value))
        attended = F.scaled_dot_product_attention(rope(q, cos, sin), rope(k, cos, sin), v, is_causal=True)
        x = x + self.output(attended.transpose(1, 2).flatten(2))
        h = self.feed_forward_norm(x)
        return x + self.down(F.silu(self.gate(h)) * self.up(h))

    def example(self, draw: Draw, tokens: int) -> list[Tensor]:
        angles = draw.normal(tokens, _HEAD // 2).repeat(1, 2)
        return [draw.normal(1, tokens, self.down.out_features), angles.cos(), angles.sin()]


@dataclass(frozen=True)
class Decoder:
    width: int
    hidden: int
    heads: int
    kv_heads: int
    layers: int
    vocabulary: int

    @property
    def shapes(self) -> list[tuple[int, int]]:
        """Lists N and K of a layer's weights: Q, K, V, the output, gate, up and down."""
        square = self.width, self.width
        narrow = self.kv_heads * self.width // self.heads, self.width
        up = self.hidden, self.width
        return [square, narrow, narrow, square, up, up, (self.width, self.hidden)]

    def program(self, draw: Draw, batch: int, tokens: int, context: int) -> Program:
        """The last `tokens` of `context` go through every layer and the output head, with a static cache."""
        head = self.width // self.heads
        tensors = [draw.normal(batch, tokens, self.width), *(draw.normal(tokens, head, scale=0.7) for _ in range(2))]
        tensors.append(draw.weight(self.vocabulary, self.width))
        for _ in range(self.layers):
            tensors += (draw.weight(n, k) for n, k in self.shapes)
            tensors += (torch.ones(self.width, dtype=draw.dtype, device=draw.device) for _ in range(2))
            tensors += (draw.normal(batch, self.kv_heads, context, head) for _ in range(2))
        return Program(partial(_forward, lambda tensor: tensor), tuple(tensors), partial(_forward, Tensor.double))


LLAMA_8B = Decoder(4096, 14336, 32, 8, 32, 128256)
LLAMA_1B = Decoder(2048, 8192, 32, 8, 16, 128256)
SMOLLM2 = Decoder(576, 1536, 9, 3, 30, 49152)


def _forward(read: Callable[[Tensor], Tensor], *tensors: Tensor) -> Tensor:
    """Each tensor passes through `read`, which lets the float64 run widen one layer at a time."""
    x, cos, sin, output_head = map(read, tensors[:4])
    tokens = x.shape[1]
    for first in range(4, len(tensors), _PER_LAYER):
        wq, wk, wv, wo, gate, up, down, gain, other_gain, keys, values = map(read, tensors[first : first + _PER_LAYER])
        h = F.rms_norm(x, gain.shape, gain, 1e-5)
        q, k, v = (F.linear(h, w).unflatten(-1, (-1, cos.shape[-1])).transpose(1, 2) for w in (wq, wk, wv))
        keys[:, :, -tokens:] = rope(k, cos, sin)
        values[:, :, -tokens:] = v
        q = rope(q, cos, sin)
        attended = F.scaled_dot_product_attention(q, keys, values, is_causal=tokens > 1, enable_gqa=True)
        x = x + F.linear(attended.transpose(1, 2).flatten(2), wo)
        h = F.rms_norm(x, gain.shape, other_gain, 1e-5)
        x = x + F.linear(F.silu(F.linear(h, gate)) * F.linear(h, up), down)
    return F.linear(F.rms_norm(x, x.shape[-1:], eps=1e-5), output_head)
