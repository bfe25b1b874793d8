"""What a compiled graph carries for each region. It is complete: on a cache hit no pass runs."""

from dataclasses import dataclass, fields, replace
from functools import cached_property, lru_cache

from ..analysis.problem import Problem
from ..analysis.ranges import Limits, sizes_near
from ..errors import Refusal
from ..ir import DType, Region, guesses
from ..planning.plan import Plan, Variant
from ..planning.search import plan_region, plan_vendor
from ..strategies.vendor import Vendor
from ..targets import Target, lookup


@dataclass(frozen=True)
class Chip:
    """A target's name, and the figures that its device reported."""

    name: str
    chip: str
    units: int
    xcds: int
    l2_bytes: int
    bandwidth: float
    megahertz: float
    unit_rates: tuple[tuple[DType, float], ...]
    unit_vector_rate: float

    @staticmethod
    def of(target: Target) -> "Chip":
        return Chip(*(getattr(target, field.name) for field in fields(Chip)))


@dataclass(frozen=True)
class Forms:
    """The two forms of a region that shares a norm with another. See `passes/fuse/norm_rivals.py`."""

    shared: Region
    as_written: Region


@dataclass(frozen=True)
class Spec:
    region: Region
    chip: Chip
    interpreted: bool = False
    batch_invariant: bool = False
    tuned: bool = False  # timings may decide, which makes the order of summation depend on the machine
    autotune_vendor: bool = False  # on a GPU, time our best three against the vendor's GEMM too
    max_autotune: bool = False  # time our best five, and what the cost model can't judge
    cuda_graphs: bool = False  # Inductor captures the graph, so the host's time for a launch doesn't count
    candidate: str | int = "auto"  # the option `mma.candidate`
    asked: tuple[bool, str | int] | None = None  # `autotune_vendor` and `candidate`, if a switch bars the vendor
    norm_group: tuple[Forms, ...] = ()  # the regions that share norms with this one, and this one, in the graph's order
    place_in_group: int = 0
    vendor_only: bool = False  # it is such a region as written, for which no kernel of ours is planned

    @property
    def members(self) -> list["Spec"]:
        """The spec of each region in its `norm_group`."""
        return [replace(self, region=forms.shared, place_in_group=i) for i, forms in enumerate(self.norm_group)]

    @property
    def rival(self) -> "Spec":
        """The spec whose vendor's path is the program as written. That is this one, unless it shares a norm."""
        if not self.norm_group:
            return self
        region = self.norm_group[self.place_in_group].as_written
        return Spec(region, self.chip, self.interpreted, candidate="vendor", vendor_only=True)

    @cached_property
    def target(self) -> Target:
        return replace(lookup(self.chip.name), **vars(self.chip))

    @property
    def plan(self) -> Plan:
        if self.vendor_only:
            return plan_vendor(self.region)
        return plan_region(self.region, self.target, self.batch_invariant)

    def variant_covering(self, limits: Limits) -> Variant:
        return next(variant for variant in self.plan.variants if variant.covers(limits))

    def problem(self, variant: Variant) -> Problem:
        return _problem(self.region, self.target, variant.sizes, variant.limits)

    @cached_property
    def vendor_refusal(self) -> Refusal | None:
        """Why the vendor's GEMM can't stand in. That is the same for every range of sizes."""
        return Vendor.refusal(Problem(self.region, self.target, sizes_near(self.region, guesses.LARGE)))


_problem = lru_cache(maxsize=256)(Problem)
