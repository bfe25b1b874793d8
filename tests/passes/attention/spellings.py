"""Attention as programs spell it. Each takes q of [2, 4, L, D], and k and v of [2, heads, S, D]."""

import math

import torch
import torch.nn.functional as F

HEADS = 4


def positions(q, k):
    """The queries are the last of the keys."""
    keys = torch.arange(k.shape[-2], device=q.device)
    return torch.arange(q.shape[-2], device=q.device)[:, None] + (k.shape[-2] - q.shape[-2]), keys


def plain(q, k, v):
    return (q @ k.mT / math.sqrt(q.shape[-1])).softmax(-1) @ v


def scaled_queries(q, k, v):
    return (((q * 0.25) @ k.mT).softmax(-1) @ v).transpose(1, 2).contiguous()


def causal_by_triu(q, k, v):
    future = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool, device=q.device).triu(1)
    return (q @ k.mT * 0.25).masked_fill(future, -math.inf).softmax(-1) @ v


def slice_of_a_larger_mask(q, k, v):
    mask = torch.full((64, 64), torch.finfo(q.dtype).min, dtype=q.dtype, device=q.device).triu(1)[None, None]
    return (q @ k.mT * 0.25 + mask[:, :, 3 : 3 + q.shape[-2], : k.shape[-2]]).softmax(-1) @ v


def window_and_soft_cap(q, k, v):
    query, key = positions(q, k)
    scores = torch.tanh(q @ k.mT * 0.25 / 5) * 5
    scores = torch.where((key <= query) & (key > query - 7), scores, torch.finfo(q.dtype).min)
    return (
        F.dropout(F.softmax(scores, -1, dtype=torch.promote_types(q.dtype, torch.float32)).to(q.dtype), 0.1, False) @ v
    )


def alibi(q, k, v):
    query, key = positions(q, k)
    slopes = 2.0 ** -torch.arange(1, HEADS + 1, device=q.device)
    bias = (slopes[:, None, None] * -(query - key).abs()).to(q.dtype).repeat(q.shape[0], 1, 1)
    scores = torch.baddbmm(bias, q.flatten(0, 1), k.flatten(0, 1).mT, beta=0.5, alpha=0.25)
    return torch.bmm(scores.softmax(-1), v.flatten(0, 1))


def table_of_biases(q, k, v):
    query, key = positions(q, k)
    bias = F.embedding((key - query).clamp(-4, 4) + 4, v[0, 0, :9, :HEADS]).permute(2, 0, 1)
    return (q @ k.mT * 0.25 + bias).softmax(-1) @ v


def _sinks(q):
    return q[:1, :, :1, :1] * 3


def sink_after(q, k, v):
    logits = torch.cat([q @ k.mT * 0.25, _sinks(q).expand(*q.shape[:-1], 1)], -1)
    return (logits - logits.max(-1, keepdim=True).values).softmax(-1)[..., :-1] @ v


def sink_before(q, k, v):
    return torch.cat([_sinks(q).expand(*q.shape[:-1], 1), q @ k.mT * 0.25], -1).softmax(-1)[..., 1:] @ v


def padded_with_zeros(q, k, v):
    return F.pad(q @ k.mT * 0.25, (1, 0)).softmax(-1).split([1, k.shape[-2]], -1)[1] @ v


def sink_in_the_denominator(q, k, v):
    scores = q @ k.mT * 0.25
    top = torch.maximum(scores.amax(-1, keepdim=True), _sinks(q))
    weights = (scores - top).exp()
    return weights / (weights.sum(-1, keepdim=True) + (_sinks(q) - top).exp()) @ v


def off_by_one(q, k, v):
    weights = (q @ k.mT * 0.25).exp()
    return weights / (1 + weights.sum(-1, keepdim=True)) @ v


def divided_last(q, k, v):
    scores = q @ k.mT
    weights = ((scores - scores.amax(-1)[..., None]) * 0.25).exp()
    return (weights @ v) / weights.sum(-1).unsqueeze(-1)


def base_two_and_reciprocal(q, k, v):
    weights = (q @ k.mT * 0.36).exp2()
    return (weights * (1 / weights.sum(-1, keepdim=True))) @ v


def logsumexp(q, k, v):
    scores = q @ k.mT * 0.25
    return (scores - scores.logsumexp(-1, keepdim=True)).exp() @ v


def log_softmax(q, k, v):
    return (q @ k.mT * 0.25).log_softmax(-1).exp() @ v


def einsum(q, k, v):
    q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
    return torch.einsum("bqkh,bkhd->bqhd", torch.einsum("bqhd,bkhd->bqkh", q, k).mul(0.25).softmax(2), v)


def transposed(q, k, v):
    return (v.mT @ (k @ q.mT * 0.25).softmax(-2)).mT


def one_head(q, k, v):
    return plain(q[0, 0], k[1, 1], v[1, 0])


def upcast_scores(q, k, v):
    wide = torch.promote_types(q.dtype, torch.float32)
    return (q.to(wide) @ k.to(wide).mT * 0.25).softmax(-1).to(v.dtype) @ v


def math_kernel(q, k, v):
    query, key = positions(q, k)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        return F.scaled_dot_product_attention(q, k, v, key < query - 20)  # the first rows see nothing


WRITTEN_OUT = [
    plain, scaled_queries, causal_by_triu, slice_of_a_larger_mask, window_and_soft_cap, alibi, table_of_biases,
    sink_after, sink_before, sink_in_the_denominator, off_by_one, divided_last, base_two_and_reciprocal, logsumexp,
    padded_with_zeros, log_softmax, einsum, transposed, one_head, upcast_scores, math_kernel,
]  # fmt: skip


def expanded(x, count=2):
    return x[:, :, None].expand(-1, -1, count, -1, -1).flatten(1, 2)


# Each turns 2 heads into 4.
REPEATS = {
    "expand": expanded,
    "repeat_interleave": lambda x: x.repeat_interleave(2, 1),
    "repeat": lambda x: x.repeat(1, 2, 1, 1),
    "cat": lambda x: torch.cat([x, x], 1),
    "stack": lambda x: torch.stack([x, x], 2).flatten(1, 2),
    "index_select": lambda x: x.index_select(1, torch.arange(HEADS, device=x.device) // 2),
    "remainder": lambda x: x[:, torch.arange(HEADS, device=x.device) % 2],
    "list": lambda x: x[:, [0, 0, 1, 1]],
    "by token": lambda x: x.transpose(1, 2).repeat_interleave(2, 2).transpose(1, 2),
}
