"""Checkpoints as they ship: every spelling reads the packed weight, and gives eager's numbers and errors."""

import pytest
import torch
import torch.nn.functional as F

from tests.programs.checkpoints import SPELLINGS, linear_with, nibbles, octets, scales
from tests.support import (
    AMD,
    DEVICE,
    NVIDIA,
    assert_same,
    check,
    compiled,
    findings,
    launches,
    regions,
    under_other_candidates,
    whole,
)
from torch_mma_backend.analysis.work import bytes_read

pytestmark = pytest.mark.numeric
N, K = 72, 384  # no tile divides N, and no run of 256 scales ends with a row
FORMATS = ["gptq", "act_order", "awq", "strided_writes", "nf4_with_quantised_scales", "nvfp4", "mxfp4"]
BF16 = torch.bfloat16
F16 = torch.float16


def checkpoint(name, dtype=BF16, n=N, k=K):
    unpack, make = SPELLINGS[name]
    return unpack, [tensor.to(DEVICE) for tensor in make(n, k, dtype)]


def assert_reads_codes(kernels):
    assert kernels
    for kernel in kernels:
        for product in kernel.context.region.products:
            assert bytes_read(product.rhs, "kn") < 0.8


def marked(rows, default):
    """The first `default` rows run by default, as many again are slow, and the rest are for a full run."""
    tiers = [[], [pytest.mark.slow], [pytest.mark.full]]
    return [pytest.param(*row, marks=tiers[min(i // default, 2)]) for i, row in enumerate(rows)]


@pytest.mark.parametrize("name", [pytest.param(n, marks=[] if n in FORMATS else pytest.mark.slow) for n in SPELLINGS])
@pytest.mark.compilers(machine_code=False)
def test_every_spelling(name):
    i = list(SPELLINGS).index(name)
    dtype = (BF16, F16)[i % 2]
    unpack, tensors = checkpoint(name, (BF16, F16)[i % 2])
    x = whole((3, 16, 1)[i % 3], K, dtype=dtype)
    assert_reads_codes(check(linear_with(unpack), x, *tensors, target=(NVIDIA, AMD)[i // 2 % 2]))


@pytest.mark.seam
@pytest.mark.full
@pytest.mark.parametrize(("target", "rows"), [(NVIDIA, 5), (AMD, 70)])
@pytest.mark.parametrize("name", FORMATS)
def test_other_candidates_and_the_vendor(name, target, rows):
    unpack, tensors = checkpoint(name)
    x = whole(rows, K, dtype=BF16)
    fn = linear_with(unpack)
    for got in under_other_candidates(lambda candidate: compiled(fn, target, candidate=candidate)(x, *tensors)):
        assert_same(got, fn(x, *tensors))


@pytest.mark.parametrize(("name", "k"), marked([("nf4", 40), ("nf4_with_quantised_scales", 200), ("nf4", 96)], 1))
@pytest.mark.compilers(machine_code=False)
def test_scales_over_the_flattened_weight_may_span_rows(name, k):
    unpack, tensors = checkpoint(name, n=104, k=k)
    assert_reads_codes(check(linear_with(unpack), whole(5, k, dtype=BF16), *tensors, target=NVIDIA))


@pytest.mark.parametrize("name", marked([(name,) for name in ("mxfp4", "awq", "act_order", "nf4", "nvfp4")], 1))
@pytest.mark.compilers(machine_code=False)
def test_dynamic_rows(name):
    unpack, tensors = checkpoint(name)
    for tensor in tensors:
        torch._dynamo.mark_static(tensor)
    fn = compiled(linear_with(unpack), NVIDIA, dynamic=True)
    for rows in 3, 40:
        x = whole(rows, K, dtype=BF16)
        with launches() as kernels:
            assert_same(fn(x, *tensors), linear_with(unpack)(x, *tensors))
        assert_reads_codes(regions(kernels))


@pytest.mark.slow
@pytest.mark.compilers(machine_code=False)
def test_a_weight_of_dynamic_size_is_fused_or_the_report_says_how_to_make_it_static():
    unpack, tensors = checkpoint("act_order")
    x = whole(3, K, dtype=BF16)
    assert_reads_codes(check(linear_with(unpack), x, *tensors, dynamic=True))
    unpack, tensors = checkpoint("nf4")
    (found,) = findings(linear_with(unpack), x, *tensors, dynamic=True)
    assert "writes the dequantised weight" in found.notes[0] and "mark_static" in found.notes[0]


def experts(name, count=3, n=40):
    unpack, _ = checkpoint(name)
    stacked = [torch.stack(parts) for parts in zip(*(checkpoint(name, n=n)[1] for _ in range(count)), strict=True)]
    if name == "mxfp4":
        return lambda *tensors: unpack(*tensors).flatten(2), stacked
    return lambda *tensors: torch.vmap(unpack)(*tensors).reshape(count, n, K).to(BF16), stacked


@pytest.mark.parametrize("name", marked([(name,) for name in ("mxfp4", "act_order", "gptq", "awq", "nvfp4", "nf4")], 1))
@pytest.mark.compilers(machine_code=False)
def test_experts(name):
    unpack, tensors = experts(name)
    x = whole(21, K, dtype=BF16)
    ends = torch.tensor([2, 2, 21], dtype=torch.int32, device=DEVICE)

    def fn(x, ends, *tensors):
        return torch._grouped_mm(x, unpack(*tensors).mT, ends)

    assert_reads_codes(check(fn, x, ends, *tensors, target=AMD))


@pytest.mark.parametrize("picked", marked([([2, -3, 2, 1],), ([1],)], 1))
@pytest.mark.compilers(machine_code=False)
def test_experts_that_are_picked_for_each_token(picked):
    unpack, tensors = experts("mxfp4")
    x = whole(len(picked), 1, K, dtype=BF16)
    fn = lambda x, ids, *tensors: x @ unpack(*tensors)[ids].mT  # noqa: E731
    assert_reads_codes(check(fn, x, torch.tensor(picked, device=DEVICE), *tensors, target=NVIDIA))


@pytest.mark.slow
@pytest.mark.seam
@pytest.mark.parametrize("target", [NVIDIA, pytest.param(AMD, marks=pytest.mark.full)])
def test_act_order_in_picked_experts_takes_two_indices_in_one_load(target):
    unpack, tensors = experts("act_order")
    x = whole(4, 1, K, dtype=BF16)
    ids = torch.tensor([2, -3, 2, 1], device=DEVICE)
    fn = lambda x, ids, *tensors: x @ unpack(*tensors)[ids].mT  # noqa: E731
    tensors[-1][1, 5] = -1
    assert_reads_codes(check(fn, x, ids, *tensors, target=target))
    if DEVICE == "cpu":  # a trap would end a GPU's context
        tensors[-1][1, 5] = tensors[-2].shape[1]  # which would be the next expert's first group
        with pytest.raises((IndexError, RuntimeError), match=r"out of (bounds|range)"):
            compiled(fn, target)(x, ids, *tensors)


@pytest.mark.skipif(DEVICE != "cpu", reason="a trap would end the GPU's context")
@pytest.mark.parametrize(("name", "wrong"), marked([("act_order", 3), ("act_order", -4), ("awq_by_a_buffer", 8)], 1))
@pytest.mark.compilers(machine_code=False)
def test_an_index_out_of_range_is_an_error(name, wrong):
    unpack, tensors = checkpoint(name)
    x = whole(3, K, dtype=BF16)
    fn = compiled(linear_with(unpack), NVIDIA)
    tensors[-1][-2] = -1
    assert_same(fn(x, *tensors), linear_with(unpack)(x, *tensors))
    tensors[-1][-2] = wrong
    for function in linear_with(unpack), fn:
        with pytest.raises((IndexError, RuntimeError), match=r"out of (bounds|range)"):
            function(x, *tensors)


@pytest.mark.parametrize("name", marked([(name,) for name in FORMATS], 1))
def test_a_wrong_shape_is_an_error(name):
    unpack, (packed, *rest) = checkpoint(name)
    x = whole(3, K, dtype=BF16)
    for fn in linear_with(unpack), compiled(linear_with(unpack)):
        with launches() as kernels, pytest.raises(RuntimeError, match=r"size|shape|broadcast"):
            fn(x, packed[:-1], *rest)
        assert not kernels


@pytest.mark.compilers(machine_code=False)
def test_a_computed_index_is_not_checked_past_the_end_of_a_tile():
    def fn(x, codes, table):
        return F.linear(x, table[codes.int() - 200])

    codes = octets(37, 75).to(DEVICE) % 8 + 200
    table = whole(8, dtype=BF16)
    (kernel,) = check(fn, whole(3, 75, dtype=BF16), codes, table, target=NVIDIA)
    assert bytes_read(kernel.context.region.products[0].rhs, "kn") == 1


def test_what_cannot_be_fused_is_written_once_and_the_report_says_why():
    def fn(x, packed, table):
        return F.linear(x, table[nibbles(packed).long().roll(1, 1).cumsum(1) & 15])

    (found,) = findings(fn, whole(3, K, dtype=BF16), octets(N, K // 2).to(DEVICE), whole(16, dtype=BF16))
    assert found.notes == (
        "Inductor writes the dequantised weight on each call (0.0553 MB), because we can't fuse its cumsum",
    )
    assert [buffer.dtype.short for buffer in found.spec.region.inputs] == ["bf16", "bf16"]


@pytest.mark.compilers(machine_code=False)
def test_scales_that_cannot_be_fused_are_left_to_inductor_without_the_weight():
    def fn(x, packed, steps):
        return F.linear(x, (nibbles(packed).view(N, -1, 32) * steps.cumsum(1)[..., None]).flatten(1))

    tensors = octets(N, K // 2).to(DEVICE), scales(N, K // 32, dtype=torch.float32).to(DEVICE)
    assert_reads_codes(check(fn, whole(3, K), *tensors))


@pytest.mark.parametrize("name", marked([(name,) for name in ("nf4", "gptq", *FORMATS[1:])], 1))
@pytest.mark.compilers(machine_code=False)
def test_the_backward_pass_dequantises_again(name):
    unpack, tensors = checkpoint(name)
    x = whole(5, K, dtype=BF16).requires_grad_()
    fn = linear_with(unpack)
    saved = []
    seed = whole(5, N, dtype=BF16)
    with launches() as kernels:
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda same: same):
            y = compiled(fn, NVIDIA)(x, *tensors)
        got = torch.autograd.grad(y, x, seed)
    assert_same(got, torch.autograd.grad(fn(x, *tensors), x, seed))
    assert sum(tensor.untyped_storage().nbytes() for tensor in saved) < 0.8 * N * K
    assert len(regions(kernels)) == 2
    assert_reads_codes(regions(kernels))
