"""What planning is asked, and the form of the cost model's answers."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from ..ir import Region
from ..targets import Target
from .intrinsic import Selection, select
from .narrow_dimension import Narrow, narrow_in_range
from .ranges import Limits, Sizes
from .work import Work, summarise

LAUNCH = 2e-6  # seconds between two dependent kernels


@dataclass(frozen=True, eq=False)
class Problem:
    """A region on a target, for one range of its sizes. It is equal only to itself, so caches look it up at once."""

    region: Region
    target: Target
    sizes: Sizes
    limits: Limits = ()
    aligned: bool = True  # otherwise it stands for the calls whose pointers or strides allow no wide loads
    batch_invariant: bool = False

    def on(self, region: Region) -> "Problem":
        """Returns the problem of the same calls, for a part of the region."""
        return replace(self, region=region)

    @cached_property
    def narrow(self) -> Narrow:
        return narrow_in_range(self.region, self.limits)

    @cached_property
    def selection(self) -> Selection:
        return select(self.region.types, self.target)

    @cached_property
    def work(self) -> Work:
        work = summarise(self.region, self.sizes, self.narrow)
        return work if self.aligned else work.misaligned()


class Resources(NamedTuple):
    shared_bytes: int
    registers: int  # of each lane
    resident: int  # programs on one SM or CU; 0 if the kernel does not fit

    @staticmethod
    def of(target: Target, warps: int, shared_bytes: int, registers: int) -> "Resources":
        """Works out the occupancy that these allow."""
        arch = target.arch
        resident = min(
            arch.registers_per_unit // (max(registers, 1) * warps * arch.warp_size),
            arch.max_warps_per_unit // warps,
            arch.shared_per_unit // max(shared_bytes + arch.platform.reserved_shared_bytes, 1) or 1,
        )
        fits = shared_bytes <= arch.shared_bytes and registers <= arch.registers_per_lane
        return Resources(shared_bytes, registers, resident if fits else 0)


class Cost(NamedTuple):
    seconds: float
    programs: int = 0
    waves: float = 0
    padding: float = 0  # the share of multiplications that are on masked lanes
    bound: str = "memory"


class Estimate:
    """What a family expects of one of its kernels. Its times only rank, and are not measurements."""

    problem: Problem
    work: Work  # candidates whose kernels share this object go through the filters together

    @cached_property
    def resources(self) -> Resources:
        """An estimate keeps the search away from what won't fit. The machine code has the last word."""
        raise NotImplementedError

    def predict(self, resources: Resources) -> Cost:
        """The cost with these resources, which may be the machine code's real ones."""
        raise NotImplementedError

    @cached_property
    def cost(self) -> Cost:
        return self.predict(self.resources)
