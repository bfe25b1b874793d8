"""The layers of models: epilogues, horizontal fusion, norms, rotary embeddings, MLPs and experts."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .program import Draw, Program, Recipe, dense

Activation = Callable[[Tensor], Tensor]

EXPERTS = 8
_HEAD = 128


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat((-second, first), -1) * sin


def through(x: Tensor, layers: Sequence[Tensor], activation: Activation = torch.relu) -> Tensor:
    """Applies the linear layers of `Draw.layers`, with the activation between them and none after the last."""
    for i in range(0, len(layers), 2):
        x = F.linear(activation(x) if i else x, *layers[i : i + 2])
    return x


def _rms(x: Tensor) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], eps=1e-6)


def _gated_after_a_norm(x: Tensor, gain: Tensor, gate: Tensor, up: Tensor) -> Tensor:
    rows = _rms(x) * gain
    return F.silu(F.linear(rows, gate)) * F.linear(rows, up)


def _between_products(a: Tensor, wo: Tensor, x: Tensor, gain: Tensor, w: Tensor) -> tuple[Tensor, Tensor]:
    h = x + F.linear(a, wo)
    return h, (_rms(h) * gain) @ w


def _halves(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    both = F.linear(x, torch.cat((weight, weight.flip(0))))
    return both, swiglu(*both.chunk(2, -1))


def _qkv(x: Tensor, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, ...]:
    return F.linear(x, q), F.linear(x, k[: len(k) // 4]), F.linear(x, v[: len(v) // 4])


linear = dense(F.linear, "mk nk n")
epilogue = dense(lambda x, w, bias, residual: F.gelu(F.linear(x, w, bias)) + residual, "mk nk n mn")
squashed = dense(lambda x, w: F.gelu(F.linear(x, w), approximate="tanh").tanh().sigmoid(), "mk nk")
gated = dense(lambda x, gate, up: F.silu(F.linear(x, gate)) * F.linear(x, up), "mk nk nk")
gated_halves = dense(_halves, "mk nk")
qkv = dense(_qkv, "mk nk nk nk")
rms_norm = dense(lambda x, gain, w: F.linear(_rms(x) * gain, w), "mk k nk")
gated_after_a_norm = dense(_gated_after_a_norm, "mk k nk nk")
layer_norm = dense(lambda x, gain, shift, w: F.linear(F.layer_norm(x, x.shape[-1:], gain, shift), w), "mk k k nk")
norm_between_products = dense(_between_products, "mk nk mn n nk")
adapter_per_sequence = dense(lambda x, w, t, b: x @ w + t @ b / 3, "4mk kn 4m8 48n")


def mlp(*hidden: int, activation: Activation = F.gelu) -> Recipe:
    """An MLP goes from K columns, through these widths, to N. A smooth activation keeps gradients near float64's."""

    def function(x: Tensor, *layers: Tensor) -> Tensor:
        return through(x, layers, activation)

    return lambda draw, m, n, k: Program(function, (draw.normal(m, k), *draw.layers(k, *hidden, n)))


def rotary_into_a_cache(draw: Draw, m: int, n: int, k: int) -> Program:
    """Each head is normalised, rotated by halves, and written at its token's position."""

    def function(x: Tensor, w: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, cache: Tensor) -> Tensor:
        cache[:, positions] = rope(_rms(F.linear(x, w).unflatten(1, (-1, _HEAD))), cos, sin).transpose(0, 1)
        return cache

    angles = draw.normal(m, 1, _HEAD)
    positions = draw.permutation(2 * m)[:m]
    tensors = draw.normal(m, k), draw.weight(n, k), angles.cos(), angles.sin(), positions
    return Program(function, (*tensors, draw.normal(n // _HEAD, 2 * m, _HEAD)))


def gathered_rows(draw: Draw, m: int, n: int, k: int) -> Program:
    tensors = draw.normal(2 * m, k), draw.integers(-2 * m, 2 * m - 1, m), draw.weight(n, k)
    return Program(lambda table, rows, weight: F.linear(table[rows], weight), tensors)


def misaligned(draw: Draw, m: int, n: int, k: int) -> Program:
    """The input starts 2 bytes past a boundary, which neither TMA nor a vector load takes."""
    tensors = draw.normal(m * k + 1), draw.weight(n, k)
    return Program(lambda flat, weight: F.linear(flat[1:].view(m, k), weight).relu(), tensors)


def experts(gathered: bool = False, gated: bool = False) -> Recipe:
    def function(x: Tensor, rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
        y = torch.ops.aten._grouped_mm(x[rows] if gathered else x, weights.mT, ends)
        return swiglu(*y.chunk(2, -1)) if gated else y

    def recipe(draw: Draw, m: int, n: int, k: int) -> Program:
        tensors = draw.normal(m, k), draw.integers(0, m - 1, m), draw.weight(EXPERTS, n, k), group_ends(draw, m)
        return Program(function, tensors)

    return recipe


def experts_unsorted(draw: Draw, m: int, n: int, k: int) -> Program:
    """Results go back to their tokens' order, times the router's weight."""

    def function(x: Tensor, weights: Tensor, ends: Tensor, keys: Tensor, routed: Tensor) -> Tensor:
        order = keys.argsort()
        return (torch.ops.aten._grouped_mm(x, weights.mT, ends) * routed[order])[order.argsort()]

    keys = draw.permutation(m)
    tensors = draw.normal(m, k), draw.weight(EXPERTS, n, k), group_ends(draw, m), keys, draw.scales(m, 1)
    return Program(function, tensors)


def experts_interleaved(draw: Draw, m: int, n: int, k: int) -> Program:
    """As in gpt-oss, the weights are contiguous along N, gates and ups alternate, and each row picks a bias."""

    def function(x: Tensor, rows: Tensor, weights: Tensor, ends: Tensor, biases: Tensor, chosen: Tensor) -> Tensor:
        y = torch.ops.aten._grouped_mm(x[rows], weights, ends) + biases[chosen]
        return swiglu(y[:, ::2], y[:, 1::2] + 1)

    weights = draw.normal(EXPERTS, k, n, scale=k**-0.5)
    tensors = draw.normal(m, k), draw.integers(0, m - 1, m), weights, group_ends(draw, m)
    return Program(function, (*tensors, draw.normal(EXPERTS, n), draw.integers(0, EXPERTS - 1, m)))


def expert_layer(draw: Draw, tokens: int, width: int, hidden: int, count: int, active: int) -> Program:
    """A whole layer of `count` experts after its router, which has given each token `active` of them, evenly."""

    def function(x: Tensor, chosen: Tensor, shares: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
        experts, order = chosen.flatten().sort()
        ends = torch.searchsorted(experts, torch.arange(count, device=x.device), right=True, out_int32=True)
        gated = swiglu(*torch.ops.aten._grouped_mm(x[order // active], gate_up.mT, ends).chunk(2, -1))
        y = torch.ops.aten._grouped_mm(gated, down.mT, ends) * shares.flatten()[order, None]
        return y[order.argsort()].view(tokens, active, width).sum(1)

    chosen = draw.permutation(count)[torch.arange(tokens * active, device=draw.device) % count].view(tokens, active)
    weights = draw.weight(count, 2 * hidden, width), draw.weight(count, width, hidden)
    return Program(function, (draw.normal(tokens, width), chosen, draw.scales(tokens, active), *weights))


def group_ends(draw: Draw, m: int) -> Tensor:
    """Returns the row at which each expert's group ends. The groups are ragged, and one is empty."""
    shares = 0.03, 0.2, 0.2, 0.21, 0.5, 0.77, 0.9, 1
    return torch.tensor([round(m * share) for share in shares], dtype=torch.int32, device=draw.device)
