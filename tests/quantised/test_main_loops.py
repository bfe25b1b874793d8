"""The loop that scales after its dot, against float64 and eager's own error."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import (
    AMD,
    DEVICE,
    NVIDIA,
    assert_same,
    both_vendors,
    check,
    compiled,
    findings,
    launches,
    rand,
    whole,
)
from torch_mma_backend.ir.bits import fields_of
from torch_mma_backend.ir.dtype import DType
from torch_mma_backend.ir.indexing import Access, SubAxis, Term
from torch_mma_backend.ir.program import Builder, Memory, Op
from torch_mma_backend.planning.dequantisation import dequantisations
from torch_mma_backend.planning.planner import rank
from torch_mma_backend.runtime.module import module_for

pytestmark = pytest.mark.numeric
N, K = 70, 640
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
    scale, zero = (rand(N, K // group, 1).abs() + 0.1) / 512, torch.rand(N, K // group, 1, device=DEVICE) * 15

    def fn(x, packed, scale, zero):
        return F.linear(x, weigh(unpack(packed).reshape(N, -1, group), scale, zero).reshape(N, K))

    return fn, (packed, scale.to(dtype), zero.to(dtype))


def run_dequantising(fn, args, target):
    """Under the best schedule of that kind, which at small sizes may not be the plan."""
    with torch.no_grad():
        (spec,) = (each.spec for each in findings(fn, *args, target=target, dynamic=False))
    (variant,) = spec.plan.variants
    schedule = next(
        each.schedule for each in rank(spec.region, variant.sizes, spec.target) if each.schedule.dequantises
    )
    plan = replace(spec.plan, variants=(replace(variant, schedule=schedule, alternatives=()),))
    with pytest.MonkeyPatch.context() as patch, torch.no_grad(), launches() as kernels:
        patch.setattr(type(spec), "plan", property(lambda self: plan))
        module_for.cache_clear()
        result = compiled(fn, target, candidate=0, inductor={"fx_graph_cache": False})(*args)
    module_for.cache_clear()
    return result, kernels[0].context.schedule


def assert_within_eagers_error(fn, args, target):
    got, schedule = run_dequantising(fn, args, target)
    exact = fn(*(each.double() if each.dtype is args[0].dtype else each for each in args))
    ours, eager = ((each - exact).square().mean().sqrt() for each in (got, fn(*args)))
    assert schedule.dequantises and ours <= 1.5 * eager, (ours, eager)


@pytest.mark.parametrize(
    ("name", "target", "dtype", "group", "rows"),
    [
        pytest.param(
            name, target, dtype, (128, 64, 32)[(i + j) % 3], (16, 3, 21)[j % 3], marks=slow if i or j > 1 else ()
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


def test_every_e4m3_value_converts_exactly_where_no_instruction_does_it():
    codes = torch.zeros(256, 16, dtype=torch.uint8, device=DEVICE)
    codes[:, 0] = torch.arange(256)
    x = torch.eye(16, dtype=torch.bfloat16, device=DEVICE)
    check(lambda x, w: F.linear(x, w.to(x.dtype)), x, codes.view(torch.float8_e4m3fn), target=AMD, exact=True)


def test_a_weight_that_is_not_linear_in_its_code_is_no_dequantisation():
    def fn(x, packed, scale):
        return F.linear(x, (low_first(packed).view(N, -1, 128).to(x.dtype) * scale).tanh().flatten(1))

    _, (packed, scale, _) = layer("int4", 128, torch.float16)
    (found,) = findings(fn, rand(16, K, dtype=torch.float16), packed, scale)
    assert all(each.scale is None and each.words is None for each in dequantisations(found.spec.region))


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
