"""The search for each range's schedules: pure functions, with no compiler."""

from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.programs.regions import BF16, F16, F32, I8, ROWS, product
from torch_mma_backend.analysis.problem import Problem
from torch_mma_backend.families.gemm.tiles import instruction_for
from torch_mma_backend.ir.dtype import DType
from torch_mma_backend.ir.sizes import Symbol
from torch_mma_backend.planning.filters import FILTERS
from torch_mma_backend.planning.launches import generate
from torch_mma_backend.planning.search import plan_region, rank
from torch_mma_backend.targets import SIBLINGS, TARGETS


@pytest.mark.parametrize("target", ["sm_90", "gfx942", "gfx1100"])
def test_a_dynamic_size_gets_a_kernel_for_each_range(target):
    variants = plan_region(product(ROWS, 4096, 4096), TARGETS[target]).variants
    assert variants[0].schedule.kind == "vector"
    assert variants[-1].limits == ()
    assert len({variant.schedule.config.tile for variant in variants}) >= 4


def test_ranges_with_one_schedule_stay_apart_and_share_a_launch():
    region = product(ROWS, 128256, 4096)
    plan = plan_region(region, TARGETS["sm_100"])
    assert [variant.condition for variant in plan.variants][-4:] == ["m <= 64", "m <= 256", "m <= 1024", ""]
    assert plan.variants[-2].shares_launch_with(plan.variants[-1])
    assert "m <= 1024" not in generate(region, plan, TARGETS["sm_100"]).source


def test_a_proven_bound_removes_ranges():
    variants = plan_region(product(Symbol("s0", 2, 16), 4096, 4096), TARGETS["sm_90"]).variants
    assert [(variant.limits, variant.schedule.config.tile[0]) for variant in variants] == [((), 16)]


def test_a_long_k_is_split_to_fill_the_chip():
    (variant,) = plan_region(product(64, 64, 65536), TARGETS["sm_90"]).variants
    assert variant.schedule.config.split_k >= 8


sizes = st.one_of(st.integers(1, 70), st.integers(1, 20000), st.sampled_from([1, 128, 4096]))


@settings(max_examples=80)
@given(
    st.sampled_from([*TARGETS.values(), *SIBLINGS.values()]),
    st.tuples(sizes, sizes, sizes),
    st.sampled_from([F16, BF16, F32, DType.F64, I8]),
    st.sampled_from(["nn", "nt", "tn", "tt"]),
    st.sampled_from(["off", "weights", "full"]),
    st.integers(1, 3),
)
def test_every_problem_gets_a_valid_schedule(target, shape, dtype, layout, tiling, weights):
    region = product(*shape, dtype, layout=layout, weights=weights, tiling=tiling, target=target)
    (variant,) = plan_region(region, target).variants
    for schedule in (variant.schedule, *variant.alternatives):
        for axis, side in zip("mnk", schedule.config.tile, strict=True):
            assert side & (side - 1) == 0
            assert side % region.packed_extent(axis) == 0
        assert (schedule.config.split_k - 1) * schedule.config.tile[2] < shape[2]
    assert variant.reason


@settings(max_examples=20)
@given(st.sampled_from(list(TARGETS.values())), sizes, sizes)
def test_batch_invariance_plans_alike_for_every_row_count(target, rows, other_rows):
    first, second = (plan_region(product(m, 512, 8192), target, True).variants for m in (rows, other_rows))
    assert [variant.schedule for variant in first] == [variant.schedule for variant in second]
    assert first[0].schedule.config.split_k == 1


@settings(max_examples=25)
@given(st.sampled_from(list(TARGETS.values())), st.tuples(sizes, sizes, sizes), st.sampled_from([F16, I8]))
def test_every_candidate_is_either_ranked_or_removed_by_one_named_filter(target, shape, dtype):
    region = product(*shape, dtype)
    (variant,) = plan_region(region, target).variants
    kept, every = (
        [r.schedule for r in rank(Problem(region, target, variant.sizes), filtered=flag)[0]] for flag in (True, False)
    )
    removed = [schedule for removal in variant.removals if removal.final for schedule in removal.schedules]
    assert Counter(kept + removed) == Counter(every)
    assert not any(variant.schedule in removal.schedules for removal in variant.removals)
    assert {(removal.name, removal.reason) for removal in variant.removals} <= {
        (rule.name, rule.reason) for rule in FILTERS
    }


@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_a_gemv_with_a_short_k_gives_every_lane_work(target):
    (variant,) = plan_region(product(2**28, 1, 8), TARGETS[target]).variants
    rows, _, depth = variant.schedule.config.tile
    assert rows * depth >= 8 * variant.schedule.config.warps * TARGETS[target].arch.warp_size


@pytest.mark.parametrize("target", TARGETS.values(), ids=list(TARGETS))
def test_each_candidate_is_priced_with_the_instruction_that_triton_emits_for_it(target):
    region = product(4096, 512, 1024)
    problem = Problem(region, target, plan_region(region, target).variants[0].sizes)
    for candidate in rank(problem, filtered=False)[0]:
        assert candidate.estimate.intrinsic == instruction_for(candidate.schedule.config, problem.selection, target)
