"""RMSNorm's scale, applied in the epilogue: its proof of range, its numbers and its machine code."""

import re

import pytest
import torch
import torch.nn.functional as F

from tests.harness.built import build, spec_for, traced
from tests.harness.schedules import changed
from tests.support import AMD, DEVICE, GPU, NVIDIA, meta
from torch_mma_backend.models.checkpoints.formats import nibbles
from torch_mma_backend.planning.search import rank
from torch_mma_backend.runtime.module import module_for
from torch_mma_backend.strategies.late_scale import LateScale

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
SLOW = pytest.mark.slow
N = 40


def wide(x):
    return x if x.dtype is torch.float64 else x.float()


def unit(x, eps=1e-6):
    return wide(x) * (wide(x).pow(2).mean(-1, keepdim=True) + eps).rsqrt()


def llama(x, gain):
    return gain * unit(x).to(x.dtype)


FACTORS = {
    "Llama": llama,
    "Gemma": lambda x, gain: (unit(x) * (1 + wide(gain))).to(x.dtype),
    "no gain": lambda x, gain: unit(x).to(x.dtype),
    "after a residual": lambda x, gain: llama(x + x * gain, gain),
    "all in its own type": lambda x, gain: x / ((x * x).mean(-1, keepdim=True) + 1e-4).sqrt() * gain,
}
NO_PROOF = {
    "LayerNorm": lambda x, gain: F.layer_norm(x, gain.shape, gain),
    "no epsilon": lambda x, gain: gain * unit(x, 0.0).to(x.dtype),
    "a tiny epsilon": lambda x, gain: gain * unit(x, 1e-37).to(x.dtype),
    "a sum that may be negative": lambda x, gain: x / (x.sum(-1, keepdim=True) + 1),
    "a maximum": lambda x, gain: x / ((x * x).amax(-1, keepdim=True) + 1),
    "a rounding to f16": lambda x, gain: gain * unit(x).half().to(x.dtype),
    "an activation": lambda x, gain: llama(x, gain).relu(),
}


def linear(norm):
    return lambda x, gain, w: F.linear(norm(x, gain), w)


def int4(x, gain, codes, scales):
    weight = (nibbles(codes, False).view(len(codes), -1, 128).to(x.dtype) - 8) * scales.to(x.dtype)
    return F.linear(llama(x, gain), weight.flatten(1))


def gated(x, gain, gate, up):
    return F.silu(F.linear(llama(x, gain), gate)) * F.linear(llama(x, gain), up)


def problem_of(fn, *args, target=NVIDIA):
    spec = spec_for(traced(fn, *args, target=target), target, interpreted=not GPU)
    return spec, spec.problem(spec.plan.variants[0])


def best_late(problem, family=None):
    ranked = (candidate.schedule for candidate in rank(problem)[0])
    late = (schedule for schedule in ranked if isinstance(schedule, LateScale))
    return next(schedule for schedule in late if family in (None, schedule.config.family))


def launchers(fn, args, target, splits=(1,), family=None):
    """Yields, for each split of K, a function of `x` that runs `fn` under the best schedule with a late scale."""
    spec, problem = problem_of(fn, *args, target=target)
    region = spec.region
    (output,) = region.outputs
    for split_k in splits:
        schedule = changed(best_late(problem, family), split_k=split_k)
        launch = module_for(spec, spec.plan.variants[0], schedule).launch(schedule)

        def run(x, launch=launch):
            by_shape = {tuple(tensor.shape): tensor for tensor in (x, *args[1:])}
            result = x.new_empty(output.shape)
            launch(*(by_shape[buffer.shape] for buffer in region.inputs), result)
            return result

        yield run


def example(rows, k, dtype):
    tensors = torch.randn(rows, k), torch.randn(k), torch.randn(N, k) * k**-0.5
    return [tensor.to(DEVICE, dtype) for tensor in tensors]


def assert_as_close_as_eager(got, fn, args):
    exact = fn(*(tensor.double() if tensor.is_floating_point() else tensor for tensor in args))
    size = exact.abs().amax(-1, keepdim=True)
    ours, eager = (((result - exact) / size).square().mean().sqrt() for result in (got, fn(*args)))
    assert ours <= max(1.1 * eager, 1e-6)


@pytest.mark.parametrize("name", NO_PROOF)
def test_without_a_proof_the_scale_stays_in_the_operand(name):
    _, problem = problem_of(linear(NO_PROOF[name]), meta(4, 64), meta(64), meta(N, 64))
    assert problem.region.statistics
    assert LateScale.refusal(problem)


def test_f16_rows_are_never_left_unscaled_for_a_dot():
    _, problem = problem_of(linear(llama), *(meta(*shape, dtype=F16) for shape in [(4, 64), (64,), (N, 64)]))
    assert LateScale.refusal(problem)


@pytest.mark.numeric
@pytest.mark.no_twin("the schedule is chosen by hand")
@pytest.mark.compilers(machine_code=False)
class TestNumbers:
    @pytest.mark.parametrize(
        ("name", "rows", "dtype", "target"),
        [
            ("Llama", 16, BF16, NVIDIA),
            ("after a residual", 1, BF16, NVIDIA),
            pytest.param("Gemma", 19, BF16, NVIDIA, marks=SLOW),
            pytest.param("no gain", 5, BF16, NVIDIA, marks=SLOW),
            pytest.param("all in its own type", 7, BF16, AMD, marks=SLOW),
            pytest.param("after a residual", 9, F32, AMD, marks=SLOW),
        ],
    )
    def test_a_ragged_norm_is_as_close_to_float64_as_eager(self, name, rows, dtype, target):
        fn = linear(FACTORS[name])
        args = example(rows, 328, dtype)
        for run in launchers(fn, args, target, splits=(1, 2)):
            assert_as_close_as_eager(run(args[0]), fn, args)

    @pytest.mark.parametrize(("rows", "target"), [(1, NVIDIA), pytest.param(11, AMD, marks=SLOW)])
    def test_int4_weights(self, rows, target):
        codes = torch.randint(0, 256, (64, 192), dtype=torch.uint8, device=DEVICE)
        args = *example(rows, 384, BF16)[:2], codes, torch.rand(64, 3, 1).to(DEVICE, BF16) / 50
        for run in launchers(int4, args, target, splits=(1, 2), family="dequantising"):
            assert_as_close_as_eager(run(args[0]), int4, args)

    @pytest.mark.parametrize(
        ("rows", "dtype", "sizes"),
        [(6, BF16, [1e-30, 1e-12, 1e17]), pytest.param(1, F16, [1e-5, 1e-3, 1e4], marks=SLOW)],
    )
    def test_the_ends_of_the_range(self, rows, dtype, sizes):
        fn = linear(llama)
        x, gain, w = example(rows, 200, dtype)
        gain *= 8
        (run,) = launchers(fn, (x, gain, w), NVIDIA)
        for size in sizes:
            assert_as_close_as_eager(run(x * size), fn, (x * size, gain, w))
        # In bf16 the squares of the largest number overflow, and eager's row is then all zeros.
        for value in 0, torch.inf, torch.nan, *[torch.finfo(BF16).max] * (dtype is BF16):
            odd = x.clone()
            odd[0, :: 1 if value == 0 else 50] = value
            got = run(odd)
            torch.testing.assert_close(got[0], fn(odd, gain, w)[0], rtol=0, atol=0, equal_nan=True)
            assert torch.equal(got[1:], run(x)[1:])


@pytest.mark.seam
@pytest.mark.parametrize("rows", [1, 16])
def test_the_first_weights_are_loaded_before_anything_is_waited_for(rows):
    spec, problem = problem_of(
        gated, meta(rows, 4096), meta(4096), meta(14336, 4096), meta(14336, 4096), target="sm_90"
    )
    schedule = spec.plan.variants[0].schedule
    assert isinstance(schedule, LateScale) and len(schedule.candidate(problem).steps) == 1
    assembly = build(spec.region, "sm_90", schedule).assert_sound().assembly
    before, loop, _ = assembly.text.partition(assembly.main_loop)
    assert loop and assembly.load_bytes == 16
    assert not re.search(r"ld\.global|ld\.shared|shfl|rsqrt\.", before)
    if rows == 1:
        assert not re.search(r"bar\.sync|shfl", before + loop)
    else:  # the gain, the rows and the weights are a group each, and every round finds all three fetched ahead
        first_stage = before.split("cp.async.commit_group", 3)[:3]
        assert all(re.search(r"cp\.async\.c[ag]", group) for group in first_stage)
        assert not re.search(r"bar\.sync|wait_group", "".join(first_stage))
        assert not re.search(r"ld\.global|st\.shared", loop)
