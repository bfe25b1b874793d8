"""A region's kernel, compiled for a target and read."""

from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from tests.harness.stand_in import stand_in_driver
from tests.support import findings, forget_kernels
from torch_mma_backend.ir import codec
from torch_mma_backend.runtime import loader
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
        assert self.assembly.intrinsic(self.target) == self.schedule.config.intrinsic, self.schedule
        assert self.code.spills == 0, self.schedule
        assert not self.code.serialises_wgmma, self.schedule
        assert self.code.shared_bytes <= self.target.arch.shared_bytes, self.schedule
        return self


def spec_for(region, target, **flags):
    return Spec(region, Chip.of(lookup(target)), **flags)


@contextmanager
def loaded_spec(spec):
    """Yields the function that a graph calls for the region, and the stand-in driver that gets its launches."""
    forget_kernels()
    with stand_in_driver(spec.chip.name, lookup(spec.chip.name).arch.shared_bytes) as driver:
        yield loader.load(codec.dumps(spec)), driver


def loaded(region, target, **flags):
    return loaded_spec(spec_for(region, target, **flags))


def traced(fn, *args, target="sm_90", dynamic=False):
    """The one region of a program."""
    with torch.no_grad():
        (found,) = findings(fn, *args, target=target, dynamic=dynamic)
    assert found.claimed, found.reason
    return found.spec.region


def build(region, target, schedule=None, size_range=0):
    """What a GPU would launch for one of the region's ranges of sizes."""
    spec = spec_for(region, target)
    variant = spec.plan.variants[size_range]
    schedule = schedule or compile_and_check(spec, variant).schedule
    code = module_for(spec, variant, schedule).product(schedule).machine_code()
    return Built(schedule, code, Assembly(code.assembly), spec.target)
