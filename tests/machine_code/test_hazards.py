"""Each known hazard: our code is free of it, and if its cure is taken away, the check refuses the kernel."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from tests.harness.built import build, spec_for, traced
from tests.harness.cures import generating_with, is_present, needs, without_cure
from tests.harness.schedules import persistent, tiled
from tests.programs.regions import product
from tests.support import entries, meta
from torch_mma_backend.compat import triton_release
from torch_mma_backend.runtime import tuning
from torch_mma_backend.runtime.admission import settle
from torch_mma_backend.runtime.check import compile_and_check, ranked_schedules
from torch_mma_backend.runtime.kernels import Hazardous
from torch_mma_backend.runtime.module import module_for
from torch_mma_backend.targets.hazards import HAZARDS, PING_PONG_MASK, PING_PONG_READS, WGMMA_ACCUMULATOR, WGMMA_OPERAND

pytestmark = pytest.mark.seam


def planned(region, target):
    """The planned kernel itself, since at run time another would step in for one that is refused."""
    return build(region, target, spec_for(region, target).plan.variants[-1].schedule, -1)


def int8_weights():
    return traced(
        lambda x, codes, scales: F.linear(x, codes.to(x.dtype) * scales),
        meta(2048, 4096), meta(4096, 4096, dtype=torch.int8), meta(4096, 1),
    )  # fmt: skip


def a_plain_cast():
    return traced(lambda x, w: F.linear(x.bfloat16(), w), meta(2048, 1024, dtype=torch.float32), meta(1024, 1024))


@pytest.mark.parametrize("region", [int8_weights, pytest.param(a_plain_cast, marks=pytest.mark.slow)])
def test_a_wgmma_from_registers_is_waited_for_and_not_serialised(region):
    built = planned(region(), "sm_90").assert_sound()
    assert built.schedule.config.uses_wgmma
    assert ("wgmma.wait_group.sync.aligned 0;" in built.assembly.main_loop) == is_present(WGMMA_OPERAND)


@pytest.mark.parametrize("layout", ["nt", "tn"])
@pytest.mark.parametrize("batch", [1, 4])
def test_a_wgmma_from_shared_memory_gets_no_wait(layout, batch):
    spec = spec_for(product(2048, 4096, 4096, layout=layout, batch=batch), "sm_90")
    assert "wait_for_wgmma" not in module_for(spec).generated.source


@needs(WGMMA_OPERAND)
def test_without_the_wait_the_kernel_is_refused():
    with (
        without_cure("WGMMA_OPERAND"),
        pytest.raises(Hazardous, match=r"overwrites a wgmma's operand registers .* during HGMMA"),
    ):
        planned(int8_weights(), "sm_90")


@pytest.mark.slow
@pytest.mark.skipif(triton_release() != (3, 8), reason="it is this Triton's ptxas that lifts the conversions")
def test_rounded_sums_are_read_after_the_wait_in_a_tiled_kernel_too():
    def nearest(x, centres, own, theirs):
        return (own - 2 * x @ centres.T + theirs).argmin(1)

    region = traced(nearest, meta(2**20, 128), meta(1024, 128), meta(2**20, 1), meta(1024))
    assert planned(region, "sm_90").assert_sound().schedule.kind == "tiled"
    with (
        generating_with("lowering.epilogue.WGMMA_ACCUMULATOR", replace(WGMMA_ACCUMULATOR, targets=())),
        pytest.raises(Hazardous, match="reads a wgmma's accumulator"),
    ):
        planned(region, "sm_90")


TWO_CLUSTERS = product(2048, 4096, 4096, epilogue=("residual",))
MASKED = product(512, 512, 4104)


def test_a_tile_of_two_clusters_is_still_pipelined():
    built = planned(TWO_CLUSTERS, "gfx942").assert_sound()
    loop = built.assembly.main_loop
    assert (built.schedule.config.tile, built.schedule.config.warps) == ((256, 128, 64), 8)
    assert ("s_setprio" in loop) != is_present(PING_PONG_READS)
    assert loop.index("buffer_load") < loop.index("v_mfma") < loop.index("ds_write"), "it loads a round ahead"


@needs(PING_PONG_READS)
@pytest.mark.parametrize("candidate", ["auto", 0])
def test_a_kernel_that_races_is_passed_over_whoever_asks_for_it(candidate):
    spec = spec_for(TWO_CLUSTERS, "gfx942", candidate=candidate)
    (variant,) = spec.plan.variants
    with without_cure("PING_PONG_READS"):
        choice = compile_and_check(spec, variant)
    assert choice.schedule in ranked_schedules(spec, variant)[1:]
    assert not choice.failures, "it is no cause for a warning"
    assert f"passed over {variant.schedule}: it {PING_PONG_READS.harm}" in choice.notes[0]


@needs(PING_PONG_READS)
def test_a_tuning_files_winner_that_races_is_passed_over():
    spec = spec_for(TWO_CLUSTERS, "gfx942", tuned=True)
    (variant,) = spec.plan.variants
    sound, runner_up = variant.alternatives[:2]
    tuning.store().put(tuning.key_of(spec, variant), {variant.schedule: 1.0, runner_up: 2.0, sound: 3.0})
    assert settle(spec, variant, (), None, {}).schedule == variant.schedule
    with without_cure("PING_PONG_READS"):
        choice = settle(spec, variant, (), None, {})
    assert (choice.schedule, choice.failures) == (runner_up, ())


def test_a_loop_that_is_masked_along_k_has_no_ping_pong():
    assert "s_setprio" not in planned(MASKED, "gfx942").assert_sound().code.assembly


@needs(PING_PONG_MASK)
def test_one_that_has_it_is_refused():
    with without_cure("PING_PONG_MASK"), pytest.raises(Hazardous, match="masked along K"):
        planned(MASKED, "gfx942")


def test_a_mask_along_m_or_n_keeps_the_ping_pong():
    schedule = tiled((64, 64, 64), 4, 2, mfma_size=16)
    assert "s_setprio" in build(product(500, 500, 512), "gfx942", schedule).assembly.main_loop


def descriptors(fn, *args, target, dynamic=False):
    """The names of the descriptors in the plan for the most rows, and the source."""
    spec = spec_for(traced(fn, *args, target=target, dynamic=dynamic), target)
    module = module_for(spec).generated
    (kernel,) = module.launches[spec.plan.variants[-1].schedule].kernels
    return {parameter.name for parameter in kernel.parameters if parameter.role == "descriptor"}, module.source


@pytest.mark.parametrize(
    ("target", "weight", "uses_tma"),
    [
        ("sm_100", meta(128, 512)[:, :256], False),
        ("sm_120", meta(128, 512)[:, :256], False),
        ("sm_100", meta(128, 256), True),
        ("sm_100", meta(128, 1024)[:, :256], True),
        ("sm_90", meta(128, 512)[:, :256], True),
    ],
    ids=["small with gaps", "on the RTX chips too", "dense", "large with gaps", "on Hopper"],
)
def test_blackwell_gets_no_descriptor_of_a_small_tensor_with_gaps(target, weight, uses_tma):
    assert bool(descriptors(F.linear, meta(2**19, 256), weight, target=target)[0]) == uses_tma


def test_nor_of_one_in_an_epilogue():
    args = meta(256, 2**14), meta(64, 2**14), meta(256, 128)[:, :64]
    region = traced(lambda x, w, residual: F.linear(x, w) + residual, *args, target="sm_100")
    spec = spec_for(region, "sm_100")
    schedule = persistent((128, 64, 64), 4, 3)
    variant = replace(spec.plan.variants[0], unaligned=tiled((128, 64, 64), 4, 3))
    (loaded,) = module_for(spec, variant, schedule).kernels(schedule)
    assert [parameter.name for parameter in loaded.kernel.parameters if parameter.role == "pointer"] == ["c"]


def test_where_its_size_is_dynamic_the_launch_checks_it():
    x = meta(4096, 2048)
    torch._dynamo.mark_dynamic(x, 0)
    names, source = descriptors(
        lambda x, w: F.linear(x[:, :1024], w), x, meta(4096, 1024), target="sm_100", dynamic=None
    )
    assert "a_desc" in names
    assert f"- 2048 < {128 * 1024 + 1}" in source


def test_an_update_through_pointers_waits_for_every_warps_loads_and_keeps_its_pipeline():
    """The sum goes to `state`, whose old value another store needs. No value flows from that load to that store."""

    def swap(state, x, w):
        y = F.linear(x, w)
        before = state * y
        state.copy_(y)
        return before

    operands = meta(2048, 1024), meta(2048, 1024)
    by_tma = spec_for(traced(swap, meta(2048, 2048), *operands), "sm_90")
    assert "debug_barrier" not in module_for(by_tma).kernels(by_tma.plan.variants[0].schedule)[0].kernel.source
    built = planned(traced(swap, meta(2048, 2048).T, *operands), "sm_90").assert_sound()
    assert built.schedule.kind == "persistent"
    assert "wgmma.wait_group.sync.aligned 1;" in built.assembly.main_loop


def test_the_kernel_that_is_checked_and_reported_is_the_products_and_not_the_norms():
    def mlp(x, gain, gate, up):
        h = F.layer_norm(x, (4096,), gain)
        return F.silu(F.linear(h, gate)) * F.linear(h, up)

    (entry,) = entries(mlp, meta(16, 4096), meta(4096), meta(14336, 4096), meta(14336, 4096), target="sm_90")
    (kernel,) = entry["kernels"]
    assert f"{kernel['name']}_rows" in kernel["source"], "the norm has a kernel of its own"
    assert kernel["intrinsic"] == kernel["planned_intrinsic"]
    assert kernel["shared_bytes"] > 16 * 1024


def test_the_manual_has_the_table():
    def link(source):
        return f"[{source.rpartition('/')[2]}]({source})"

    rows = (
        (
            f"It {hazard.harm}.",
            " ".join(hazard.targets),
            hazard.versions,
            hazard.cure,
            " ".join(map(link, hazard.sources)),
        )
        for hazard in HAZARDS
    )
    table = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    assert table in (Path(__file__).parents[2] / "docs" / "machine-code.md").read_text(), f"It should read:\n{table}"
