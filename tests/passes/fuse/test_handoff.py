"""A norm of many rows, shared between the products before and after it."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from tests.harness.built import build
from tests.harness.fusing import fused
from tests.support import AMD, NVIDIA, findings, options_for, rand
from torch_mma_backend.targets import lookup
from torch_mma_backend.testing import assert_accurate
from torch_mma_backend.tools.gpu_check.cases import CASES

M = 40
K = 200
N = 48
NORMS = {
    "rms": lambda h, gain: F.rms_norm(h, h.shape[-1:], gain, 1e-6),
    "one plus": lambda h, gain: (h.float() * (h.float().square().mean(-1, True) + 1e-6).rsqrt() * (1 + gain)).type_as(
        h
    ),
    "divided": lambda h, gain: gain * (h / (h * h).sum(-1, True).sqrt()),
    "layer": lambda h, gain: F.layer_norm(h, h.shape[-1:], gain),
    "shifted": lambda h, gain: F.rms_norm(h, h.shape[-1:]) + gain,
    "squared": lambda h, gain: F.rms_norm(h, h.shape[-1:]) * F.rms_norm(h, h.shape[-1:]),
}


@pytest.fixture
def shared_at_any_size():
    with (
        mock.patch("torch_mma_backend.passes.fuse.handoff.handoff_pays", return_value=True),
        torch._inductor.config.patch(fx_graph_cache=False),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        yield


def block(norm):
    def fn(a, x, gain, wo, gate, up):
        h = x + a @ wo
        normed = NORMS[norm](h, gain)
        return h, F.silu(normed @ gate) * (normed @ up)

    return fn


def example(dtype=torch.float32, k=K):
    shapes = {(2, M, 32): 1, (2, M, k): 1, (k,): 1, (32, k): 0.2}
    weights = (rand(k, N) * k**-0.5 for _ in range(2))
    return tuple(tensor.to(dtype) for tensor in (*(rand(*shape) * scale for shape, scale in shapes.items()), *weights))


@pytest.mark.numeric
@pytest.mark.parametrize(("norm", "k"), [("rms", K), ("one plus", 72), ("divided", 256)])
def test_nothing_is_left_between_the_products(norm, k, shared_at_any_size):
    ran = fused(block(norm), example(k=k))
    assert not ran.left
    assert [len(region.statistics) for region in ran.regions] == [0, 1]


@pytest.mark.numeric
def test_a_region_between_two_norms_reads_one_and_writes_the_other(shared_at_any_size):
    def fn(x, gains, weights):
        h = x + x @ weights[0]
        for gain, weight in zip(gains, weights[1:], strict=True):
            h = h + NORMS["rms"](h, gain) @ weight
        return h

    def flat(x, *rest):
        return fn(x, rest[:3], rest[3:])

    ran = fused(flat, (rand(M, 72), *(rand(72) for _ in range(3)), *(rand(72, 72) * 0.1 for _ in range(4))))
    assert not ran.left
    assert [len(region.statistics) for region in ran.regions] == [0, 1, 1, 1]


@pytest.mark.numeric
@pytest.mark.seam
@pytest.mark.parametrize(
    ("target", "candidate"), [(NVIDIA, "auto"), (AMD, "vendor"), pytest.param(AMD, 2, marks=pytest.mark.slow)]
)
def test_rows_of_any_size_are_as_accurate_as_eagers(target, candidate, shared_at_any_size):
    a, x, *rest = example(torch.bfloat16)
    x[0, :, 3], a[1], x[1] = 30_000, a[1] * 0.003, x[1] * 0.003
    assert_accurate(block("rms"), a, x, *rest, options=options_for(target, candidate=candidate))


@pytest.mark.numeric
def test_rows_whose_squares_overflow_become_zeros_as_in_eager(shared_at_any_size):
    a, x, gain, wo, gate, up = example()
    x[0, 0] = 1e35
    x[0, 1] = 3e38
    x[0, 2, 0] = float("inf")
    ran = fused(block("rms"), (a, x, gain.abs() + 1, wo, gate.abs(), up))
    assert [len(region.statistics) for region in ran.regions] == [0, 1]


@pytest.mark.parametrize(
    ("norm", "dtype", "options"),
    [
        ("layer", torch.float32, {}),
        ("shifted", torch.float32, {}),
        ("squared", torch.float32, {}),
        ("rms", torch.float16, {}),
        ("rms", torch.float32, {"cross_region": False}),
    ],
)
def test_what_is_no_factor_or_could_overflow_stays_with_inductor(norm, dtype, options, shared_at_any_size):
    found = findings(block(norm), *example(dtype), **options)
    assert [finding.spec.region.statistics for finding in found] == [(), ()]


def test_a_norm_that_is_needed_anyway_stays_with_inductor(shared_at_any_size):
    def fn(a, x, gain, wo, gate, up):
        normed = F.rms_norm(x + a @ wo, [K], gain)
        return normed, normed @ gate

    assert [finding.spec.region.statistics for finding in findings(fn, *example())] == [(), ()]


@pytest.mark.seam
@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_llamas_pair_keeps_its_main_loops(target, shared_at_any_size):
    shapes = (2048, 4096), (2048, 4096), (4096,), (4096, 4096), (14336, 4096), (14336, 4096)
    *inputs, wo, gate, up = (torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in shapes)
    found = findings(block("rms"), *inputs, wo.T, gate.T, up.T, target=target)
    assert [len(finding.spec.region.statistics) for finding in found] == [0, 1]
    for finding in found:
        built = build(finding.spec.region, target).assert_sound()
        assert (built.schedule.kind == "persistent") if target == "sm_90" else built.assembly.load_bytes == 16


def test_gpu_checks_case_reaches_it():
    case = next(case for case in CASES if case.name == "norm.between-products")
    (call,) = case.programs(lookup("sm_90"), "meta")
    assert findings(call.function, *call.tensors, target="sm_90")[1].spec.region.statistics
