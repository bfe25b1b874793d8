"""`runtime/reference.py`, the last resort where nothing compiles, against eager and float64."""

from unittest import mock

import pytest
import torch

from tests.integration.hard_cases.cases import CASES as HARD_CASES
from tests.integration.hard_cases.compare import assert_agrees, observe
from tests.support import AMD, GPU, NVIDIA, assert_same, compiled, forget_kernels, launches, rand
from torch_mma_backend.compat import compiler
from torch_mma_backend.errors import Cause, CompileError, Refusal
from torch_mma_backend.runtime import loader
from torch_mma_backend.runtime.spec import Spec
from torch_mma_backend.targets import lookup
from torch_mma_backend.tools.gpu_check.cases import CASES
from torch_mma_backend.tools.gpu_check.judge import judge

pytestmark = pytest.mark.filterwarnings("ignore:An mma kernel could not be compiled")
QUICK = {"int4-weights.decode", "fp8.block-scales", "mxfp4", "experts.gathered-and-gated", "packed.full", "int8"}
HARD_IN_CI = list(HARD_CASES)[::8]


@pytest.fixture(autouse=True)
def reference():
    """No kernel compiles, and the vendor can't stand in."""
    forget_kernels()
    with (
        mock.patch.object(compiler, "compile_kernel", side_effect=CompileError("no compiler")),
        mock.patch.object(Spec, "vendor_refusal", property(lambda spec: Refusal(Cause.TARGET, "no vendor"))),
        mock.patch.object(loader, "run_reference", wraps=loader.run_reference) as spy,
        launches() as kernels,
    ):
        yield spy
    forget_kernels()
    assert not kernels


@pytest.mark.skipif(bool(GPU), reason="the reduced sizes are the CPU's")
@pytest.mark.parametrize(
    "case", [pytest.param(case, id=case.name, marks=[] if case.name in QUICK else pytest.mark.full) for case in CASES]
)
def test_every_format(case, reference):
    assert judge(case, "auto", lookup(NVIDIA), on_gpu=False).error <= 1
    assert reference.called


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=pytest.mark.slow if name in HARD_IN_CI else pytest.mark.full)
        for name, case in HARD_CASES.items()
        if case.kernel
    ],
)
@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
def test_hard_cases(name, reference):
    case = HARD_CASES[name]
    assert_agrees(case, observe(case, lambda fn: compiled(fn, AMD, case.dynamic)))
    assert reference.called


@pytest.mark.slow
@pytest.mark.parametrize("dim", [-1, -2])
def test_a_top_k_runs_through_many_blocks(dim, reference):
    def best(x, w):
        return (x @ w.mT).topk(4, dim)

    args = rand(2, 150, 16), rand(2, 300, 16)
    with mock.patch("torch_mma_backend.runtime.reference._SIDE", 32):
        assert_same(compiled(best, NVIDIA)(*args), best(*args))
    assert reference.call_args.args[0].carried
