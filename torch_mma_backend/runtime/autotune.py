"""Times a range's schedules against each other on the user's own GPU, and against the vendor's GEMM."""

import logging
import math
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import torch
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from ..analysis.ranges import Sizes, sizes_at
from ..analysis.work import only_reduces, summarise
from ..errors import CompileError
from ..ir.sizes import evaluate
from ..planning.launches import name_of
from ..planning.plan import Variant
from ..planning.search import valid_among
from ..strategies.schedule import Schedule
from ..strategies.vendor import VENDOR, waits_for_host
from . import tuning, worker
from .check import Choice, compilers, warn_of_failure
from .clocks import Calls, CaptureError, Clock, Method, Timed, alone, device_clock, host_clock, in_graph
from .examples import Example
from .full_cache import Checks
from .kernels import Rejected
from .module import Run, build
from .numeric_check import CannotJudge, NumericCheck
from .scratch import can_repeat
from .spec import Spec
from .tuning import Times
from .vendor_memory import why_it_does_not_fit

__all__ = ["build_soon", "can_step_in", "candidates", "clock_for", "decide", "device_clock", "time_candidates"]

log = logging.getLogger(__name__)

Item = TypeVar("Item")
Timer = Callable[[Calls], Mapping[Schedule, float]]  # the microseconds that one of each candidate's calls takes

_CANDIDATES = 3
_MAX_AUTOTUNE_CANDIDATES = 5
_SHORT = 50e-6  # seconds at the roofline; beside a longer kernel, the microseconds around a launch hardly count
_MARGIN = 0.02  # a gain on the vendor that is smaller than this is a tie
_HOST_MARGIN = 0.1  # the host's times vary more, so within this the device's decide

interpreter_clock: Clock | None = None  # the interpreter's times mean nothing, so only `testing.autotuning` sets one


class _Record(NamedTuple):
    """Times that may be compared, as they were taken in one way."""

    method: Method
    times: Times
    host: Times | None = None  # what each launch costs the host, where that was timed too


def clock_for(spec: Spec) -> Clock | None:
    """Returns the clock that times a region's kernels, or None where they are neither checked nor timed."""
    return interpreter_clock if spec.interpreted else device_clock


def decide(
    spec: Spec,
    variant: Variant,
    planned: Choice,
    args: Sequence[Any],
    clock: Clock | None,
    checks: Checks | None = None,
    is_captured: bool = False,
) -> Choice:
    """Chooses the fastest schedule, by the tuning file or else, if there is a clock, by timing at the sizes of `args`.

    A caller that checks the winner itself passes its `checks`, so that the reference is computed once. The host's time
    counts unless the launch `is_captured` in a CUDA graph.
    """
    if not spec.tuned or planned.schedule == VENDOR:
        return planned
    key = tuning.key_of(spec, variant)
    failed = dict(planned.failures)
    if _may_use_vendor(spec) and (reason := why_it_does_not_fit(spec, variant, args)):
        failed[VENDOR] = reason
        planned = planned.noting(reason)
    schedules = [schedule for schedule in candidates(spec, variant, planned.schedule) if schedule not in failed]

    def best_record() -> _Record:
        stored = _stored(spec, variant, failed)
        return max(stored, key=lambda record: (_is_conclusive(record, spec, schedules), len(record.times)))

    def is_settled() -> bool:
        return _is_conclusive(best_record(), spec, schedules)

    if clock and len(schedules) > 1 and can_repeat(spec.region) and not is_settled():
        earlier = (schedule for record in _stored(spec, variant, failed) for schedule in record.times)
        everything = list(dict.fromkeys([*schedules, *earlier]))
        try:
            measured = _measure_fullest(everything, checks or Checks(spec, variant, args), clock)
        except torch.OutOfMemoryError:
            planned = planned.noting("nothing was timed: there was too little free memory")
        except CannotJudge:
            planned = planned.noting("nothing was timed, as nothing could be checked")
        else:
            # Ranks time side by side. The first to finish decides for all, so that their last bits agree.
            if measured.host:
                tuning.store().put(replace(key, method=Method.HOST), measured.host, unless=is_settled)
            tuning.store().put(replace(key, method=measured.method), measured.times, unless=is_settled)
    record = best_record()
    if not (timed := tuning.fastest_first(record.times)):
        return planned
    results = "; ".join(f"{schedule} took {time:.1f} us" for schedule, time in timed)
    if record.method is Method.IN_GRAPH:
        results += " (each chained in a graph)"
    log.info("%s: %s", key.problem, results)
    on_device = replace(planned, schedule=timed[0][0]).noting(f"autotuned: {results}")
    if is_captured or spec.cuda_graphs:
        return on_device
    return _counting_the_host(on_device, dict(timed), record.host or {})


def can_step_in(spec: Spec, variant: Variant, args: Sequence[Any]) -> bool:
    """Returns whether the vendor may serve where nothing can be checked. It never does where results must repeat."""
    return spec.tuned and _may_use_vendor(spec) and not why_it_does_not_fit(spec, variant, args)


def _measure_fullest(schedules: list[Schedule], checks: Checks, clock: Clock) -> _Record:
    """Times a decode step on a full cache, if one fits and can be judged, and all else at the call's own sizes."""
    spec, variant = checks.own.spec, checks.own.variant
    if checks.full:
        with suppress(torch.OutOfMemoryError, CannotJudge):
            return _measure(spec, variant, schedules, checks.full, clock)
        checks.give_up_full()
    return _measure(spec, variant, schedules, checks.own, clock)


def _counting_the_host(on_device: Choice, device: dict[Schedule, float], stored: Times) -> Choice:
    """Chooses for launches that no CUDA graph replays. `device` has the candidates in order, the fastest first.

    The host issues one launch while the device runs the last, so each takes the longer of the two times. Two kernels
    of 5 us in all, which take 14 us to issue, lose to one of 8 us that takes 7.
    """
    host = {schedule: time for schedule, time in stored.items() if time is not None}
    if not host.keys() >= device.keys():
        return on_device
    paces = {schedule: max(time, host[schedule]) for schedule, time in device.items()}
    winner = next(schedule for schedule, pace in paces.items() if pace <= min(paces.values()) * (1 + _HOST_MARGIN))
    if winner == on_device.schedule:
        return on_device
    return replace(on_device, schedule=winner, captured=on_device).noting(
        f"outside a CUDA graph {winner} serves, which the host issues in {host[winner]:.1f} us, where "
        f"{on_device.schedule} takes it {host[on_device.schedule]:.1f} us"
    )


def candidates(spec: Spec, variant: Variant, planned: Schedule) -> list[Schedule]:
    """Returns the schedules that a GPU times. Of those that take equally long, the first wins."""
    ours = list(dict.fromkeys([planned, *variant.alternatives]))
    if spec.max_autotune:
        ours = [*ours[:_MAX_AUTOTUNE_CANDIDATES], *planned.refinements(spec.target)]
    else:
        # The last of three gives way where there are two refinements. AMD's aim for occupancy gains too little.
        refined = [schedule for schedule in planned.refinements(spec.target) if not schedule.config.waves_per_eu]
        ours = [*ours[: min(_CANDIDATES, _CANDIDATES + 1 - len(refined))], *refined]
    ours += [schedule for schedule in variant.alternatives if schedule.is_rival and schedule not in ours]
    # Formats 1 and 2 come from releases that had no rival for some searches, and their winners need no new timing.
    is_settled_without = only_reduces(spec.region) and tuning.is_from_earlier_format(spec, variant, lacking=VENDOR)
    return [VENDOR, *ours] if _may_use_vendor(spec) and not is_settled_without else ours


def build_soon(spec: Spec, variant: Variant) -> list[Future[Run]]:
    """Starts compiling what will be timed beside the planned kernel, unless the tuning file spares the timing."""
    schedules = candidates(spec, variant, variant.schedule) if spec.tuned and clock_for(spec) else []
    if not schedules or any(_is_conclusive(record, spec, schedules) for record in _stored(spec, variant, ())):
        return []
    return [compilers().submit(build, spec, variant, other) for other in schedules if other != variant.schedule]


def time_rival(spec: Spec, variant: Variant, rival: Spec, args: Sequence[Any], clock: Clock) -> None:
    """Checks and times a region that shares a norm as the program wrote it, by the method of its own candidates."""
    (whole,) = rival.plan.variants
    if can_repeat(rival.region) and not why_it_does_not_fit(rival, whole, args):
        measured = _measure(spec, variant, [VENDOR], NumericCheck(rival, whole, args), clock)
        key = _rival_key(spec, variant, measured.method)

        def is_settled() -> bool:
            return bool(tuning.store().get(key))

        if measured.host:
            tuning.store().put(replace(key, method=Method.HOST), measured.host, unless=is_settled)
        tuning.store().put(key, measured.times, unless=is_settled)


def times_against_rival(spec: Spec, variant: Variant, is_captured: bool) -> tuple[float, float] | None:
    """Returns the tuning file's best time for a region that shares a norm, and its time as the program wrote it.

    Outside a CUDA graph, a launch takes at least as long as the host does to issue it.
    """

    def best(device: Times, host: Times | None) -> float:
        issuing = {} if is_captured or spec.cuda_graphs else host or {}
        paces = (max(time, issuing.get(schedule) or 0) for schedule, time in tuning.fastest_first(device))
        return min(paces, default=math.inf)

    for record in _stored(spec, variant, ()):
        device, host = (tuning.store().get(_rival_key(spec, variant, way)) for way in (record.method, Method.HOST))
        if tuning.fastest_first(record.times) and VENDOR in device:
            return best(record.times, record.host), best(device, host)
    return None


def is_clearly_faster(ours: float, vendor: float) -> bool:
    return ours < vendor * (1 - _MARGIN)


def _rival_key(spec: Spec, variant: Variant, method: Method) -> tuning.Key:
    key = tuning.key_of(spec, variant)
    return replace(key, problem=f"{key.problem} as written", method=method)


def _may_use_vendor(spec: Spec) -> bool:
    return spec.autotune_vendor and not spec.vendor_refusal and not waits_for_host(spec.region, spec.target)


def _is_conclusive(record: _Record, spec: Spec, schedules: list[Schedule]) -> bool:
    """Returns whether a record makes it needless to time `schedules`.

    It must have enough of our kernels, and the vendor if that is a candidate. The kernels need not be the same ones,
    since an earlier release may have chosen them. One in which all of ours were dropped settles nothing: each
    process finds that out, and warns of it, for itself.
    """
    wanted = min(len(set(schedules) - {VENDOR}), _MAX_AUTOTUNE_CANDIDATES) if spec.max_autotune else 1
    ours = [time for schedule, time in record.times.items() if schedule != VENDOR]
    has_enough = len(ours) >= wanted and any(time is not None for time in ours)
    return has_enough and (VENDOR in record.times or VENDOR not in schedules)


def _stored(spec: Spec, variant: Variant, failed: Container[Schedule]) -> list[_Record]:
    """Returns the tuning file's record for each method, with only the schedules that are valid for the region."""
    host = tuning.store().get(replace(tuning.key_of(spec, variant), method=Method.HOST))
    records = []
    for method in Method.IN_GRAPH, Method.ALONE:
        times = tuning.times_for(spec, variant, method)
        valid = valid_among([schedule for schedule in times if schedule != VENDOR], spec.problem(variant), variant)
        if VENDOR in times and _may_use_vendor(spec):
            valid.append(VENDOR)
        records.append(_Record(method, {s: time for s, time in times.items() if s in valid and s not in failed}, host))
    return records


def _measure(spec: Spec, variant: Variant, schedules: list[Schedule], check: NumericCheck, clock: Clock) -> _Record:
    """Times all schedules by one method. Alone, a kernel of a few microseconds would be lost in its events' time.

    Only a short kernel can end before the host has issued the next, so only then is the host timed too.
    """
    is_short = check.output.is_cuda and _is_short(spec, check.args)
    method = Method.IN_GRAPH if is_short else Method.ALONE
    host: Times = {}

    def timer(calls: Calls) -> Mapping[Schedule, float]:
        nonlocal method
        if is_short:
            host.update(alone(host_clock, calls))
        if method is Method.IN_GRAPH:
            try:
                return in_graph(clock, calls)
            except CaptureError as error:
                log.info("timing each launch alone, since one can't be captured: %s", error)
                method = Method.ALONE
        return alone(clock, calls)

    times = time_candidates(check, schedules, timer, layers=method is Method.IN_GRAPH)
    return _Record(method, _with_ties(times), host)


def _with_ties(times: Times) -> Times:
    """Gives the vendor's time to each kernel of ours that is not clearly faster, so that the vendor wins."""
    if (vendor := times.get(VENDOR)) is None:
        return times
    ties = [schedule for schedule, time in times.items() if time is not None and 0 < vendor - time <= _MARGIN * vendor]
    return times | dict.fromkeys(ties, vendor)


def _is_short(spec: Spec, args: Sequence[Any]) -> bool:
    region = spec.region
    values = Example.of(region, args).values
    sizes = replace(Sizes(**sizes_at(region, values)), n=evaluate(region.sections[0].n, values))
    work = summarise(region, sizes)
    return max(work.bytes / spec.target.bandwidth, work.flops / spec.target.peak(region.types.lhs)) < _SHORT


def time_candidates(check: NumericCheck, schedules: list[Schedule], timer: Timer, layers: bool = False) -> Times:
    """Checks each schedule against the reference, then times those that pass, all on scratch tensors.

    With `layers`, the timer gets many calls of each, whose weights are more than L2 holds. Raises CannotJudge.
    """
    spec = check.spec
    builds = {schedule: compilers().submit(build, spec, check.variant, schedule) for schedule in schedules}
    launches: dict[Schedule, Run] = {}
    for schedule in with_progress(schedules, f"Tuning {name_of(spec.region, spec.plan)}", spec.max_autotune):
        try:
            launch = builds[schedule].result()
            if not check.fault(schedule):
                launches[schedule] = launch
        except Rejected as error:
            log.info("dropped %s from autotuning: %s", schedule, error)
        except CompileError as error:
            warn_of_failure(spec, str(error), f"autotuning dropped {schedule}")

    def time() -> Mapping[Schedule, float]:
        scratch = check.scratch_for_timing()
        arguments = scratch.layers(spec.target.l2_bytes) if layers else [scratch.args]
        return timer({s: [Timed.of(s, launch, *args) for args in arguments] for s, launch in launches.items()})

    timed = worker.beside(check.output, time) if launches else {}
    return {schedule: timed.get(schedule) for schedule in schedules}


def with_progress(items: Sequence[Item], description: str, is_wanted: bool) -> Iterator[Item]:
    """Yields the items, and shows a progress bar meanwhile if one is wanted and stderr is a terminal."""
    console = Console(stderr=True)
    with Progress(
        *Progress.get_default_columns(), MofNCompleteColumn(), console=console, transient=True,
        disable=not (is_wanted and console.is_terminal), redirect_stdout=False, redirect_stderr=False,
    ) as bar:  # fmt: skip
        yield from bar.track(items, description=description)
