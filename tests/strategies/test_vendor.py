"""The vendor's path gives eager's results."""

import re
from contextlib import ExitStack
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses import FakeTensorMode

import torch_mma_backend as mma
from tests.families.dequantising.test_weight_only import Quantised
from tests.programs.scaled import blocks, fp8_of, mx
from tests.support import AMD, DEVICE, NVIDIA, assert_same, both_vendors, compiled, findings, rand, runnable, whole
from torch_mma_backend.runtime.kernels import InterpretedKernel
from torch_mma_backend.runtime.module import module_for
from torch_mma_backend.strategies.vendor import VENDOR
from torch_mma_backend.testing import assert_accurate, count_matmuls

pytestmark = pytest.mark.numeric
F16 = torch.float16
BF16 = torch.bfloat16


def by_vendor(fn, *args, target=NVIDIA, dynamic=False, **options):
    """The result, and the source that gave it."""
    with torch.no_grad(), count_matmuls() as count:
        got = compiled(fn, target, dynamic, candidate="vendor", **options)(*args)
    kernels = [kernel for entry in mma.what_ran().to_dict()["matmuls"] for kernel in entry["kernels"]]
    assert {kernel["kind"] for kernel in kernels} == {"vendor"}, [kernel["notes"] for kernel in kernels]
    assert count.delegated_flops
    assert not count.flops
    return got, kernels[0]["source"]


def siblings():
    def fn(x, q, k, bias):
        return F.linear(x, q, bias), F.linear(x, k)

    return fn, whole(2, 9, 40), whole(24, 40), whole(17, 40), whole(24)


def gated():
    return (
        lambda x, w, y, v: (lambda g, u: g.relu() * u + (x @ v + y @ v))(*(x @ w).chunk(2, -1)),
        whole(9, 16),
        whole(16, 24),
        whole(9, 16),
        whole(16, 12),
    )


def batched():
    return (
        lambda c, a, b: (torch.baddbmm(c, a, b), torch.bmm(a * 2, b).tanh()),
        whole(3, 1, 7),
        whole(3, 5, 8),
        whole(3, 8, 7),
    )


def gathered():
    return (
        lambda table, rows, w: table[rows] @ w.half().float(),
        whole(9, 16),
        whole(30, dtype=torch.int64),
        whole(16, 8),
    )


def patches():
    return lambda x, w: F.conv2d(x, w, stride=4), whole(2, 3, 8, 12), whole(10, 3, 4, 4)


def int4():
    return Quantised("int4, group, zero", 128, torch.float32), whole(5, 128)


def linear():
    return nn.Sequential(nn.Linear(40, 24), nn.ReLU()).to(DEVICE), whole(5, 40)


def int8():
    return lambda a, b: torch._int_mm(a, b.T) * 0.5, *whole(2, 24, 32, dtype=torch.int8)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "tiling"),
    [
        *((case, "auto") for case in (siblings, gated, batched, gathered, patches, int4, int8)),
        (int4, "weights"),
        (linear, "weights"),
        (linear, "full"),
    ],
)
def test_the_vendor_computes_every_kind_of_region(case, tiling):
    fn, *args = case()
    with torch.no_grad():
        assert_same(by_vendor(fn, *args, target=AMD, data_tiling=tiling)[0], fn(*args))


@both_vendors
def test_a_moved_scale_meets_the_unrounded_product(target):
    def fn(x, codes, scales):
        return F.linear(x, codes.half() * scales)

    x = whole(8, 256, dtype=F16)
    x[:, 7] = 900
    args = x, whole(32, 256, dtype=torch.int8, low=-127, high=127), torch.full((32, 1), 2.0**-10).to(x)
    assert_same(by_vendor(fn, *args, target=target)[0], fn(*args))


@pytest.mark.parametrize("bias", [lambda c: c, lambda c: c * 2, lambda c: None], ids=["loaded", "computed", "none"])
def test_alpha_comes_before_the_rounding(bias):
    def fn(c, a, b):
        return torch.baddbmm(c if bias(c) is None else bias(c), a, b, alpha=2**-8, beta=int(bias(c) is not None))

    c, a, b = whole(2, 1, 8, dtype=F16), *torch.full((2, 2, 8, 8), 128.0, dtype=F16, device=DEVICE)
    assert_same(by_vendor(fn, c, a, b)[0], fn(c.double(), a.double(), b.double()).half(), exact=True)


@pytest.mark.parametrize(
    "bias", [lambda b: b, lambda b: (b.float() * 1.0).abs().neg().bfloat16()], ids=["loaded", "computed"]
)
def test_the_bias_comes_before_the_rounding(bias):
    w = torch.full((8, 64), 16.0, dtype=BF16, device=DEVICE)
    w[:, 0] = 19  # each product is 1027, which bf16 can't hold
    args = torch.ones_like(w), w, torch.full((8,), -1024.0).to(w)
    assert (by_vendor(lambda x, w, b: F.linear(x, w, bias(b)).relu(), *args)[0] == 3).all()


@pytest.mark.parametrize("dtype", [torch.bool, torch.int8, BF16])
def test_casts_are_kept(dtype):
    def fn(x, w, b):
        return F.linear(x, w, b).to(dtype).float()

    args = whole(8, 16), whole(8, 16), whole(8) + 2**-10
    assert_same(by_vendor(fn, *args)[0], fn(*args), exact=True)


def test_a_factor_of_zero_keeps_its_nans():
    args = whole(8, 16), whole(16, 8), torch.full((8,), torch.nan, device=DEVICE)
    assert by_vendor(lambda x, w, b: x @ w + b * 0, *args)[0].isnan().all()


@pytest.mark.parametrize("rows", [1, 8])
def test_a_linear_layer_is_eagers_one_call_with_a_vector_for_its_bias(rows):
    args = rand(rows, 16, dtype=BF16), rand(24, 16, dtype=BF16), rand(24, dtype=BF16)
    got, source = by_vendor(F.linear, *args)
    assert_same(got, F.linear(*args), exact=True)
    assert "torch.addmm(c.as_strided([24], [1])," in source
    assert "@triton.jit" not in source


def out_dtype(target):
    a = whole(8, 512, dtype=BF16, low=1)
    b = whole(512, 16, dtype=BF16, low=1)
    return lambda a, b: torch.mm(a, b, out_dtype=torch.float32), (a, b), a.float() @ b.float()


def fp8(target, scales, n=32, k=64, bias=True):
    a = whole(8, k, dtype=fp8_of(target))
    b = whole(n, k, dtype=fp8_of(target))
    c = whole(n, dtype=BF16)
    sa, sb = (2.0 ** whole(*shape) for shape in scales)
    want = (a.double() @ b.double().T * sa * sb + c * bias).to(BF16).relu()

    def fn(a, b, sa, sb, c):
        return torch._scaled_mm(a, b.T, sa, sb, bias=c if bias else None, out_dtype=BF16).relu()

    return fn, (a, b, sa, sb, c), want


def computed_scales(target):
    fn, (a, b, sa, sb, c), want = fp8(target, [(8, 1), (1, 32)])
    return lambda a, b, sa, sb, c: fn(a, b, 1 / sa, sb, c), (a, b, 1 / sa, sb, c), want


def block_scaled(first, second, scale_a, scale_b):
    a, _, wide_a = first
    b, _, wide_b = second
    want = (wide_a.double() @ wide_b.double().T).to(BF16)
    return lambda a, b, sa, sb: torch._scaled_mm(a, b.T, sa, sb, out_dtype=BF16), (a, b, scale_a, scale_b), want


def blocks_of_128(target):
    first = blocks(16, 512, fp8_of(target), 1)
    second = blocks(256, 512, fp8_of(target), 128)
    return block_scaled(first, second, first[1].T.contiguous().T, second[1].T)


def microscaled(target, bits):
    first = mx(128, 128, bits, target)
    second = mx(128, 128, bits, target)
    return block_scaled(first, second, first[1], second[1])


def experts(target):
    def fn(x, rows, codes, scales, ends):
        gate, up = torch._grouped_mm(x[rows], (codes.to(BF16) * scales).mT, ends).chunk(2, -1)
        return gate.relu() * up

    ends = torch.tensor([8, 8, 24], dtype=torch.int32, device=DEVICE)
    args = whole(5, 32, dtype=BF16), whole(24, dtype=torch.int64), whole(3, 16, 32, dtype=torch.int8)
    args += whole(3, 16, 1, dtype=BF16), ends
    return fn, args, fn(*args)


def experts_gradient(target):
    def fn(x, grad, ends):
        return torch._grouped_mm((x * 2).T, grad, ends)

    ends = torch.tensor([5, 13, 24], dtype=torch.int32, device=DEVICE)
    args = whole(24, 32, dtype=BF16), whole(24, 16, dtype=BF16), ends
    return fn, args, fn(*args)


FORMS = {
    "out_dtype": (out_dtype, "gfx942", "out_dtype=torch.float32"),
    "fp8 by tensor": (lambda target: fp8(target, [(), ()]), "gfx942", "_scaled_mm.*bias=.*torch.bfloat16"),
    "fp8 by row": (lambda target: fp8(target, [(8, 1), (1, 32)]), "sm_90", "_scaled_mm.*bias=.*torch.bfloat16"),
    "fp8, computed scales": (computed_scales, "sm_89", "_scaled_mm.*operand0.*bias=.*torch.bfloat16"),
    "fp8 by block": (blocks_of_128, "sm_90", "_scaled_mm"),
    "MXFP8": (lambda target: microscaled(target, 8), "sm_100", "_scaled_mm.*e8m0"),
    "MXFP4": (lambda target: microscaled(target, 4), "gfx950", "_scaled_mm.*e2m1.*e8m0"),
    "experts": (experts, "sm_90", "_grouped_mm"),
    "experts' gradient": (experts_gradient, "gfx942", "_grouped_mm"),
}


@pytest.mark.seam
@pytest.mark.parametrize("name", FORMS)
def test_each_form_is_the_librarys_own_call(name):
    make, target, call = FORMS[name]
    if target not in runnable(target):
        pytest.skip("for another GPU")
    fn, args, want = make(target)
    got, source = by_vendor(fn, *args, target=target)
    assert_same(got, want)
    assert re.search(call, source)


def without_out(function, *args, out=None, **options):
    """Not every `out=` overload takes fake tensors."""
    result = function(*args, **options)
    assert out is None or (out.dtype, out.shape) == (result.dtype, result.shape)
    return result


@pytest.mark.skipif(DEVICE == "cuda", reason="it stands in for a GPU")
@pytest.mark.parametrize("name", [name for name in FORMS if name != "MXFP4"])  # that one needs a ROCm build
def test_torch_accepts_each_call_for_cuda_tensors(name):
    """Its checks of layouts and types, on fake tensors."""
    make, target, _ = FORMS[name]
    fn, args, _ = make(target)
    (found,) = findings(fn, *args, target=target, dynamic=False)
    program = module_for(found.spec, found.spec.plan.variants[0], VENDOR)
    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(program.namespace, torch=torch))
        stack.enter_context(mock.patch.object(InterpretedKernel, "_launch"))
        stack.enter_context(FakeTensorMode())
        name = re.search(r"torch.(\w*mm)\(", program.generated.source)[1]
        call = stack.enter_context(mock.patch.object(torch, name, wraps=partial(without_out, getattr(torch, name))))
        buffers = found.spec.region.buffers
        program.launch(VENDOR)(
            *(torch.empty_strided(b.shape, b.strides, dtype=b.dtype.torch, device="cuda") for b in buffers)
        )
    assert call.call_args.args[0].is_cuda


def test_rows_after_the_last_group_are_zeros_on_both_paths():
    def fn(x, w, ends):
        return torch._grouped_mm(x, w, ends) + 1

    args = whole(24, 16, dtype=BF16), whole(2, 16, 8, dtype=BF16), torch.tensor([8, 16], device=DEVICE).int()
    assert_same(by_vendor(fn, *args)[0], compiled(fn, NVIDIA)(*args), exact=True)


def test_where_it_cannot_stand_in_the_report_says_why():
    a, b = whole(2, 8, 32, dtype=torch.int8)
    got = compiled(lambda a, b: torch._int_mm(a, b.T), candidate="vendor")(a, b)
    assert_same(got, (a.double() @ b.double().T).int(), exact=True)
    ((kernel,),) = (entry["kernels"] for entry in mma.what_ran().to_dict()["matmuls"])
    assert kernel["kind"] == "tiled"
    assert "more than 16 rows" in kernel["notes"][0]


def test_assert_accurate_accepts_a_region_that_chose_the_vendor():
    model = nn.Sequential(nn.Linear(64, 32), nn.GELU()).to(DEVICE, F16)
    x = rand(8, 64, dtype=F16)
    count = assert_accurate(model, x, target=AMD, options={"mma.candidate": "vendor"}).matmuls
    assert (count.flops, count.delegated_flops) == (0, 2 * 8 * 64 * 32)
