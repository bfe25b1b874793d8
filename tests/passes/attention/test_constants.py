"""Scores and masks may hold tensors that the program spells out."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tests.passes.attention.running import ran, tensors
from tests.passes.attention.spellings import plain, positions
from tests.support import DEVICE, NVIDIA, assert_same, launches, options_for, slow_or_full
from torch_mma_backend.compat.dynamo import reset_with_torch
from torch_mma_backend.ir.attention import parts_of


def numbers(q, k, v):
    query, key = positions(q, k)
    scores = q @ k.mT / np.sqrt(q.shape[-1]) * torch.sqrt(torch.tensor(4.0))
    return torch.where(key <= query, scores, torch.tensor(-math.inf)).softmax(-1) @ v


def slopes(q, k, v):
    query, key = positions(q, k)
    bias = torch.tensor([0.5, 0.25, 0.125, 1], device=q.device)[:, None, None] * (key - query)
    return (q @ k.mT * 0.25 + bias).softmax(-1) @ v


def mask_of_sdpa(q, k, v):
    return F.scaled_dot_product_attention(
        q[:, :, :1], k, v, torch.tensor([[True, False] * 18 + [True]], device=q.device)
    )


def queries(q, k, v):
    return plain(torch.tensor([[0.5, -1.0] * 8, [2.0, 0.25] * 8], dtype=q.dtype, device=q.device), k, v)


def test_a_tensor_of_one_number_is_a_constant_of_the_kernel():
    region = ran(numbers, tensors()).region
    assert [buffer.name for buffer in region.inputs] == ["q", "k", "v"]
    scores = parts_of(region).scores
    assert {"4.0", "2.0", "-inf"} <= {op.literal for op in scores if op.kind == "constant"}
    assert "sqrt" not in {op.kind for op in scores}


@pytest.mark.parametrize(
    "fn", [pytest.param(fn, marks=slow_or_full(fn is slopes)) for fn in (slopes, mask_of_sdpa, queries)]
)
def test_a_longer_one_is_loaded(fn):
    assert ran(fn, tensors()).region


@pytest.mark.slow
@pytest.mark.full
@pytest.mark.compilers(machine_code=False)
def test_inductor_compiles_a_graph_that_holds_its_own_tensors():
    """No `torch.tensor` copies these, so the graph reads its attributes directly."""
    bias = torch.randn(19, 37).to(DEVICE)

    def attend(q, k, v):
        return ((q @ k.mT * 0.25 + bias).softmax(-1) @ v,)

    args = tensors()
    graph = torch.fx.experimental.proxy_tensor.make_fx(attend)(*args)
    graph._tensor_constant0 = graph._buffers.pop("_tensor_constant0", bias)
    backend = torch._dynamo.lookup_backend("mma")
    reset_with_torch(backend)
    with torch.no_grad(), launches() as kernels:
        assert_same(backend(graph, args, options=options_for(NVIDIA))(*args), attend(*args))
    assert any(kernel.context.region.softmax for kernel in kernels)
