"""Norms and quantisation, as a prologue with few rows and across two kernels with many."""

import pytest
import torch
import torch.nn.functional as F

from tests.harness.built import build
from tests.harness.fusing import fused
from tests.harness.schedules import changed
from tests.support import AMD, NVIDIA, findings, rand, runnable, whole
from torch_mma_backend.strategies.schedule import Fused
from torch_mma_backend.targets import lookup

pytestmark = pytest.mark.numeric
K = 72
N = 48


def spelled_out(x, gain, shift):
    centred = x - x.mean(-1, keepdim=True)
    return centred / (centred.square().mean(-1, keepdim=True) + 1e-5).sqrt() * gain + shift


NORMS = {
    "rms": lambda x, gain, shift: F.rms_norm(x, [K], gain),
    "one plus": lambda x, gain, shift: x * (x * x).sum(-1).div(K).add(1e-6).pow(-0.5)[..., None] * (1 + gain),
    "layer": lambda x, gain, shift: F.layer_norm(x, [K], gain, shift),
    "spelled out": spelled_out,
    "residual": lambda x, gain, shift: F.rms_norm(x + x[:1], [K], gain),
    "modulated": lambda x, gain, shift: F.layer_norm(x, [K]) * (1 + x[:, :1]) + x[:, 1:2],
}


def normed(name):
    def fn(x, gain, shift, *weights):
        h = NORMS[name](x, gain, shift)
        return [h @ w for w in weights]

    return fn


def example(tokens=3):
    return rand(2, tokens, K) + 1, rand(K), rand(K), rand(K, N), rand(K, N // 2)


@pytest.mark.parametrize("name", NORMS)
def test_a_norm_of_few_rows_is_a_prologue(name):
    ran = fused(normed(name), example())
    assert not ran.left
    assert len(ran.operators) == 1


@pytest.mark.parametrize("name", ["rms", "layer"])
@pytest.mark.parametrize("tokens", [1, 9])
def test_gfx950_loads_a_norms_weight_as_a_vector(name, tokens):
    assert not fused(normed(name), example(tokens), target=runnable("gfx950")[0], machine_code=True).left


@pytest.mark.seam
def test_a_norms_weight_compiles_for_gfx950_with_eight_warps():
    x, gain, w = (
        torch.empty(*shape, dtype=torch.bfloat16, device="meta") for shape in ((32, 512), (512,), (8192, 512))
    )
    with torch.no_grad():
        (found,) = findings(lambda x, gain, w: F.linear(F.rms_norm(x, [512], gain), w), x, gain, w, target="gfx950")
    (variant,) = found.spec.plan.variants
    schedule = changed(Fused(variant.schedule.config), tile=(32, 128, 128), warps=8, stages=2, split_k=1, swap=False)
    assert build(found.spec.region, "gfx950", schedule).assert_sound().assembly.load_bytes == 16


@pytest.mark.slow
@pytest.mark.parametrize("candidate", [0, 1, "vendor"])
def test_the_same_region_serves_every_number_of_rows(candidate):
    assert not fused(normed("layer"), example(2), example(45), dynamic=True, candidate=candidate).left


@pytest.mark.slow
@pytest.mark.parametrize("target", [AMD, NVIDIA])
def test_a_late_scale_serves_the_small_ranges_of_gathered_rows(target):
    def fn(table, rows, gain, w):
        return F.rms_norm(table[rows], gain.shape, gain, 1e-6) @ w

    table, gain, w = (rand(*shape, dtype=torch.bfloat16) for shape in [(50, K), (K,), (K, N)])
    calls = [(table, whole(count, dtype=torch.int64, low=-50, high=49), gain, w / K) for count in (3, 13, 300)]
    ran = fused(fn, *calls, target=target, dynamic=True, machine_code=True)
    assert [region.sums_in_main_loop for region in ran.regions] == [True, True, False]


def test_a_norm_whose_result_is_needed_anyway_stays_with_inductor():
    def fn(x, gain, shift, w, v):
        h = F.layer_norm(x, [K], gain, shift)
        return h + (h @ w).relu() @ w.T

    assert "var_mean" in fused(fn, example()).left


def fp8_for(target):
    return torch.float8_e4m3fnuz if lookup(target).name == "gfx942" else torch.float8_e4m3fn


def quantised(x, dtype):
    largest = torch.finfo(dtype).max if dtype.is_floating_point else 127
    scale = x.abs().amax(-1, keepdim=True).float().clamp(min=1e-6) / largest
    codes = (x / scale).clamp(-largest, largest)
    return (codes if dtype.is_floating_point else codes.round()).to(dtype), scale


@pytest.mark.parametrize(("target", "candidate"), [(AMD, 0), (NVIDIA, 0), (NVIDIA, "vendor")])
def test_few_rows_are_quantised_to_fp8_in_the_prologue(target, candidate):
    def fn(x, scales, *weights):
        codes, scale = quantised(x, weights[0].dtype)
        return [torch._scaled_mm(codes, w.T, scale, scales, out_dtype=torch.bfloat16) for w in weights]

    weights = (whole(N, 64).to(fp8_for(target)) for _ in range(2))
    args = rand(5, 64, dtype=torch.bfloat16), rand(1, N).abs(), *weights
    assert not fused(fn, args, target=target, candidate=candidate, machine_code=True).left


def test_a_norm_and_int8_quantisation_share_a_prologue():
    def fn(x, w, scales):
        codes, scale = quantised(F.rms_norm(x, [K]), torch.int8)
        return torch._int_mm(codes, w.T) * scale * scales

    assert not fused(fn, (rand(20, K), whole(N, K, dtype=torch.int8), rand(N))).left


@pytest.mark.parametrize(("target", "kind"), [(AMD, "fp8"), (NVIDIA, "fp8"), (AMD, "int8")])
def test_blocks_are_quantised_in_the_epilogue(target, kind):
    def fn(x, gate, up):
        blocks = ((x @ gate).relu() * (x @ up)).unflatten(-1, (-1, 32))
        codes, scale = quantised(blocks, fp8_for(target) if kind == "fp8" else torch.int8)
        return codes.flatten(-2), scale.squeeze(-1)

    args = (whole(*shape, dtype=torch.bfloat16) for shape in [(40, 16), (16, 96), (16, 96)])
    assert not fused(fn, tuple(args), target=target, machine_code=True).left


@pytest.mark.parametrize("target", [AMD, NVIDIA])
def test_a_cast_to_fp8_overflows_as_eager_does(target):
    def fn(x, w, offsets):
        return (x @ w + offsets).to(fp8_for(target))

    offsets = torch.tensor([240, 247.9, 248, 448, 464, 464.1, 1e9, float("inf"), float("nan")])
    offsets = torch.cat([offsets, -offsets]).to(whole(1).device)
    assert not fused(fn, (whole(4, 16) * 0, whole(16, 18), offsets), target=target, exact=True).left
