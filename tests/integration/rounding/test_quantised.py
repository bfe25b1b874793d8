"""Quantised weights beside activations that are huge, tiny or infinite."""

import pytest
import torch
import torch.nn.functional as F

from tests.families.dequantising.test_main_loops import low_first, run_dequantising
from tests.harness.errors import assert_as_close_as_eager, distance, in_float64
from tests.support import AMD, DEVICE, NVIDIA, compiled, rand, runnable, whole

pytestmark = pytest.mark.numeric
slow = pytest.mark.slow
BF16 = torch.bfloat16
F16 = torch.float16
F32 = torch.float32
N = 64
K = 256

# In each, the code 7 is a weight of exactly 0.
WEIGHTS = {
    "a whole zero point": lambda codes, scales, zeros: (codes.to(scales.dtype) - 7) * scales,
    "a float zero point": lambda codes, scales, zeros: (codes.to(scales.dtype) - zeros) * scales,
    "an f32 zero point": lambda codes, scales, zeros: ((codes - zeros.float() * 1.0001 / 1.0001) * scales).type_as(
        zeros
    ),
    "an offset": lambda codes, scales, zeros: (codes.to(scales.dtype) - 8) * scales + scales,
}
CASES = pytest.mark.parametrize(
    ("name", "target", "dtype"),
    [
        ("a whole zero point", AMD, BF16),
        ("an offset", NVIDIA, BF16),
        pytest.param("a float zero point", AMD, BF16, marks=pytest.mark.seam),
        pytest.param("a float zero point", *runnable("gfx950"), BF16, marks=slow),
        pytest.param("an f32 zero point", NVIDIA, F16, marks=slow),
        pytest.param("an f32 zero point", AMD, BF16, marks=slow),
        pytest.param("an offset", AMD, BF16, marks=slow),
        pytest.param("an offset", AMD, F16, marks=slow),
    ],
)


def int4(name):
    def layer(x, packed, scales, zeros):
        return F.linear(x, WEIGHTS[name](low_first(packed).view(N, -1, 128), scales, zeros).flatten(1))

    return layer


@CASES
def test_an_outlier_leaves_its_row_alone_and_an_infinity_keeps_its_sign(name, target, dtype):
    x = rand(8, K).relu() * 0.15
    packed = whole(N, K // 2, dtype=torch.uint8, low=0, high=255)
    x[:7, 4] = min(1e8, torch.finfo(dtype).max)
    packed[:, 2] = 0x77
    x[7, 9] = float("inf")
    scales = rand(N, 2, 1).abs() + 0.1
    zeros = torch.full((N, 2, 1), 7.0, device=DEVICE)
    args = x.to(dtype), packed, scales.to(dtype), zeros.to(dtype)
    layer = int4(name)
    got = run_dequantising(layer, args, target)[0]
    eager = layer(*args)
    exact = layer(*in_float64(args))
    assert distance(got[:7], exact[:7]) <= 1.5 * distance(eager[:7], exact[:7])
    assert eager[7].isinf().any()
    torch.testing.assert_close(got[7], eager[7], equal_nan=True)


@slow
@pytest.mark.parametrize("target", runnable("gfx942", "gfx950", "sm_90"))
def test_a_code_less_a_float_zero_point_is_rounded_as_in_eager(target):
    packed = whole(N, K // 2, dtype=torch.uint8, low=0, high=255)
    scales = torch.ones(N, 2, 1, dtype=BF16, device=DEVICE)
    zeros = rand(N, 2, 1, dtype=BF16) * 5
    args = torch.eye(K, dtype=BF16, device=DEVICE)[:32], packed, scales, zeros
    layer = int4("a float zero point")
    assert torch.equal(run_dequantising(layer, args, target)[0], layer(*args))


def channels(x, codes, scales):
    return F.linear(x, codes.to(x.dtype) * scales[:, 0])


def groups(x, codes, scales):
    return F.linear(x, (codes.view(N, -1, 128).to(x.dtype) * scales).flatten(1))


def rows(x, codes, scales):
    return (codes.to(x.dtype) * scales[:, 0]) @ x.T


def table(x, codes, scales):
    values = torch.arange(0, 160, 10, device=x.device).to(x.dtype)
    return F.linear(
        x, (values[low_first(codes[:, : K // 2].to(torch.uint8)).long()].view(N, -1, 128) * scales).flatten(1)
    )


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("layer", "codes", "m", "dtype", "target", "candidate"),
    [
        (channels, torch.int8, 70, BF16, AMD, 0),
        (groups, torch.int8, 8, BF16, NVIDIA, 0),
        pytest.param(channels, torch.int8, 8, BF16, NVIDIA, 0, marks=slow),
        pytest.param(channels, torch.int8, 1, F32, NVIDIA, 0, marks=slow),
        pytest.param(channels, torch.int8, 70, BF16, NVIDIA, "vendor", marks=slow),
        pytest.param(channels, torch.float8_e4m3fn, 70, BF16, AMD, 0, marks=slow),
        pytest.param(rows, torch.int8, 70, BF16, NVIDIA, 0, marks=slow),
        pytest.param(groups, torch.int8, 8, BF16, AMD, 0, marks=slow),
        pytest.param(groups, torch.float8_e5m2, 8, BF16, NVIDIA, 0, marks=slow),
        pytest.param(groups, torch.float8_e4m3fn, 8, BF16, AMD, 0, marks=slow),
        pytest.param(table, torch.int8, 8, BF16, NVIDIA, 0, marks=slow),
    ],
)
def test_a_scale_after_the_sum_keeps_eagers_range(layer, codes, m, dtype, target, candidate):
    run = compiled(layer, target, candidate=candidate)
    codes = whole(N, K, low=0, high=127).to(codes)
    for size, scale in (1e36, 1e-4), (1e37, 1e-36), (1e-34, 1), (1e-34, 1e33):
        x = (rand(m, K).abs() * size).to(dtype)
        scales = ((rand(N, 2, 1).abs() + 0.1) * scale).to(dtype)
        assert_as_close_as_eager(run, layer, x, codes, scales)


@pytest.mark.seam
@pytest.mark.parametrize("target", [NVIDIA, pytest.param(AMD, marks=slow)])
def test_a_zero_point_for_each_channel(target):
    def linear(x, codes, zeros, scales):
        return F.linear(x, (codes.to(x.dtype) - zeros) * scales)

    codes = whole(N, 512, dtype=torch.uint8, low=126, high=130)
    zeros = whole(N, 1, dtype=BF16) + 128
    args = whole(16, 512, dtype=BF16), codes, zeros, whole(N, 1, dtype=BF16)
    assert torch.equal(run_dequantising(linear, args, target)[0], linear(*args))
