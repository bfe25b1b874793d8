"""No candidate that a GPU might time, for the benchmark or for gpu-check, has a known hazard.

At run time another would step in for one that has, and nothing but a note would tell. CI takes a sample.
"""

from contextlib import suppress
from dataclasses import replace
from functools import partial

import pytest
import torch

from tests.emulators.cases import IN_CI
from tests.quantised.formats import fp8_of
from tests.support import findings
from torch_mma_backend.runtime.autotune import candidates
from torch_mma_backend.runtime.kernels import TooLarge
from torch_mma_backend.runtime.module import module_for
from torch_mma_backend.targets import lookup
from torch_mma_backend.tools.bench.suite import select
from torch_mma_backend.tools.gpu_check.case import NotOnTarget
from torch_mma_backend.tools.gpu_check.cases import CASES
from torch_mma_backend.tools.gpu_check.judge import torch_settings

SAMPLE = {("sm_90", "gpu-check:int8-weights.prefill"), ("gfx942", "gpu-check:tma.ragged")}


def specs_of_problem(problem, target):
    tensors = [
        tensor.to(fp8_of(target)) if tensor.dtype == torch.float8_e4m3fn else tensor
        for tensor in problem.tensors("meta")
    ]
    for tensor in tensors[: problem.trained]:
        tensor.requires_grad_()
    with torch.set_grad_enabled(problem.trained > 0):
        return _specs(problem.function, tensors, target, dynamic=False)


def specs_of_case(case, target):
    call = case.calls(lookup(target), "meta")[0]
    tensors = [tensor.requires_grad_(case.backward and tensor.is_floating_point()) for tensor in call.tensors]
    if len({case.sizes[0], *case.more_rows}) > 1:
        torch._dynamo.mark_dynamic(tensors[0], 0)
    with torch_settings(case):
        return _specs(call.function, tensors, target, inductor=dict(case.options))


def _specs(fn, tensors, target, **options):
    with torch._functorch.config.patch(force_non_lazy_backward_lowering=True):
        return list(
            dict.fromkeys(found.spec for found in findings(fn, *tensors, target=target, **options) if found.spec)
        )


PROGRAMS = {
    **{f"gpu-check:{case.name}": partial(specs_of_case, case) for case in CASES},
    **{
        f"bench:{problem.name}": partial(specs_of_problem, problem)
        for problem in select(["matmuls", "small", "quantised"], ["*"])
    },
}


def timed_kernels(spec):
    """The kernels of every candidate, the vendor's path too, for each range of sizes."""
    timing = replace(spec, max_autotune=True, autotune_vendor=True)
    for variant in spec.plan.variants:
        for schedule in candidates(timing, variant, variant.schedule):
            yield from module_for(spec, variant, schedule).kernels(schedule)


@pytest.mark.parametrize(
    ("target", "name"),
    [
        pytest.param(target, name, marks=[IN_CI] if (target, name) in SAMPLE else [pytest.mark.slow, pytest.mark.full])
        for target in ("sm_90", "gfx942")
        for name in PROGRAMS
    ],
)
def test_no_candidate_has_a_hazard(target, name):
    try:
        kernels = [kernel for spec in PROGRAMS[name](target) for kernel in timed_kernels(spec)]
    except NotOnTarget as reason:
        pytest.skip(str(reason))
    assert kernels
    for kernel in kernels:
        with suppress(TooLarge):
            kernel.compile()
