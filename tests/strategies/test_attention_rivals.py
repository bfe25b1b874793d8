"""Attention's rival is the call of SDPA that it came from, or else two batched GEMMs around a softmax."""

from dataclasses import replace

import pytest
import torch

from tests.emulators.execution import emulate
from tests.emulators.recording import record
from tests.harness.built import loaded, spec_for
from tests.passes.traffic import judge
from tests.programs.attention import Layer
from tests.support import DEVICE, GPU, NVIDIA, slow_or_full
from torch_mma_backend.codegen.steps import Allocate, KernelStep, LibraryCall, Release
from torch_mma_backend.ir import DType, Symbol
from torch_mma_backend.ir.sizes import evaluate
from torch_mma_backend.runtime.module import module_for
from torch_mma_backend.runtime.numeric_check import NumericCheck
from torch_mma_backend.strategies.vendor import VENDOR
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
