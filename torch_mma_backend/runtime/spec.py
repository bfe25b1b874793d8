"""What a compiled graph carries for each region. It is complete: on a cache hit no pass runs."""

from dataclasses import dataclass, fields, replace
from functools import cached_property, lru_cache

from ..analysis.problem import Problem
from ..analysis.ranges import Limits, sizes_near
from ..errors import Refusal
from ..ir import DType, Region, guesses
from ..planning.plan import Plan, Variant
from ..planning.search import plan_region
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

    @cached_property
    def target(self) -> Target:
        return replace(lookup(self.chip.name), **vars(self.chip))

    @property
    def plan(self) -> Plan:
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
