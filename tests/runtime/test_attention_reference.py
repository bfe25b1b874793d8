"""What an attention region means, and which results the numeric check takes for it."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

from tests.harness.built import spec_for
from tests.programs.attention import Layer
from torch_mma_backend.ir import DType
from torch_mma_backend.runtime import numeric_check, oracle, reference
from torch_mma_backend.runtime.numeric_check import NumericCheck
from torch_mma_backend.runtime.reference import run_reference
from torch_mma_backend.strategies.vendor import VENDOR

pytestmark = pytest.mark.filterwarnings("ignore:An mma kernel failed its check")

PREFILL = Layer(queries=96, keys=200, head_size=32, causal=True)
DECODE = Layer(sequences=2, group=4, queries=1, keys=4096, causal=True, from_cache=True)
LAYERS = {
    "causal": PREFILL,
    "sinks and a window": replace(PREFILL, group=2, window=70, sinks=True, adds_mask=True),
    "a soft cap and a bias": replace(PREFILL, soft_cap=True, bias=True, value_size=48, dtype=DType.F16),
    "rows of NaN": replace(PREFILL, sequences=2, keys=96, padding=True),
    "rows of zeros": replace(PREFILL, sequences=2, keys=96, padding=True, is_safe=True, rounds=False),
    "a long cache": DECODE,
    "f32": replace(PREFILL, dtype=DType.F32),
}
every_layer = pytest.mark.parametrize("layer", LAYERS.values(), ids=list(LAYERS))


def output_of(layer):
    (out,) = layer.region.outputs
    return torch.empty(out.shape, dtype=out.dtype.torch)


@every_layer
def test_the_reference_is_float64s_attention_in_blocks_of_any_size(layer):
    layer = replace(layer, dtype=DType.F32, keys=min(layer.keys, 200))
    tensors = layer.tensors()
    exact = layer.eager(tensors, torch.float64).float()
    assert exact.isnan().any() == (layer.padding and not layer.is_safe)
    for side in 1024, 64:
        out = output_of(layer)
        with mock.patch.object(reference, "_SIDE", side):
            run_reference(layer.region, *tensors.values(), out)
        torch.testing.assert_close(out, exact, equal_nan=True)


def check_for(layer, **given):
    spec = spec_for(layer.region, "sm_90", interpreted=True, vendor_only=True)
    return NumericCheck(spec, spec.plan.variants[0], [*(layer.tensors() | given).values(), output_of(layer)])


def fault_of(check, compute):
    """Judges a function of the named inputs as if it were a candidate."""
    names = [buffer.name for buffer in check.spec.region.inputs]

    def launch(*args):
        args[-1].copy_(compute(dict(zip(names, args, strict=False))))

    check.faults.clear()
    check._sound.clear()
    with mock.patch.object(numeric_check, "build", return_value=launch), mock.patch.object(numeric_check, "passed"):
        return check.fault(VENDOR)


def skipping_a_tile(layer, tensors):
    """One head of the last sequence leaves out 32 keys that it should see."""
    present = tensors.get("present", torch.ones(layer.sequences, layer.keys, dtype=torch.bool)).clone()
    present[:, layer.keys - 64 : layer.keys - 32] = False
    out = layer.eager(tensors)
    out[-1, :, -1] = replace(layer, padding=True).eager(tensors | {"present": present})[-1, :, -1]
    return out


def with_one_wrong_tile(out):
    out = out.clone()
    out[-1, -16:, -1, :, :16] = out[-1, -16:, -1, :, 16:32]
    return out


@every_layer
def test_the_check_takes_right_results_and_no_wrong_ones(layer):
    check = check_for(layer, **{"positions": torch.tensor([20])} if layer.from_cache else {})
    assert fault_of(check, layer.eager) is None
    assert fault_of(check, lambda tensors: layer.eager(tensors, torch.float64)) is None
    broken = {
        "zeros": lambda tensors: layer.eager(tensors) * 0,
        "one wrong tile": lambda tensors: with_one_wrong_tile(layer.eager(tensors)),
        "a wrong scale of the scores": lambda tensors: layer.eager(tensors | {"q": tensors["q"] * 1.125}),
        "a wrong scale of the result": lambda tensors: layer.eager(tensors) * 1.125,
        "a skipped tile": lambda tensors: skipping_a_tile(layer, tensors),
        "no causal mask": replace(layer, causal=False).eager,
    }
    if layer.is_safe:
        broken["NaN for zeros"] = replace(layer, is_safe=False).eager
    assert [name for name, compute in broken.items() if not fault_of(check, compute)] == []


@pytest.mark.parametrize(("called", "timed"), [(3000, 3000), (20, 4094), (0, 4094)])
def test_an_almost_empty_cache_is_timed_as_a_full_one(called, timed):
    check = check_for(replace(DECODE, sequences=1, head_size=16), positions=torch.tensor([called]))
    assert check.scratch_for_timing().flat("positions").tolist() == [timed]


def test_of_very_long_attention_only_some_blocks_are_judged():
    layer = replace(PREFILL, kv_heads=8)
    with mock.patch.object(reference, "_SIDE", 128), mock.patch.object(oracle, "MOST_SCORES", 96 * 200 * 2):
        check = check_for(layer)
        assert fault_of(check, layer.eager) is None
        assert fault_of(check, lambda tensors: with_one_wrong_tile(layer.eager(tensors)))
    assert 0.7 < check._expected().errors["out"].isinf().float().mean() < 0.8


def test_the_check_holds_nothing_of_the_scores_size():
    layer = Layer(kv_heads=1, queries=512, keys=512, head_size=16, causal=True)
    largest = 0

    class Watching(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            nonlocal largest
            result = function(*args, **kwargs or {})
            if isinstance(result, torch.Tensor):
                largest = max(largest, result.numel())
            return result

    check = check_for(layer)
    with mock.patch.object(reference, "_SIDE", 128), Watching():
        check.scratch_for_timing()
    assert largest <= 512 * 512 / 3
