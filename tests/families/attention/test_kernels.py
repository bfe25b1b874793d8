"""Attention's plans, machine code and launches, at real sizes."""

from dataclasses import replace

import pytest
import torch

from tests.emulators.cases import IN_CI
from tests.harness.built import build, loaded, spec_for
from tests.programs.attention import Layer
from tests.support import slow_or_full
from torch_mma_backend.codegen.steps import Allocate
from torch_mma_backend.errors import Cause
from torch_mma_backend.families.attention import attention_refusal
from torch_mma_backend.ir import DType, Symbol
from torch_mma_backend.runtime.module import module_for
from torch_mma_backend.targets import TARGETS, lookup

SEAM = pytest.mark.seam
FULL = slow_or_full(False)
LLAMA = Layer(kv_heads=8, group=4, queries=4096, keys=4096, head_size=128, causal=True, rounds=False)
DECODE = replace(LLAMA, queries=1, from_cache=True, is_safe=True)
LAYERS = {
    "causal": LLAMA,
    "decode": DECODE,
    "decode under a finite mask": replace(DECODE, padding=True, adds_mask=True),
    "gpt-oss": replace(LLAMA, group=8, head_size=64, window=128, sinks=True, adds_mask=True, rounds=True),
    "padded gpt-oss": replace(LLAMA, group=8, head_size=64, window=128, sinks=True, adds_mask=True, padding=True),
    "Gemma 2": replace(LLAMA, group=2, head_size=256, window=2048, soft_cap=True, adds_mask=True, rounds=True),
    "T5": replace(LLAMA, kv_heads=12, group=1, head_size=64, causal=False, bias=True, dtype=DType.F16),
    "dynamic": replace(
        LLAMA, sequences=Symbol("s0", 2), queries=Symbol("s1", 2), keys=Symbol("s2", 2), head_size=96, padding=True
    ),
    "f32": replace(LLAMA, head_size=64, dtype=DType.F32),
}


def _marks(name, target):
    if (name, target) in (("causal", "sm_90"), ("decode", "gfx942")):
        return SEAM
    if (name, target) == ("padded gpt-oss", "sm_90"):
        return IN_CI  # the oldest ptxas is the quickest to serialise its three loops
    return slow_or_full((name, target) == ("T5", "gfx942"))


@pytest.mark.parametrize(
    ("name", "target"),
    [
        pytest.param(name, target, marks=_marks(name, target))
        for name in LAYERS
        for target in (TARGETS if name in ("decode", "Gemma 2") else ("sm_90", "gfx942"))
    ],
)
def test_the_planned_kernel_is_sound(name, target):
    region = LAYERS[name].region
    spec = spec_for(region, target)
    schedule = spec.plan.variants[-1].schedule
    built = build(region, target, schedule, size_range=-1).assert_sound()
    assert schedule.kind == "attention"
    if target == "sm_90" and not name.startswith(("decode", "f32")):
        assert "wgmma" in built.code.assembly and "mma.sync" not in built.code.assembly
    assert not any(code.spills for code in module_for(spec).machine_code(schedule))


@SEAM
def test_on_hopper_both_products_are_wgmma_and_keys_and_values_are_pipelined():
    built = build(LLAMA.region, "sm_90")
    _, keys, head_size = built.schedule.config.tile
    interior, masked = built.assembly.loops
    for loop in interior, masked:
        operands = [line.partition("}")[2].lstrip(", ") for line in loop.splitlines() if "wgmma.mma_async" in line]
        assert [operand.startswith("{") for operand in operands] == [False] * (head_size // 16) + [True] * (keys // 16)
        assert "cp.async.cg" in loop and "ld.global" not in loop
    assert interior.count("selp") < 16 < masked.count("selp")


@pytest.mark.parametrize("target", [pytest.param(target, marks=FULL) for target in ("sm_90", "gfx942")])
@pytest.mark.parametrize("name", ["causal", "decode"])
def test_every_other_candidate_compiles_to_matrix_instructions(name, target):
    region = LAYERS[name].region
    (variant,) = spec_for(region, target).plan.variants
    for schedule in (*variant.alternatives, *variant.schedule.refinements(lookup(target))):
        built = build(region, target, schedule)
        assert built.assembly.intrinsic(built.target) == schedule.config.intrinsic
        assert not built.code.serialises_wgmma


def _planned(layer, target="sm_90", **flags):
    spec = spec_for(layer.region, target, **flags)
    (variant,) = spec.plan.variants
    return variant.schedule.candidate(spec.problem(variant))


@pytest.mark.parametrize("target", ["sm_90", "sm_80", "gfx942"])
@pytest.mark.parametrize("kv_heads", [4, 8])
def test_one_sequence_has_a_program_for_every_unit(kv_heads, target):
    layer = replace(DECODE, kv_heads=kv_heads, keys=4096 if lookup(target).units < 256 else 8192)
    assert _planned(layer, target).estimate.cost.programs >= lookup(target).units


@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_the_merge_adds_little_to_the_bytes_of_16_sequences(target):
    layer = replace(DECODE, sequences=16)
    workspaces = [step.buffer for step in _planned(layer, target).steps if isinstance(step, Allocate)]
    cache_bytes = 2 * 16 * 8 * 4096 * 128 * 2
    assert 2 * sum(buffer.span * buffer.dtype.bytes for buffer in workspaces) < 0.02 * cache_bytes


def test_batch_invariance_has_one_config_for_any_batch_and_mask():
    layers = DECODE, LLAMA, replace(LLAMA, sequences=64, keys=100, padding=True, adds_mask=True, bias=True)
    (schedule,) = {_planned(layer, batch_invariant=True).schedule for layer in layers}
    assert schedule.config.split_k == 1


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"head_size": 257}, Cause.SIZES),
        ({"value_size": Symbol("s0", 2, 128)}, Cause.SIZES),
        ({"keys": Symbol("u0")}, Cause.SIZES),
        ({"queries": 0}, Cause.SIZES),
        ({"dtype": DType.F64}, Cause.TYPES),
    ],
)
def test_what_no_kernel_takes_is_refused(changes, cause):
    assert attention_refusal(replace(LLAMA, **changes).region, lookup("sm_90")).cause is cause


@pytest.mark.parametrize("target", [pytest.param("sm_90", marks=pytest.mark.slow), pytest.param("gfx942", marks=SEAM)])
def test_split_keys_launch_two_kernels_that_share_their_workspaces(target):
    region = DECODE.region
    args = [torch.zeros(buffer.shape, dtype=buffer.dtype.torch) for buffer in region.buffers]
    with loaded(region, target, tuned=False, candidate=0) as (run, driver):
        run(*args)
    splitting, merge = driver.launches
    assert splitting.grid[0] == 8 * _planned(DECODE, target).schedule.config.split_k
    assert splitting.args[:4] == tuple(tensor.data_ptr() for tensor in args[:4])
    assert splitting.args[4:] == merge.args[:3] and len(set(merge.args)) == 4
    assert merge.arguments["out"] == args[-1].data_ptr()


@pytest.mark.parametrize("target", [pytest.param(target, marks=FULL) for target in ("sm_90", "gfx942")])
def test_a_dynamic_launch_passes_its_sizes(target):
    layer = LAYERS["dynamic"]
    region = layer.region
    symbols = {"s0": 2, "s1": 304, "s2": 400}
    tensors = layer.tensors(**symbols)
    out = torch.empty(2, 304, 8, 4, 96, dtype=torch.bfloat16)
    with loaded(region, target, tuned=False, candidate=0) as (run, driver):
        run(*tensors.values(), out, *symbols.values())
    (launch,) = driver.launches
    rows = spec_for(region, target).plan.variants[-1].schedule.config.tile[0]
    assert launch.grid[0] == 2 * 8 * -(-304 * 4 // rows)
    assert {name: launch.arguments[name] for name in ("s1", "s2", "out")} == {
        "s1": 304,
        "s2": 400,
        "out": out.data_ptr(),
    }
