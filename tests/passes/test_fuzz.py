import pytest

from tests.passes.fuzz import check_batch


@pytest.mark.numeric
@pytest.mark.parametrize("batch", [pytest.param(i, marks=[pytest.mark.slow] * (i != 1)) for i in range(10)])
def test_random_programs_agree_with_eager(batch):
    check_batch(batch)
