"""Compiles a range's candidates in order, checks each against its machine code, and stops at the first good one."""

import logging
import os
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache, lru_cache

from ..compat.compiler import MachineCode
from ..errors import CompileError
from ..ir.plan import VENDOR, Kind, Schedule, Variant
from ..planning.candidates import refinements
from ..planning.dispatch import predicted
from ..planning.resources import resident_programs
from ..planning.vendor import vendor_path
from .choice import Choice, Failures
from .kernels import Refused, product_kernel
from .module import module_for
from .spec import Spec

log = logging.getLogger(__name__)

_MAX_THREADS = 16
_NOISE = 1.02  # a predicted gain below this is not worth another compile


@cache
def compilers() -> ThreadPoolExecutor:
    """Threads will do, since Triton and ptxas work outside the interpreter lock."""
    return ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS), "mma-compile")


@lru_cache(maxsize=4096)
def compile_soon(spec: Spec, variant: Variant) -> Future[Choice]:
    """Start compiling, beside whatever else is being compiled."""
    return compilers().submit(_compile_and_check, spec, variant, ())


def compile_and_check(spec: Spec, variant: Variant, failures: Failures = ()) -> Choice:
    """The schedule that serves the range unless a timing overrules it. `failures` are known not to compile."""
    if failures:
        return _compile_and_check(spec, variant, failures)
    choice = compile_soon(spec, variant).result()
    if choice.failures:
        compile_soon.cache_clear()  # the cause, such as a full disk, may be gone next time
    return choice


os.register_at_fork(after_in_child=compilers.cache_clear)
os.register_at_fork(after_in_child=compile_soon.cache_clear)


def ranked_schedules(spec: Spec, variant: Variant) -> list[Schedule]:
    """What `mma.candidate` counts through: all that a GPU might choose, the best first."""
    return [variant.schedule, *variant.alternatives, *refinements(variant.schedule, spec.target)]


@dataclass(frozen=True, order=True)
class _Score:
    """What the machine code says of a candidate. Less is better, and the first figure counts most."""

    spills: int
    serialised: bool
    seconds: float  # predicted again, with the occupancy that it really has


def _compile_and_check(spec: Spec, variant: Variant, failures: Failures) -> Choice:
    failed, notes = dict(failures), list[str]()
    scores: dict[Schedule, _Score] = {}
    flaws: dict[Schedule, str] = {}
    if spec.candidate == "vendor" and isinstance(path := vendor_path(spec.region, spec.target), str):
        notes.append(f"the vendor can't stand in: {path}")
    for schedule in _in_order(spec, variant):
        if scores and (schedule.kind is Kind.VENDOR or _is_good_enough(spec, variant, scores, schedule)):
            break
        if schedule in failed:
            continue
        try:
            codes = module_for(spec, variant, schedule).machine_code(schedule)
        except Refused as error:
            flaws[schedule] = str(error)
            continue
        except CompileError as error:
            failed[schedule] = str(error)
            continue
        if spec.candidate != "auto" or schedule.kind is Kind.VENDOR:
            scores = {schedule: _Score(0, False, 0)}
            break
        scores[schedule], flaws[schedule] = _score(spec, variant, schedule, codes)
    best = min(scores, key=scores.__getitem__, default=None)
    notes += [f"passed over {each}: {why}" for each, why in (failed | flaws).items() if why and each != best]
    if best is None:
        notes.append("no kernel could be built, so torch's own operators run this region one at a time")
    elif flaws.get(best):
        notes.append(f"{flaws[best]}, and no other candidate does better")
    for note in notes:
        log.info("%s: %s", spec.target.name, note)
    return Choice(best or VENDOR, tuple(notes), tuple(failed.items()), by_reference=best is None)


def _in_order(spec: Spec, variant: Variant) -> list[Schedule]:
    """The candidate that was asked for, then those that step in for it, then the vendor."""
    has_vendor = not isinstance(vendor_path(spec.region, spec.target), str)
    schedules = [variant.schedule, *variant.alternatives]
    if isinstance(spec.candidate, int):
        ranked = ranked_schedules(spec, variant)
        first = min(spec.candidate, len(ranked) - 1)
        schedules = [ranked[first], *schedules[first + 1 :], *schedules[:first]]
    else:  # with no timing to speak for it, what a filter removed comes last
        removed = {schedule for each in variant.removals for schedule in each.schedules}
        schedules[1:] = sorted(schedules[1:], key=removed.__contains__)
        if variant.unaligned and variant.unaligned not in schedules:
            schedules.append(variant.unaligned)  # ptxas serialises some epilogues in every persistent kernel
    if has_vendor:
        schedules.insert(0 if spec.candidate == "vendor" else len(schedules), VENDOR)
    return schedules


def _score(spec: Spec, variant: Variant, schedule: Schedule, codes: list[MachineCode]) -> tuple[_Score, str]:
    """Also says what is wrong with the machine code, if anything is."""
    kernels = module_for(spec, variant, schedule).kernels(schedule)
    code = product_kernel(kernels).machine_code()
    spills = sum(each.spills for each in codes)
    serialised = next((each for each in codes if each.serialises_wgmma), None)
    planned = predicted(spec.region, variant.sizes, spec.target, schedule)
    resident = resident_programs(spec.target, schedule.warps, code.shared_bytes, code.registers)
    resources = replace(planned.resources, resident=min(resident, planned.resources.resident))
    seconds = max(
        predicted(spec.region, variant.sizes, spec.target, schedule, resources).cost.seconds, planned.cost.seconds
    )
    flaw = ""
    if spills:
        flaw = f"it spills {spills} registers"
    elif serialised:
        flaw = f"ptxas serialises its wgmma {serialised.assembler_notes[0].split()[0]}"
    elif seconds > planned.cost.seconds * _NOISE:
        flaw = f"its occupancy is {resident}, where {planned.resources.resident} was planned"
    return _Score(spills, serialised is not None, seconds), flaw


def _is_good_enough(spec: Spec, variant: Variant, scores: dict[Schedule, _Score], upcoming: Schedule) -> bool:
    """Whether the best so far is sound, and at least as fast as the next candidate is planned to be."""
    schedule = min(scores, key=scores.__getitem__)
    best = scores[schedule]
    if best.spills:
        # NVIDIA's trigonometry keeps a table on the stack, which no other tile would be rid of.
        repeats = sum(score.spills == best.spills for score in scores.values()) > 1
        return repeats and any(op.kind in ("sin", "cos", "tan") for op in spec.region.ops())
    planned, rival = (predicted(spec.region, variant.sizes, spec.target, each).cost for each in (schedule, upcoming))
    return not best.serialised and best.seconds <= max(planned.seconds, rival.seconds) * _NOISE
