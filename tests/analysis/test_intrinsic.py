"""The matrix instruction and the accumulator that a product gets."""

import pytest

from tests.programs.regions import F16, product, supported_types
from torch_mma_backend.analysis.intrinsic import select
from torch_mma_backend.ir.dtype import DType
from torch_mma_backend.planning.search import plan_region
from torch_mma_backend.targets import TARGETS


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


def test_few_rows_of_fp8_swap_to_reach_wgmma():
    (variant,) = plan_region(product(8, 4096, 4096, DType.E4M3), TARGETS["sm_90"]).variants
    assert variant.schedule.config.swap
    assert "e4m3" in variant.schedule.config.intrinsic
