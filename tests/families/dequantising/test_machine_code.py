"""The arithmetic on each weight, which is what bounds a 4-bit decode."""

import pytest
import torch

from benchmarks.main_loops import FORMATS, count
from torch_mma_backend.compat import triton_release

slow = pytest.mark.slow


@pytest.mark.sampled
@pytest.mark.seam
@pytest.mark.parametrize(
    ("name", "target", "dtype", "most"),
    [
        ("int4", "sm_90", torch.bfloat16, 3),
        ("int4", "gfx942", torch.bfloat16, 6.2 if triton_release() == (3, 6) else 4.8),
        pytest.param(
            "compressed-tensors", "gfx942", torch.bfloat16, 4 if triton_release() == (3, 6) else 3.4, marks=slow
        ),
        pytest.param("int4-with-offsets", "sm_90", torch.bfloat16, 3.6, marks=slow),
        pytest.param("int4", "sm_90", torch.float16, 3, marks=slow),
        pytest.param("int4", "gfx942", torch.float16, 3, marks=slow),
        ("int4", "sm_80", torch.bfloat16, 3.5),
        pytest.param("int4", "sm_80", torch.float16, 3.5, marks=slow),
        pytest.param("int4", "gfx950", torch.bfloat16, 3.7, marks=slow),
        pytest.param("awq", "sm_90", torch.bfloat16, 3.2, marks=slow),
        pytest.param("awq", "gfx942", torch.float16, 4.5, marks=slow),
        pytest.param("nf4", "sm_90", torch.bfloat16, 4.5, marks=slow),
        pytest.param("nvfp4", "sm_90", torch.bfloat16, 5, marks=slow),
        pytest.param("nvfp4", "sm_120", torch.bfloat16, 5.1, marks=slow),
        pytest.param("nvfp4", "sm_80", torch.bfloat16, 5.5, marks=slow),
        pytest.param("mxfp4", "sm_90", torch.bfloat16, 5, marks=slow),
        pytest.param("int8", "sm_90", torch.bfloat16, 4, marks=slow),
        pytest.param("fp8", "gfx942", torch.bfloat16, 8, marks=slow),
    ],
)
def test_the_planned_loop_is_short_and_loads_16_bytes(name, target, dtype, most):
    found = count(FORMATS[name](dtype), dtype, target)
    assert found.schedule.config.family == "dequantising" and found.schedule.config.tile[0] == 16, found
    assert 1 < found.instructions <= most and found.load_bytes == 16, found
