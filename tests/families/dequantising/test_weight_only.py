"""Dequantisation written in plain torch, against float64."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support import AMD, DEVICE, NVIDIA, assert_same, both_vendors, compiled, launches, rand, regions, whole

pytestmark = pytest.mark.numeric
N = 37
GROUP = 32


def nibbles(packed, high_first=True):
    halves = (packed >> 4, packed & 15) if high_first else (packed & 15, packed >> 4)
    return torch.stack(halves, -1).flatten(-2)


def grouped(codes, scale, zero):
    return ((codes.view(len(codes), -1, GROUP) - zero[..., None]) * scale[..., None]).flatten(1)


# How to dequantise; then the codes' type, the values in a byte, and the scales' shape given K.
FORMATS = {
    "int8, tensor": (lambda w, s, z: w.to(s.dtype) * s, torch.int8, 1, lambda k: ()),
    "int8, channel": (lambda w, s, z: w.to(s.dtype) * s, torch.int8, 1, lambda k: (N, 1)),
    "uint8, channel, zero": (lambda w, s, z: (w.to(s.dtype) - z) * s, torch.uint8, 1, lambda k: (N, 1)),
    "int8, group": (
        lambda w, s, z: w.to(s.dtype) * s.repeat_interleave(GROUP, 1),
        torch.int8,
        1,
        lambda k: (N, k // GROUP),
    ),
    "fp8, channel": (lambda w, s, z: (w.float() * s.float()).to(s.dtype), torch.float8_e5m2, 1, lambda k: (N, 1)),
    "int4, channel": (
        lambda w, s, z: (nibbles(w).to(torch.int8) - 8).to(s.dtype) * s,
        torch.uint8,
        2,
        lambda k: (N, 1),
    ),
    "int4, group, zero": (
        lambda w, s, z: grouped(nibbles(w, False).to(s.dtype), s, z),
        torch.uint8,
        2,
        lambda k: (N, k // GROUP),
    ),
    "int4, signed": (
        lambda w, s, z: torch.stack((w << 4 >> 4, w >> 4), -1).flatten(1).to(s.dtype) * s,
        torch.int8,
        2,
        lambda k: (N, 1),
    ),
    "int4, in halves": (
        lambda w, s, z: grouped(torch.cat((w & 15, w >> 4), 1).to(s.dtype), s, z),
        torch.uint8,
        2,
        lambda k: (N, k // GROUP),
    ),
}


class Quantised(nn.Module):
    def __init__(self, name, k, dtype):
        super().__init__()
        self.dequantise, codes, in_byte, shape = FORMATS[name]
        weight = torch.randint(256, (N, k // in_byte), dtype=torch.uint8)
        weight[0, :4] = torch.tensor([0, 127, 128, 255])  # the extremes
        if codes.is_floating_point:
            weight = (torch.randn(N, k) * 40).to(codes)
            weight[0, :2] = torch.tensor([2.0**-16, -896]).to(codes)
        self.register_buffer("weight", weight.view(codes).to(DEVICE))
        # Powers of two, so that the dequantised weight is exact wherever its scale is applied.
        self.register_buffer("scale", 2.0 ** whole(*shape(k), dtype=dtype, low=-7, high=-3))
        self.register_buffer("zero", whole(*shape(k), dtype=dtype, low=0, high=15))

    def forward(self, x):
        return F.linear(x, self.dequantise(self.weight, self.scale, self.zero))

    def reference(self, x):
        return F.linear(x.double(), self.dequantise(self.weight, self.scale.double(), self.zero.double())).to(x.dtype)


def run(layer, x, target, **options):
    with torch.no_grad(), launches() as kernels:
        assert_same(compiled(layer, target, **options)(x), layer.reference(x))
    (kernel,) = regions(kernels)
    region = kernel.context.region
    read = {op.dtype.bits for op in region.products[0].rhs if op.kind == "load" and op.memory.access.axes >= {"k", "n"}}
    assert 8 in read, "the kernel reads the codes"
    return region


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("name", "target", "dtype", "rows"),
    [
        pytest.param(name, target, dtype, rows, marks=[pytest.mark.slow] * ((i + j) % 2))
        for i, name in enumerate(FORMATS)
        for j, (target, dtype, rows) in enumerate(
            [
                (NVIDIA, torch.bfloat16, (1, 5)[i % 2]),
                (AMD, torch.bfloat16, (1, 19)[i % 2]),
                (NVIDIA, torch.float16, 70),
            ]
        )
    ],
)
def test_formats(name, target, dtype, rows):
    run(Quantised(name, 11 * GROUP, dtype), whole(rows, 11 * GROUP, dtype=dtype), target)


def test_a_scale_that_is_the_same_along_k_leaves_the_loop():
    region = run(Quantised("int8, channel", 75, torch.float16), whole(3, 75, dtype=torch.float16), AMD)
    assert [op.kind for op in region.products[0].rhs] == ["load", "cast"]


@pytest.mark.slow
@both_vendors
@pytest.mark.parametrize("name", ["int8, channel", "int4, group, zero"])
def test_frozen_codes_are_packed_and_never_widened(name, target):
    layer = Quantised(name, 5 * GROUP, torch.float16)
    x = whole(4, 5 * GROUP, dtype=torch.float16)
    with torch._inductor.config.patch(freezing=True):
        region = run(layer, x, target)
    (codes,) = [memory for memory in region.memories() if memory.tiles]
    assert region.buffer(codes.tensor).dtype.bits == 8


@both_vendors
def test_int8_by_int8_is_exact_and_rescaled_in_the_kernel(target):
    def fn(a, b, row, column):
        exact = torch._int_mm(a, b.T)
        return exact, (exact * row * column).bfloat16()

    a, b = (whole(rows, 1032, dtype=torch.int8, low=-128, high=127) for rows in (21, 40))
    a[0] = -128
    b[0] = -128
    row = rand(21, 1)
    column = rand(40)
    with launches() as kernels:
        got = compiled(fn, target)(a, b, row, column)
    exact = (a.double() @ b.double().T).int()
    assert_same(got, (exact, (exact * row * column).bfloat16()), exact=True)
    assert len(regions(kernels)) == 1


@pytest.mark.skipif(DEVICE != "cpu" or torch.__version__ < "2.12", reason="only a CPU takes uint8, from torch 2.12")
@both_vendors
def test_uint8_by_int8_is_exact(target):
    a = whole(21, 136, dtype=torch.uint8, low=0, high=255)
    b = whole(136, 40, dtype=torch.int8, low=-128, high=127)
    a[0] = 255
    a[1] = 0
    b[:, 0] = -128
    with launches() as kernels:
        got = compiled(torch._int_mm, target)(a, b)
    assert_same(got, (a.double() @ b.double()).int(), exact=True)
    assert len(regions(kernels)) == 1
