"""The search: every strategy's candidates for each range of sizes, filtered, and ranked by the sum of their steps."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache, lru_cache

from ..analysis.accumulator import accumulator_cast
from ..analysis.narrow_dimension import narrow_dimension
from ..analysis.problem import Problem
from ..analysis.ranges import size_ranges, sizes_near
from ..codegen.config import Loads
from ..codegen.steps import KernelStep
from ..families import families_for
from ..ir import Region, guesses
from ..ir.sizes import typical
from ..strategies import STRATEGIES
from ..strategies.schedule import Candidate, Schedule, Search
from ..strategies.vendor import VENDOR
from ..targets import Target
from .filters import apply_filters
from .plan import Plan, Removal, Variant

_ALTERNATIVES = 5
_FEWEST_ALTERNATIVES = 2  # so that something can step in, even where the filters leave one candidate
LEAST_GAIN = 1.02  # less is within the model's noise


@lru_cache(maxsize=1024)
def plan_region(region: Region, target: Target, batch_invariant: bool = False) -> Plan:
    *problems, last = (Problem(region, target, sizes, limits) for limits, sizes in size_ranges(region))
    family = families_for(last)[0]
    experts = region.groups.count if region.groups and region.groups.axis == "m" else 0
    if (rows := typical(region.m, max(family.many_rows, experts * guesses.EXPERT_ROWS))) != last.sizes.m:
        last = replace(last, sizes=replace(last.sizes, m=rows))
    variants = [_invariant(region, target)] if batch_invariant else _sharing([*map(_variant, [*problems, last])])
    narrow = narrow_dimension(region.m, region.n)
    accumulator = variants[-1].schedule.config.accumulator
    result = region.types.result
    is_narrowed = accumulator_cast(accumulator, result) == "upcast"
    cast = f"narrowed to {result} once, after the loop" if is_narrowed else "the type of the result"
    reasons = {
        "narrow dimension": narrow.reason,
        "intrinsic": last.selection.reason,
        "accumulator": f"{accumulator}, {cast}",
    }
    return Plan(narrow.axis, accumulator, tuple(variants), tuple((reasons | family.decisions(last)).items()))


@lru_cache(maxsize=256)
def plan_vendor(region: Region) -> Plan:
    """The plan of a region that exists only as a rival."""
    reason = "the norm that two of our kernels would share runs as the program wrote it"
    variant = Variant((), sizes_near(region, guesses.LARGE), VENDOR, reason=reason)
    return Plan(narrow_dimension(region.m, region.n).axis, region.types.accumulator, (variant,), ())


def schedules(problem: Problem) -> Iterator[Schedule]:
    """All that the strategies offer."""
    for strategy in STRATEGIES:
        if not strategy.refusal(problem):
            yield from strategy.offers(problem, Search(schedules, planned))


def planned(problem: Problem) -> Schedule:
    """What the region's own plan runs at the problem's sizes."""
    variant = plan_region(problem.region, problem.target, problem.batch_invariant).variant_at(vars(problem.sizes))
    return variant.schedule if problem.aligned else variant.unaligned or variant.schedule


def rank(problem: Problem, *, filtered: bool = True) -> tuple[list[Candidate], list[Removal]]:
    """The candidates, the best first, and what the filters removed.

    Where a strategy leaves another region to multiply, as a separate norm does, the best for each such region come
    first, so that autotuning and a spill reach them all. A rival then stands before all that don't clearly beat it.
    """
    groups: dict[int, list[Candidate]] = {}
    rivals: list[Candidate] = []
    for schedule in schedules(problem):
        candidate = schedule.candidate(problem)
        (rivals if schedule.is_rival else groups.setdefault(id(candidate.estimate.work), [])).append(candidate)
    heads: list[Candidate] = []
    others: list[Candidate] = []
    removals: list[Removal] = []
    for group in groups.values():
        left, preferred, removed = apply_filters(group) if filtered else (group, group, [])
        heads.append(min(preferred, key=_order))
        others += [candidate for candidate in left if candidate is not heads[-1]]
        removals += removed
    best: dict[Problem, Candidate] = {}
    for head in sorted(heads, key=_order):
        if best.setdefault(head.estimate.problem, head) is not head:
            others.append(head)
    ranked = [*sorted(best.values(), key=_fewest_launches_first), *sorted(others, key=_order)]
    for rival in rivals:
        ranked.insert(sum(candidate.seconds * LEAST_GAIN < rival.seconds for candidate in ranked), rival)
    return ranked, removals


def valid_among(stored: Iterable[Schedule], problem: Problem, variant: Variant) -> list[Schedule]:
    """The schedules from a tuning file that are right for a range. An earlier release may have chosen them."""

    @cache
    def offered() -> set[Schedule]:
        found = {variant.schedule, *variant.alternatives, *schedules(problem)}
        return found | {refined for schedule in found for refined in schedule.refinements(problem.target)}

    launchable = (schedule for schedule in stored if variant.unaligned or not schedule.needs_alignment)
    return [schedule for schedule in launchable if schedule.is_valid(problem) or schedule in offered()]


def _order(candidate: Candidate) -> tuple[float, ...]:
    """What fits comes first, by its time. Of what doesn't fit by estimate, the smallest is the likeliest to."""
    resources = candidate.estimate.resources
    if resources.resident:
        return 0, candidate.seconds, candidate.schedule.config.swap, resources.shared_bytes
    return 1, resources.shared_bytes, resources.registers


def _fewest_launches_first(candidate: Candidate) -> tuple[float, ...]:
    """Another launch must gain more than the model's noise. It also costs the host, which the model leaves out."""
    unfit, seconds, *rest = _order(candidate)
    launches = sum(isinstance(step, KernelStep) for step in candidate.steps)
    return unfit, seconds if unfit else seconds * LEAST_GAIN**launches, *rest


def _variant(problem: Problem) -> Variant:
    ranked, removals = rank(problem)
    best = ranked[0].schedule
    alternatives = _alternatives(ranked)
    if len(alternatives) < _FEWEST_ALTERNATIVES:
        fitting = (candidate for candidate in rank(problem, filtered=False)[0] if candidate.estimate.resources.resident)
        every = dict.fromkeys([best, *alternatives, *(candidate.schedule for candidate in (*ranked, *fitting))])
        alternatives = tuple(every)[1 : 1 + _FEWEST_ALTERNATIVES]
    removed = (schedule for removal in removals for schedule in removal.schedules)
    unaligned = None
    if any(schedule.needs_alignment for schedule in (*(candidate.schedule for candidate in ranked), *removed)):
        # A call that those can't take is misaligned, so its loads are narrow and each needs a register.
        unaligned = rank(replace(problem, aligned=False))[0][0].schedule
    reason = best.why(problem, ranked[0].estimate.cost, len(ranked))
    axis = problem.narrow.axis
    return Variant(problem.limits, problem.sizes, best, alternatives, unaligned, reason, axis, tuple(removals))


def _alternatives(ranked: list[Candidate]) -> tuple[Schedule, ...]:
    """The next best with other tiles, any rival, and then ever smaller tiles, so that one of them is sure to fit."""
    distinct: dict[object, Candidate] = {}
    for candidate in ranked:
        distinct.setdefault((candidate.schedule.config.shape, candidate.estimate.problem), candidate)
    chosen = list(distinct.values())[:_ALTERNATIVES]
    # The model is least sure of what a split of K costs, and of TMA beside pointers. One of the first three is without.
    for is_doubtful in _splits_k, _has_tma_in_part:
        plain = next((candidate for candidate in ranked if not is_doubtful(candidate)), None)
        if plain and all(map(is_doubtful, chosen[:3])):
            others = [other for other in chosen[2:] if other.schedule.config.tile != plain.schedule.config.tile]
            chosen = [*chosen[:2], plain, *others][:_ALTERNATIVES]
    chosen += (candidate for candidate in ranked if candidate.schedule.is_rival and candidate not in chosen)
    least = min(candidate.estimate.resources.registers for candidate in chosen)
    for candidate in ranked:
        if candidate.estimate.resources.registers < 0.75 * least:
            chosen.append(candidate)
            least = candidate.estimate.resources.registers
    return tuple(candidate.schedule for candidate in chosen[1:])


def _splits_k(candidate: Candidate) -> bool:
    return candidate.schedule.config.split_k > 1


def _has_tma_in_part(candidate: Candidate) -> bool:
    return candidate.schedule.config.loads is Loads.MIXED


def _invariant(region: Region, target: Target) -> Variant:
    """One schedule for every row count, whether that is dynamic or each count has a graph of its own."""
    sizes = replace(sizes_near(region, guesses.LARGE), batch=1, m=guesses.INVARIANT_ROWS)
    if region.softmax:  # a batch's longest sequence sets its length, which must not change the tile
        sizes = replace(sizes, keys=guesses.LARGE)
    schedule = next(schedules(Problem(region, target, sizes, batch_invariant=True)))
    return Variant((), sizes, schedule, reason="mma.batch_invariant asks for one order of summation at every row count")


def _sharing(variants: list[Variant]) -> list[Variant]:
    """Gives a range that shares the next one's launch that one's fallback too. Each is still timed for itself."""
    found: list[Variant] = []
    for variant in reversed(variants):
        is_shared = bool(found) and variant.shares_launch_with(found[-1])
        found.append(replace(variant, unaligned=found[-1].unaligned or variant.unaligned) if is_shared else variant)
    return found[::-1]
