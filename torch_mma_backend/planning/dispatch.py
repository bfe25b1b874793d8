"""Planning for any region. A chain has a planner of its own, which calls the ordinary one for its parts."""

from ..ir.plan import Plan, Schedule, Sizes
from ..ir.region import Region
from ..targets import Target
from . import planner
from .chains.planner import plan_chain, predicted_chain, rank_chain
from .planner import Ranked
from .resources import Resources


def plan(region: Region, target: Target, batch_invariant: bool) -> Plan:
    return plan_chain(region, target) if region.is_chain else planner.plan_region(region, target, batch_invariant)


def every_candidate(region: Region, sizes: Sizes, target: Target) -> list[Ranked]:
    """The best first, with those that the filters remove."""
    return rank_chain(region, sizes, target) if region.is_chain else planner.rank(region, sizes, target, filtered=False)


def predicted(
    region: Region, sizes: Sizes, target: Target, schedule: Schedule, resources: Resources | None = None
) -> Ranked:
    return (predicted_chain if region.is_chain else planner.predicted)(region, sizes, target, schedule, resources)
