from contextlib import nullcontext

import pytest

from tests.support import planned_kernels_only

# These test the passes alone. The other modules, such as the fuzzer's, compile each kernel that they run.
NO_MACHINE_CODE = {
    "test_checkpointing",
    "test_data_tiling",
    "test_edges",
    "test_fusion",
    "test_match",
    "test_placement",
    "test_sizes",
}


@pytest.fixture(autouse=True, scope="module")
def machine_code(request):
    with planned_kernels_only() if request.path.stem in NO_MACHINE_CODE else nullcontext():
        yield
