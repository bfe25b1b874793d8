import pytest

from tests.passes.graphs import without_compilers
from tests.support import planned_kernels_only


@pytest.fixture
def quick():
    """Our kernels in the interpreter, and ATen's for the rest. Other tests build the machine code."""
    with planned_kernels_only(), without_compilers():
        yield
