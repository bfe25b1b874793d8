"""What is fused into one launch, and that the result is eager's."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support import DEVICE, assert_same, both_vendors, check, compiled, findings, launches, rand, regions, whole

pytestmark = [pytest.mark.numeric, pytest.mark.compilers(machine_code=False)]
HALF = {"dtype": torch.float16}


def region_of(kernels):
    (kernel,) = kernels
    return kernel.context.region


@both_vendors
def test_siblings_of_different_widths_share_a_launch(target):
    def qkv(x, wq, wk, wv, bias):
        q = F.linear(x, wq, bias)
        k = F.linear(x, wk).relu()
        v = F.linear(x, wv)
        return q.view(2, 9, 4, 24).transpose(1, 2).contiguous(), k, v

    args = rand(2, 9, 40), rand(96, 40), rand(24, 40), rand(17, 40), rand(96)
    region = region_of(check(qkv, *args, target=target))
    assert [section.n for section in region.sections] == [96, 24, 17]
    assert len(region.inputs) == 5, "the weights are read where they lie"
    assert region.outputs[0].shape == (2, 4, 9, 24), "the heads are stored split"


@both_vendors
@pytest.mark.parametrize("activation", [F.silu, F.gelu])
def test_a_gated_activation_writes_only_its_product(target, activation):
    def gated(x, gate, up):
        return activation(F.linear(x, gate)) * F.linear(x, up)

    region = region_of(check(gated, whole(3, 7, 48, **HALF), *whole(2, 40, 48, **HALF), target=target))
    (section,) = region.sections
    assert (section.accumulators, len(section.loops()), len(region.outputs)) == (2, 1, 1)


@pytest.mark.parametrize("cut", [lambda y: y.chunk(2, -1), lambda y: (y[..., 24:], y[..., :24])])
def test_one_weight_split_in_halves(cut):
    def gated(x, weight, bias):
        gate, up = cut(F.linear(x, weight, bias))
        return F.silu(gate) * up

    region = region_of(check(gated, rand(2, 5, 33), rand(48, 33), rand(48)))
    assert (region.n, region.sections[0].accumulators, len(region.outputs)) == (24, 2, 1)


def test_halves_that_are_also_needed_whole_are_stored_whole():
    def gated(x, weight):
        y = x @ weight
        gate, up = y.chunk(2, -1)
        return gate.sigmoid() * up, y

    region = region_of(check(gated, rand(9, 33), rand(33, 48)))
    assert len(region.sections[0].stores) == 3


@both_vendors
def test_a_sum_of_products_has_one_accumulator(target):
    args = [rand(*shape) for k in (16, 37, 5) for shape in [(19, k), (k, 23)]]
    region = region_of(check(lambda a, b, c, d, e, f: a @ b + c @ d + e @ f, *args, target=target))
    assert (len(region.products), region.sections[0].accumulators) == (3, 1)


def test_lora_adds_its_second_product_to_the_base():
    def lora(x, weight, down, up):
        return F.linear(x, weight) + F.linear(F.linear(x, down), up) * 0.25

    first, second = check(lora, rand(2, 6, 32), rand(40, 32), rand(4, 32), rand(40, 4))
    assert [len(kernel.context.region.products) for kernel in (first, second)] == [1, 2]


def test_a_product_of_a_product_is_never_its_own_partner():
    def chain(x, a, b):
        y = x @ a
        return y + y.relu() @ b + x @ (y.T @ x)

    assert len(check(chain, *whole(3, 16, 16), exact=True)) >= 3


def test_no_read_moves_past_a_write():
    def fn(x, a, b):
        first = x @ a
        b.mul_(2)
        x.add_(1)
        return first * (x @ b), x @ a

    ours = [whole(16, 16, low=-3, high=3) for _ in range(3)]
    eager = [tensor.clone() for tensor in ours]
    with launches() as kernels:
        assert_same((compiled(fn)(*ours), ours), (fn(*eager), eager), exact=True)
    assert kernels


def test_the_square_before_a_norm_stays_with_inductor():
    def block(x, weight, residual):
        h = x @ weight + residual
        return h, F.rms_norm(h, (32,))

    region = region_of(check(block, whole(8, 16, **HALF), whole(16, 32, **HALF), whole(8, 32, **HALF)))
    assert len(region.outputs) == 1
    assert "add" in {op.kind for op in region.ops()}


def test_a_norm_of_an_inputs_many_rows_stays_with_inductor():
    (found,) = findings(lambda x, g, w: F.rms_norm(x, (64,), g) @ w, rand(40, 64), rand(64), rand(64, 32))
    assert found.claimed
    assert not found.fused


def test_a_prologue_is_refused_where_it_would_be_recomputed_too_often():
    def cast(x, weight):
        return x @ weight.bfloat16()

    weight = torch.empty(4096, 4096, device="meta")
    few, many = (
        findings(cast, torch.empty(m, 4096, dtype=torch.bfloat16, device="meta"), weight)[0] for m in (16, 8192)
    )
    assert few.fused == ("convert_element_type",)
    assert not many.fused
    assert "recomputed" in many.notes[0]


def test_autocast_reads_f32_weights_in_the_kernel():
    layer = nn.Linear(32, 24).to(DEVICE)
    with torch.autocast(DEVICE, torch.bfloat16):
        region = region_of(check(layer, rand(8, 32)))
    assert {buffer.dtype for buffer in region.inputs} == {"float32"}


def test_gathered_rows_are_read_in_place_and_checked():
    table = rand(50, 24)
    weight = rand(24, 16)
    rows = torch.tensor([[3, 49], [0, 3], [7, 8]], device=DEVICE)
    region = region_of(check(lambda t, r, w: F.embedding(r, t) @ w, table, rows, weight))
    assert any(memory.gather for memory in region.memories())
    if DEVICE == "cpu":  # on a GPU a failed assertion ends the process's use of it
        for bad in (50, -1):
            with pytest.raises(RuntimeError, match="out of bounds"):
                compiled(lambda t, r, w: F.embedding(r, t) @ w)(table, torch.full_like(rows, bad), weight)


def test_scalars_that_are_only_known_at_run_time():
    def fn(a, b, scale, count):
        return (a @ b) * scale + count - a.shape[0]

    run = compiled(fn, dynamic=True)
    for rows, scale, count in (5, 0.5, 3), (9, 1 + 2**-20, -(2**40)):
        args = rand(rows, 16), rand(16, 8), scale, count
        with launches() as kernels:
            assert_same(run(*args), fn(*args))
    assert {"scalar", "size"} <= {op.kind for op in region_of(kernels).ops()}


def test_training_keeps_preactivations_and_fuses_their_gradients():
    mlp = nn.Sequential(nn.Linear(24, 40), nn.GELU(), nn.Linear(40, 8)).to(DEVICE)
    x = rand(3, 5, 24)
    want = torch.autograd.grad(mlp(x).square().sum(), mlp.parameters())
    with launches() as forward:
        out = compiled(mlp, dynamic=True)(x)
    with launches() as backward:
        assert_same(torch.autograd.grad(out.square().sum(), mlp.parameters()), want)
    assert len(forward[0].context.region.outputs) == 2
    assert any(op.kind == "erf" for kernel in backward for op in kernel.context.region.ops())
    assert sum(not isinstance(kernel.context.region.k, int) for kernel in regions(backward)) == 2


def test_equal_layers_share_one_kernel():
    layers = nn.Sequential(*(module for _ in range(4) for module in (nn.Linear(16, 16), nn.Tanh()))).to(DEVICE)
    kernels = check(layers, rand(4, 16))
    assert len(kernels) == 4
    assert len(set(map(id, kernels))) == 1
