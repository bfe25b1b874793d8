"""One decoder layer with a static cache: in plain PyTorch, and as Transformers has it for each model."""

import torch
import torch.nn.functional as F
from torch import nn


def rotate_halves(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def rotate_neighbours(x, cos, sin):
    """`cos` and `sin` have one value for each pair."""
    even, odd = x.float().unflatten(-1, (-1, 2)).unbind(-1)
    return torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1).flatten(-2).type_as(x)


class RMSNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(1 + torch.randn(width) / 4)

    def forward(self, x):
        wide = x.float()
        return self.weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).type_as(x)


class Layer(nn.Module):
    """Llama's layer, or with `head_norms` Qwen3's. With `one_weight`, Q, K and V are cut from one product."""

    def __init__(self, width, hidden, heads, kv_heads, head, *, head_norms=False, one_weight=False, neighbours=False):
        super().__init__()
        self.head = head
        self.widths = [heads * head, kv_heads * head, kv_heads * head]
        self.rotate = rotate_neighbours if neighbours else rotate_halves
        self.qkv = nn.ModuleList(
            nn.Linear(width, n, False) for n in ([sum(self.widths)] if one_weight else self.widths)
        )
        self.query_norm, self.key_norm = (RMSNorm(head) if head_norms else nn.Identity() for _ in range(2))
        self.first_norm = RMSNorm(width)
        self.second_norm = RMSNorm(width)
        self.output = nn.Linear(heads * head, width, False)
        self.gate = nn.Linear(width, hidden, False)
        self.up = nn.Linear(width, hidden, False)
        self.down = nn.Linear(hidden, width, False)

    def forward(self, x, cos, sin, positions, keys, values):
        h = self.first_norm(x)
        projected = [layer(h) for layer in self.qkv]
        projected = projected[0].split(self.widths, -1) if len(projected) == 1 else projected
        q, k, v = (tensor.unflatten(-1, (-1, self.head)) for tensor in projected)
        q, k, v = (tensor.transpose(1, 2) for tensor in (self.query_norm(q), self.key_norm(k), v))
        keys[:, :, positions] = self.rotate(k, cos, sin)
        values[:, :, positions] = v
        attended = F.scaled_dot_product_attention(self.rotate(q, cos, sin), keys, values, enable_gqa=True)
        x = x + self.output(attended.transpose(1, 2).flatten(2))
        h = self.second_norm(x)
        return x + self.down(F.silu(self.gate(h)) * self.up(h))

    def example(self, batch, tokens, context):
        like = self.output.weight
        pairs = self.rotate is rotate_neighbours
        angles = torch.randn(tokens, self.head // 2, device=like.device)
        angles = angles if pairs else angles.repeat(1, 2)
        cache = (batch, self.widths[1] // self.head, context, self.head)
        x, keys, values = (
            torch.randn(shape, device=like.device) for shape in [(batch, tokens, len(like)), cache, cache]
        )
        x, cos, sin, keys, values = (tensor.to(like.dtype) for tensor in (x, angles.cos(), angles.sin(), keys, values))
        return x, cos, sin, torch.arange(context - tokens, context, device=like.device), keys, values
