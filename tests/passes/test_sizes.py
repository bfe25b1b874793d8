"""Dynamic sizes, and batch invariance."""

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters

from tests.support import DEVICE, assert_same, both_vendors, compiled, entries, launches, rand, regions, whole

pytestmark = [pytest.mark.numeric, pytest.mark.compilers(machine_code=False)]
HALF = {"dtype": torch.float16}


@both_vendors
def test_one_graph_serves_every_row_count(target):
    run = compiled(lambda x, w: (x @ w.T).relu(), target, None)
    weight = whole(256, 64, **HALF)
    tiles = set()
    counters.clear()
    for rows in 2, 7, 16, 17, 129, 4096:
        x = whole(rows, 64, **HALF)
        torch._dynamo.mark_dynamic(x, 0)
        with launches() as kernels:
            assert_same(run(x, weight), (x @ weight.T).relu(), exact=True)
        tiles.add(regions(kernels)[0].context.config.tile)
    assert counters["stats"]["unique_graphs"] == 1
    assert len(tiles) >= 3


@pytest.mark.parametrize(("bounds", "narrow", "ranges"), [({}, "n", 5), ({"min": 2, "max": 16}, "m", 1)])
def test_only_proven_ranges_decide_the_narrow_dimension(bounds, narrow, ranges):
    x = torch.empty(4, 64, dtype=torch.float16, device="meta")
    torch._dynamo.mark_dynamic(x, 0, **bounds)
    (entry,) = entries(torch.mm, x, x.new_empty(64, 512))
    assert isinstance(entry["m"], str)
    assert entry["narrow_dim"] == narrow
    assert len(entry["kernels"]) == ranges


@pytest.mark.slow
@both_vendors
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_rows_bits_do_not_depend_on_the_row_count(target, dynamic):
    layer = nn.Sequential(nn.Linear(2048, 24), nn.GELU()).to(DEVICE)
    x = rand(70, 2048)
    run = compiled(layer, target, dynamic, coverage="auto", batch_invariant=True)
    with torch.no_grad(), launches() as kernels:
        whole_batch, *parts = (run(x[:rows]) for rows in (70, 1, 5))
    assert len({kernel.context.config for kernel in kernels}) == 1
    assert all(torch.equal(part, whole_batch[: len(part)]) for part in parts)
