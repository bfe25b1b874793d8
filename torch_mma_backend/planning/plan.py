"""What planning decides for a region."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from ..analysis.ranges import Limits, Sizes, condition
from ..ir import DType
from ..strategies.schedule import Schedule


@dataclass(frozen=True)
class Removal:
    """The candidates that one of the search's filters removed."""

    name: str
    reason: str
    schedules: tuple[Schedule, ...]
    final: bool  # otherwise they only can't be the plan, and autotuning may still try them


@dataclass(frozen=True)
class Variant:
    """The schedule for calls whose sizes are within `limits`. A launch takes the first that fits."""

    limits: Limits  # such as (("m", 16),) for m <= 16
    sizes: Sizes
    schedule: Schedule
    # Next best, in order. They step in if the machine code spills, and autotuning times the first few.
    alternatives: tuple[Schedule, ...] = ()
    # What runs when a call's pointers or strides are unfit for TMA or for word loads.
    unaligned: Schedule | None = None
    reason: str = ""
    narrow_dim: str | None = None  # within these limits, where it may differ from the whole region's
    removals: tuple[Removal, ...] = field(default=(), compare=False, repr=False)

    def covers(self, limits: Limits) -> bool:
        """Whether every call within `limits` is within this variant's too."""
        return all(axis in dict(limits) and dict(limits)[axis] <= limit for axis, limit in self.limits)

    def shares_launch_with(self, later: "Variant") -> bool:
        """Whether a later variant would take this one's calls, and give them the same schedule."""
        return later.schedule == self.schedule and later.covers(self.limits)

    @property
    def condition(self) -> str:
        return condition(self.limits)


@dataclass(frozen=True)
class Plan:
    narrow_dim: str | None
    accumulator: DType
    variants: tuple[Variant, ...]
    reasons: tuple[tuple[str, str], ...]  # (decision, why)

    def variant_at(self, sizes: Mapping[str, int]) -> Variant:
        """The variant that serves a call with these sizes, as `ranges.sizes_at` gives them."""
        return next(variant for variant in self.variants if all(sizes[axis] <= most for axis, most in variant.limits))
