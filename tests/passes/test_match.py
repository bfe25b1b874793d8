"""The contractions that we take, and those that we leave."""

import pytest
import torch
import torch.nn.functional as F

from tests.support import DEVICE, assert_same, both_vendors, causes, check, compiled, findings, launches, rand, whole
from torch_mma_backend.errors import Cause

pytestmark = [pytest.mark.numeric, pytest.mark.compilers(machine_code=False)]
BF16 = {"dtype": torch.bfloat16}


def meta(*shape, dtype=torch.float16):
    return torch.empty(shape, dtype=dtype, device="meta")


@pytest.mark.parametrize("inductor", [{}, {"coordinate_descent_tuning": True}])
def test_no_decomposition_hides_a_vector_product(inductor):
    def fn(a, u, v, w):
        return a @ v, torch.addmv(u, a, w, beta=0.5, alpha=2), v @ w, u[None] @ a, u[:, None] @ v[None]

    kernels = check(fn, rand(19, 12), rand(19), rand(12), rand(12), inductor=inductor)
    assert sum(len(kernel.context.region.products) for kernel in kernels) == 5
    assert {
        kernel.context.config.kind for kernel in kernels if 1 in (kernel.context.region.m, kernel.context.region.n)
    } == {"vector"}


def test_alpha_and_beta():
    def fn(c, a, b):
        return torch.baddbmm(c, a, b, beta=-0.5, alpha=3), torch.addbmm(c[0], a, b, beta=2, alpha=0.25)

    assert len(check(fn, rand(3, 1, 9), rand(3, 7, 5), rand(3, 5, 9))) == 2


def test_a_batch_that_shares_an_operand_is_one_product():
    def fn(x, w, y):
        return torch.bmm(x, w.expand(3, -1, -1)), torch.bmm(w.expand(3, -1, -1), y)

    shapes = [
        (k.context.region.batch, k.context.region.m, k.context.region.n)
        for k in check(fn, rand(3, 5, 8), rand(8, 12), rand(3, 12, 7))
    ]
    assert shapes == [(1, 15, 12), (1, 8, 21)]


@both_vendors
@pytest.mark.skipif(torch.__version__ < "2.12", reason="torch 2.11 can't trace addmm with out_dtype")
def test_out_dtype(target):
    def fn(c, a, b):
        return (
            torch.mm(a, b, torch.float32),
            torch.addmm(c, a * 2, b, torch.float32),
            torch.bmm(a[None] * 3, b[None], torch.float32),
        )

    c = rand(24)
    a = whole(20, 64, low=-90, high=90, **BF16)
    b = whole(64, 24, low=-90, high=90, **BF16)
    with launches() as kernels:
        got = compiled(fn, target)(c, a, b)
    product = a.double() @ b.double()
    assert kernels
    assert_same(got, (product.float(), (2 * product + c).float(), ((a * 3).double() @ b.double()).float()[None]))


@both_vendors
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_convolutions_that_are_matmuls(target, memory_format):
    def fn(image, patches, bias, pointwise):
        tokens = F.conv2d(image, patches, bias, stride=4).flatten(2).transpose(1, 2)
        return tokens + 1, F.conv2d(image, pointwise).relu(), F.conv2d(image, pointwise, stride=2)

    image, patches, pointwise = (
        whole(*s).to(memory_format=memory_format) for s in [(2, 3, 13, 18), (20, 3, 4, 4), (9, 3, 1, 1)]
    )
    assert len(check(fn, image, patches, whole(20), pointwise, target=target, exact=True)) == 3


def test_other_convolutions_are_not_matmuls():
    def fn(x, w):
        return F.conv2d(x, w), F.conv2d(x, w, stride=3, padding=1), F.conv_transpose2d(x, w, stride=3)

    assert findings(fn, meta(1, 4, 9, 9), meta(4, 4, 3, 3)) == []


def grouped_reference(a, b, ends):
    starts = [0, *ends[:-1]]
    return torch.cat(
        [a[start:end].float() @ b[i].float() for i, (start, end) in enumerate(zip(starts, ends, strict=True))]
    )


@both_vendors
def test_experts_with_empty_and_ragged_groups(target):
    def experts(x, rows, weights, ends):
        gate, up = torch._grouped_mm(x[rows], weights.transpose(1, 2), ends).chunk(2, -1)
        return gate.relu() * up

    x = whole(30, 32, **BF16)
    weights = whole(5, 48, 32, **BF16)
    rows = whole(90, dtype=torch.int64, low=0, high=29)
    run = compiled(experts, target)
    for ends in [0, 71, 71, 72, 90], [90, 90, 90, 90, 90], [0, 0, 0, 0, 90], [16, 32, 48, 64, 70]:
        with launches() as kernels:
            got = run(x, rows, weights, torch.tensor(ends, dtype=torch.int32, device=DEVICE))
        gate, up = grouped_reference(x[rows], weights.transpose(1, 2), ends).bfloat16().chunk(2, -1)
        assert_same(got[: ends[-1]], gate.relu() * up, exact=True)
        (kernel,) = kernels
        assert kernel.context.region.sections[0].accumulators == 2


@both_vendors
def test_the_weight_gradient_of_experts(target):
    a = whole(96, 24, **BF16)
    b = whole(96, 16, **BF16)
    ends = [7, 7, 80, 96]
    with launches() as kernels:
        got = compiled(lambda a, b, e: torch._grouped_mm(a.T, b, e), target)(
            a, b, torch.tensor(ends, dtype=torch.int32, device=DEVICE)
        )
    want = torch.stack([a[s:e].T.float() @ b[s:e].float() for s, e in zip([0, *ends], ends, strict=False)])
    assert kernels
    assert_same(got, want.bfloat16(), exact=True)


def test_tf32_only_when_torch_allows_it():
    a = whole(32, 32, low=4096, high=8191)
    b = torch.eye(32, device=DEVICE)
    (kernel,) = check(torch.mm, a, b, exact=True)
    assert not kernel.context.config.tf32
    torch.set_float32_matmul_precision("high")
    try:
        with launches() as kernels:
            rounded = compiled(lambda a, b: a @ b)(a, b)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert kernels[0].context.config.tf32
    assert 0 < (rounded - a).abs().max() < 4


@pytest.mark.parametrize(
    ("fn", "args", "cause", "why"),
    [
        (torch.mm, [meta(8, 8, dtype=torch.complex64)] * 2, Cause.TYPES, "complex64"),
        (torch.mm, [meta(8, 8, dtype=torch.int32)] * 2, Cause.TYPES, "int32"),
        (torch.mm, [meta(8, 0), meta(0, 8)], Cause.SIZES, "empty"),
        (lambda c, a, b: torch.addmm(c, a, b, alpha=0), [meta(8, 8)] * 3, Cause.STRUCTURE, "alpha is 0"),
    ],
)
def test_each_refusal_has_its_reason(fn, args, cause, why):
    with causes() as seen:
        (found,) = findings(fn, *args)
    assert seen == [cause]
    assert not found.claimed
    assert why in found.reason


@pytest.mark.parametrize(
    ("fn", "shape", "claimed", "why"),
    [
        (F.linear, (4096, 4096, 4096), False, "vendor"),
        (lambda x, w, b: F.gelu(F.linear(x, w, b)), (4096, 4096, 4096), True, "epilogue"),
        (F.linear, (8, 4096, 4096), True, "narrow"),
        (F.linear, (4096, 50257, 768), True, "aligned"),
        (F.linear, (256, 256, 65536), True, "fill the chip"),
    ],
)
def test_auto_takes_what_it_expects_to_win(fn, shape, claimed, why):
    m, n, k = shape
    with causes() as seen:
        (found,) = findings(fn, meta(m, k), meta(n, k), meta(n), target="sm_90", coverage="auto")
    assert seen == ([] if claimed else [Cause.COST])
    assert found.claimed == claimed
    assert why in found.reason


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    ("fn", "shapes"),
    [
        (torch.addmm, [(8, 16), (1, 32), (32, 16)]),
        (torch.addmm, [(8, 16), (8, 32), (32, 1)]),
        (torch.addmm, [(2, 8, 16), (8, 32), (32, 16)]),
        (torch.addmv, [(8,), (1, 32), (32,)]),
    ],
)
def test_a_bias_larger_than_the_product_raises_before_any_launch(fn, shapes, dynamic):
    with launches() as kernels, pytest.raises(RuntimeError, match=r"expand|broadcast"):
        compiled(lambda *args: fn(*args), dynamic=dynamic)(*(rand(*shape) for shape in shapes))
    assert not kernels
