"""Attention's first call on a GPU: every candidate is checked, and timed against the rival."""

from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from tests.harness.built import spec_for
from tests.passes.attention.running import tensors as drawn
from tests.passes.attention.spellings import WRITTEN_OUT
from tests.programs.attention import Layer
from tests.support import DEVICE, GPU, NVIDIA, compiled, forget_kernels
from torch_mma_backend.ir import DType, Follows, Symbol, codec
from torch_mma_backend.runtime import autotune, loader, numeric_check, tuning
from torch_mma_backend.runtime.check import choices
from torch_mma_backend.runtime.precision import Precision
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


def first_call(layer, **symbols):
    """Runs the layer as a graph would, holds it to float64, and returns what served."""
    spec = tuned_spec(layer)
    tensors = layer.tensors(**symbols)
    exact = layer.eager(tensors, torch.float64)
    out = torch.empty(exact.shape, dtype=layer.dtype.torch, device=DEVICE)
    before = set(choices)
    loader.load(codec.dumps(spec))(*(tensor.to(DEVICE) for tensor in tensors.values()), out, *symbols.values())
    assert (out.cpu() - exact).norm() <= 2**-7 * exact.norm()
    (new,) = set(choices) - before
    assert choices[new].checked
    return choices[new].schedule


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
    assert [call.args[3].args[-1] for call in measure.call_args_list] == [512, 4096]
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


def test_the_rival_is_not_timed_where_its_scores_would_crowd_the_memory():
    spec = tuned_spec(Layer(kv_heads=8, group=8, queries=4096, keys=4096, causal=True, sinks=True))
    region = spec.region
    device = SimpleNamespace(type="cuda")
    args = [SimpleNamespace(device=device)] * len(region.buffers)
    scores = 64 * 4096 * 4096 * 2

    def refusal(free):
        memory = {"mem_get_info": lambda _: (free, 0), "memory_reserved": lambda _: 0, "memory_allocated": lambda _: 0}
        with mock.patch.multiple(torch.cuda, **memory), mock.patch.object(autotune, "Example"):
            return autotune._why_copies_dont_fit(spec, spec.plan.variants[0], args)

    assert refusal(3 * scores)
    assert not refusal(5 * scores)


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
