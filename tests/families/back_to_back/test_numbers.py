"""Chained kernels against eager. Sums are small whole numbers, so most results must be equal to the bit."""

import pytest
import torch
import torch.nn.functional as F

from tests.programs.back_to_back import at_any_size, mlp, mlp_arguments, sparse, specs_of, vision_arguments, vision_mlp
from tests.support import (
    AMD,
    DEVICE,
    NVIDIA,
    assert_same,
    both_vendors,
    check,
    compiled,
    launches,
    rand,
    runnable,
    whole,
)
from torch_mma_backend.runtime.check import ranked_schedules
from torch_mma_backend.runtime.module import module_for
from torch_mma_backend.runtime.reference import run_reference
from torch_mma_backend.runtime.scratch import Scratch, Values

pytestmark = [pytest.mark.numeric, pytest.mark.compilers(machine_code=False, loops="aten")]


@pytest.fixture(autouse=True)
def chaining():
    with at_any_size():
        yield


def check_chained(fn, *args, target=AMD, **options):
    """One chained kernel gives eager's results. Returns its region."""
    (kernel,) = check(fn, *args, target=target, candidate=0, **{"exact": True, **options})
    assert kernel.context.config.kind == "chained"
    return kernel.context.region


@pytest.mark.seam
@both_vendors
@pytest.mark.parametrize("widths", [(63, 64, 64, 4), (96, 300, 96), (300, 20, 150)], ids=["held", "chunks", "swept"])
def test_an_mlp_is_one_kernel(target, widths):
    region = check_chained(mlp, *mlp_arguments(37, widths, sparse), target=target)
    assert len(region.on_chip) == len(widths) - 2


@pytest.mark.sampled
@pytest.mark.slow
@pytest.mark.parametrize("target", runnable("gfx950", "gfx1100", "sm_80", "sm_100"))
@pytest.mark.parametrize(
    ("widths", "dtype"),
    [((3, 48, 1, 160, 200, 1), torch.float16), ((33, 520, 192, 7), torch.bfloat16), ((300, 384, 80), torch.float16)],
)
def test_on_other_chips_and_at_awkward_widths(target, widths, dtype):
    check_chained(mlp, *mlp_arguments(21, widths, sparse, dtype=dtype), target=target)


@pytest.mark.skipif(AMD != "gfx942", reason="few chips have a matrix instruction for f32")
def test_f32_on_matrix_cores():
    check_chained(mlp, *mlp_arguments(21, (20, 96, 5), sparse, dtype=torch.float32))


def test_each_intermediate_is_rounded_as_in_eager():
    def fn(x, w, v):
        return (x @ w) @ v

    # The hidden layer is 257, which bf16 rounds to 256. Unrounded, the result would be 1.
    x, w, v = (torch.zeros(shape, dtype=torch.bfloat16, device=DEVICE) for shape in [(16, 16)] * 3)
    x[:, :2] = 1
    w[0, :2] = 256
    w[1, 0] = 1
    v[0] = 1
    v[1] = -1
    assert not fn(x, w, v).any()
    check_chained(fn, x, w, v)


@pytest.mark.parametrize("hidden", [20, 300])
def test_what_an_epilogue_makes_of_padding_stays_out_of_the_next_sum(hidden):
    def fn(x, w, v):
        return (4 / (x @ w)) @ v

    x = torch.ones(18, 1, device=DEVICE).half()
    w = 2.0 ** whole(1, hidden, dtype=torch.float16, low=0)
    check_chained(fn, x.expand(18, 2) / 2, w.expand(2, hidden), sparse(8, hidden, dtype=torch.float16).T)


def test_residuals_gates_and_heads():
    def fn(x, w0, w1, gate, up, down, head, other):
        hidden = F.linear(x, w0).relu()
        hidden = hidden + F.linear(hidden, w1)
        hidden = F.linear(F.linear(hidden, gate).clamp(0, 2) * F.linear(hidden, up).clamp(-2, 2), down)
        return F.linear(hidden, head), F.linear(hidden, other).relu()

    shapes = (19, 24), (48, 24), (48, 48), (200, 48), (200, 48), (32, 200), (1, 32), (3, 32)
    region = check_chained(fn, *(sparse(*shape, dtype=torch.float16) for shape in shapes), target=NVIDIA)
    assert [section.n for section in region.sections] == [48, 48, 200, 32, 1, 3]


def test_gathered_rows_and_weights_that_are_cast():
    def fn(table, rows, w, v):
        return F.linear(F.linear(table[rows], w.half()).relu(), v.half())

    weights = sparse(32, 24, dtype=torch.float32), sparse(5, 32, dtype=torch.float32)
    check_chained(fn, sparse(50, 24, dtype=torch.float16), torch.randint(-50, 50, (33,), device=DEVICE), *weights)


def test_an_adapter_for_each_sequence():
    check_chained(lambda x, a, b: x + 2 * (x @ a @ b), sparse(3, 18, 272), sparse(3, 8, 272).mT, sparse(3, 272, 8).mT)


def test_gelu_in_chunks():
    check_chained(vision_mlp, *vision_arguments(2, 9, 96, lambda *shape: rand(*shape).half() / 8), exact=False)


def test_dynamic_rows():
    run = compiled(mlp, NVIDIA, None, candidate=0)
    _, weights, biases = mlp_arguments(1, (24, 32, 5), sparse)
    with launches() as kernels:
        for rows in 9, 70:
            x = sparse(2, rows, 24)
            torch._dynamo.mark_dynamic(x, 1)
            assert_same(run(x, weights, biases), mlp(x, weights, biases), exact=True)
    assert [kernel.context.region.is_chain and bool(kernel.context.region.symbols) for kernel in kernels] == [
        True,
        True,
    ]


@pytest.mark.parametrize("widths", [(24, 32, 32, 32, 5), (24, 200, 24)])
def test_training_stores_what_the_backward_pass_needs(widths):
    x, weights, biases = mlp_arguments(20, widths, sparse, dtype=torch.float16)
    leaves = [tensor.requires_grad_() for tensor in (x, *weights, *biases)]
    seed = sparse(20, widths[-1]).half()

    def step(fn):
        result = fn(x, weights, biases)
        return result, torch.autograd.grad(result, leaves, seed)

    with launches() as kernels:
        got = step(compiled(mlp, candidate=0))
    torch.testing.assert_close(got, step(mlp), rtol=0, atol=0)
    forward = kernels[0].context.region
    assert len(forward.intermediates) == len(widths) - 2
    assert not forward.on_chip


@pytest.mark.seam
@both_vendors
def test_every_candidate_the_vendor_and_the_reference_agree_with_eager(target):
    x, weights, biases = arguments = mlp_arguments(70, (24, 200, 40, 3), sparse)
    (spec,) = specs_of(mlp, *arguments, target=target)
    schedules = ranked_schedules(spec, spec.plan.variants[0])
    assert {schedule.kind for schedule in schedules} == {"chained", "unchained"}
    for candidate in ["vendor", *range(1, len(schedules))]:
        torch.compiler.reset()
        kernels = check(mlp, *arguments, target=target, candidate=candidate, exact=True)
        assert len(kernels) == (0 if candidate == "vendor" else len(schedules[candidate].parts) or 1)
    result = x.new_empty(70, 3)
    named = {"a": x, **{f"b{i}": w for i, w in enumerate(weights)}, **{f"c{i}": b for i, b in enumerate(biases)}}
    run_reference(spec.region, *(named[buffer.name] for buffer in spec.region.inputs), result)
    assert_same(result, mlp(*arguments), exact=True)


def test_autotunings_values_stay_finite_through_a_deep_chain():
    (spec,) = specs_of(mlp, *mlp_arguments(16, [64] * 12, sparse, dtype=torch.float16))
    scratch = Scratch(spec.region, module_for(spec).namespace["example"](DEVICE))
    scratch.fill(Values.WHOLE)
    run_reference(spec.region, *scratch.args)
    assert 0 < scratch.args[-1].abs().max() < 2048


@pytest.mark.parametrize("order", ["adapter last", "adapter first", "heads"])
def test_a_product_over_all_rows_takes_in_a_batched_one(order):
    def fn(x, w, bias, t, b):
        if order == "heads":
            return (F.linear(x, w, bias) - 3 * (t @ b)).unflatten(-1, (2, 12)).transpose(1, 2).contiguous()
        return F.linear(x, w) + t @ b if order == "adapter last" else (t @ b + F.linear(x, w)).relu()

    arguments = sparse(3, 18, 40), sparse(24, 40), sparse(24), sparse(3, 18, 8), sparse(3, 24, 8).mT
    for candidate in 0, "vendor":
        torch.compiler.reset()
        assert_same(compiled(fn, candidate=candidate)(*arguments), fn(*arguments), exact=True)
    (kernel,) = check(fn, *arguments, candidate=0, dynamic=None, exact=True)
    assert (kernel.context.region.batch, len(kernel.context.region.products)) == (3, 2)
