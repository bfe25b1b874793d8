"""Activation checkpointing saves no more with our passes than without them."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from tests.support import DEVICE, NVIDIA, assert_same, compiled, launches, whole

pytestmark = [pytest.mark.numeric, pytest.mark.seam, pytest.mark.compilers(machine_code=False, loops="aten and packs")]


def saved_shapes(fn, x, own, data_tiling):
    """Of what compiled `fn` saves, apart from `x` and its `own` tensors. Also checks the gradient."""
    with launches() as kernels:
        y = compiled(fn, data_tiling=data_tiling, candidate=0)(x)
    assert any(memory.tiles for kernel in kernels for memory in kernel.context.region.memories())
    known = {tensor.data_ptr() for tensor in (x, *own)}
    shapes = [tuple(tensor.shape) for tensor in y.grad_fn.saved_tensors if tensor.data_ptr() not in known]
    assert_same(torch.autograd.grad(y.sum(), x), torch.autograd.grad(fn(x).sum(), x))
    return shapes


def mlp():
    return nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 16), nn.Tanh()).to(DEVICE)


@pytest.mark.parametrize("data_tiling", ["full", "weights"])
def test_packing_saves_only_what_passes_between_blocks(data_tiling):
    model = mlp()

    def twice(x):
        return checkpoint(model, checkpoint(model, x, use_reentrant=False), use_reentrant=False)

    assert saved_shapes(twice, whole(40, 16).requires_grad_(), model.parameters(), data_tiling) == [(40, 16)]


@pytest.mark.parametrize("data_tiling", ["full", "weights"])
def test_a_policy_that_saves_products_saves_no_packs(data_tiling):
    model = mlp()
    policy = partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])

    def fn(x):
        return checkpoint(model, x, use_reentrant=False, context_fn=policy)

    shapes = saved_shapes(fn, whole(40, 16).requires_grad_(), model.parameters(), data_tiling)
    assert sorted(shapes) == [(40, 16), (40, 64)]


def test_packed_codes_are_not_saved():
    codes = nn.Parameter(whole(32, 32, dtype=torch.int8), requires_grad=False)

    def block(x):
        return F.linear(x, codes.float()).relu()

    def twice(x):
        return checkpoint(block, checkpoint(block, x, use_reentrant=False), use_reentrant=False)

    assert saved_shapes(twice, whole(40, 32).requires_grad_(), [codes], "weights") == [(40, 32)]


def test_a_loss_in_checkpointed_chunks():
    def part(x, w, labels):
        return F.cross_entropy((F.linear(x, w).float() / 30).tanh() * 30, labels, reduction="sum")

    def loss(x, w, labels):
        chunks = zip(x.chunk(8), labels.chunk(8), strict=True)
        return sum(checkpoint(part, rows, w, some, use_reentrant=False) for rows, some in chunks)

    x, w = (whole(rows, 32, dtype=torch.bfloat16).requires_grad_() for rows in (48, 64))
    labels = whole(48, dtype=torch.int64, low=0, high=63)
    out = compiled(loss, NVIDIA, candidate=0)(x, w, labels)
    with launches() as kernels:
        got = torch.autograd.grad(out, (x, w))
    torch.testing.assert_close(got, torch.autograd.grad(loss(x, w, labels), (x, w)), rtol=0.05, atol=0.25)
    assert max(len(kernel.context.region.products) for kernel in kernels) <= 2, "two chunks' logits live at most"
