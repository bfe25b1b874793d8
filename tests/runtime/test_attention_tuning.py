"""Attention's first call on a GPU: every candidate is checked, and timed against the rival."""

from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from tests.harness.built import spec_for
from tests.passes.attention.running import attention_in
from tests.passes.attention.running import tensors as drawn
from tests.passes.attention.spellings import WRITTEN_OUT
from tests.programs.attention import Layer
from tests.support import DEVICE, GPU, NVIDIA, compiled, forget_kernels, meta
from torch_mma_backend.analysis.ranges import sizes_at
from torch_mma_backend.ir import DType, Follows, Symbol, codec
from torch_mma_backend.runtime import autotune, loader, numeric_check, tuning, vendor_memory
from torch_mma_backend.runtime.check import choices
from torch_mma_backend.runtime.examples import Example
from torch_mma_backend.runtime.precision import Precision
from torch_mma_backend.runtime.tuning.keys import problem_name
from torch_mma_backend.strategies.vendor import VENDOR
from torch_mma_backend.testing import autotuning

pytestmark = [
    pytest.mark.numeric,
    pytest.mark.no_twin("it autotunes by itself"),
    pytest.mark.compilers(machine_code=False),
]

SDPA = {"rounds": False, "is_safe": True, "from_sdpa": True}
DECODE = Layer(sequences=2, kv_heads=1, group=4, queries=1, keys=700, head_size=16, padding=True, **SDPA)
PREFILL = Layer(kv_heads=1, queries=24, keys=100, head_size=16, causal=True, sinks=True, adds_mask=True)


def tuned_spec(layer):
    return spec_for(layer.region, NVIDIA, interpreted=not GPU, tuned=True, autotune_vendor=True)


def call(layer, **symbols):
    """Runs the layer as a graph would, holds it to float64, and returns the choice that served."""
    spec = tuned_spec(layer)
    tensors = layer.tensors(**symbols)
    exact = layer.eager(tensors, torch.float64)
    out = torch.empty(exact.shape, dtype=layer.dtype.torch, device=DEVICE)
    loader.load(codec.dumps(spec))(*(tensor.to(DEVICE) for tensor in tensors.values()), out, *symbols.values())
    assert (out.cpu() - exact).norm() <= 2**-7 * exact.norm()
    return choices[spec, spec.plan.variant_at(sizes_at(spec.region, symbols))]


def first_call(layer, **symbols):
    """Makes a range's first call, and returns the schedule that served."""
    before = len(choices)
    choice = call(layer, **symbols)
    assert len(choices) == before + 1
    assert choice.checked
    return choice.schedule


@pytest.fixture(autouse=True)
def nothing_is_chosen():
    forget_kernels()


@pytest.mark.parametrize("layer", [DECODE, pytest.param(PREFILL, marks=pytest.mark.slow)], ids=["SDPA", "written out"])
def test_the_rival_keeps_a_tie_and_the_tuning_file_keeps_the_winner(layer):
    spec = tuned_spec(layer)
    with autotuning(lambda kind: 1.0 if kind == "vendor" else 0.99):
        assert first_call(layer) == VENDOR
        times = tuning.store().get(tuning.key_of(spec, spec.plan.variants[0]))
        assert len(times) > 2
        assert None not in times.values()
        forget_kernels()
        with mock.patch.object(autotune, "_measure", side_effect=AssertionError("it timed again")):
            assert first_call(layer) == VENDOR


@pytest.mark.slow
def test_each_range_of_a_growing_cache_is_timed_at_its_end():
    layer = replace(DECODE, keys=Symbol("s0", low=2))
    with autotuning(), mock.patch.object(autotune, "_measure", wraps=autotune._measure) as measure:
        short, long = (first_call(replace(layer, sequences=1), s0=keys) for keys in (20, 600))
    assert [timing.args[3].args[-1] for timing in measure.call_args_list] == [512, 4096]
    assert short.config.split_k < long.config.split_k


@pytest.mark.slow
@pytest.mark.full
@pytest.mark.parametrize("fn", WRITTEN_OUT)
def test_every_candidate_of_every_spelling_passes_the_check(fn):
    with autotuning(), torch.no_grad():
        compiled(fn, NVIDIA, coverage="auto")(*drawn(dtype=torch.bfloat16))
        (key,) = (tuning.key_of(spec, variant) for spec, variant in choices if spec.region.softmax)
        times = tuning.store().get(key)
    assert VENDOR in times
    assert None not in times.values()


@pytest.mark.parametrize(
    ("layer", "scores"),
    [
        (Layer(kv_heads=8, group=8, queries=4096, keys=4096, causal=True, sinks=True), 64 * 4096 * 4096 * 2),
        (Layer(kv_heads=8, queries=128, keys=Symbol("s0", low=2), sinks=True), 8 * 128 * 512 * 2),
    ],
    ids=["a prefill", "a cache that grows for the timing"],
)
def test_the_rival_is_not_timed_where_its_scores_would_crowd_the_memory(layer, scores):
    spec = tuned_spec(layer)
    device = SimpleNamespace(type="cuda")
    args = [SimpleNamespace(device=device)] * len(spec.region.buffers)
    called = Example(spec.region, device, {"s0": 20})

    def refusal(free):
        memory = {"mem_get_info": lambda _: (free, 0), "memory_reserved": lambda _: 0, "memory_allocated": lambda _: 0}
        with mock.patch.multiple(torch.cuda, **memory), mock.patch.object(Example, "of", return_value=called):
            return vendor_memory.why_it_does_not_fit(spec, spec.plan.variants[0], args)

    assert refusal(3 * scores)
    assert not refusal(5 * scores)


def test_our_kernel_takes_a_range_over_once_the_rivals_scores_outgrow_those_that_were_judged():
    length = Symbol("s0", low=2)
    layer = replace(PREFILL, queries=length, keys=length)
    with autotuning(lambda kind: 1.0), mock.patch.object(vendor_memory, "_ALWAYS_ALLOWED", 0):
        assert first_call(layer, s0=12) == VENDOR
        assert call(layer, s0=9).schedule == VENDOR
        with mock.patch.object(numeric_check.NumericCheck, "admit", autospec=True) as admit:
            choice = call(layer, s0=13)
    assert choice.schedule.kind == "attention"
    assert {(check.args[-1], schedule) for (check, schedule), _ in admit.call_args_list} == {(13, choice.schedule)}


@pytest.mark.slow
def test_a_grown_cache_keeps_the_calls_scalars_and_is_full():
    def step(q, k, v, divisor, position):
        scores = q @ k.mT / divisor
        return scores.masked_fill(torch.arange(k.shape[2], device=q.device) > position, -torch.inf).softmax(-1) @ v

    args = [torch.randn(1, 1, length, 16, device=DEVICE) for length in (1, 20, 20)] + [30.0, 18]
    with autotuning(), torch.no_grad(), mock.patch.object(autotune, "_measure", wraps=autotune._measure) as measure:
        torch.testing.assert_close(compiled(step, NVIDIA, True, coverage="auto")(*args), step(*args))
    ((*_, check, _),) = (timing.args for timing in measure.call_args_list)
    region = check.spec.region
    assert [float(arg) for arg, buffer in zip(check.args, region.buffers, strict=False) if buffer.on_host] == [30.0]
    assert {511, 512} <= set(check.args[len(region.buffers) :])
    assert check.visible_share() == 1
    assert VENDOR not in [choice.schedule for choice in choices.values()]


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, numeric_check.CannotJudge])
def test_the_calls_own_cache_is_timed_if_a_grown_one_cannot_be(error):
    lengths = []

    def measure(spec, variant, schedules, check, clock):
        lengths.append(check.args[-1])
        if check.args[-1] > 20:
            raise error
        return autotune._Record(autotune.Method.ALONE, {VENDOR: 2.0, variant.schedule: 1.0})

    with autotuning(), mock.patch.object(autotune, "_measure", measure):
        assert first_call(replace(DECODE, sequences=1, keys=Symbol("s0", low=2)), s0=20) != VENDOR
    assert lengths == [512, 20]


def test_masks_that_differ_only_in_their_number_have_keys_of_their_own():
    def attend(q, k, v):
        position = torch.arange(q.shape[2], device=q.device)
        return (q @ k.mT * 0.125).masked_fill(position > position[:, None], -torch.inf).softmax(-1) @ v

    (found,) = attention_in(attend, *(meta(1, 8, 256, 64) for _ in "qkv"))
    region = found.spec.region
    first, second = region.sections

    def name_with(number):
        epilogue = tuple(replace(op, literal=repr(number)) if op.literal == "-inf" else op for op in first.epilogue)
        return problem_name(replace(region, sections=(replace(first, epilogue=epilogue), second)), ())

    assert len({name_with(number) for number in (-torch.inf, -(2.0**127), -100.0)}) == 3
    assert name_with(-(2.0**127)) == name_with(-(2.0**100))


def test_a_capture_runs_the_planned_kernel_and_puts_the_check_and_the_timing_off():
    layer = replace(DECODE, sequences=1, keys=130)
    with autotuning(lambda kind: 1.0):
        with (
            mock.patch.object(loader, "_is_captured", return_value=True),
            mock.patch.object(numeric_check, "Scratch", side_effect=AssertionError("it checked during a capture")),
        ):
            captured = call(layer)
        assert (captured.schedule.kind, captured.checked) == ("attention", False)
        later = call(layer)
        assert (later.schedule, later.checked) == (VENDOR, True)


def test_in_deterministic_mode_the_planned_kernel_is_checked_and_nothing_is_timed(request):
    def attend(q, k, v):
        return (q @ k.mT * 0.25).softmax(-1) @ v

    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    torch.use_deterministic_algorithms(True)
    args = [torch.randn(1, 1, length, 16, device=DEVICE) for length in (2, 260, 260)]
    run = compiled(attend, NVIDIA, coverage="auto")
    with autotuning(mock.Mock(side_effect=AssertionError("it timed"))), torch.no_grad():
        first, second = run(*args), run(*args)  # the programs take their turns in a shuffled order
        (((_, variant), choice),) = choices.items()
    assert (choice.schedule, choice.checked) == (variant.schedule, True)
    assert torch.equal(first, second)
    torch.testing.assert_close(first, attend(*args))


def test_a_rival_that_runs_out_of_memory_leaves_our_kernels_to_be_timed():
    build = numeric_check.build

    def without_room(spec, variant, schedule):
        return mock.Mock(side_effect=torch.OutOfMemoryError) if schedule == VENDOR else build(spec, variant, schedule)

    with autotuning(lambda kind: 1.0), mock.patch.object(numeric_check, "build", without_room):
        assert first_call(PREFILL) != VENDOR


def test_no_switch_narrows_its_sums_or_bars_sdpa():
    switches = Precision(tf32=True, f16_accumulation=True)
    spec = tuned_spec(replace(PREFILL, dtype=DType.F16))
    following = replace(spec.region, types=replace(spec.region.types, follows=Follows.MATMULS))
    assert switches.applied_to(replace(spec, region=following)).region.types.accumulator is DType.F32
    for dtype in DType.F16, DType.F32:
        spec = tuned_spec(replace(DECODE, dtype=dtype))
        assert switches.applied_to(spec) == spec
