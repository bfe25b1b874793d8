"""No candidate that a GPU might time, for the benchmark or for gpu-check, has a known hazard.

At run time another would step in for one that has, and nothing but a note would tell. CI takes a sample.
"""

import re
from contextlib import suppress

import pytest
from triton.backends.amd.compiler import HIPBackend
from triton.backends.nvidia.compiler import CUDABackend

from tests.emulators.cases import IN_CI
from tests.programs.shipped import PROGRAMS, timed_candidates
from torch_mma_backend.runtime.hazards import is_at_risk
from torch_mma_backend.runtime.kernels import TooLarge
from torch_mma_backend.tools.workloads.program import NotOnTarget

SAMPLE = {("sm_90", "gpu-check:int8-weights.prefill"), ("gfx942", "gpu-check:tma.ragged")}


class OutOfDanger(Exception):
    """The kernel has none of the instructions that a hazard takes, so the rest of its compilation is left out."""


# What a stage's output must hold for a hazard to be possible. LLVM and ptxas, which come later, take most of the time.
_NARROW_INTEGERS = r"xi(8|16)\b|arith\.(div|rem)[su]i .*tensor<"  # LLVM narrows a division, then adds in pairs
AT_RISK = {
    CUDABackend: {"ttgir": re.compile(f"warp_group_dot|{_NARROW_INTEGERS}").search, "ptx": is_at_risk},
    HIPBackend: {"ttgir": re.compile("setprio").search},
}


@pytest.fixture
def only_while_at_risk(monkeypatch):
    def watched(stage, is_possible):
        def run(*args):
            output = stage(*args)
            if not is_possible(str(output)):
                raise OutOfDanger
            return output

        return run

    for backend, checks in AT_RISK.items():

        def add_stages(self, stages, *args, original=backend.add_stages, checks=checks):
            original(self, stages, *args)
            stages.update({name: watched(stages[name], is_possible) for name, is_possible in checks.items()})

        monkeypatch.setattr(backend, "add_stages", add_stages)


@pytest.mark.parametrize(
    ("target", "name"),
    [
        pytest.param(target, name, marks=[IN_CI] if (target, name) in SAMPLE else [pytest.mark.slow, pytest.mark.full])
        for target in ("sm_90", "gfx942")
        for name in PROGRAMS
    ],
)
def test_no_candidate_has_a_hazard(target, name, only_while_at_risk):
    try:
        specs = PROGRAMS[name](target)
    except NotOnTarget as reason:
        pytest.skip(str(reason))
    timed = [module.kernels(schedule) for spec in specs for _, schedule, module in timed_candidates(spec)]
    kernels = [kernel for launch in timed for kernel in launch]
    assert kernels
    for kernel in kernels:
        with suppress(TooLarge, OutOfDanger):
            kernel.compile()
