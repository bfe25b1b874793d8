"""Programs at the edges of what the passes take: odd scalars, dead products, aliases and nested graphs."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_mma_backend as mma
from tests.support import (
    DEVICE,
    NVIDIA,
    assert_same,
    both_vendors,
    check,
    compiled,
    entries,
    findings,
    launches,
    meta,
    whole,
)

pytestmark = [pytest.mark.numeric, pytest.mark.compilers(machine_code=False)]
BF16 = {"dtype": torch.bfloat16}
INT8 = {"dtype": torch.int8}
needs_out_dtype = pytest.mark.skipif(torch.__version__ < "2.12", reason="torch 2.11 can't trace addmm with out_dtype")


def test_a_moved_scale_skips_no_explicit_cast():
    def fn(x, codes, scales):
        return (
            F.linear(x, (codes[0] * scales).bfloat16().float()),
            F.linear(x, (codes[1].half() * scales.half()).float()),
            F.linear(x.bfloat16(), (codes[2] * scales).half().bfloat16()),
            F.linear(x.double(), (codes[3] * scales).double()),
        )

    codes = whole(4, 8, 16, low=-100, high=100, **INT8)
    scales = torch.rand(8, 1, device=DEVICE) + 1
    check(fn, torch.eye(16, device=DEVICE), codes, scales, exact=True)


def test_zero_keeps_its_sign():
    def fn(x, w):
        y = x @ w
        return 1 / (-y).round(), 1 / (y - 0.25).round(), 1 / y.round(), 1 / ((y + 1) * -0.0)

    (kernel,) = check(fn, torch.zeros(4, 16, device=DEVICE), torch.ones(16, 8, device=DEVICE), exact=True)
    assert len(kernel.context.region.outputs) == 4


def test_adding_booleans_heeds_alpha():
    def fn(x, w, mask):
        return [torch.add(x @ w > i, mask, alpha=alpha) for i, alpha in enumerate([False, True, 0, 2])]

    check(fn, whole(6, 16), whole(16, 8), whole(6, 8) > 0, exact=True)


def test_a_bound_beyond_an_integer_type_does_not_wrap():
    def fn(a, b):
        y = torch._int_mm(a, b)
        return y.to(torch.int8).clamp(-1000, 1000), y.to(torch.uint8).clamp_max(256), y.clamp(-(2**40), 3)

    a = whole(20, 16, **INT8)
    b = whole(16, 8, **INT8)
    with launches() as kernels:
        got = compiled(fn)(a, b)
    y = torch._int_mm(a, b)
    assert kernels
    assert_same(got, (y.to(torch.int8), y.to(torch.uint8), y.clamp(max=3)))


def test_a_dynamic_bound_beyond_an_integer_type_does_not_wrap():
    a = whole(260, 16, **INT8)
    b = whole(16, 8, **INT8)
    with launches() as kernels:
        got = compiled(lambda a, b: torch._int_mm(a, b).to(torch.int8).clamp(max=len(a)), dynamic=True)(a, b)
    assert kernels
    assert_same(got, torch._int_mm(a, b).to(torch.int8))


@pytest.mark.seam
@pytest.mark.parametrize(
    "then", [lambda y: y.clamp(min=1000), lambda y: torch.add(y, y, alpha=1000), lambda y: y.masked_fill(y > 0, 1000)]
)
def test_a_number_that_overflows_raises_as_in_eager(then):
    def fn(a, b):
        return then(torch._int_mm(a, b).to(torch.int8))

    args = whole(20, 16, **INT8), whole(16, 8, **INT8)
    with pytest.raises(RuntimeError, match=r"without overflow|outside the representable range"):  # by torch's version
        fn(*args)
    ours = r"The value 1000 in \w+ cannot be converted to int8 without overflow"
    with pytest.raises(RuntimeError, match=f"{ours}|1000 is outside the representable range"):  # 2.16's tracing sees it
        compiled(fn)(*args)


def test_a_product_that_feeds_only_an_ignored_bias_is_dropped():
    def fn(a, b, c, d, e):
        return a @ b, torch.addmm(c @ d, a, e, beta=0), torch.addmm((e.T @ d)[0], c * 2, b, beta=0)

    args = whole(6, 16), whole(16, 8), whole(6, 16), whole(16, 8), whole(16, 8)
    kernels = check(fn, *args, exact=True)
    assert sum(len(kernel.context.region.products) for kernel in kernels) == 3
    assert len(mma.what_ran().to_dict()["matmuls"]) == len(kernels)


def test_a_product_that_is_overwritten_is_dropped():
    def fn(x, w, v, c):
        lost = x @ w
        also_lost = (x @ v).relu()
        return lost.copy_(c) @ w.T, also_lost.copy_(c) + x @ (2 * v)

    kernels = check(fn, whole(6, 16), whole(16, 8), whole(16, 8), whole(6, 8), exact=True)
    assert sum(len(kernel.context.region.products) for kernel in kernels) == 2


@both_vendors
def test_spare_programs_read_no_scales_past_the_last_expert(target):
    """The interpreter refuses a load past a tensor's storage."""
    x = whole(24, 32, **BF16)
    ends = torch.tensor([8, 16, 24], dtype=torch.int32, device=DEVICE)
    codes = whole(3, 16, 32, **INT8)
    scales = whole(3, 16, 1, **BF16)

    def experts(x, codes, scales, ends):
        return torch._grouped_mm(x, (codes.bfloat16() * scales).mT, ends)

    (kernel,) = check(experts, x, codes, scales, ends, target=target, exact=True)
    assert len(kernel.context.region.inputs) == 4


def test_a_0_d_tensor_beside_its_views():
    def fn(x, w, s):
        return (x @ w) * s + s.view(1, 1), torch.addmm(s, x + 1, w) * s.expand(8), s.expand(6, 16) @ w - s

    check(fn, whole(6, 16), whole(16, 8), torch.tensor(3.0, device=DEVICE), exact=True)


@pytest.mark.parametrize("shape", [(), (1,), (0,)])
def test_addmv_with_no_rows(shape):
    def fn(bias, matrix, vector):
        return torch.addmv(bias, matrix[:0], vector, beta=2), matrix @ vector

    check(fn, whole(*shape, low=1), whole(5, 16), whole(16), exact=True)


@needs_out_dtype
def test_a_large_addmm_with_out_dtype_is_ours():
    args = meta(4096, 4096, dtype=torch.float32), meta(4096, 4096), meta(4096, 4096)
    (found,) = findings(lambda c, a, b: torch.addmm(c, a, b, torch.float32), *args, target="sm_90", coverage="auto")
    assert found.claimed
    assert "out_dtype" in found.reason


@needs_out_dtype
def test_products_with_out_dtype_that_we_leave_still_run():
    def fn(c, a, b):
        return (
            torch.addmm(c, a * torch.nan, b, torch.float32, alpha=0, beta=2),
            torch.addmm(c, a[:, :0], b[:0], torch.float32),
            torch.mm(a[:0], b, torch.float32),
            torch.addmm(c, a, b, torch.float32),
        )

    c = whole(6, 8)
    a = whole(6, 16, **BF16)
    b = whole(16, 8, **BF16)
    with launches() as kernels:
        got = compiled(fn)(c, a, b)
    assert len(kernels) == 1
    assert_same(got, (2 * c, c, c[:0], c + a.float() @ b.float()), exact=True)


def test_the_name_of_a_users_operator_changes_nothing():
    def fused_before(name):
        operator = torch.library.custom_op(
            f"edges::{name}", torch.clone, mutates_args=(), schema="(Tensor x) -> Tensor"
        )
        operator.register_fake(torch.empty_like)
        (found,) = findings(lambda x, w: operator((x @ w).float() + 1), meta(8, 16), meta(16, 8))
        return found.fused

    for name in "plain", "positional_encoding", "unset_encoding":
        assert fused_before(name) == ("convert_element_type", "add")


@pytest.mark.seam
@pytest.mark.parametrize(
    ("then", "claimed"),
    [
        (lambda y, r: y.abs().amax(-1), True),
        (lambda y, r: (y * 0.125 + r).softmax(-1), False),
        (lambda y, r: y.abs(), True),
        (lambda y, r: (y > 0).any(-1), True),
        (lambda y, r: (h := y + r, h.sum(-1)), True),
        (lambda y, r: (h := y + r) + h.softmax(-1).sort().values, True),
    ],
)
def test_an_epilogue_counts_only_if_it_saves_traffic(then, claimed):
    args = [meta(4096, 4096) for _ in range(3)]
    (found,) = findings(lambda x, w, r: then(x @ w, r), *args, target="sm_90", coverage="auto")
    assert found.claimed == claimed
    assert ("epilogue" in found.reason) == claimed


@pytest.mark.seam
@pytest.mark.parametrize(
    ("operand", "dtype"),
    [(lambda x, y: y.double(), torch.float16), (lambda x, y: x * y, torch.bool), (lambda x, y: x + y, torch.int8)],
)
def test_nvidia_fuses_no_narrow_load_into_an_f64_operand(operand, dtype):
    def fn(x, y):
        return operand(x, y).T @ x

    args = whole(512, 64, dtype=torch.float64), whole(512, 64).to(dtype)
    (entry,) = entries(fn, *args, target="sm_90")
    assert entry["kernels"][0]["assembly"]
    assert not entry["fused"]
    assert "16 bits" in entry["notes"][0]
    assert findings(fn, *args, target="gfx942")[0].fused
    check(fn, *args, target=NVIDIA, exact=True)


@pytest.mark.seam
@pytest.mark.parametrize("calls", [2, 3])
def test_each_call_of_a_nested_region_is_reported(calls):
    class Block(nn.Linear):
        @torch.compiler.nested_compile_region
        def forward(self, x):
            return F.linear(x, self.weight).relu()

    model = nn.Sequential(*(Block(16, 16) for _ in range(calls))).to(DEVICE)
    x = whole(4, 16)
    assert [entry["modules"] for entry in entries(model, x)] == [[str(i)] for i in range(calls)]
    for _ in "compiled", "cached":
        torch.compiler.reset()
        assert len(check(model, x)) == len(mma.what_ran().to_dict()["matmuls"]) == calls
