import pytest

from tests.quick_loops import quick_loops
from tests.support import planned_kernels_only
from tests.wrappers import checked_wrappers


@pytest.fixture(autouse=True, scope="package")
def quick():
    """Inductor's real lowering, scheduling and loops, with our kernels in the interpreter."""
    with planned_kernels_only(), quick_loops():
        yield


@pytest.fixture(autouse=True)
def sound_wrappers():
    with checked_wrappers() as faults:
        yield
    assert not faults
