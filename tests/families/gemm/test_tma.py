"""TMA and the persistent scheduler beside groups, gathered rows, scales along K and splits of K."""

import re
from contextlib import nullcontext
from dataclasses import replace
from unittest import mock

import pytest
import torch

from tests.emulators.cases import IN_CI
from tests.emulators.execution import emulate
from tests.emulators.launches import run_launches
from tests.emulators.races import find_races
from tests.emulators.recording import record
from tests.harness.built import build, spec_for, traced
from tests.harness.cures import generating_with
from tests.harness.schedules import changed, persistent, tiled
from tests.programs import scaled
from tests.programs.experts import MODELS, expert_regions
from tests.programs.regions import product
from tests.support import GPU, launches, meta, slow_or_full, whole
from torch_mma_backend.analysis.problem import Problem
from torch_mma_backend.analysis.ranges import Sizes
from torch_mma_backend.codegen.config import Loads, Scheduler
from torch_mma_backend.compat import triton_release
from torch_mma_backend.errors import Cause, MmaError
from torch_mma_backend.families.gemm.tma import tma_loads, tma_refusal
from torch_mma_backend.ir import DType, Symbol
from torch_mma_backend.planning.plan import Plan, Variant
from torch_mma_backend.runtime import autotune
from torch_mma_backend.runtime.kernels import InterpretedKernel, NeedsNewerTriton
from torch_mma_backend.runtime.module import LoadedModule
from torch_mma_backend.runtime.reference import run_reference
from torch_mma_backend.targets import TARGETS
from torch_mma_backend.targets.hazards import WGMMA_ACCUMULATOR

interpreted = pytest.mark.skipif(bool(GPU), reason="gpu-check has these cases")
BF16 = torch.bfloat16
HOPPER = TARGETS["sm_90"]
WGMMA = "wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16"
PERSISTENT = persistent((128, 128, 32), 8, 3, WGMMA)
ROWS = 300
GROUPS = 5
N = 144
K = 72
ENDS = {
    "ragged and empty groups": [0, 3, 3, 170, ROWS],
    "rows after the last group": [130, 130, 131, 140, 140],
    "no group has a row": [0] * GROUPS,
}


def launch(region, schedule, *args, target="sm_90"):
    """Runs the schedule on a chip of three SMs, so that each program takes several tiles. Nothing is compiled."""
    spec = spec_for(region, target, interpreted=True)
    spec = replace(spec, chip=replace(spec.chip, units=3))
    variant = Variant((), Sizes(1, 1, 1, 1), schedule, unaligned=tiled((128, 128, 128)))
    module = LoadedModule(spec, Plan(None, DType.F32, (variant,), ()))
    with launches() as kernels, mock.patch.object(InterpretedKernel, "load"):
        module.launch(schedule)(*args)
    assert "_desc.load(" in kernels[0].source


def call_of(fn, *args, target="sm_90"):
    """The program's one region, and the arguments that its wrapper passes."""
    calls = []
    run_launches(fn, args, [target], None, on_region=lambda region, values, run: calls.append((region, values)))
    ((region, values),) = calls
    return region, dict(zip((buffer.name for buffer in region.buffers), values, strict=True))


def assert_as_the_reference(region, schedule, tensors, target="sm_90", tolerance=0):
    inputs = [tensors[buffer.name] for buffer in region.inputs]
    ours, theirs = ([torch.full_like(tensors[buffer.name], 7) for buffer in region.outputs] for _ in range(2))
    launch(region, schedule, *inputs, *ours, target=target)
    run_reference(region, *inputs, *theirs)
    torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance, equal_nan=True)


def gate_and_up(x, order, weights, ends, biases, chosen):
    gate, up = torch._grouped_mm(x[order], weights.mT, ends).chunk(2, -1)
    return gate * up


def interleaved(x, order, weights, ends, biases, chosen):
    y = torch._grouped_mm(x[order], weights.view(GROUPS, K, N), ends) + biases[chosen]
    return y[:, ::2] * y[:, 1::2]


def scattered(x, order, weights, ends, biases, chosen):
    y = torch._grouped_mm(x, weights.mT, ends) + biases[chosen]
    return torch.empty_like(y).index_put((order,), y)


def experts_args():
    """One row is NaN. Its tile shares a TMA load with the group before."""
    x = whole(ROWS, K, dtype=BF16, low=-1, high=1)
    x[150] = torch.nan
    ends = torch.tensor(ENDS["ragged and empty groups"], dtype=torch.int32)
    weights = whole(GROUPS, N, K, dtype=BF16)
    return x, torch.randperm(ROWS), weights, ends, whole(GROUPS, N, dtype=BF16), torch.randint(GROUPS, (ROWS,))


def schedule_for(fn):
    return changed(PERSISTENT, loads=Loads.MIXED, one_dot=fn is not scattered)


@interpreted
@pytest.mark.parametrize("fn", [interleaved, *(pytest.param(fn, marks=IN_CI) for fn in (gate_and_up, scattered))])
def test_experts_match_the_reference_whatever_their_groups(fn):
    region, tensors = call_of(fn, *experts_args())
    schedule = schedule_for(fn)
    assert tma_loads(region, HOPPER, one_dot=schedule.config.one_dot) is schedule.config.loads
    for ends in ENDS.values():
        tensors["ends"] = torch.tensor(ends, dtype=torch.int32)
        assert_as_the_reference(region, schedule, tensors)
    tensors["ends"] = torch.tensor(ENDS["rows after the last group"], dtype=torch.int32)
    assert_as_the_reference(region, changed(schedule, scheduler=Scheduler.TILE_PER_PROGRAM), tensors)
    assert_as_the_reference(region, changed(schedule, tile=(32, 128, 32), swap=True, dependent_launch=True), tensors)
    for indices in (tensor for tensor in tensors.values() if tensor.dtype is torch.int64):
        before = int(indices[1])
        indices[1] = ROWS
        with pytest.raises(MmaError, match="index out of bounds"):
            launch(region, schedule, *tensors.values())
        indices[1] = before


@interpreted
def test_a_gathered_row_may_be_read_at_three_neighbouring_offsets():
    """The middle load could pair with either of the others."""

    def fn(x, w, table, rows):
        return x @ w + table[:, 0:128:2][rows] * table[:, 1:129:2][rows] + table[:, 2:130:2][rows]

    matrices = (whole(*shape, dtype=BF16) for shape in [(40, 32), (32, 64), (GROUPS, 130)])
    region, tensors = call_of(fn, *matrices, torch.randint(GROUPS, (40,)))
    assert sum(bool(memory.gather) for memory in region.memories()) == 3
    assert_as_the_reference(region, PERSISTENT, tensors)


def large_experts(fn):
    """Just large enough for TMA. A third of the rows come after the last group."""
    rows, n, k = 1100, 1024, 1024
    ends = torch.tensor([0, 3, 3, 570, 700], dtype=torch.int32)
    biases = torch.randn(GROUPS, n).to(BF16)
    tensors = torch.randn(rows, k).to(BF16), torch.randperm(rows), torch.randn(GROUPS, n, k).to(BF16), ends, biases
    return fn, (*tensors, torch.randint(GROUPS, (rows,))), ["sm_90"]


def first_with_tma(schedules):
    return [schedule for schedule in schedules if schedule.kernel and schedule.config.uses_tma][:1]


@interpreted
@pytest.mark.parametrize(
    "fn", [pytest.param(fn, marks=slow_or_full(fn is scattered)) for fn in (gate_and_up, scattered)]
)
def test_the_machine_code_of_experts_with_rows_after_the_last_group(fn):
    for recorded in record(*large_experts(fn), pick=first_with_tma):
        emulate(recorded)


@interpreted
@pytest.mark.slow
@pytest.mark.full
@pytest.mark.parametrize("fn", [gate_and_up, scattered])
def test_no_program_touches_the_results_of_another_group(fn):
    assert find_races(*large_experts(fn), pick=first_with_tma) == []


@interpreted
def test_experts_weights_may_have_more_elements_than_32_bits_count():
    """The experts lie far apart, in memory that is never touched."""
    strides = 2**30 + 64, 64, 1
    x = whole(8, 64, dtype=BF16)
    weights = torch.empty_strided((3, 128, 64), strides, dtype=BF16).copy_(whole(3, 128, 64, dtype=BF16))
    ends = torch.tensor([3, 3, 8], dtype=torch.int32)
    region = traced(lambda x, weights, ends: torch._grouped_mm(x, weights.mT, ends), x, weights, ends)
    assert tma_loads(region, HOPPER) is Loads.MIXED
    out = x.new_empty(8, 128)
    launch(region, changed(PERSISTENT, loads=Loads.MIXED), x, weights, ends, out)
    assert torch.equal(out, torch.cat((x[:3] @ weights[0].T, x[3:] @ weights[2].T)))


@interpreted
@pytest.mark.parametrize(("k", "passed"), [(8 * 32, ()), (9 * 32, ()), (Symbol("s1"), (32,)), (Symbol("s1"), (168,))])
def test_a_persistent_split_of_k_counts_each_product_once(k, passed):
    a, b = (whole(*(passed or [k]), rows, dtype=BF16, low=-1, high=1) for rows in (136, 200))
    out = a.new_empty(136, 200)
    schedule = changed(PERSISTENT, split_k=4, dependent_launch=bool(passed))
    launch(product(136, 200, k, layout="tn"), schedule, a, b, out, *passed)
    assert torch.equal(out, (a.double().T @ b.double()).to(BF16))


def scaled_operands(scaling, target):
    rows, columns, k = 144, 256, 640
    if scaling == "block":
        a, left, _ = scaled.blocks(rows, k, torch.float8_e4m3fn, 1)
        b, right, _ = scaled.blocks(columns, k, torch.float8_e4m3fn, 128)
        return a, b.T, left.T.contiguous().T, right.T
    (a, left, _), (b, right, _) = (
        scaled.nvfp4(lines, k) if scaling == "nvfp4" else scaled.mx(lines, k, int(scaling[-1]), target)
        for lines in (rows, columns)
    )
    return a, b.T, left, right


@interpreted
@pytest.mark.parametrize(
    ("scaling", "target"),
    [
        pytest.param("block", "sm_90", marks=pytest.mark.slow),
        pytest.param("mxfp4", "sm_100", marks=pytest.mark.slow),
        *(pytest.param(*row, marks=slow_or_full(False)) for row in [("mxfp8", "sm_90"), ("nvfp4", "sm_100")]),
    ],
)
def test_scales_go_through_pointers_beside_operands_through_tma(scaling, target):
    def multiply(*operands):
        return torch._scaled_mm(*operands, out_dtype=BF16)

    region, tensors = call_of(multiply, *scaled_operands(scaling, target), target=target)
    assert tma_loads(region, TARGETS[target]) is Loads.MIXED
    schedule = persistent((128, 128, 128 if scaling == "block" else 256), 8, 3)
    for splits in 1, 4:
        changes = {"loads": Loads.MIXED, "split_k": splits}
        assert_as_the_reference(region, changed(schedule, **changes), tensors, target, tolerance=2**-7)


@pytest.mark.parametrize(
    ("name", "target"),
    [
        pytest.param(name, target, marks=slow_or_full((name, target) == ("Qwen3-30B-A3B", "sm_90")))
        for name in MODELS
        for target in ("sm_90", "sm_100")
    ],
)
def test_transformers_experts_load_their_weights_through_tma_at_prefill(name, target):
    """The planned kernels, since at run time another would step in for one that spills."""
    regions = expert_regions(name)
    assert len(regions) == 2
    for region in regions:
        schedule = spec_for(region, target).plan.variants[-1].schedule
        assert schedule.kind == "persistent"
        assembly = build(region, target, schedule, -1).assert_sound().assembly
        assert "cp.async.bulk.tensor" in assembly.main_loop
        assert assembly.load_bytes == 16
        assert not re.search(r"ld\.global\.b16", assembly.text), "a bias is loaded an element at a time"
        assert target != "sm_90" or "wgmma.wait_group.sync.aligned 1;" in assembly.main_loop


@pytest.mark.slow
@pytest.mark.skipif(triton_release() != (3, 8), reason="it is this Triton's ptxas that lifts the conversions")
def test_without_the_cure_ptxas_reads_the_sums_before_the_wait():
    """ptxas notices that here, and waits after every wgmma. With a trap in the loop it doesn't."""
    tensors = meta(4096, 2048), meta(32768, dtype=torch.int64), meta(128, 1536, 2048), meta(128, dtype=torch.int32)
    region = traced(lambda *args: gate_and_up(*args, None, None), *tensors)
    schedule = spec_for(region, "sm_90").plan.variants[0].schedule
    build(region, "sm_90", schedule).assert_sound()
    with generating_with("lowering.epilogue.WGMMA_ACCUMULATOR", replace(WGMMA_ACCUMULATOR, targets=())):
        assert build(region, "sm_90", schedule).code.serialises_wgmma


def test_a_kernel_with_pointers_alone_is_timed_beside_experts_through_tma():
    spec = spec_for(product(32768, 2048, 768, groups=128), "sm_90")
    (variant,) = spec.plan.variants
    timed = autotune.candidates(spec, variant, variant.schedule)
    assert [schedule.config.uses_tma for schedule in timed] == [True, True, False, True]
    assert all(schedule.is_valid(spec.problem(variant)) for schedule in timed)


@pytest.mark.parametrize("target", ["sm_90", "sm_100"])
@pytest.mark.parametrize(("tokens", "uses_tma"), [(16, False), (512, True)])
def test_experts_get_tma_from_a_short_prefill_on(tokens, uses_tma, target):
    (variant,) = spec_for(product(8 * tokens, 2048, 768, groups=128), target).plan.variants
    assert variant.schedule.config.uses_tma == uses_tma


def test_a_split_of_a_large_product_gets_tma():
    region = product(512, 512, 65536, layout="tn")
    (variant,) = spec_for(region, "sm_90").plan.variants
    config = variant.schedule.config
    assert (config.persistent, config.uses_tma, config.split_k > 1) == (True, True, True)
    assert variant.schedule.is_valid(Problem(region, HOPPER, variant.sizes))
    assert not variant.unaligned.config.uses_tma


def test_groups_of_k_get_no_tma():
    gradients = meta(4096, 1024), meta(4096, 2048), meta(8, dtype=torch.int32)
    region = traced(lambda x, grad, ends: torch._grouped_mm(x.T, grad, ends), *gradients)
    assert tma_refusal(region, HOPPER).cause is Cause.STRUCTURE


def test_groups_of_column_major_rows_get_no_tma():
    """A TMA load must start on a 16-byte boundary, and a group starts at any row."""
    tensors = meta(2048, 4096), meta(8, 1024, 2048), meta(8, dtype=torch.int32)
    region = traced(lambda x, weights, ends: torch._grouped_mm(x.T, weights.mT, ends), *tensors)
    assert tma_refusal(region, HOPPER).cause is Cause.LAYOUT


@IN_CI
def test_warps_are_specialised_around_two_dots_only_where_triton_can():
    schedule = persistent((128, 64, 64), 4, 3, warp_specialize=True)
    with pytest.raises(NeedsNewerTriton) if triton_release() < (3, 8) else nullcontext():
        assert "setmaxnreg" in build(product(4096, 8192, 2048, weights=2), "sm_100", schedule).code.assembly


def test_no_warps_are_specialised_beside_loads_through_pointers():
    target = TARGETS["sm_100"]
    for loads, expected in (Loads.TMA, True), (Loads.MIXED, False):
        refined = changed(PERSISTENT, loads=loads).refinements(target)
        assert any(schedule.config.warp_specialize for schedule in refined) == expected
