"""The arithmetic on each weight, which is what bounds a 4-bit decode."""

import pytest
import torch
import triton

from benchmarks.main_loops import FORMATS, count

slow = pytest.mark.slow


@pytest.mark.seam
@pytest.mark.parametrize(
    ("name", "target", "dtype", "most"),
    [
        ("int4", "sm_90", torch.bfloat16, 3),
        ("int4", "gfx942", torch.bfloat16, 3.1 if triton.__version__.startswith("3.6.") else 3),
        pytest.param("int4", "sm_90", torch.float16, 3, marks=slow),
        pytest.param("int4", "gfx942", torch.float16, 3, marks=slow),
        pytest.param("int4", "sm_80", torch.bfloat16, 3.5, marks=slow),
        pytest.param("int4", "sm_80", torch.float16, 3.5, marks=slow),
        pytest.param("int8", "sm_90", torch.bfloat16, 4, marks=slow),
        pytest.param("fp8", "gfx942", torch.bfloat16, 8, marks=slow),
    ],
)
def test_the_planned_loop_is_short_and_loads_16_bytes(name, target, dtype, most):
    found = count(FORMATS[name](dtype), dtype, target)
    assert found.schedule.dequantises and found.schedule.tile[0] == 16, found
    assert 1 < found.instructions <= most and found.load_bytes == 16, found
