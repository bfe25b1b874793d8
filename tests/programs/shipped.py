"""The regions of every program that ships, in the benchmark and in gpu-check, and the kernels that a GPU might time."""

from dataclasses import replace
from functools import partial

import torch

from tests.programs.scaled import fp8_of
from tests.support import findings
from torch_mma_backend.runtime.autotune import candidates
from torch_mma_backend.runtime.module import module_for
from torch_mma_backend.targets import lookup
from torch_mma_backend.tools.bench.problems import SUITES, select
from torch_mma_backend.tools.gpu_check.cases import CASES
from torch_mma_backend.tools.gpu_check.judge import torch_settings
from torch_mma_backend.tools.workloads.decoders import _PER_LAYER

_TWO_LAYERS = 4 + 2 * _PER_LAYER  # of a decoder's tensors; further layers only repeat the second one's kernels


def specs_of_problem(problem, target):
    program = problem.program("meta")
    tensors = [x.to(fp8_of(target)) if x.dtype == torch.float8_e4m3fn else x for x in program.tensors]
    if ".model." in problem.name:
        del tensors[_TWO_LAYERS:]
    for tensor in tensors:
        tensor.requires_grad_(program.backward and tensor.is_floating_point())
    with torch.set_grad_enabled(program.backward):
        return _specs(program.function, tensors, target, dynamic=False)


def specs_of_case(case, target):
    """Raises NotOnTarget for a case that the target can't run."""
    call = case.programs(lookup(target), "meta")[0]
    tensors = [tensor.requires_grad_(case.backward and tensor.is_floating_point()) for tensor in call.tensors]
    if len({case.sizes[0], *case.more_rows}) > 1:
        torch._dynamo.mark_dynamic(tensors[0], 0)
    with torch_settings(case):
        return _specs(call.function, tensors, target, inductor=dict(case.options))


def _specs(fn, tensors, target, **options):
    with torch._functorch.config.patch(force_non_lazy_backward_lowering=True):
        found = findings(fn, *tensors, target=target, kinds=("matmul", "attention"), **options)
    return list(dict.fromkeys(finding.spec for finding in found if finding.spec))


PROGRAMS = {
    **{f"gpu-check:{case.name}": partial(specs_of_case, case) for case in CASES},
    **{f"bench:{problem.name}": partial(specs_of_problem, problem) for problem in select(SUITES, ["*"])},
}


def timed_candidates(spec):
    """Yields each range of sizes with each schedule that max-autotune times there, and that schedule's file."""
    timing = replace(spec, max_autotune=True, autotune_vendor=True)
    for variant in spec.plan.variants:
        for schedule in candidates(timing, variant, variant.schedule):
            yield variant, schedule, module_for(spec, variant, schedule)
