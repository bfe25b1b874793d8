"""Recommenders, vision, search and science: programs that are not decoders, forward, in bf16.

The first are blocks of real models. The rest are short programs whose cost lies around the matmul, in a copy or a
layout, where timing the matmul alone would not see it.
"""

from collections.abc import Callable
from functools import cache, partial
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from ...compat.dispatch import named_tensors
from .matmuls import Maker, Problem, normal

_values = partial(normal, torch.bfloat16)


@cache
def other_models() -> tuple[Problem, ...]:
    return (
        dlrm("dlrm", 32768, 128),
        dit("dit.block", 32, 256, 1152),
        swin("swin.block", 128, 56, 96),
        convnext("convnext.block", 128, 56, 96),
        nerf("nerf", 2**20),
        mlp("mlp.64-wide", 2**20),
        search("retrieval.max", lambda scores: scores.max(1), 1024, 2**20, 128),
        search("retrieval.argmax", lambda scores: scores.argmax(1), 1024, 2**20, 128),
        search("retrieval.top-10", lambda scores: scores.topk(10), 1024, 2**20, 128),
        k_means("k-means", 2**20, 1024, 128),
        clip("clip.loss", 16384, 512),
        lora("lora.per-sequence", 16, 512, 4096),
        towers("towers", 26, 8192, 256, 128),
        shampoo("update.lerp", 8192, 1024),
        descent("update.sub", 4096, 1024),
        sigmoid_sums("sigmoid-sums", 16384, 512),
        recurrence("recurrence", 16, 256, 1024),
        triangle("alphafold.triangle", 384, 128),
        rotations("3x3-products", 2**20),
    )


def _problem(name: str, function: Callable[..., Any], makers: list[Maker], updated: int = 0) -> Problem:
    tensors = [make("meta") for make in makers]
    with FlopCounterMode(display=False) as counter:
        results = named_tensors(function(*tensors), "").values()
    traffic = sum(each.nbytes for each in (*tensors, *results))
    flops = counter.get_total_flops()
    return Problem(name, "forward", flops, torch.bfloat16, function, tuple(makers), 0, traffic, updated=updated)


def _weight(*shape: int) -> Maker:
    return _values(*shape, scale=shape[-1] ** -0.5)


def _layers(*widths: int) -> list[Maker]:
    """A weight and a bias for each."""
    return [each for k, n in pairwise(widths) for each in (_weight(n, k), _values(n, scale=0.1))]


def _through(x: Tensor, layers: tuple[Tensor, ...], activation: Callable[[Tensor], Tensor] = torch.relu) -> Tensor:
    """With the activation between layers, and none after the last."""
    for i in range(0, len(layers), 2):
        x = F.linear(activation(x) if i else x, *layers[i : i + 2])
    return x


def _norm(x: Tensor, *affine: Tensor) -> Tensor:
    gain, bias = affine or (None, None)
    return F.layer_norm(x, x.shape[-1:], gain, bias, 1e-6)


def _heads(qkv: Tensor, count: int) -> tuple[Tensor, ...]:
    return qkv.unflatten(-1, (3, count, -1)).permute(2, 0, 3, 1, 4).unbind()


def dlrm(name: str, batch: int, width: int) -> Problem:
    """13 dense features, and the rows of 26 embedding tables."""

    def forward(dense: Tensor, rows: Tensor, *layers: Tensor) -> Tensor:
        x = _through(dense, layers[:6]).relu()
        features = torch.cat([x[:, None], rows], 1)
        i, j = torch.tril_indices(27, 27, -1, device=x.device)
        return _through(torch.cat([x, (features @ features.mT)[:, i, j]], 1), layers[6:]).sigmoid()

    bottom, top = _layers(13, 4 * width, 2 * width, width), _layers(width + 351, 8 * width, 4 * width, 2 * width, 1)
    return _problem(name, forward, [_values(batch, 13), _weight(batch, 26, width), *bottom, *top])


def dit(name: str, images: int, tokens: int, width: int) -> Problem:
    def forward(x: Tensor, condition: Tensor, *layers: Tensor) -> Tensor:
        shift, scale, gate, *again = F.linear(F.silu(condition), *layers[:2])[:, None].chunk(6, -1)
        q, k, v = _heads(F.linear(_norm(x) * (1 + scale) + shift, *layers[2:4]), width // 72)
        x = x + gate * F.linear(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2), *layers[4:6])
        shift, scale, gate = again
        return x + gate * _through(_norm(x) * (1 + scale) + shift, layers[6:], partial(F.gelu, approximate="tanh"))

    layers = [each for times in (6, 3, 1) for each in _layers(width, times * width)] + _layers(width, 4 * width, width)
    return _problem(name, forward, [_values(images, tokens, width), _values(images, width), *layers])


def swin(name: str, images: int, side: int, width: int) -> Problem:
    """Attention within windows of 7 by 7, with a bias for each pair of places."""
    heads, across = width // 32, side // 7

    def forward(x: Tensor, bias: Tensor, *rest: Tensor) -> Tensor:
        windows = _norm(x, *rest[:2]).view(-1, across, 7, across, 7, width).transpose(2, 3).reshape(-1, 49, width)
        q, k, v = _heads(F.linear(windows, *rest[4:6]), heads)
        attended = ((q * 32**-0.5) @ k.mT + bias).softmax(-1) @ v
        windows = F.linear(attended.transpose(1, 2).flatten(2), *rest[6:8])
        x = x + windows.view(-1, across, across, 7, 7, width).transpose(2, 3).reshape(x.shape)
        return x + _through(_norm(x, *rest[2:4]), rest[8:], F.gelu)

    layers = [*_layers(width, 3 * width), *_layers(width, width), *_layers(width, 4 * width, width)]
    return _problem(
        name, forward, [_values(images, side, side, width), _values(heads, 49, 49), *[_values(width)] * 4, *layers]
    )


def convnext(name: str, images: int, side: int, width: int) -> Problem:
    def forward(x: Tensor, filters: Tensor, bias: Tensor, gain: Tensor, *rest: Tensor) -> Tensor:
        mixed = F.conv2d(x.permute(0, 3, 1, 2), filters, bias, padding=3, groups=width).permute(0, 2, 3, 1)
        return x + gain * _through(_norm(mixed, *rest[:2]), rest[2:], F.gelu)

    inputs = [_values(images, side, side, width), _values(width, 1, 7, 7, scale=1 / 7), *[_values(width)] * 4]
    return _problem(name, forward, [*inputs, *_layers(width, 4 * width, width)])


def nerf(name: str, rows: int) -> Problem:
    """The input joins the fifth of nine layers again."""

    def forward(x: Tensor, *layers: Tensor) -> Tensor:
        return _through(torch.cat([x, _through(x, layers[:8]).relu()], 1), layers[8:])

    return _problem(name, forward, [_values(rows, 63), *_layers(63, *[64] * 4), *_layers(127, *[64] * 4, 4)])


def mlp(name: str, rows: int) -> Problem:
    return _problem(name, lambda x, *layers: _through(x, layers), [_values(rows, 64), *_layers(*[64] * 5, 16)])


def search(name: str, best: Callable[[Tensor], Any], queries: int, documents: int, width: int) -> Problem:
    return _problem(name, lambda q, stored: best(q @ stored.T), [_values(queries, width), _weight(documents, width)])


def k_means(name: str, points: int, clusters: int, width: int) -> Problem:
    def assign(x: Tensor, centres: Tensor) -> Tensor:
        return (x.square().sum(1, keepdim=True) - 2 * x @ centres.T + centres.square().sum(1)).argmin(1)

    return _problem(name, assign, [_weight(points, width), _weight(clusters, width)])


def clip(name: str, pairs: int, width: int) -> Problem:
    def loss(images: Tensor, texts: Tensor, temperature: Tensor) -> Tensor:
        logits, labels = images @ texts.T * temperature.exp(), torch.arange(len(images), device=images.device)
        return (F.cross_entropy(logits, labels) + F.cross_entropy(logits.T, labels)) / 2

    return _problem(name, loss, [_weight(pairs, width), _weight(pairs, width), _values()])


def lora(name: str, sequences: int, tokens: int, width: int) -> Problem:
    """Each sequence picks one of 64 adapters of rank 16."""

    def forward(x: Tensor, weight: Tensor, down: Tensor, up: Tensor, chosen: Tensor) -> Tensor:
        return F.linear(x, weight) + x @ down[chosen].mT @ up[chosen].mT * 2

    makers = [_values(sequences, tokens, width), _weight(width, width), _weight(64, 16, width), _weight(64, width, 16)]
    return _problem(name, forward, [*makers, lambda device: torch.randint(64, (sequences,), device=device)])


def towers(name: str, count: int, rows: int, inputs: int, outputs: int) -> Problem:
    def forward(*tensors: Tensor) -> Tensor:
        return torch.cat([F.linear(x, weight) for x, weight in zip(tensors[::2], tensors[1::2], strict=True)], 1)

    return _problem(name, forward, [_values(rows, inputs), _weight(outputs, inputs)] * count)


def shampoo(name: str, rows: int, columns: int) -> Problem:
    return _problem(name, lambda a, g: a.lerp_(g @ g.T, 0.05), [_values(rows, rows), _weight(rows, columns)], 1)


def descent(name: str, side: int, rank: int) -> Problem:
    makers = [_values(side, side), _weight(side, rank), _values(rank, side)]
    return _problem(name, lambda p, g, m: p.sub_(0.02 * (g @ m)), makers, 1)


def sigmoid_sums(name: str, rows: int, width: int) -> Problem:
    """Several users of one product, which Inductor recomputes in f32 for each."""

    def forward(a: Tensor, b: Tensor) -> tuple[Tensor, ...]:
        s = (a @ b.T).to(torch.promote_types(a.dtype, torch.float32))
        p = s.sigmoid()
        return p.to(b.dtype) @ b, (p * s).sum(), (p * p).sum()

    return _problem(name, forward, [_values(rows, width), _weight(rows, width)])


def recurrence(name: str, steps: int, rows: int, width: int) -> Problem:
    def forward(xs: Tensor, h: Tensor, w: Tensor) -> Tensor:
        for x in xs:
            h = (x + h @ w).tanh()
        return h

    return _problem(name, forward, [_values(steps, rows, width), _values(rows, width), _weight(width, width)])


def triangle(name: str, residues: int, channels: int) -> Problem:
    """AlphaFold's triangle multiplication, whose batch of channels is innermost in memory."""
    makers = [_values(1, residues, residues, channels, scale=residues**-0.25)] * 2
    return _problem(name, lambda a, b: torch.einsum("bikc,bjkc->bijc", a, b).contiguous(), makers)


def rotations(name: str, count: int) -> Problem:
    return _problem(name, lambda a, b: a @ b, [_values(count, 3, 3)] * 2)
