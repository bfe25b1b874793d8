"""Chooses what serves a range: compiles its candidates in order, and stops at the first with sound machine code."""

import logging
import os
import warnings
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from typing import NamedTuple

from ..analysis.problem import Resources
from ..compat.compiler import MachineCode
from ..errors import CompileError
from ..planning.plan import Variant
from ..planning.search import LEAST_GAIN
from ..strategies.schedule import Schedule
from ..strategies.vendor import VENDOR
from .kernels import Rejected
from .module import module_for
from .spec import Spec

Failures = tuple[tuple[Schedule, str], ...]  # schedules that don't compile, each with the cause
log = logging.getLogger(__name__)

_MAX_THREADS = 16


@dataclass(frozen=True)
class Choice:
    """The schedule that serves a range. `notes` say how it was chosen, if it is not simply the planned one."""

    schedule: Schedule
    notes: tuple[str, ...] = ()
    failures: Failures = ()
    by_reference: bool = False  # nothing compiles, not even the epilogue of the vendor's path
    checked: bool = False  # it has passed the numeric check on this GPU
    lacked_memory: bool = False  # for that check
    captured: "Choice | None" = None  # what a CUDA graph captures instead, if this one is only faster for the host

    def noting(self, note: str) -> "Choice":
        return replace(self, notes=(*self.notes, note))


choices: dict[tuple[Spec, Variant], Choice] = {}
warned: set[str] = set()  # the targets for which a failed compile has been reported


def warn_of_failure(spec: Spec, cause: str, consequence: str) -> None:
    """Warns once for each target, since what stops one kernel, such as a full disk, often stops all."""
    if spec.chip.name not in warned:
        warned.add(spec.chip.name)
        warnings.warn(
            f"An mma kernel could not be compiled, so {consequence}. {cause.rstrip('.')}. "
            "mma.what_ran() lists any others.",
            stacklevel=2,
        )


@cache
def compilers() -> ThreadPoolExecutor:
    """Returns the pool that compiles kernels. Threads will do, since Triton and ptxas work outside the GIL."""
    return ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS), "mma-compile")


@lru_cache(maxsize=4096)
def compile_soon(spec: Spec, variant: Variant) -> Future[Choice]:
    """Starts compiling a range's candidates, beside whatever else is being compiled."""
    return compilers().submit(_compile_and_check, spec, variant, ())


def compile_and_check(spec: Spec, variant: Variant, failures: Failures = ()) -> Choice:
    """Chooses the schedule that serves a range unless a timing overrules it. `failures` are known not to compile."""
    if failures:
        return _compile_and_check(spec, variant, failures)
    choice = compile_soon(spec, variant).result()
    if choice.failures:
        compile_soon.cache_clear()  # the cause, such as a full disk, may be gone next time
    return choice


os.register_at_fork(after_in_child=compilers.cache_clear)
os.register_at_fork(after_in_child=compile_soon.cache_clear)


def ranked_schedules(spec: Spec, variant: Variant) -> list[Schedule]:
    """Returns all schedules that a GPU might choose, the best first. `mma.candidate` counts through these."""
    return [variant.schedule, *variant.alternatives, *variant.schedule.refinements(spec.target)]


class _Score(NamedTuple):
    """What the machine code says of a candidate. Less is better, and the first figure counts most."""

    spills: int
    serialised: bool
    seconds: float  # predicted again, with the occupancy that it really has


def _compile_and_check(spec: Spec, variant: Variant, failures: Failures) -> Choice:
    failed = dict(failures)
    notes = []
    scores: dict[Schedule, _Score] = {}
    flaws: dict[Schedule, str] = {}
    if spec.candidate == "vendor" and spec.vendor_refusal:
        notes.append(f"the vendor can't stand in: {spec.vendor_refusal}")
    for schedule in _in_order(spec, variant):
        if scores and (schedule == VENDOR or _is_good_enough(spec, variant, scores, schedule)):
            break
        if schedule in failed:
            continue
        try:
            codes = module_for(spec, variant, schedule).machine_code(schedule)
        except Rejected as error:
            flaws[schedule] = str(error)
            continue
        except CompileError as error:
            failed[schedule] = str(error)
            continue
        if spec.candidate != "auto" or schedule == VENDOR:
            scores = {schedule: _Score(0, False, 0)}
            break
        scores[schedule], flaws[schedule] = _score(spec, variant, schedule, codes)
    best = min(scores, key=scores.__getitem__, default=None)
    notes += [f"passed over {other}: {why}" for other, why in (failed | flaws).items() if why and other != best]
    if best is None:
        notes.append("no kernel could be built, so torch's own operators run this region one at a time")
    elif flaws.get(best):
        notes.append(f"{flaws[best]}, and no other candidate does better")
    for note in notes:
        log.info("%s: %s", spec.target.name, note)
    return Choice(best or VENDOR, tuple(notes), tuple(failed.items()), by_reference=best is None)


def _in_order(spec: Spec, variant: Variant) -> list[Schedule]:
    """Lists the candidate that was asked for, then those that step in for it, then the vendor."""
    schedules = [variant.schedule, *variant.alternatives]
    if isinstance(spec.candidate, int):
        ranked = ranked_schedules(spec, variant)
        first = min(spec.candidate, len(ranked) - 1)
        schedules = [ranked[first], *schedules[first + 1 :], *schedules[:first]]
    else:  # with no timing to speak for it, what a filter removed comes last
        removed = {schedule for removal in variant.removals for schedule in removal.schedules}
        schedules[1:] = sorted(schedules[1:], key=removed.__contains__)
        if variant.unaligned and variant.unaligned not in schedules:
            schedules.append(variant.unaligned)  # ptxas serialises some epilogues in every persistent kernel
    if not spec.vendor_refusal:
        schedules.insert(0 if spec.candidate == "vendor" else len(schedules), VENDOR)
    return schedules


def _score(spec: Spec, variant: Variant, schedule: Schedule, codes: list[MachineCode]) -> tuple[_Score, str]:
    """Scores a candidate's machine code, and says what is wrong with it, if anything is."""
    candidate = schedule.candidate(spec.problem(variant))
    code = module_for(spec, variant, schedule).product(schedule).machine_code()
    spills = sum(built.spills for built in codes)
    serialised = next((built for built in codes if built.serialises_wgmma), None)
    planned = candidate.estimate
    resident = Resources.of(spec.target, schedule.config.warps, code.shared_bytes, code.registers).resident
    real = planned.predict(planned.resources._replace(resident=min(resident, planned.resources.resident)))
    seconds = candidate.seconds + max(real.seconds - planned.cost.seconds, 0)
    flaw = ""
    if spills:
        flaw = f"it spills {spills} registers"
    elif serialised:
        flaw = f"ptxas serialises its wgmma {serialised.assembler_notes[0].split()[0]}"
    elif seconds > candidate.seconds * LEAST_GAIN:
        flaw = f"its occupancy is {resident}, where {planned.resources.resident} was planned"
    return _Score(spills, serialised is not None, seconds), flaw


def _is_good_enough(spec: Spec, variant: Variant, scores: dict[Schedule, _Score], upcoming: Schedule) -> bool:
    """Returns whether the best so far is sound, and at least as fast as the next candidate is planned to be."""
    schedule = min(scores, key=scores.__getitem__)
    best = scores[schedule]
    if best.spills:
        # NVIDIA's trigonometry keeps a table on the stack, which no other tile would be rid of.
        repeats = sum(score.spills == best.spills for score in scores.values()) > 1
        return repeats and any(op.kind in ("sin", "cos", "tan") for op in spec.region.ops())
    planned = max(other.candidate(spec.problem(variant)).seconds for other in (schedule, upcoming))
    return not best.serialised and best.seconds <= planned * LEAST_GAIN
