"""Kernels on which Triton, or our printer, once hung or failed."""

from functools import partial

import pytest
import torch

from tests.harness.built import build, spec_for
from tests.machine_code.capped import capped
from tests.programs.regions import I8, ROWS, product
from tests.support import NVIDIA, check, findings, whole
from torch_mma_backend.ir.dtype import DType
from torch_mma_backend.runtime.module import module_for

pytestmark = [pytest.mark.seam, pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")]


def compiles(spec, variant):
    return all(code.assembly for code in module_for(spec).machine_code(variant.schedule))


def test_a_split_k_with_dynamic_rows():
    """Llama-70B's key projection. Triton took 22 GB over the kernel that sums the parts."""
    spec = spec_for(product(ROWS, 1024, 8192), "gfx942")
    most = max(spec.plan.variants, key=lambda variant: variant.schedule.config.split_k)
    assert most.schedule.config.split_k >= 8
    build(product(16, 16, 16), "gfx942")  # Triton's start-up is not the child's to pay
    assert capped(partial(compiles, spec, most))


def f64_from_f16():
    x = torch.empty(512, 64, dtype=torch.float16, device="meta")
    (found,) = findings(lambda x: x.double().T @ x.double(), x, target="sm_90")
    return found.spec.region


@pytest.mark.parametrize(
    ("region", "target"),
    [
        pytest.param(lambda: product(520, 40, 8, DType.TF32, layout="nn"), "gfx942", id="xf32 with a short K"),
        pytest.param(lambda: product(128, 256, 256, I8, layout="nn"), "sm_100", id="row-major int8"),
        pytest.param(f64_from_f16, "sm_90", id="f64 from f16"),
    ],
)
def test_it_compiles(region, target):
    spec = spec_for(region(), target)
    assert compiles(spec, *spec.plan.variants)


@pytest.mark.numeric
def test_an_epilogue_that_is_deeper_than_a_recursive_printer_reaches():
    def fn(x, w):
        y = x @ w
        for _ in range(90):
            y = y.sigmoid()
        return y

    check(fn, whole(6, 16, dtype=torch.bfloat16), whole(16, 8, dtype=torch.bfloat16), target=NVIDIA)


@pytest.mark.numeric
def test_a_small_bf16_constant_keeps_its_value():
    """Triton reads a bf16 literal to six decimals. The second constant is a factor in the K loop."""

    def fn(x, w):
        y = (x * 2**-16) @ w
        return torch.where(y > 0, y, 1e-8)

    check(fn, whole(6, 16, dtype=torch.bfloat16), whole(16, 8, dtype=torch.bfloat16), target=NVIDIA, exact=True)
