"""Recommenders, vision and science: programs that are not decoders.

The first are blocks of real models. The rest are short programs whose cost lies around the matmul, in a copy or a
layout, where timing the matmul alone would not see it.
"""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from .layers import through
from .program import Draw, Program, dense


def _norm(x: Tensor, gain: Tensor | None = None, bias: Tensor | None = None) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], gain, bias, 1e-6)


def _heads(qkv: Tensor, count: int) -> tuple[Tensor, ...]:
    return qkv.unflatten(-1, (3, count, -1)).permute(2, 0, 3, 1, 4).unbind()


def dlrm(draw: Draw, batch: int, width: int) -> Program:
    """Its inputs are 13 dense features, and the rows of 26 embedding tables."""

    def forward(dense: Tensor, rows: Tensor, *layers: Tensor) -> Tensor:
        x = through(dense, layers[:6]).relu()
        features = torch.cat([x[:, None], rows], 1)
        i, j = torch.tril_indices(27, 27, -1, device=x.device)
        return through(torch.cat([x, (features @ features.mT)[:, i, j]], 1), layers[6:]).sigmoid()

    layers = draw.layers(13, 4 * width, 2 * width, width) + draw.layers(width + 351, 8 * width, 4 * width, 2 * width, 1)
    return Program(forward, (draw.normal(batch, 13), draw.weight(batch, 26, width), *layers))


def dit(draw: Draw, images: int, tokens: int, width: int) -> Program:
    def forward(x: Tensor, condition: Tensor, *layers: Tensor) -> Tensor:
        shift, scale, gate, *again = F.linear(F.silu(condition), *layers[:2])[:, None].chunk(6, -1)
        q, k, v = _heads(F.linear(_norm(x) * (1 + scale) + shift, *layers[2:4]), width // 72)
        x = x + gate * F.linear(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2), *layers[4:6])
        shift, scale, gate = again
        return x + gate * through(_norm(x) * (1 + scale) + shift, layers[6:], partial(F.gelu, approximate="tanh"))

    inputs = draw.normal(images, tokens, width), draw.normal(images, width)
    projections = (tensor for times in (6, 3, 1) for tensor in draw.layers(width, times * width))
    return Program(forward, (*inputs, *projections, *draw.layers(width, 4 * width, width)))


def swin(draw: Draw, images: int, side: int, width: int) -> Program:
    """Attention stays within windows of 7 by 7, with a bias for each pair of places."""
    heads = width // 32
    across = side // 7

    def forward(x: Tensor, bias: Tensor, *rest: Tensor) -> Tensor:
        windows = _norm(x, *rest[:2]).view(-1, across, 7, across, 7, width).transpose(2, 3).reshape(-1, 49, width)
        q, k, v = _heads(F.linear(windows, *rest[4:6]), heads)
        attended = ((q * 32**-0.5) @ k.mT + bias).softmax(-1) @ v
        windows = F.linear(attended.transpose(1, 2).flatten(2), *rest[6:8])
        x = x + windows.view(-1, across, across, 7, 7, width).transpose(2, 3).reshape(x.shape)
        return x + through(_norm(x, *rest[2:4]), rest[8:], F.gelu)

    inputs = draw.normal(images, side, side, width), draw.normal(heads, 49, 49), *(draw.normal(width) for _ in range(4))
    layers = draw.layers(width, 3 * width) + draw.layers(width, width) + draw.layers(width, 4 * width, width)
    return Program(forward, (*inputs, *layers))


def convnext(draw: Draw, images: int, side: int, width: int) -> Program:
    def forward(x: Tensor, filters: Tensor, bias: Tensor, gain: Tensor, *rest: Tensor) -> Tensor:
        mixed = F.conv2d(x.permute(0, 3, 1, 2), filters, bias, padding=3, groups=width).permute(0, 2, 3, 1)
        return x + gain * through(_norm(mixed, *rest[:2]), rest[2:], F.gelu)

    inputs = draw.normal(images, side, side, width), draw.normal(width, 1, 7, 7, scale=1 / 7)
    return Program(forward, (*inputs, *(draw.normal(width) for _ in range(4)), *draw.layers(width, 4 * width, width)))


def nerf(draw: Draw, rows: int) -> Program:
    """The input joins the fifth of nine layers again."""

    def forward(x: Tensor, *layers: Tensor) -> Tensor:
        return through(torch.cat([x, through(x, layers[:8]).relu()], 1), layers[8:])

    return Program(forward, (draw.normal(rows, 63), *draw.layers(63, *[64] * 4), *draw.layers(127, *[64] * 4, 4)))


def lora(draw: Draw, sequences: int, tokens: int, width: int) -> Program:
    """Each sequence picks one of 64 adapters of rank 16."""

    def forward(x: Tensor, weight: Tensor, down: Tensor, up: Tensor, chosen: Tensor) -> Tensor:
        return F.linear(x, weight) + x @ down[chosen].mT @ up[chosen].mT * 2

    weights = draw.weight(width, width), draw.weight(64, 16, width), draw.weight(64, width, 16)
    return Program(forward, (draw.normal(sequences, tokens, width), *weights, draw.integers(0, 63, sequences)))


def towers(draw: Draw, count: int, rows: int, inputs: int, outputs: int) -> Program:
    def forward(*tensors: Tensor) -> Tensor:
        return torch.cat([F.linear(x, weight) for x, weight in zip(tensors[::2], tensors[1::2], strict=True)], 1)

    pairs = ((draw.normal(rows, inputs), draw.weight(outputs, inputs)) for _ in range(count))
    return Program(forward, tuple(tensor for pair in pairs for tensor in pair))


def recurrence(draw: Draw, steps: int, rows: int, width: int) -> Program:
    def forward(xs: Tensor, h: Tensor, w: Tensor) -> Tensor:
        for x in xs:
            h = (x + h @ w).tanh()
        return h

    return Program(forward, (draw.normal(steps, rows, width), draw.normal(rows, width), draw.weight(width, width)))


def triangle(draw: Draw, residues: int, channels: int) -> Program:
    """In AlphaFold's triangle multiplication, the batch of channels is innermost in memory."""
    tensors = tuple(draw.normal(1, residues, residues, channels, scale=residues**-0.25) for _ in range(2))
    return Program(lambda a, b: torch.einsum("bikc,bjkc->bijc", a, b).contiguous(), tensors)


shampoo = dense(lambda a, g: a.lerp_(g @ g.T, 0.05), "nn nk", updated=1)
descent = dense(lambda p, g, m: p.sub_(0.02 * (g @ m)), "mn mk kn", updated=1)
batched = dense(lambda a, b: a @ b, "mnk mkn")
