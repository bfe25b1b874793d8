"""Attention's rival is the call of SDPA that it came from, or else two batched GEMMs around a softmax."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

from tests.emulators.execution import emulate
from tests.emulators.recording import record
from tests.harness.built import loaded, spec_for
from tests.passes.attention.running import attention_in
from tests.passes.traffic import judge
from tests.programs.attention import Layer
from tests.support import DEVICE, GPU, NVIDIA, meta, slow_or_full
from torch_mma_backend.codegen.steps import Allocate, KernelStep, LibraryCall, Release
from torch_mma_backend.ir import Access, Buffer, DType, Symbol
from torch_mma_backend.ir.relayout import with_buffer
from torch_mma_backend.ir.sizes import evaluate
from torch_mma_backend.runtime.module import module_for
from torch_mma_backend.runtime.numeric_check import NumericCheck
from torch_mma_backend.strategies.vendor import VENDOR, sdpa
from torch_mma_backend.tools.bench.problems import select
from torch_mma_backend.tools.workloads.attention import WrittenOut, decode_step
from torch_mma_backend.tools.workloads.program import Draw

SDPA = "nn.functional.scaled_dot_product_attention"
KEYS = Symbol("s0", low=2)
DECODE = Layer(sequences=2, group=4, queries=1, keys=75, head_size=32, rounds=False, is_safe=True, from_sdpa=True)
PREFILL = Layer(queries=24, keys=24, head_size=16)
GEMMS = ["bmm", "normalise", "bmm"]
# Each layer, and the steps of its rival
LAYERS = {
    "a decode step": (DECODE, [SDPA]),
    "with padding": (replace(DECODE, padding=True), ["copy", SDPA]),
    "with an aligned bias": (replace(DECODE, keys=72, bias=True), [SDPA]),
    "with a ragged bias": (replace(DECODE, bias=True, causal=True, from_cache=True), ["copy", SDPA]),
    "a growing cache": (replace(DECODE, keys=KEYS, padding=True), ["copy", SDPA]),
    "several queries": (replace(DECODE, queries=3, causal=True), ["copy", "copy", SDPA, "epilogue"]),
    "transposed keys": (replace(DECODE, keys_last=True), ["copy", "copy", SDPA]),
    "more than SDPA computes": (replace(DECODE, soft_cap=True, padding=True), GEMMS),
    "written out with only a scale": (PREFILL, [SDPA]),
    "written out and causal": (replace(PREFILL, causal=True), [SDPA]),
    "causal after a cache": (replace(PREFILL, keys=40, causal=True), GEMMS),
    "rows of NaN": (replace(PREFILL, causal=True, padding=True, dtype=DType.F16), GEMMS),
    "sinks": (replace(PREFILL, keys=KEYS, causal=True, window=9, sinks=True), GEMMS),
    "grouped heads": (replace(PREFILL, group=2, queries=12, causal=True), ["copy", *GEMMS, "epilogue"]),
    "a soft cap": (replace(PREFILL, soft_cap=True, causal=True, adds_mask=True, dtype=DType.F32), GEMMS),
}
QUICK = "with padding", "a growing cache", "written out and causal", "rows of NaN"


def rival_of(layer, target=NVIDIA):
    spec = spec_for(layer.region, target, interpreted=not GPU, vendor_only=True)
    return spec, VENDOR.candidate(spec.problem(spec.plan.variants[0])).steps


@pytest.mark.parametrize("name", LAYERS)
def test_its_launches(name):
    layer, expected = LAYERS[name]
    launches = (step for step in rival_of(layer)[1] if isinstance(step, KernelStep | LibraryCall))
    assert [step.function if isinstance(step, LibraryCall) else step.role for step in launches] == expected


@pytest.mark.numeric
@pytest.mark.no_twin("it runs the numeric check by itself")
@pytest.mark.compilers(machine_code=False)
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.seam if name in QUICK else pytest.mark.slow) for name in LAYERS]
)
def test_it_is_as_close_to_float64_as_eager_and_passes_the_check(name):
    layer, _ = LAYERS[name]
    spec, _ = rival_of(layer)
    tensors = layer.tensors(s0=45)
    if layer.padding and layer.is_safe:
        tensors["present"][-1] = False
    exact = layer.eager(tensors, torch.float64)
    out = torch.empty(exact.shape, dtype=layer.dtype.torch, device=DEVICE)
    args = [*(tensor.to(DEVICE) for tensor in tensors.values()), out, *[45] * len(spec.region.symbols)]
    module_for(spec).launch(VENDOR)(*args)
    assert torch.equal(out.isnan().cpu(), exact.isnan())
    ours, eager = ((result.cpu() - exact).nan_to_num().norm() for result in (out, layer.eager(tensors)))
    assert ours <= 1.25 * eager
    assert NumericCheck(spec, spec.plan.variants[0], args).fault(VENDOR) is None


@pytest.mark.parametrize("keys", [75, 4096, KEYS])
def test_sdpa_gets_the_cache_as_it_lies_and_a_mask_that_it_need_not_pad(keys):
    _, steps = rival_of(replace(DECODE, keys=keys, padding=True))
    (call,) = (step for step in steps if isinstance(step, LibraryCall))
    assert [view.tensor for view in call.arguments] == ["q", "k", "v"]
    assert all(view.shape[0] * view.shape[1] == 4 and 0 not in view.strides for view in call.arguments)
    *outer, inner = (evaluate(stride, {"s0": 45}) for stride in dict(call.options)["attn_mask"].strides)
    assert inner == 1
    assert all(stride % 8 == 0 for stride in outer)


def calls_of_sdpa(region, inputs, exact, *symbols):
    """Runs the rival, holds it to float64, and returns the tensors of each call that it made."""
    spec = spec_for(region, NVIDIA, interpreted=not GPU, vendor_only=True)
    out = torch.empty(exact.shape, dtype=torch.bfloat16, device=DEVICE)
    original = torch.nn.functional.scaled_dot_product_attention
    with mock.patch.object(torch.nn.functional, original.__name__, wraps=original) as spy:
        module_for(spec).launch(VENDOR)(*inputs, out, *symbols)
    assert (out.cpu() - exact).norm() <= 2**-7 * exact.norm()
    return [[*call.args, *filter(torch.is_tensor, call.kwargs.values())] for call in spy.call_args_list]


def is_aligned(tensor):
    return tensor.data_ptr() % 16 == 0 and all(stride % 8 == 0 for stride in tensor.stride()[:-1])


def test_sdpa_gets_copies_of_a_projections_misaligned_parts():
    def gated(x):
        q, k, v = (part.unflatten(-1, (4, 64)).transpose(1, 2) for part in x[..., 4:].split(256, -1))
        return (q @ k.mT * 0.125).softmax(-1) @ v

    (found,) = attention_in(gated, meta(2, 512, 772))
    (call,) = sdpa.plan_sdpa(found.spec.region).calls
    assert [view.tensor for view in call.arguments] == ["operand0", "operand1", "operand2"]


@pytest.mark.numeric
@pytest.mark.no_twin("the schedule is chosen by hand")
@pytest.mark.compilers(machine_code=False)
@pytest.mark.parametrize("skewed", ["q", "k", "v", "bias"])
def test_sdpa_gets_a_copy_of_a_tensor_that_one_call_misaligns(skewed):
    layer = replace(DECODE, keys=72, bias=True)
    tensors = layer.tensors()
    inputs = {name: tensor.to(DEVICE) for name, tensor in tensors.items()}
    inputs[skewed] = inputs[skewed].new_empty(tensors[skewed].numel() + 1)[1:].view_as(tensors[skewed])
    inputs[skewed].copy_(tensors[skewed])
    (passed,) = calls_of_sdpa(layer.region, inputs.values(), layer.eager(tensors, torch.float64))
    assert all(map(is_aligned, passed))
    is_copy = [given.data_ptr() != own.data_ptr() for given, own in zip(passed, inputs.values(), strict=True)]
    assert is_copy == [name == skewed for name in inputs]


@pytest.mark.numeric
@pytest.mark.no_twin("the schedule is chosen by hand")
@pytest.mark.compilers(machine_code=False)
@pytest.mark.parametrize(("stride", "pitch"), [(Symbol("s0"), 40), (Symbol("s0"), 36), (0, 0)])
def test_sdpa_reads_keys_in_place_only_if_their_stride_is_aligned_and_not_0(stride, pitch):
    layer = replace(DECODE, sequences=1, kv_heads=1)
    keys = Buffer("k", layer.dtype, (1, 1, 75, 32), (0, 0, stride, 1))

    def respaced(memory):
        terms = [replace(term, stride=stride) if term.stride == 32 else term for term in memory.access.terms]
        return replace(memory, access=Access.of_terms(terms, 0))

    region = with_buffer(layer.region, keys, respaced)
    tensors = layer.tensors()
    tensors["k"] = torch.randn(75 * 40).bfloat16().as_strided(keys.shape, (0, 0, pitch, 1))
    inputs = [tensors[name].to(DEVICE) for name in "qkv"]
    inputs[1] = tensors["k"].as_strided([75 * 40], [1]).to(DEVICE).as_strided(keys.shape, tensors["k"].stride())
    (passed,) = calls_of_sdpa(region, inputs, layer.eager(tensors, torch.float64), *[pitch] * len(region.symbols))
    assert passed[1].stride(2) == (40 if pitch == 40 else 32)


def test_a_large_batch_is_split_within_the_limits_of_a_grid():
    (call,) = sdpa.plan_sdpa(replace(DECODE, sequences=2048, kv_heads=32, group=1).region).calls
    sequences, heads, *_ = call.result.shape
    assert sequences * heads == 2**16 > max(sequences, heads)


@pytest.mark.numeric
@pytest.mark.no_twin("the schedule is chosen by hand")
@pytest.mark.compilers(machine_code=False)
def test_a_dynamic_batch_past_the_limit_is_called_in_runs():
    layer = replace(DECODE, sequences=Symbol("s7", low=2), kv_heads=5, keys=16, bias=True)
    tensors = layer.tensors(s7=4)
    inputs = [tensor.to(DEVICE) for tensor in tensors.values()]
    with mock.patch.object(sdpa, "_BATCH_LIMIT", 3):
        calls = calls_of_sdpa(layer.region, inputs, layer.eager(tensors, torch.float64), 4)
    assert [passed[0].shape[:2] for passed in calls] == [(3, 3), (3, 2), (1, 3), (1, 2)]


@pytest.mark.numeric
@pytest.mark.no_twin("the schedule is chosen by hand")
@pytest.mark.compilers(machine_code=False)
def test_in_f16_only_the_scaled_product_has_to_fit():
    layer = replace(PREFILL, padding=True, rounds=False, dtype=DType.F16)
    tensors = layer.tensors()
    tensors["q"].fill_(96)
    tensors["k"].fill_(64)
    exact = layer.eager(tensors, torch.float64).half().to(DEVICE)
    out = torch.empty(exact.shape, dtype=exact.dtype, device=DEVICE)
    module_for(rival_of(layer)[0]).launch(VENDOR)(*(tensor.to(DEVICE) for tensor in tensors.values()), out)
    torch.testing.assert_close(out, exact)


@pytest.mark.parametrize(("keys", "is_in_place"), [(8192, True), (8200, False), (KEYS, False)])
def test_the_softmax_overwrites_the_scores_only_if_a_tile_holds_a_row(keys, is_in_place):
    _, steps = rival_of(replace(PREFILL, keys=keys, soft_cap=True))
    held = [(type(step), step.buffer.name) for step in steps if isinstance(step, Allocate | Release)]
    apart = [(Allocate, "probabilities"), (Release, "scores")]
    assert held == [(Allocate, "scores"), *([] if is_in_place else apart)]


@pytest.mark.slow
@pytest.mark.full
@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
@pytest.mark.parametrize("keys", [4096, KEYS])
def test_its_kernels_have_no_spill_and_no_hazard(target, keys):
    prefill = Layer(kv_heads=8, group=8, queries=4096, keys=keys, causal=True, window=128, sinks=True, adds_mask=True)
    for layer in prefill, replace(DECODE, keys=keys, padding=True):
        spec, _ = rival_of(layer, target)
        assert {code.spills for code in module_for(spec).machine_code(VENDOR)} == {0}


@pytest.mark.slow
@pytest.mark.full
@pytest.mark.skipif(bool(GPU), reason="the emulators take CPU tensors")
@pytest.mark.parametrize(
    "recipe", [WrittenOut(1, 2, window=100, has_sinks=True), decode_step(2, kv_heads=1)], ids=["written out", "SDPA"]
)
def test_its_machine_code_runs(recipe):
    program = recipe(Draw("cpu"), 5, 2100, 16)
    for launch in record(program.function, program.tensors, ["sm_90", "gfx942"], options={"mma.candidate": "vendor"}):
        emulate(launch)


@pytest.mark.slow
def test_the_softmax_is_launched_for_each_row_of_the_scores():
    layer = replace(PREFILL, keys=2048, soft_cap=True)
    with loaded(layer.region, "sm_90", candidate="vendor") as (run, driver):
        run(*layer.tensors().values(), torch.empty(layer.region.outputs[0].shape, dtype=torch.bfloat16))
    (launch,) = driver.launches
    assert launch.grid[0] == layer.kv_heads * layer.queries
    assert len(launch.args) == 1


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=slow_or_full(name == "t5")) for name in ("gpt-oss.attention", "gemma2", "t5")]
)
def test_written_out_it_takes_no_more_than_inductor(name):
    (problem,) = select(["attention"], [name])
    program = problem.program("meta")
    outcome = judge(program.function, *program.tensors, path="rival")
    assert not outcome.is_worse, outcome
