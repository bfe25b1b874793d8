"""Programs that chain, and a way to chain them at sizes that the interpreter can run."""

from contextlib import contextmanager
from itertools import pairwise
from unittest import mock

import torch
import torch.nn.functional as F

from tests.support import DEVICE, findings, meta


@contextmanager
def at_any_size():
    """Chain whatever can be chained, however few its rows and whatever the gain. Inductor's caches can't tell."""
    with (
        mock.patch.multiple("torch_mma_backend.planning.payoffs", _LEAST_BYTES=0, LEAST_GAIN=0),
        mock.patch("torch_mma_backend.planning.search.LEAST_GAIN", 0),
        torch._inductor.config.patch(fx_graph_cache=False),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        yield


def sparse(*shape, dtype=torch.bfloat16):
    """Signs, about three to a row, so that sums stay small whole numbers from layer to layer."""
    return (torch.randn(shape).sign() * (torch.rand(shape) < 3 / shape[-1])).to(DEVICE, dtype)


def mlp(x, weights, biases, activation=torch.relu):
    for weight, bias in zip(weights[:-1], biases, strict=False):
        x = activation(F.linear(x, weight, bias))
    return F.linear(x, weights[-1], biases[-1])


def mlp_arguments(rows, widths, make=meta, **kwargs):
    weights = [make(n, k, **kwargs) for k, n in pairwise(widths)]
    return make(rows, widths[0], **kwargs), weights, [make(n, **kwargs) for n in widths[1:]]


def nerf(x, weights, biases):
    """The input joins the fifth layer again."""
    hidden = x
    for i, (weight, bias) in enumerate(zip(weights[:-1], biases, strict=False)):
        hidden = F.linear(torch.cat([x, hidden], -1) if i == 4 else hidden, weight, bias).relu()
    return F.linear(hidden, weights[-1], biases[-1])


def nerf_arguments(rows, inputs=63, make=meta):
    shapes = [(64, inputs), *((64, 64 + inputs * (i == 4)) for i in range(1, 8)), (4, 64)]
    return make(rows, inputs), [make(*shape) for shape in shapes], [make(n) for n, _ in shapes]


def vision_mlp(x, shortcut, up, up_bias, down, down_bias):
    return shortcut + F.linear(F.gelu(F.linear(x, up, up_bias)), down, down_bias)


def vision_arguments(images, places, width, make=meta):
    shapes = [(images, places, width)] * 2 + [(4 * width, width), (4 * width,), (width, 4 * width), (width,)]
    return [make(*shape) for shape in shapes]


def specs_of(fn, *args, **options):
    return [finding.spec for finding in findings(fn, *args, **options) if finding.spec]


def widths_of(fn, *args, **options):
    """For each launch of ours, the widths of its sections."""
    return [[section.n for section in spec.region.sections] for spec in specs_of(fn, *args, **options)]
