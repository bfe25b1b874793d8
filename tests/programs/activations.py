"""The ways in which programs spell an activation."""

import math

import torch
import torch.nn.functional as F

from benchmarks.epilogues import ACTIVATIONS

SPELLINGS = ACTIVATIONS | {
    "gelu by hand": lambda x: x * 0.5 * (1.0 + torch.erf(x / math.sqrt(2.0))),
    "fast-gelu": lambda x: 0.5 * x * (1.0 + torch.tanh(x * 0.7978845608 * (1.0 + 0.044715 * x * x))),
    "x times a cdf": lambda x: x * (0.5 * (1 + torch.tanh(0.7978845608 * (x + 0.044715 * x**3)))),
    "x times its sigmoid": lambda x: x * torch.sigmoid(x),
    "x over a sum": lambda x: x / (1 + torch.exp(-x)),
    "sigmoid by hand": lambda x: 1 / (1 + torch.exp(-x)),
    "silu in f32": lambda x: F.silu(x.float()).to(x.dtype),
}
