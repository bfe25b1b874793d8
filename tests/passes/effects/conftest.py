import pytest

from tests.harness.wrappers import checked_wrappers


@pytest.fixture(autouse=True)
def sound_wrappers():
    with checked_wrappers() as faults:
        yield
    assert not faults
