import pytest

from tests.machine_code.capped import capped
from tests.machine_code.fuzz import outcomes

pytestmark = pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=pytest.mark.seam if seed < 2 else pytest.mark.slow) for seed in range(16)]
)
def test_random_kernels_compile_within_the_caps(seed):
    assert [f"{outcome}\n{what}" for outcome, what in outcomes(seed) if outcome.startswith("FAILED")] == []


@pytest.mark.parametrize("runaway", [lambda: bytearray(3 << 30), lambda: sum(iter(int, 1))], ids=["memory", "time"])
def test_the_caps_stop_a_runaway(runaway):
    assert capped(lambda: 7) == 7
    with pytest.raises(ChildProcessError):
        capped(runaway, seconds=1)
