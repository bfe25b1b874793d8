from unittest import mock

import pytest

from tests.machine_code.capped import capped
from tests.machine_code.fuzz import Problem, compile_one, outcomes
from torch_mma_backend.targets.hazards import PACKED_ADD

pytestmark = pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=pytest.mark.seam if seed < 2 else pytest.mark.slow) for seed in range(10)]
)
def test_random_kernels_compile_within_the_caps(seed):
    assert [f"{outcome}\n{what}" for outcome, what in outcomes(seed) if outcome.startswith("FAILED")] == []


@pytest.mark.seam
def test_a_hazard_is_a_failure():
    _, kernel, *_ = next(Problem(0).kernels())
    with mock.patch("torch_mma_backend.runtime.kernels.find_hazards", return_value=[(PACKED_ADD, "planted")]):
        outcome = compile_one(kernel, frozenset(), wide=True)
    assert outcome == f"FAILED: it {PACKED_ADD.harm} (planted)"


@pytest.mark.parametrize("runaway", [lambda: bytearray(3 << 30), lambda: sum(iter(int, 1))], ids=["memory", "time"])
def test_the_caps_stop_a_runaway(runaway):
    assert capped(lambda: 7) == 7
    with pytest.raises(ChildProcessError):
        capped(runaway, seconds=1)
