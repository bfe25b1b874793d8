import resource

import pytest

from torch_mma_backend.compat.frames import with_stack_room

pytestmark = pytest.mark.seam


def descend(depth):
    return depth and descend(depth - 1)


def test_deep_calls_in_a_loop_map_no_memory():
    def page_faults():
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        for _ in range(1000):
            descend(500)
        return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before

    assert with_stack_room(page_faults) < 100
