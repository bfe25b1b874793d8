"""gpu-check's cases, as tensors on the CPU that are quick to make."""

import pytest
import torch

from tests.emulators.recording import fill, record
from torch_mma_backend.compat import triton_release
from torch_mma_backend.targets import lookup
from torch_mma_backend.tools.gpu_check.cases import CASES
from torch_mma_backend.tools.gpu_check.judge import torch_settings
from torch_mma_backend.tools.workloads.program import Draw

BY_NAME = {case.name: case for case in CASES}
# For tests that are too long for the quick suite, and must yet run on the oldest Triton, where CI runs no slow ones.
IN_CI = pytest.mark.seam if triton_release() == (3, 6) else pytest.mark.slow


class _QuickDraw(Draw):
    def normal(self, *shape, scale=1.0, dtype=None):
        return fill(torch.empty(shape, dtype=dtype or self.dtype), lambda count: torch.randn(count) * scale)


def record_case(name, targets, most_k=512, most_n=14336, **how):
    """The case's launches. K and the longest N are cut, which leaves the loops as they are."""
    case = BY_NAME[name]
    m, n, k = case.sizes
    call = case.recipe(_QuickDraw("cpu", case.dtype, lookup(targets[0])), m, min(n, most_n), min(k, most_k + k % 128))
    with torch_settings(case):
        return record(call.function, call.tensors, targets, backward=case.backward, options=case.options, **how)
