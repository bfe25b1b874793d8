"""Plans for regions whose epilogues reduce."""

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.programs.regions import BF16, F32, I8, ROWS, product, reducing
from torch_mma_backend.analysis.ranges import Sizes
from torch_mma_backend.analysis.work import summarise
from torch_mma_backend.planning.search import plan_region
from torch_mma_backend.targets import lookup

RUNS = [{"n": 16}, {"n": 128}, {"n": 256}, {"m": 64}, {"m": 64, "n": 128}]


@settings(max_examples=25, derandomize=True, deadline=None)
@given(
    st.sampled_from(["sm_80", "sm_90", "sm_100", "gfx942", "gfx1100"]),
    st.sampled_from([1, 5, 40, 3000, ROWS]),
    st.sampled_from([10, 200, 256000]),
    st.sampled_from([BF16, F32, I8]),
    st.sampled_from(RUNS),
)
def test_every_candidate_holds_whole_runs(target, m, n, dtype, runs):
    for variant in plan_region(reducing(product(m, n, 512, dtype), **runs), lookup(target)).variants:
        for schedule in filter(None, (variant.schedule, *variant.alternatives, variant.unaligned)):
            assert schedule.config.tile[0] % runs.get("m", 1) == schedule.config.tile[1] % runs.get("n", 1) == 0


def test_partial_results_count_once_for_each_run():
    m = 1024
    n = 2**20
    k = 128
    work = summarise(reducing(product(m, n, k), n=128), Sizes(1, m, n, k))
    assert work.bytes == 2 * (m + n) * k + 4 * m * n // 128
