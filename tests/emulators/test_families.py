"""Every kernel family's machine code writes what the interpreter writes, and has no race."""

from dataclasses import dataclass
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from tests.emulators.cases import BY_NAME, IN_CI, record_case
from tests.emulators.execution import emulate
from tests.emulators.launches import planned
from tests.emulators.recording import record
from torch_mma_backend.tools.workloads.program import NotOnTarget

TARGETS = ("sm_90", "sm_80", "gfx942")


def first(wanted):
    """Picks a region's best schedule of which `wanted` holds."""
    return lambda schedules: list(filter(wanted, schedules))[:1]


@dataclass
class Family:
    case: str  # of gpu-check
    is_member: object  # of a launch; one must be, on each target
    pick: object = planned
    most_k: int = 512
    targets: tuple[str, ...] = TARGETS
    most_n: int = 14336


def config_of(launch):
    return launch.kernel.context.config


def region_of(launch):
    return launch.kernel.context.region


def suffix(text):
    return lambda launch: launch.kernel.name.endswith(text)


def has(*instructions):
    return lambda launch: any(instruction in launch.assembly for instruction in instructions)


def scales_late(schedule):
    return schedule.strategy == "late scale"


def sums_squares(launch):
    return region_of(launch).sums_in_main_loop


FAMILIES = {
    "large GEMM": Family("tma.epilogue", has("cp.async.bulk.tensor", "mma.sync", "s_setprio"), most_k=1024),
    "ragged GEMM": Family("odd-sizes", lambda launch: "k_mask" in launch.kernel.source),
    "weights unpacked for each tile": Family(
        "int4-weights.prefill", lambda launch: config_of(launch).family != "dequantising"
    ),
    "weights scaled after the dot": Family(
        "int4-weights.decode", lambda launch: config_of(launch).family == "dequantising"
    ),
    "weights from a table": Family("checkpoint.nf4", has("prmt.b32", "v_perm_b32")),
    "fp8 on NVIDIA": Family("fp8.fast-accumulation", has("e4m3.e4m3"), targets=("sm_90",)),
    "fp8 on AMD": Family("fp8.decode", has("fp8_fp8"), targets=("gfx942",)),
    "GEMV": Family("gemv", lambda launch: config_of(launch).kind == "vector"),
    "split K": Family("split-k.decode", suffix("_sum"), most_k=16384),
    "norm in the prologue": Family(
        "norm.prologue",
        lambda launch: region_of(launch).statistics,
        first(lambda schedule: schedule.strategy in ("fused", "split K")),
    ),
    "late scale": Family("norm.prologue", sums_squares, first(scales_late)),
    "late scale with a dot for the squares": Family(
        "norm.gate-and-up", lambda launch: "repeat_rows" in launch.kernel.source, most_k=4096, targets=("sm_90",)
    ),
    "late scale in a GEMV": Family("norm.one-row", sums_squares, first(scales_late), most_n=256),
    "late scale with int4 weights": Family("norm.int4-weights", sums_squares, first(scales_late), most_n=256),
    "separate norm": Family(
        "norm.prologue", suffix("_rows"), first(lambda schedule: schedule.strategy == "separate norm")
    ),
    "rotary into a cache": Family("rotary.decode", lambda launch: "checked_index" in launch.kernel.source),
    "experts": Family("experts.gathered-and-gated", lambda launch: region_of(launch).groups, most_k=256),
    "activations": Family("activations", has("div.approx", "v_rcp_f32"), most_k=64, targets=("sm_90", "gfx942")),
    "experts through TMA": Family("experts.interleaved", has("cp.async.bulk.tensor"), most_k=256, targets=("sm_90",)),
    "block scales beside TMA": Family("fp8.block-scales", has("cp.async.bulk.tensor"), targets=("sm_90",)),
    "back-to-back": Family("chain.held", lambda launch: config_of(launch).kind == "chained"),
    "top-k": Family("reduce.top-k", suffix("_merge"), most_n=600),
    "top-k with no K loop": Family(
        "reduce.top-k", suffix("_merge"), most_k=64, most_n=600, targets=("sm_90", "gfx942")
    ),
    "reduction": Family(
        "reduce.nearest", lambda launch: any(op.reduction for op in region_of(launch).ops()), most_k=64
    ),
    "the vendor's epilogue": Family(
        "rotary.decode",
        lambda launch: config_of(launch).family == "pointwise",
        first(lambda schedule: schedule.kind == "vendor"),
    ),
    "dependent launch": Family(
        "split-k.decode",
        has("griddepcontrol"),
        first(lambda schedule: any(config.dependent_launch for config in schedule.configs)),
        4096,
        ("sm_90",),
    ),
}


@IN_CI
@pytest.mark.parametrize("name", FAMILIES)
def test_a_family(name):
    family = FAMILIES[name]
    launches = record_case(family.case, family.targets, family.most_k, family.most_n, pick=family.pick)
    assert {launch.kernel.context.target.name for launch in filter(family.is_member, launches)} == set(family.targets)
    for launch in launches:
        emulate(launch)


@IN_CI
def test_the_whole_rows_of_a_shared_norms_rival():
    def fn(x, first, gain, second):
        return F.rms_norm((x @ first).relu(), gain.shape, gain) @ second

    args = [torch.randn(shape).bfloat16() for shape in ((34, 16), (16, 2056), (2056,), (2056, 16))]
    with mock.patch("torch_mma_backend.passes.fuse.handoff.handoff_pays", return_value=True):
        launches = record(fn, args, TARGETS, options={"mma.candidate": "vendor"})
    assert [region_of(launch).tile_multiple("n") for launch in launches] == [4096] * len(TARGETS)
    for launch in launches:
        emulate(launch)


@pytest.mark.slow
@pytest.mark.full
@pytest.mark.parametrize("target", ["sm_89", "gfx950", "gfx1100", "gfx1201"])
@pytest.mark.parametrize("name", ["odd-sizes", "int4-weights.decode", "gemv", "norm.prologue", "reduce.nearest"])
def test_another_target(name, target):
    for launch in record_case(name, [target]):
        emulate(launch)


@pytest.mark.slow
@pytest.mark.full
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", [name for name in BY_NAME if not name.startswith(("autotuning", "cuda-graphs"))])
def test_a_case_of_gpu_check(name, target):
    try:
        for launch in record_case(name, [target], 1024):
            emulate(launch)
    except NotOnTarget as error:
        pytest.skip(str(error))
    except NotImplementedError as error:
        pytest.skip(f"the emulator lacks {error}")
