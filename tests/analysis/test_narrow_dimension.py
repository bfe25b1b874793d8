"""The narrow dimension of a product, and of each of its ranges of sizes."""

import pytest

from tests.programs.regions import ROWS, product
from torch_mma_backend.analysis.narrow_dimension import narrow_dimension, narrow_in_range
from torch_mma_backend.analysis.ranges import size_ranges
from torch_mma_backend.ir.sizes import Symbol
from torch_mma_backend.planning.search import plan_region
from torch_mma_backend.targets import TARGETS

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
