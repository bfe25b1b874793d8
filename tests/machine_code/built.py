"""A region's kernel, compiled for a target and read."""

from dataclasses import dataclass
from typing import Any

from torch_mma_backend.runtime.assembly import Assembly
from torch_mma_backend.runtime.check import compile_and_check
from torch_mma_backend.runtime.module import module_for
from torch_mma_backend.runtime.spec import Chip, Spec
from torch_mma_backend.targets import lookup


@dataclass
class Built:
    schedule: Any
    code: Any
    assembly: Assembly
    target: Any

    def assert_sound(self):
        assert self.assembly.intrinsic(self.target) == self.schedule.intrinsic, self.schedule
        assert self.code.spills == 0, self.schedule
        assert not self.code.serialises_wgmma, self.schedule
        assert self.code.shared_bytes <= self.target.arch.shared_bytes, self.schedule
        return self


def spec_for(region, target, **flags):
    return Spec(region, Chip.of(lookup(target)), **flags)


def build(region, target, schedule=None, size_range=0):
    """What a GPU would launch for one of the region's ranges of sizes."""
    spec = spec_for(region, target)
    variant = spec.plan.variants[size_range]
    schedule = schedule or compile_and_check(spec, variant).schedule
    code = module_for(spec, variant, schedule).machine_code(schedule)[0]
    return Built(schedule, code, Assembly(code.assembly), spec.target)
