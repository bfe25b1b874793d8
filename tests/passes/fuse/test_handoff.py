"""A norm of many rows, shared between the products before and after it."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import torch_mma_backend as mma
from tests.harness.built import build
from tests.harness.fusing import fused
from tests.support import AMD, NVIDIA, assert_same, compiled, findings, launches, options_for, rand, slow_or_full
from torch_mma_backend.runtime import loader
from torch_mma_backend.runtime.module import module_for
from torch_mma_backend.strategies.vendor import VENDOR
from torch_mma_backend.targets import lookup
from torch_mma_backend.testing import assert_accurate, autotuning, count_matmuls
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
@pytest.mark.no_twin("it autotunes itself")
@pytest.mark.compilers(machine_code=False, loops="aten")
@pytest.mark.parametrize("vendor_wins", [True, pytest.param(False, marks=slow_or_full(False))])
def test_regions_that_share_norms_choose_their_form_together(vendor_wins, shared_at_any_size):
    def fn(x, gain, first, second, third):
        h = x + x @ first
        h = h + NORMS["rms"](h, gain) @ second
        return (NORMS["one plus"](h, gain) @ third).relu()

    args = rand(M, 72), rand(72), *(rand(72, 72) * 0.1 for _ in range(3))
    clock = mock.Mock(side_effect=lambda kind: 1.0 if (kind == "vendor") == vendor_wins else 2.0)
    with autotuning(clock):
        run = compiled(fn, NVIDIA, coverage="auto")
        for is_first in True, False:  # the second time, the tuning file decides
            with launches() as kernels, count_matmuls() as count:
                assert_same(run(*args), fn(*args))
            assert (len(kernels), bool(count.delegated_flops), bool(count.flops)) == (3, vendor_wins, not vendor_wins)
            assert clock.called == is_first
            kinds = {kernel["kind"] for entry in mma.what_ran().to_dict()["matmuls"] for kernel in entry["kernels"]}
            assert (kinds == {"vendor"}) == vendor_wins
            clock.reset_mock()
            loader.reopen()


@pytest.mark.numeric
@pytest.mark.compilers(machine_code=False, loops="aten")
def test_a_reader_can_fall_back_on_the_vendor_alone(shared_at_any_size):
    args = example()
    with mock.patch("torch_mma_backend.passes.decide.add_norm_rivals"), launches() as kernels:
        assert_same(compiled(block("rms"), NVIDIA, candidate="vendor")(*args), block("rms")(*args))
    assert [bool(kernel.context.region.statistics) for kernel in kernels] == [False, True, False]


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
    found = findings(block("rms"), *inputs, wo.T, gate.T, up.T, target=target, coverage="auto")
    (whole_rows,) = module_for(found[0].spec.rival).machine_code(VENDOR)
    assert found[0].spec.rival.vendor_only and not whole_rows.spills
    assert [len(finding.spec.region.statistics) for finding in found] == [0, 1]
    for finding in found:
        built = build(finding.spec.region, target).assert_sound()
        assert (built.schedule.kind == "persistent") if target == "sm_90" else built.assembly.load_bytes == 16


def test_gpu_checks_case_reaches_it():
    case = next(case for case in CASES if case.name == "norm.between-products")
    (call,) = case.programs(lookup("sm_90"), "meta")
    assert findings(call.function, *call.tensors, target="sm_90")[1].spec.region.statistics
