"""The loop that scales after its dot, against float64 and eager's own error."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.programs.checkpoints import E2M1
from tests.support import (
    AMD,
    DEVICE,
    GPU,
    NVIDIA,
    assert_same,
    both_vendors,
    check,
    compiled,
    findings,
    forget_kernels,
    launches,
    rand,
    runnable,
    slow_or_full,
    whole,
)
from torch_mma_backend.families.dequantising.reading import dequantisations
from torch_mma_backend.ir.dtype import DType
from torch_mma_backend.ir.indexing import Access, SubAxis, Term
from torch_mma_backend.ir.program import Builder, Memory, Op
from torch_mma_backend.ir.values import fields_of
from torch_mma_backend.planning.search import rank

pytestmark = pytest.mark.numeric
N = 70
K = 640
slow = pytest.mark.slow


def low_first(packed):
    return torch.stack((packed & 15, packed >> 4), -1)


def from_words(words):
    shifts = torch.arange(0, 32, 4, dtype=torch.int32, device=words.device)
    return (words[:, None] >> shifts[:, None] & 15).flatten(0, 1).T


# The codes' type and shape; how they unpack; and how they and a group's scale and zero point make a weight.
FORMATS = {
    "int4": (torch.uint8, (N, K // 2), low_first, lambda c, s, z: (c.to(s.dtype) - z) * s),
    "high nibble first": (
        torch.uint8, (N, K // 2), lambda p: torch.stack((p >> 4, p & 15), -1), lambda c, s, z: (c.to(s.dtype) - 8) * s
    ),
    "signed": (torch.int8, (N, K // 2), lambda p: torch.stack((p << 4 >> 4, p >> 4), -1), lambda c, s, z: c * s),
    "with an offset": (torch.uint8, (N, K // 2), low_first, lambda c, s, z: (c.to(s.dtype) - 8) * s + z * s),
    "in f32": (torch.uint8, (N, K // 2), low_first, lambda c, s, z: ((c - z.float() * 1.01) * s).to(s.dtype)),
    "words along N": (torch.int32, (K // 8, N), from_words, lambda c, s, z: (c.to(s.dtype) - z) * s),
    "int8": (torch.int8, (N, K), lambda p: p, lambda c, s, z: c.to(s.dtype) * s),
    "uint8": (torch.uint8, (N, K), lambda p: p, lambda c, s, z: (c.to(s.dtype) - z) * s),
    "fp8": (torch.float8_e4m3fn, (N, K), lambda p: p, lambda c, s, z: c.to(s.dtype) * s),
}  # fmt: skip


def layer(name, group, dtype):
    kind, shape, unpack, weigh = FORMATS[name]
    if kind.is_floating_point:
        packed = (rand(*shape) * 20).to(kind)
    else:
        packed = whole(*shape, dtype=kind, low=torch.iinfo(kind).min, high=torch.iinfo(kind).max)
    scale = (rand(N, K // group, 1).abs() + 0.1) / 512
    zero = torch.rand(N, K // group, 1, device=DEVICE) * 15

    def fn(x, packed, scale, zero):
        return F.linear(x, weigh(unpack(packed).reshape(N, -1, group), scale, zero).reshape(N, K))

    return fn, (packed, scale.to(dtype), zero.to(dtype))


def run_dequantising(fn, args, target, wanted=lambda schedule: True):
    """Under the best wanted schedule of that kind, which at small sizes may not be the plan."""
    with torch.no_grad():
        (spec,) = (finding.spec for finding in findings(fn, *args, target=target, dynamic=False))
    (variant,) = spec.plan.variants
    ranked = (candidate.schedule for candidate in rank(spec.problem(variant))[0])
    schedule = next(schedule for schedule in ranked if schedule.config.family == "dequantising" and wanted(schedule))
    plan = replace(spec.plan, variants=(replace(variant, schedule=schedule, alternatives=()),))
    with pytest.MonkeyPatch.context() as patch, torch.no_grad(), launches() as kernels:
        patch.setattr(type(spec), "plan", property(lambda self: plan))
        forget_kernels()
        result = compiled(fn, target, candidate=0, inductor={"fx_graph_cache": False})(*args)
    forget_kernels()
    return result, kernels[0]


def assert_within_eagers_error(fn, args, target, **how):
    """Returns how the kernel read its first weight."""
    got, kernel = run_dequantising(fn, args, target, **how)
    exact = fn(*(tensor.double() if tensor.dtype is args[0].dtype else tensor for tensor in args))
    ours, eager = ((tensor - exact).square().mean().sqrt() for tensor in (got, fn(*args)))
    assert kernel.context.config.family == "dequantising" and ours <= 1.5 * eager, (ours, eager)
    return dequantisations(kernel.context.region)[0].on(kernel.context.target)


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("name", "target", "dtype", "group", "rows"),
    [
        pytest.param(
            name,
            target,
            dtype,
            (128, 64, 32)[(i + j) % 3],
            (16, 3, 21)[j % 3],
            marks=slow_or_full(j != i % 2)
            if i or j > 1
            else (),  # CI has each format on both vendors and in both types
        )
        for i, name in enumerate(FORMATS)
        for j, (target, dtype) in enumerate(
            [(NVIDIA, torch.bfloat16), (AMD, torch.bfloat16), ((NVIDIA, AMD)[i % 2], torch.float16)]
        )
    ],
)
def test_formats(name, target, dtype, group, rows):
    fn, tensors = layer(name, group, dtype)
    assert_within_eagers_error(fn, (rand(rows, K, dtype=dtype), *tensors), target)


@pytest.mark.seam
@pytest.mark.parametrize(
    "target", [pytest.param(target, marks=slow) for target in runnable("sm_80", "gfx950", "gfx908")]
)
def test_chips_that_give_a_lane_other_neighbours(target):
    fn, tensors = layer("int4", 32, torch.bfloat16)
    assert_within_eagers_error(fn, (rand(16, K, dtype=torch.bfloat16), *tensors), target)


def in_order(*order):
    def unpack(words):
        shifts = torch.tensor(order, dtype=torch.int32, device=words.device) * 4
        return words[..., None] >> shifts & 15

    return unpack


# The codes' type, how many an element holds, and how they unpack along N.
ALONG_N = {
    "awq": (torch.int32, 8, in_order(0, 4, 1, 5, 2, 6, 3, 7)),
    "words in order": (torch.int32, 8, in_order(*range(8))),
    "pairs of pairs": (torch.int32, 8, in_order(0, 1, 4, 5, 2, 3, 6, 7)),
    "high nibble first": (torch.uint8, 2, lambda p: torch.stack((p >> 4, p & 15), -1)),
    "signed": (torch.int8, 2, lambda p: torch.stack((p << 4 >> 4, p >> 4), -1)),
    "int8": (torch.int8, 1, lambda p: p),
}


def along_n(name, n, group, dtype):
    kind, count, unpack = ALONG_N[name]
    packed = whole(K, n // count, dtype=kind, low=torch.iinfo(kind).min, high=torch.iinfo(kind).max)
    scale = (rand(K // group, 1, n).abs() + 0.1) / 512
    zero = whole(K // group, 1, n, dtype=torch.int8, low=0, high=15)

    def weight(packed, scale, zero):
        return ((unpack(packed).reshape(-1, group, n).to(scale.dtype) - zero) * scale).flatten(0, 1)

    return weight, (packed, scale.to(dtype), zero)


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("name", "target", "dtype", "group", "rows"),
    [
        pytest.param("awq", NVIDIA, torch.bfloat16, 128, 16, marks=pytest.mark.seam),
        pytest.param("awq", AMD, torch.bfloat16, 64, 3, marks=slow),
        pytest.param("awq", AMD, torch.float16, 128, 21, marks=slow),
        pytest.param("words in order", NVIDIA, torch.float16, 16, 3, marks=slow),
        pytest.param("pairs of pairs", AMD, torch.bfloat16, 32, 16, marks=slow),
        pytest.param("high nibble first", NVIDIA, torch.bfloat16, 64, 21, marks=slow),
        pytest.param("signed", AMD, torch.bfloat16, 128, 16, marks=slow),
        pytest.param("int8", NVIDIA, torch.float16, 128, 16, marks=slow),
    ],
)
def test_codes_along_n(name, target, dtype, group, rows):
    weight, tensors = along_n(name, 72, group, dtype)
    args = rand(rows, K, dtype=dtype), *tensors
    assert assert_within_eagers_error(lambda x, *tensors: x @ weight(*tensors), args, target).along_n


@slow
def test_codes_along_n_that_start_inside_a_word_take_the_other_kernel():
    weight, (packed, *rest) = along_n("high nibble first", 72, 128, torch.float16)
    shifted = torch.empty(packed.numel() + 1, dtype=packed.dtype, device=DEVICE)[1:].view_as(packed).copy_(packed)
    x = rand(16, K, dtype=torch.float16)
    got, kernel = run_dequantising(lambda x, *tensors: x @ weight(*tensors), (x, shifted, *rest), NVIDIA)
    assert_same(got, x @ weight(packed, *rest))
    assert kernel.context.config.family != "dequantising"


@slow
def test_codes_along_n_in_paired_columns():
    weight, tensors = along_n("awq", 128, 128, torch.float16)

    def fn(x, *tensors):
        first, second = (x @ weight(*tensors)).view(-1, 2, 64).chunk(2, -1)
        return torch.cat((first - second * 0.5, second + first * 0.5), -1)

    assert assert_within_eagers_error(fn, (rand(5, K, dtype=torch.float16), *tensors), NVIDIA).along_n


@pytest.mark.parametrize("order", [(0, 1, 2, 4, 3, 5, 6, 7), (4, 5, 6, 7, 0, 1, 2, 3)])
def test_codes_along_n_that_pair_unevenly_are_unpacked_one_at_a_time(order):
    def fn(x, packed, scale):
        return x @ (in_order(*order)(packed).reshape(-1, 128, 72) * scale).flatten(0, 1)

    _, (packed, scale, _) = along_n("awq", 72, 128, torch.float16)
    (found,) = findings(fn, rand(16, K, dtype=torch.float16), packed, scale)
    assert not any(reading.words for reading in dequantisations(found.spec.region))


def short_groups(name, dtype, k):
    """Scales from end to end of their range, and for NVFP4 a table that would overflow f16 if it met them as it is."""
    packed = whole(N, k // 2, dtype=torch.uint8, low=0, high=255)
    table = torch.tensor(E2M1, device=DEVICE).to(dtype)
    if name == "mxfp4":
        exponents = whole(N, k // 32, 1, dtype=torch.uint8, low=118, high=126)
        exponents[0] = 0
        exponents[1, 0] = 150

        def weight(packed, table, exponents):
            return torch.ldexp(table[low_first(packed).long()].view(N, -1, 32), exponents.int() - 127)

        return weight, (packed, table, exponents)
    scales = torch.rand(N, k // 16, 1, device=DEVICE) * 448
    scales[0] = 2**-9

    def weight(packed, table, scales, outer):
        return table[low_first(packed).long()].view(N, -1, 16) * (scales.float() / outer)

    return weight, (packed, table * 100, scales.to(torch.float8_e4m3fn), torch.tensor([3e6], device=DEVICE))


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("name", "target", "dtype", "wgmma"),
    [
        pytest.param("nvfp4", NVIDIA, torch.float16, True, marks=pytest.mark.seam),
        pytest.param("nvfp4", NVIDIA, torch.bfloat16, False, marks=slow),
        pytest.param("nvfp4", AMD, torch.float16, False, marks=slow),
        pytest.param("nvfp4", AMD, torch.bfloat16, False, marks=slow),
        pytest.param("mxfp4", NVIDIA, torch.bfloat16, True, marks=slow),
        pytest.param("mxfp4", NVIDIA, torch.bfloat16, False, marks=slow),
    ],
)
def test_short_groups_are_scaled_before_the_dot(name, target, dtype, wgmma):
    if GPU and GPU.name != "sm_90":
        pytest.skip("the cases name Hopper's instructions")
    k = 608  # ends inside a group of K
    weight, tensors = short_groups(name, dtype, k)

    def fn(x, *tensors):
        return F.linear(x, weight(*tensors).view(N, k).to(x.dtype))

    args = rand(16, k, dtype=dtype), *tensors
    reading = assert_within_eagers_error(fn, args, target, wanted=lambda schedule: schedule.config.uses_wgmma == wgmma)
    assert reading.words.short_scale and reading.k_group == 128


@pytest.mark.parametrize(("dtype", "scales"), [(torch.float16, torch.float16), (torch.bfloat16, torch.float32)])
def test_a_short_scale_that_could_overflow_or_be_rounded_is_not_applied_in_16_bits(dtype, scales):
    def fn(x, packed, table, scale):
        return F.linear(x, (table[low_first(packed).long()].view(N, -1, 32) * scale).flatten(1).to(x.dtype))

    tensors = whole(N, K // 2, dtype=torch.uint8, low=0), rand(16, dtype=dtype), rand(N, K // 32, 1, dtype=scales)
    (found,) = findings(fn, rand(16, K, dtype=dtype), *tensors, target=NVIDIA)
    (reading,) = dequantisations(found.spec.region)
    assert reading.words and reading.k_group == 32 and not reading.prescaled


@pytest.mark.sampled
@both_vendors
@pytest.mark.parametrize("dtype", [torch.float16, pytest.param(torch.bfloat16, marks=slow)])
@pytest.mark.parametrize(
    "values", ["an outlier", pytest.param("tiny", marks=slow), pytest.param("one-sided", marks=slow)]
)
def test_hard_activations(target, dtype, values):
    fn, tensors = layer("int4", 128, dtype)
    x = {"an outlier": rand(8, K), "tiny": rand(8, K) * 0.003, "one-sided": rand(8, K) + 20}[values]
    if values == "an outlier":
        x[:, 77] = 30_000
    assert_within_eagers_error(fn, (x.to(dtype), *tensors), target)


@slow
@both_vendors
def test_codes_that_start_inside_a_word_take_the_other_kernel(target):
    fn, (packed, scale, zero) = layer("int4", 128, torch.float16)
    shifted = torch.empty(packed.numel() + 1, dtype=packed.dtype, device=DEVICE)[1:].view_as(packed).copy_(packed)
    x = rand(16, K, dtype=torch.float16)
    got, _ = run_dequantising(fn, (x, shifted, scale, zero), target)
    assert_same(got, fn(x, packed, scale, zero))


@pytest.mark.parametrize("target", runnable("gfx942", "sm_80"))
def test_every_e4m3_value_converts_exactly_where_no_instruction_does_it(target):
    codes = torch.zeros(256, 16, dtype=torch.uint8, device=DEVICE)
    codes[:, 0] = torch.arange(256)
    x = torch.eye(16, dtype=torch.bfloat16, device=DEVICE)
    weight = codes.view(torch.float8_e4m3fn)
    (kernel,) = check(lambda x, w: F.linear(x, w.to(x.dtype)), x, weight, target=target, exact=True)
    assert kernel.context.region.products[0].rhs[0].dtype is DType.E4M3


@pytest.mark.seam
@pytest.mark.parametrize("candidate", ["auto", pytest.param("vendor", marks=slow)])
def test_e4m3_is_read_as_bytes_where_triton_has_no_such_type(candidate):
    def fn(x, w, column, residual):
        return F.linear(x, w.to(x.dtype)) * column.to(x.dtype) + residual.to(x.dtype)

    x = whole(5, 72, dtype=torch.float16)
    (target,) = runnable("sm_86")
    narrow = [whole(*shape).to(torch.float8_e4m3fn) for shape in ((N, 72), (N,), (5, N))]
    with launches() as kernels:
        check(fn, x, *narrow, target=target, exact=True, candidate=candidate)
    assert any(buffer.dtype is DType.E4M3 for kernel in kernels for buffer in kernel.context.region.inputs)


def test_a_weight_that_is_not_linear_in_its_code_is_no_dequantisation():
    def fn(x, packed, scale):
        return F.linear(x, (low_first(packed).view(N, -1, 128).to(x.dtype) * scale).tanh().flatten(1))

    _, (packed, scale, _) = layer("int4", 128, torch.float16)
    (found,) = findings(fn, rand(16, K, dtype=torch.float16), packed, scale)
    assert all(reading.scale is None and reading.words is None for reading in dequantisations(found.spec.region))


@settings(derandomize=True, deadline=None)
@given(st.integers(0, 31), st.integers(0, 255))
def test_only_whole_and_distinct_fields_are_recognised(shift, mask):
    builder = Builder()
    word = builder.add(Op("load", DType.I32, memory=Memory("w", Access((Term(SubAxis("k", 8, 16), 1),)))))
    place = builder.add(Op("position", DType.I32, memory=Memory("", Access((Term(SubAxis("k", 1, 8, False), 4),)))))

    def read(shift, mask):
        shifted = builder.apply("shr", word, builder.apply("xor", place, builder.constant(shift, DType.I32)))
        program, (value,) = builder.finish([builder.apply("and", shifted, builder.constant(mask, DType.I32))])
        return fields_of(program, value)

    assert (read(shift, mask) is not None) == (shift % 4 == 0 and mask == 15)
    assert read(shift & 28, 15).order == tuple(k ^ shift // 4 for k in range(8))
