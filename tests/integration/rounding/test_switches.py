"""torch's precision switches count as they stand at each call."""

import pytest
import torch
import torch.nn.functional as F

import torch_mma_backend as mma
from tests.programs.back_to_back import at_any_size, mlp_arguments, sparse
from tests.support import DEVICE, NVIDIA, assert_same, compiled, launches, rand, regions, runnable, whole
from torch_mma_backend.ir.dtype import DType
from torch_mma_backend.ir.region import Follows
from torch_mma_backend.runtime import history

pytestmark = [pytest.mark.numeric, pytest.mark.usefixtures("switches")]
slow = pytest.mark.slow
MATMUL = torch.backends.cuda.matmul
CONVOLUTION = torch.backends.cudnn.conv
F16 = torch.float16


def types_of(run, *args):
    """The result, and the types of the regions that ran."""
    with launches() as kernels:
        result = run(*args)
    assert regions(kernels)
    return result, [kernel.context.region.types for kernel in regions(kernels)]


@pytest.mark.seam
@pytest.mark.parametrize("first", [True, pytest.param(False, marks=slow)])
def test_f16_accumulation_follows_its_switch_also_from_the_cache(first):
    def layer(x, w):
        return (x @ w).abs()

    x = torch.full((16, 2048), 300.0, dtype=F16, device=DEVICE)
    w = whole(2048, 32, dtype=F16, low=16, high=16)
    w[1024:] = -16  # the sum passes 65,504 on its way to 0
    for _ in "compiled", "cached":
        torch.compiler.reset()
        run = compiled(layer, NVIDIA, candidate=0)
        for is_on in first, not first, first:
            MATMUL.allow_fp16_accumulation = is_on
            result, (types,) = types_of(run, x, w)
            assert types.accumulator is (DType.F16 if is_on else DType.F32)
            assert is_on or not result.any()


@slow
def test_a_sum_whose_scale_comes_after_it_stays_in_f32():
    run = compiled(lambda x, codes, scales: x @ (codes.half() * scales), NVIDIA, candidate=0)
    args = rand(70, 64, dtype=F16) * 1000, whole(64, 32, dtype=torch.int8, low=0, high=127), rand(32, dtype=F16) / 1000
    before = run(*args)
    MATMUL.allow_fp16_accumulation = True
    assert_same(run(*args), before)


@pytest.mark.parametrize("candidate", [0, pytest.param("vendor", marks=slow)])
def test_a_convolution_follows_its_own_switch(candidate):
    MATMUL.fp32_precision = "tf32"
    run = compiled(lambda x, w: F.conv2d(x, w).relu(), NVIDIA, candidate=candidate)
    x = whole(2, 32, 4, 4, low=4096, high=8191)
    w = torch.eye(32, device=DEVICE)[..., None, None]
    for setting in "tf32", "ieee":
        CONVOLUTION.fp32_precision = setting
        with launches() as kernels:
            result = run(x, w)
    assert [kernel.context.region.types.lhs for kernel in regions(kernels)] == [DType.F32]
    assert torch.equal(result, x)


@slow
def test_a_convolution_never_accumulates_in_f16():
    MATMUL.allow_fp16_accumulation = True
    run = compiled(F.conv2d, NVIDIA, candidate="vendor")
    _, (types,) = types_of(run, rand(2, 32, 4, 4, dtype=F16), rand(32, 32, 1, 1, dtype=F16))
    assert types.accumulator is DType.F32


@pytest.mark.parametrize(("forward", "backward"), [("tf32", "ieee"), pytest.param("ieee", "tf32", marks=slow)])
def test_a_switch_may_change_between_the_passes(forward, backward):
    run = compiled(torch.mm, NVIDIA, candidate=0)
    x = rand(32, 32).requires_grad_()
    seed = whole(32, 32, low=4096, high=8191)
    for _ in "before the backward graph is compiled", "after":
        MATMUL.fp32_precision = forward
        result = run(x, torch.eye(32, device=DEVICE))
        MATMUL.fp32_precision = backward
        (gradient,), (types,) = types_of(torch.autograd.grad, result, x, seed)
        assert types.lhs is (DType.TF32 if backward == "tf32" else DType.F32)
        assert backward == "tf32" or torch.equal(gradient, seed)


@slow
def test_recomputed_logits_keep_the_precision_of_the_forward_pass():
    run = compiled(lambda x, w, labels: F.cross_entropy(x @ w.T, labels), NVIDIA, candidate="vendor")
    x = rand(20, 32).requires_grad_()
    loss = run(x, rand(300, 32), whole(20, dtype=torch.int64, low=0, high=299))
    MATMUL.fp32_precision = "tf32"
    _, types = types_of(torch.autograd.grad, loss, x)
    assert {(region_types.follows, region_types.lhs) for region_types in types} == {(Follows.FORWARD_PASS, DType.F32)}


@slow
def test_a_chain_that_formed_under_tf32_runs_without_it():
    x, weights, _ = mlp_arguments(40, (32, 64, 32), sparse, dtype=torch.float32)
    x.requires_grad_()
    MATMUL.fp32_precision = "tf32"
    with at_any_size():
        result = compiled(lambda x, a, b: x @ a.T @ b.T, NVIDIA, candidate=0)(x, *weights)
        MATMUL.fp32_precision = "ieee"
        with launches() as kernels:
            got = torch.autograd.grad(result, x, x)
    assert_same(got[0], x @ weights[1] @ weights[0], exact=True)
    assert [kernel.context.config.kind for kernel in regions(kernels)] == ["tiled"] * 2
    assert any(finding.spec.region.is_chain and finding.is_gradient for finding in history.findings())


@pytest.mark.seam
@pytest.mark.parametrize("target", runnable("gfx90a"))
def test_mi200_keeps_subnormal_gradients(target):
    x = rand(32, 64, dtype=F16).requires_grad_()
    w = rand(96, 64, dtype=F16)
    seed = rand(32, 96, dtype=F16) * 2e-5
    (got,) = torch.autograd.grad(compiled(F.linear, target)(x, w), x, seed)
    exact = seed.double() @ w.double()
    assert (got - exact).norm() < 2**-8 * exact.norm()
    if target == "gfx90a":
        forward, backward = (matmul["kernels"][0]["intrinsic"] for matmul in mma.what_ran().to_dict()["matmuls"])
        assert "bf16" not in forward and "bf16" in backward
