"""The narrow dimension, selection, size ranges and schedules: pure functions, with no compiler."""

from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.planning.regions import BF16, F16, F32, I8, ROWS, product, supported_types
from torch_mma_backend.analysis.intrinsic import select
from torch_mma_backend.analysis.narrow_dimension import narrow_dimension, narrow_in_range
from torch_mma_backend.analysis.problem import Problem
from torch_mma_backend.analysis.ranges import size_ranges
from torch_mma_backend.ir.dtype import DType
from torch_mma_backend.ir.sizes import Symbol
from torch_mma_backend.planning.filters import FILTERS
from torch_mma_backend.planning.search import plan_region, rank
from torch_mma_backend.targets import SIBLINGS, TARGETS

OTHER = Symbol("s1")


@pytest.mark.parametrize(
    ("m", "n", "axis", "size"),
    [
        (ROWS, OTHER, None, 0),
        (ROWS, 513, "n", 1024),
        (255, OTHER, "m", 256),
        (3, 4096, "m", 4),
        (4096, 1, "n", 1),
        (64, 64, None, 0),
        (Symbol("s0", 2, 16), 4096, "m", 16),
        (Symbol("s0", 2, 8192), 4096, "n", 4096),
        (ROWS, Symbol("s1", 2, 60), "n", 64),
    ],
)
def test_narrow_dimension(m, n, axis, size):
    narrow = narrow_dimension(m, n)
    assert (narrow.axis, narrow.size) == (axis, size)


@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
def test_an_accumulator_is_never_narrower_than_requested(target):
    for types in supported_types(target).values():
        selection = select(types, target)
        assert selection.accumulator.bits >= types.accumulator.bits
        assert all(intrinsic.c is selection.accumulator for intrinsic in selection.intrinsics)
        assert selection.intrinsics or "multiply-adds" in selection.reason


@pytest.mark.parametrize(
    ("target", "m", "size"),
    [("gfx942", 3, "4x4x4"), ("gfx942", 16, "16x16x16"), ("gfx90a", 16, "16x16x16"), ("gfx90a", 4096, "32x32x8")],
)
def test_mfma_size_follows_the_shape(target, m, size):
    assert size in plan_region(product(m, 131072, 4096, F16), TARGETS[target]).variants[0].schedule.config.intrinsic


@pytest.mark.parametrize("target", ["sm_90", "gfx942", "gfx1100"])
def test_a_dynamic_size_gets_a_kernel_for_each_range(target):
    variants = plan_region(product(ROWS, 4096, 4096), TARGETS[target]).variants
    assert variants[0].schedule.kind == "vector"
    assert variants[-1].limits == ()
    assert len({variant.schedule.config.tile for variant in variants}) >= 4


def test_a_proven_bound_removes_ranges():
    variants = plan_region(product(Symbol("s0", 2, 16), 4096, 4096), TARGETS["sm_90"]).variants
    assert [(variant.limits, variant.schedule.config.tile[0]) for variant in variants] == [((), 16)]


def test_a_long_k_is_split_to_fill_the_chip():
    (variant,) = plan_region(product(64, 64, 65536), TARGETS["sm_90"]).variants
    assert variant.schedule.config.split_k >= 8


def test_few_rows_of_fp8_swap_to_reach_wgmma():
    (variant,) = plan_region(product(8, 4096, 4096, DType.E4M3), TARGETS["sm_90"]).variants
    assert variant.schedule.config.swap
    assert "e4m3" in variant.schedule.config.intrinsic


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


@pytest.mark.parametrize("tiling", ["off", "weights"])
@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_each_range_has_its_own_narrow_dimension_which_bounds_its_tile(target, tiling):
    region = product(ROWS, 200, 512, tiling=tiling, target=TARGETS[target])
    narrow = [narrow_in_range(region, limits).pair for limits, _ in size_ranges(region)]
    assert narrow == [("m", 1), ("m", 16), ("m", 64), ("n", 256), ("n", 256), ("n", 256)]
    plan = plan_region(region, TARGETS[target])
    assert plan.narrow_dim == "n"
    for variant in plan.variants:
        axis, size = narrow_in_range(region, variant.limits).pair
        assert variant.narrow_dim == axis
        assert variant.schedule.config.tile["mn".index(axis)] <= max(size, 16)


@settings(max_examples=25)
@given(st.sampled_from(list(TARGETS.values())), st.tuples(sizes, sizes, sizes), st.sampled_from([F16, I8]))
def test_every_candidate_is_either_ranked_or_removed_by_one_named_filter(target, shape, dtype):
    region = product(*shape, dtype)
    (variant,) = plan_region(region, target).variants
    kept, every = (
        [r.schedule for r in rank(Problem(region, target, variant.sizes), filtered=each)[0]] for each in (True, False)
    )
    removed = [schedule for removal in variant.removals if removal.final for schedule in removal.schedules]
    assert Counter(kept + removed) == Counter(every)
    assert not any(variant.schedule in removal.schedules for removal in variant.removals)
    assert {(each.name, each.reason) for each in variant.removals} <= {(each.name, each.reason) for each in FILTERS}


@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_a_gemv_with_a_short_k_gives_every_lane_work(target):
    (variant,) = plan_region(product(2**28, 1, 8), TARGETS[target]).variants
    rows, _, depth = variant.schedule.config.tile
    assert rows * depth >= 8 * variant.schedule.config.warps * TARGETS[target].arch.warp_size
