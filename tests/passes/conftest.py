import pytest

from tests.support import planned_kernels_only


@pytest.fixture(autouse=True, scope="module")
def no_machine_code(request):
    """These test the passes, so their kernels are interpreted as planned. A module may ask for the compile."""
    if getattr(request.module, "COMPILES", False):
        yield
    else:
        with planned_kernels_only():
            yield
