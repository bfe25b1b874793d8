"""Chains' machine code, launches, autotuning and report, at real sizes."""

from dataclasses import replace
from functools import cache
from unittest import mock

import pytest
import torch

from tests.harness.built import build, loaded_spec
from tests.programs.back_to_back import mlp, mlp_arguments, specs_of, vision_arguments, vision_mlp
from tests.support import entries, meta, slow_or_full
from torch_mma_backend.runtime import autotune, tuning
from torch_mma_backend.runtime.check import Choice, ranked_schedules
from torch_mma_backend.runtime.module import module_for
from torch_mma_backend.strategies.vendor import VENDOR

SEAM = pytest.mark.seam
SLOW = pytest.mark.slow
PROGRAMS = {
    "narrow": (mlp, *mlp_arguments(2**20, (32, 64, 64, 4))),
    "vision": (vision_mlp, *vision_arguments(64, 3136, 96)),
    "lora": (lambda x, a, b: x @ a @ b, meta(8192, 4096), meta(4096, 16), meta(16, 4096)),
}


@cache
def chain(name, target):
    (spec,) = specs_of(*PROGRAMS[name], target=target, coverage="auto")
    return replace(spec, interpreted=False)


def of_kind(spec, kind):
    return next(schedule for schedule in ranked_schedules(spec, spec.plan.variants[0]) if schedule.kind is kind)


@pytest.mark.parametrize(
    ("name", "target"),
    [
        *(pytest.param(name, target, marks=SEAM) for name in PROGRAMS for target in ("sm_90", "gfx942")),
        *(
            pytest.param(name, target, marks=slow_or_full(i == j % 2))
            for i, name in enumerate(("narrow", "vision"))
            for j, target in enumerate(("sm_80", "sm_100", "gfx950"))
        ),
    ],
)
def test_the_chosen_kernel_is_chained_and_sound(name, target):
    built = build(chain(name, target).region, target).assert_sound()
    assert built.schedule.kind == "chained"
    _, n, k = built.schedule.config.tile
    lanes = built.schedule.config.warps * built.target.arch.warp_size
    assert built.assembly.load_bytes == min(16, 2 * n * k // lanes)  # a lane's share of a small weight tile is less


@SEAM
def test_on_hopper_the_next_layer_takes_its_operand_from_registers():
    assembly = build(chain("narrow", "sm_90").region, "sm_90").code.assembly
    operands = [line.partition("}")[2].lstrip(", ") for line in assembly.splitlines() if "wgmma.mma_async" in line]
    # Of each 10 steps along K, 2 are the first layer's.
    assert sum(operand.startswith("{") for operand in operands) >= 0.8 * len(operands) > 0


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("name", "target"),
    [
        pytest.param(name, target, marks=slow_or_full(i % 2 == j))
        for i, name in enumerate(PROGRAMS)
        for j, target in enumerate(("sm_90", "gfx942"))
    ],
)
def test_every_other_candidate_compiles_to_matrix_instructions(name, target):
    spec = chain(name, target)
    variant = spec.plan.variants[0]
    for schedule in variant.alternatives:
        built = build(spec.region, target, schedule)
        assert built.assembly.intrinsic(built.target) == schedule.config.intrinsic
        assert not built.code.serialises_wgmma
    module_for(spec, variant, VENDOR).machine_code(VENDOR)


def tensors(spec):
    """Untouched, so they take no memory."""
    return [torch.empty(buffer.shape, dtype=buffer.dtype.torch) for buffer in spec.region.buffers]


@SEAM
@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_a_chain_is_one_launch_and_its_unchained_form_passes_workspaces_on(target):
    spec = replace(chain("narrow", target), tuned=False, candidate=0)
    variant = spec.plan.variants[0]
    args = tensors(spec)
    with loaded_spec(spec) as (run, driver):
        run(*args)
    (launch,) = driver.launches
    assert launch.grid[0] == 2**20 // variant.schedule.config.tile[0]
    assert launch.args == tuple(tensor.data_ptr() for tensor in args)

    rank = ranked_schedules(spec, variant).index(of_kind(spec, "unchained"))
    with loaded_spec(replace(spec, candidate=rank)) as (run, driver):
        run(*args)
    first, second, third = (launch.arguments for launch in driver.launches)
    assert first["hidden0"] == second["hidden0"] != second["hidden1"] == third["hidden1"]
    assert third["out"] == args[-1].data_ptr()


@SLOW
def test_an_unchained_form_that_uses_tma_gives_way_for_a_misaligned_call():
    spec = chain("vision", "sm_90")
    rank = ranked_schedules(spec, spec.plan.variants[0]).index(of_kind(spec, "unchained"))
    x, *others = tensors(spec)
    with loaded_spec(replace(spec, tuned=False, candidate=rank)) as (run, driver):
        for skew in 0, 4:
            run(x.new_empty(x.numel() + skew)[skew:].view(x.shape), *others)
    aligned, _, *misaligned = (any("desc" in name for name in launch.arguments) for launch in driver.launches)
    assert (aligned, misaligned) == (True, [False, False])


def test_the_unchained_form_is_timed_by_default_and_its_win_is_kept_in_the_tuning_file():
    spec = chain("narrow", "sm_90")
    variant = spec.plan.variants[0]
    apart = of_kind(spec, "unchained")
    times = {VENDOR: 9.0, variant.schedule: 5.0, apart: 4.0}
    args = [meta(*buffer.shape) for buffer in spec.region.buffers]
    timed = autotune.candidates(spec, variant, variant.schedule)
    assert [schedule for schedule in timed if schedule in times] == list(times)
    with mock.patch.object(autotune, "time_candidates", return_value=times):
        assert autotune.decide(spec, variant, Choice(variant.schedule), args, lambda call: 0).schedule == apart
    assert tuning.read(tuning.default_path()) == {tuning.key_of(spec, variant): times}
    assert autotune.decide(spec, variant, Choice(variant.schedule), args, None).schedule == apart


def test_the_report_has_one_entry_for_a_chain():
    (entry,) = entries(*PROGRAMS["narrow"], target="sm_90")
    assert (entry["chain"], entry["products"], entry["n"], entry["k"]) == ([64, 64, 4], 3, 4, 32)
    assert entry["flops"] == 2 * 2**20 * (32 * 64 + 64 * 64 + 64 * 4)
    assert "passed on hidden0" in entry["ir"]
    (kernel,) = entry["kernels"]
    assert (kernel["kind"], kernel["programs"] * kernel["tile"][0], kernel["notes"]) == ("chained", 2**20, [])
