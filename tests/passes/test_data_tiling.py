"""Packed weights: right after every way of changing them, and packed once when frozen."""

import copy
from unittest import mock

import pytest
import torch
from torch import nn

import torch_mma_backend as mma
from tests.support import (
    AMD,
    DEVICE,
    NVIDIA,
    assert_same,
    both_vendors,
    check,
    compiled,
    entries,
    launches,
    rand,
    runnable,
    whole,
)
from torch_mma_backend.compat import lowering

pytestmark = [pytest.mark.numeric, pytest.mark.compilers(machine_code=False)]
HALF = {"dtype": torch.float16}


def packed(kernels):
    return [memory for kernel in kernels for memory in kernel.context.region.memories() if memory.tiles]


@pytest.fixture
def frozen():
    with torch._inductor.config.patch(freezing=True), torch.no_grad():
        yield


@pytest.mark.parametrize("target", runnable("gfx942", "gfx1100", "sm_80", "sm_90"))
def test_full_tiling_reads_and_writes_tiles(target):
    args = whole(70, 50, **HALF), whole(50, 33, **HALF)
    kernels = check(lambda a, b: (a @ b).sum(0), *args, target=target, data_tiling="full", exact=True)
    assert len(packed(kernels)) == 3


@both_vendors
def test_full_tiling_keeps_the_casts_of_an_epilogue(target):
    def fn(a, b):
        y = (a @ b).float() * 37
        return y.bfloat16().float() - y, y.half().float() - y

    args = whole(19, 37, **HALF, low=-5, high=5), whole(37, 23, **HALF, low=-5, high=5)
    assert all(error.any() for error in fn(*args))
    assert len(packed(check(fn, *args, target=target, data_tiling="full", exact=True))) == 3


def test_unfrozen_weights_never_go_stale():
    layer = nn.Linear(40, 24).to(DEVICE)
    x = rand(5, 40)
    run = compiled(layer, data_tiling="weights")
    optimizer = torch.optim.SGD(layer.parameters(), 0.1, fused=True)

    def step():
        layer(x).sum().backward()
        optimizer.step()

    for change in (
        step,
        lambda: layer.load_state_dict(nn.Linear(40, 24).state_dict()),
        lambda: layer.weight.data.mul_(3),
    ):
        change()
        with torch.no_grad(), launches() as kernels:
            assert_same(run(x), layer(x))
        assert packed(kernels)
    assert packed(check(nn.Linear(40, 24).to(DEVICE), x, data_tiling="weights")), "a second instance"


def test_auto_packs_nothing_that_is_not_frozen():
    assert not packed(check(nn.Linear(40, 24).to(DEVICE), rand(5, 40), inductor={"freezing": True}))


@pytest.mark.seam
@pytest.mark.parametrize(("target", "n"), [(AMD, 24), (NVIDIA, 27), (NVIDIA, 24)])
def test_frozen_weights_are_packed_once_where_it_pays(target, n, frozen):
    first = nn.Linear(40, n, **HALF).to(DEVICE)
    second = copy.deepcopy(first)
    x = whole(5, 40, **HALF)
    second.weight.mul_(-2)
    with mock.patch.object(lowering, "rearrange", side_effect=AssertionError("a pack is left in the graph")):
        for layer in first, second:  # the second finds the first's graph in Inductor's cache
            torch.compiler.reset()
            assert bool(packed(check(layer, x, target=target))) == ("gfx" in target or n == 27)


@both_vendors
def test_tied_weights_keep_their_plain_copy_and_the_report_counts_the_packed_one(target, frozen):
    model = nn.Sequential(nn.Embedding(35, 64, **HALF), nn.LayerNorm(64, **HALF), nn.Linear(64, 35, bias=False, **HALF))
    model[2].weight = model[0].weight
    model[0].weight.mul_(0.05)
    tokens = torch.tensor([0, 34, 7], device=DEVICE)
    assert packed(check(model.to(DEVICE), tokens, target=target))
    (entry,) = entries(model, tokens, target=target)
    assert entry["packed_bytes"] == 48 * 64 * 2


def test_one_layout_serves_every_row_count():
    layouts = [
        mma.plan(m, 256, 256, torch.float16, "gfx942", {"mma.data_tiling": "weights"}).to_dict() for m in (2, 512)
    ]
    assert layouts[0]["encodings"] == layouts[1]["encodings"] != {}


@pytest.mark.slow
@both_vendors
def test_an_operand_with_odd_rows_is_aligned_where_it_is_reused(target):
    def gradients(grad, weight, x):
        return grad @ weight, grad.T @ x

    args = whole(256, 259, **HALF), whole(259, 512, **HALF), whole(256, 512, **HALF)
    for kernel in check(gradients, *args, target=target, exact=True):
        assert kernel.context.region.inputs[0].strides == (264, 1)


def test_an_8_bit_operand_that_is_reused_is_made_k_contiguous():
    a = whole(512, 256, dtype=torch.int8)
    b = whole(256, 272, dtype=torch.int8)
    (kernel,) = check(lambda a, b: torch._int_mm(a, b) + 1, a, b, target=NVIDIA, exact=True)
    assert kernel.context.region.products[0].rhs[0].memory.access.contiguous_axis() == "k"


@pytest.mark.parametrize("freezing", [False, True])
@pytest.mark.parametrize(
    "then",
    [
        lambda model: model.codes.add_(1),
        lambda model: model.codes[3].neg_(),
        lambda model: model.scales.mul_(2),
        lambda model: model.codes.as_strided((4, 4), (3, 1), 2) + 1,
    ],
)
def test_only_reads_of_values_go_to_packed_codes(then, freezing):
    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.codes = nn.Buffer(whole(16, 32, dtype=torch.int8))
            self.scales = nn.Buffer(whole(16, 1, low=1))

        def forward(self, x):
            return x @ (self.codes * self.scales).T, then(self)

    ours = Layer()
    x = whole(6, 32)
    eager = copy.deepcopy(ours)
    run = compiled(ours, data_tiling="weights")
    for _ in range(2):
        with torch._inductor.config.patch(freezing=freezing), torch.no_grad(), launches() as kernels:
            assert_same((run(x), ours.state_dict()), (eager(x), eager.state_dict()), exact=True)
        assert packed(kernels) or (freezing and kernels)
