"""Under PDL, addresses and a prefetch of the weights come before the wait, and every load and store after it."""

import re

import pytest
import torch
import torch.nn.functional as F

from tests.harness.built import build, spec_for
from tests.harness.schedules import changed
from tests.programs.regions import ROWS, product
from tests.support import GPU, NVIDIA, check, rand, whole
from torch_mma_backend.targets import lookup

ACCESS = re.compile(r"\b(?:ld\.global|st\.global|cp\.async\.(?:c[ag]|bulk\.tensor))")
LAST = 999  # the last candidate is the planned one with PDL


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("target", "region"),
    [
        pytest.param("sm_90", product(16, 4096, 4096), id="decode", marks=pytest.mark.seam),
        *(
            pytest.param(target, region, id=f"{name}-{target}", marks=pytest.mark.slow)
            for target in ("sm_90", "sm_100")
            for name, region in {
                "TMA": product(4096, 4096, 4096),
                "GEMV": product(1, 4096, 14336),
                "split": product(16, 512, 16384),
                "gated": product(ROWS, 14336, 4096, weights=2),
                "row-major": product(32, 4096, 1024, layout="nn", batch=4),
                "packed": product(16, 4096, 4096, tiling="weights", target=lookup(target)),
            }.items()
        ),
    ],
)
def test_what_comes_before_the_wait(target, region):
    planned = spec_for(region, target).plan.variants[0].schedule
    built = build(region, target, changed(planned, dependent_launch=True)).assert_sound()
    before, after = built.code.assembly.split("griddepcontrol.wait")
    assert "prefetch.global.L2" in before
    assert not ACCESS.search(before)
    assert ACCESS.search(after)
    assert "prefetch.global" not in after
    assert "griddepcontrol" not in built.assembly.main_loop


def siblings(x, q, k):
    return F.linear(x, q), F.linear(x, k[:40])


@pytest.mark.numeric
@pytest.mark.skipif(GPU is not None and not GPU.arch.has_pdl, reason="this GPU has no PDL")
@pytest.mark.parametrize(
    ("fn", "shapes", "options"),
    [
        (F.linear, [(5, 200), (77, 200)], {}),
        (torch.bmm, [(3, 20, 72), (3, 72, 50)], {}),
        (siblings, [(9, 264), (100, 264), (100, 264)], {}),
        pytest.param(F.linear, [(4, 8200), (20, 8200)], {}, marks=pytest.mark.slow),
        pytest.param(F.linear, [(20, 200), (77, 200)], {"data_tiling": "full"}, marks=pytest.mark.slow),
    ],
)
def test_a_prefetch_stays_within_ragged_weights(fn, shapes, options):
    """The interpreter checks its addresses."""
    tensors = [whole(*shape, dtype=torch.float16) for shape in shapes]
    for kernel in check(fn, *tensors, target=NVIDIA, candidate=LAST, exact=True, **options):
        assert kernel.options["launch_pdl"]
        assert kernel.source.index("prefetch_l2") < kernel.source.index("gdc_wait") < kernel.source.index("tl.load")


@pytest.mark.numeric
@pytest.mark.skipif(GPU is not None and not GPU.arch.has_pdl, reason="this GPU has no PDL")
def test_the_indices_of_a_gather_are_read_after_the_wait():
    args = rand(50, 64), whole(24, dtype=torch.int64, low=0, high=49), rand(32, 64)
    (kernel,) = check(lambda table, rows, w: F.linear(table[rows], w), *args, target=NVIDIA, candidate=LAST)
    assert kernel.source.index("gdc_wait") < kernel.source.index("tl.load")
