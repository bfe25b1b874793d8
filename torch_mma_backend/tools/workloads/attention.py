"""Attention as models write it: a decode step's call of SDPA, and prefill with the scores written out.

A recipe's M, N and K are the queries, the keys and the size of a head.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

from .program import Draw, Program, Recipe

_FEW_KEYS = 256  # as in the interpreter's reduced sizes, which then also have one head of keys


def _repeated(cache: Tensor, heads: int) -> Tensor:
    """Copies each head of a cache for every query head of its group, as Transformers does."""
    batch, kv_heads, keys, size = cache.shape
    return cache[:, :, None].expand(batch, kv_heads, heads // kv_heads, keys, size).reshape(batch, heads, keys, size)


def decode_step(sequences: int, kv_heads: int = 8, group: int = 4) -> Recipe:
    """A static cache that is nearly full, with a mask from the queries' positions in it."""

    def forward(q: Tensor, k: Tensor, v: Tensor, positions: Tensor) -> Tensor:
        seen = torch.arange(k.shape[2], device=k.device) <= positions[:, None]
        heads = q.shape[1]
        attended = F.scaled_dot_product_attention(q, _repeated(k, heads), _repeated(v, heads), seen[None, None])
        return attended.transpose(1, 2).flatten(2)

    def recipe(draw: Draw, queries: int, keys: int, size: int) -> Program:
        count = kv_heads if keys > _FEW_KEYS else 1
        caches = (draw.normal(sequences, count, keys, size) for _ in range(2))
        positions = torch.arange(keys - queries - 1, keys - 1, device=draw.device)
        return Program(forward, (draw.normal(sequences, count * group, queries, size), *caches, positions))

    return recipe


def growing_cache(draw: Draw, keys: int, heads: int, size: int) -> Program:
    """One query attends to a cache of two heads. Here M is the keys, so that they are what becomes dynamic."""

    def forward(cache: Tensor, q: Tensor) -> Tensor:
        k, v = cache.permute(1, 2, 0, 3)[:, None]
        return F.scaled_dot_product_attention(q, k, v, enable_gqa=True)

    return Program(forward, (draw.normal(keys, 2, 2, size), draw.normal(1, heads, 1, size)))


@dataclass(frozen=True)
class WrittenOut:
    """A recipe for one sequence, whose queries are the last of its keys. It has FlexAttention's form too."""

    kv_heads: int
    group: int = 1
    causal: bool = True
    window: int = 0
    soft_cap: float = 0
    has_sinks: bool = False
    has_bias: bool = False

    def __call__(self, draw: Draw, queries: int, keys: int, size: int) -> Program:
        count = self.kv_heads if keys > _FEW_KEYS else 1
        heads = count * self.group
        tensors = [draw.normal(1, heads, queries, size), *(draw.normal(1, count, keys, size) for _ in range(2))]
        if self.has_sinks:
            tensors.append(draw.normal(heads))
        if self.has_bias:
            tensors.append(draw.normal(heads, queries, keys, scale=0.5))
        return Program(self.forward, tuple(tensors))

    def forward(self, q: Tensor, k: Tensor, v: Tensor, *learned: Tensor) -> Tensor:
        """`learned` has the sinks and then the bias, of those that there are."""
        _, heads, queries, size = q.shape
        keys = k.shape[2]
        scores = q @ _repeated(k, heads).mT * size**-0.5
        if self.soft_cap:
            scores = torch.tanh(scores / self.soft_cap) * self.soft_cap
        if self.has_bias:
            scores = scores + learned[-1]
        if self.causal:
            query = torch.arange(keys - queries, keys, device=q.device)[:, None]
            scores = scores.masked_fill(~self._sees(query, torch.arange(keys, device=q.device)), -math.inf)
        if self.has_sinks:
            scores = torch.cat([scores, learned[0].view(1, -1, 1, 1).expand(-1, -1, queries, -1)], -1)
        probabilities = scores.softmax(-1)[..., :keys]
        return (probabilities @ _repeated(v, heads)).transpose(1, 2).flatten(2)

    def with_block_mask(self, q: Tensor, k: Tensor, *rest: Tensor) -> tuple[Any, ...]:
        """Returns the arguments of `flex`. A model makes its block mask once for all layers, so that is not timed."""
        queries = q.shape[2]
        keys = k.shape[2]

        def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return self._sees(query + keys - queries, key)

        return create_block_mask(sees, None, None, queries, keys, q.device) if self.causal else None, q, k, *rest

    def flex(self, block_mask: Any, q: Tensor, k: Tensor, v: Tensor, *learned: Tensor) -> Tensor:
        """Computes what `forward` does, as a user would rewrite it for FlexAttention."""

        def score_mod(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            if self.soft_cap:
                score = torch.tanh(score / self.soft_cap) * self.soft_cap
            return score + learned[-1][head, query, key] if self.has_bias else score

        wanted = AuxRequest(lse=self.has_sinks)
        attended, more = flex_attention(q, k, v, score_mod, block_mask, enable_gqa=True, return_aux=wanted)
        if more.lse is not None:
            attended = (attended * torch.sigmoid(more.lse - learned[0][:, None])[..., None]).to(q.dtype)
        return attended.transpose(1, 2).flatten(2)

    def _sees(self, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (key > query - self.window) if self.window else key <= query


GPT_OSS = WrittenOut(8, 8, has_sinks=True)
GPT_OSS_WINDOWED = WrittenOut(8, 8, window=128, has_sinks=True)
GEMMA_2 = WrittenOut(8, 2, soft_cap=50)
T5 = WrittenOut(12, causal=False, has_bias=True)
