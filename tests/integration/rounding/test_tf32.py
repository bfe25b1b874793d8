"""tf32 operands are rounded to nearest, as cuBLAS rounds them, however they reach the instruction."""

import pytest
import torch
import torch.nn.functional as F

from tests.harness.errors import distance
from tests.support import AMD, DEVICE, NVIDIA, compiled, launches, rand, runnable
from torch_mma_backend.compat import triton_release

pytestmark = [pytest.mark.numeric, pytest.mark.usefixtures("tf32")]


def nearest(tensor):
    bits = tensor.view(torch.int32)
    rounded = (bits + 0xFFF + (bits >> 13 & 1) & ~0x1FFF).view(torch.float32)
    return torch.where(tensor.isnan(), tensor, rounded)


@pytest.mark.parametrize(
    ("target", "m", "n"),
    [
        pytest.param(NVIDIA, 32, 64, marks=pytest.mark.seam),
        pytest.param(AMD, 32, 64, marks=pytest.mark.slow),
        pytest.param(*runnable("sm_80"), 130, 200, marks=pytest.mark.slow),
        pytest.param(NVIDIA, 2048, 2048, marks=[pytest.mark.slow, pytest.mark.seam]),
    ],
)
def test_operands_are_rounded_and_what_the_epilogue_loads_is_not(target, m, n):
    x = rand(m, 256)
    w = rand(n, 256)
    residual = rand(m, n) * 100
    with launches() as kernels:
        got = compiled(lambda x, w, residual: F.linear(x, w) + residual, target, candidate=0)(x, w, residual)
    if not kernels[0].context.config.tf32:
        pytest.skip("this GPU has no tf32")
    error = distance(got, F.linear(nearest(x).double(), nearest(w).double()) + residual)
    assert error < 5e-7
    if target == "sm_90" and m > 1000:
        assert kernels[0].context.config.persistent
        assert ("round_to_tf32(" in kernels[0].source) == (triton_release() < (3, 8))


def test_ties_infinities_and_nans():
    values = [1 + 2**-11, 1 + 3 * 2**-11, -2 + 2**-12, 2.0**120, 3e-38, float("inf"), float("nan"), 0]
    x = torch.zeros(32, 32, device=DEVICE)
    x[:8, 0] = torch.tensor(values)
    x.view(torch.int32)[7, 0] = 0x7FFFFFFF  # the NaN that a GPU makes, which half a unit would carry into the sign
    with launches() as kernels:
        got = compiled(torch.mm, NVIDIA, candidate=0)(x, torch.ones_like(x))
    want = nearest(x) if kernels[0].context.config.tf32 else x
    torch.testing.assert_close(got[:, 0], want[:, 0], rtol=0, atol=0, equal_nan=True)
