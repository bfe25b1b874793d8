"""Times a range's schedules against each other on the user's own GPU, and against the vendor's GEMM."""

import logging
import threading
import warnings
from collections.abc import Callable, Container, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from rich.console import Console
from rich.progress import Progress
from triton import TritonError

from ..errors import MmaError
from ..ir.plan import VENDOR, Kind, Schedule, Sizes, Variant
from ..ir.sizes import evaluate
from ..planning.candidates import refinements
from ..planning.ranges import size_ranges
from ..planning.validity import valid_among
from ..planning.vendor import copied_bytes, vendor_path, waits_for_host
from ..planning.work import summarise
from . import tuning
from .check import compilers
from .choice import Choice
from .clocks import CaptureError, Clock, Method, Timed, chained, device_clock
from .examples import Example
from .kernels import Refused
from .module import Run, module_for
from .scratch import Scratch
from .spec import Spec
from .tuning import Times

__all__ = ["build_soon", "candidates", "clock_for", "decide", "device_clock", "is_autotuning", "time_candidates"]

log = logging.getLogger(__name__)

Timer = Callable[[Sequence[Timed]], float]  # the microseconds that one of the calls takes

_CANDIDATES = 3
_MAX_AUTOTUNE_CANDIDATES = 5
_SHORT = 50e-6  # seconds at the roofline; beside a longer kernel, the microseconds around a launch hardly count
_THREAD = "mma-timing"
_FAILURES = (RuntimeError, TritonError)

interpreter_clock: Clock | None = None  # the interpreter's times mean nothing, so only `testing.autotuning` sets one


@dataclass(frozen=True)
class _Record:
    """Times that may be compared, as they were taken in one way."""

    method: Method
    times: Times


def clock_for(spec: Spec) -> Clock | None:
    """None where kernels are neither checked nor timed."""
    return interpreter_clock if spec.interpreted else device_clock


def decide(spec: Spec, variant: Variant, planned: Choice, args: Sequence[Any], clock: Clock | None) -> Choice:
    """The fastest schedule, by the tuning file or else by timing at the sizes of `args`, if there is a clock."""
    if not spec.tuned or planned.schedule == VENDOR:
        return planned
    key, failed = tuning.key_of(spec, variant), dict(planned.failures)
    if _may_use_vendor(spec) and (reason := _why_copies_dont_fit(spec, args)):
        failed[VENDOR], planned = reason, replace(planned, notes=(*planned.notes, reason))
    schedules = [schedule for schedule in candidates(spec, variant, planned.schedule) if schedule not in failed]
    stored = _stored(spec, variant, failed)
    record = max(stored, key=lambda each: (_is_conclusive(each, spec, schedules), len(each.times)))
    if clock and len(schedules) > 1 and not _is_conclusive(record, spec, schedules):
        everything = list(dict.fromkeys([*schedules, *(schedule for each in stored for schedule in each.times)]))
        try:
            record = _measure(spec, variant, everything, args, clock)
        except torch.OutOfMemoryError:
            return replace(planned, notes=(*planned.notes, "there was too little free memory for a race"))
        tuning.store().put(replace(key, method=record.method), record.times)
    timed = sorted(((time, each) for each, time in record.times.items() if time is not None), key=lambda t: t[0])
    if not timed:
        return planned
    results = "; ".join(f"{schedule} took {time:.1f} us" for time, schedule in timed)
    if record.method is Method.CHAINED:
        results += " (each chained in a graph)"
    log.info("%s: %s", key.problem, results)
    return replace(planned, schedule=timed[0][1], notes=(*planned.notes, f"raced: {results}"))


def candidates(spec: Spec, variant: Variant, planned: Schedule) -> list[Schedule]:
    """The first is the one whose numbers the others must match."""
    ours = list(dict.fromkeys([planned, *variant.alternatives]))
    if spec.max_autotune:
        ours = [*ours[:_MAX_AUTOTUNE_CANDIDATES], *refinements(planned, spec.target)]
    else:
        ours = ours[:_CANDIDATES]
    ours += [each for each in variant.alternatives if each.kind is Kind.UNCHAINED and each not in ours]
    return [VENDOR, *ours] if _may_use_vendor(spec) else ours


def build_soon(spec: Spec, variant: Variant) -> list[Future[Run]]:
    """Start compiling what will be timed beside the planned kernel, unless the tuning file spares the timing."""
    schedules = candidates(spec, variant, variant.schedule) if spec.tuned and clock_for(spec) else []
    if not schedules or any(_is_conclusive(each, spec, schedules) for each in _stored(spec, variant, ())):
        return []
    return [compilers().submit(_build, spec, variant, each) for each in schedules if each != variant.schedule]


def _may_use_vendor(spec: Spec) -> bool:
    region, target = spec.region, spec.target
    return (
        spec.autotune_vendor and not isinstance(vendor_path(region, target), str) and not waits_for_host(region, target)
    )


def _why_copies_dont_fit(spec: Spec, args: Sequence[Any]) -> str | None:
    """A model is quantised so that it fits. The other half of what is free stays for its activations and caches."""
    copied = copied_bytes(spec.region, spec.target)
    if copied == 0 or not args or (device := args[len(spec.region.inputs)].device).type != "cuda":
        return None
    needed = evaluate(copied, Example.of(spec.region, args).values)
    free = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    if needed <= free / 2:
        return None
    return f"the vendor's path would write {needed / 1e6:.3g} MB of operands, and {free / 1e6:.3g} MB are free"


def _is_conclusive(record: _Record, spec: Spec, schedules: list[Schedule]) -> bool:
    """Whether a record makes it needless to time `schedules`.

    It must have enough of our kernels, and the vendor if that is a candidate. The kernels need not be the same ones,
    since an earlier release may have chosen them.
    """
    wanted = min(len(set(schedules) - {VENDOR}), _MAX_AUTOTUNE_CANDIDATES) if spec.max_autotune else 1
    return len(record.times.keys() - {VENDOR}) >= wanted and (VENDOR in record.times or VENDOR not in schedules)


def _stored(spec: Spec, variant: Variant, failed: Container[Schedule]) -> list[_Record]:
    """A record for each method. A file can rank the schedules that are valid for the region, and no others."""
    # Ranges with the same plan share a variant, where the release that wrote the file may have kept them apart.
    ranges = (limits for limits, _ in reversed(size_ranges(spec.region)))
    merged = [each for each in ranges if next(v for v in spec.plan.variants if v.covers(each)) == variant]
    keys = [tuning.key_of(spec, replace(variant, limits=limits)) for limits in dict.fromkeys([variant.limits, *merged])]
    records = []
    for method in Method.CHAINED, Method.ALONE:
        times = next(filter(None, (tuning.store().get(replace(key, method=method)) for key in keys)), {})
        valid = valid_among(list(times), spec.region, variant, spec.target) if times else []
        if VENDOR in times and _may_use_vendor(spec):
            valid.append(VENDOR)
        records.append(_Record(method, {s: time for s, time in times.items() if s in valid and s not in failed}))
    return records


def _measure(spec: Spec, variant: Variant, schedules: list[Schedule], args: Sequence[Any], clock: Clock) -> _Record:
    """All in one way. Alone, a kernel of a few microseconds would be lost in the time that its events take."""
    if args[len(spec.region.inputs)].is_cuda and _is_short(spec, args):
        try:
            times = time_candidates(spec, variant, schedules, args, partial(chained, clock), layers=True)
            return _Record(Method.CHAINED, times)
        except CaptureError as error:
            log.info("timing each launch alone, since one can't be captured: %s", error)
    return _Record(Method.ALONE, time_candidates(spec, variant, schedules, args, lambda calls: clock(calls[0])))


def _is_short(spec: Spec, args: Sequence[Any]) -> bool:
    region, target, values = spec.region, spec.target, Example.of(spec.region, args).values
    sizes = Sizes(*(evaluate(each, values) for each in (region.batch, region.m, region.sections[0].n, region.k)))
    work = summarise(region, sizes)
    return max(work.bytes / target.bandwidth, work.flops / target.peak(region.types.lhs)) < _SHORT


def time_candidates(
    spec: Spec, variant: Variant, schedules: list[Schedule], args: Sequence[Any], timer: Timer, layers: bool = False
) -> Times:
    """Check each schedule against the first that runs, then time it, all on scratch tensors.

    With `layers`, the timer gets many calls, whose weights are more than L2 holds.

    It runs on a thread of its own. Inductor sends what the calling thread allocates to a CUDA graph's private pool,
    which would keep the scratch tensors for good.
    """
    out = args[len(spec.region.inputs)]
    stream = torch.cuda.current_stream(out.device) if out.is_cuda else None

    def on_the_same_stream() -> Times:
        with torch.no_grad(), torch.cuda.stream(stream) if stream else nullcontext():
            return _time_candidates(spec, variant, schedules, args, timer, layers)

    with ThreadPoolExecutor(1, _THREAD) as pool:
        return pool.submit(on_the_same_stream).result()


def is_autotuning() -> bool:
    """Whether this thread's launches are autotuning's, and so no part of the model's work."""
    return threading.current_thread().name.startswith(_THREAD)


def _time_candidates(
    spec: Spec, variant: Variant, schedules: list[Schedule], args: Sequence[Any], timer: Timer, layers: bool
) -> Times:
    name, scratch = module_for(spec).generated.name, Scratch(spec.region, args)
    builds = {schedule: compilers().submit(_build, spec, variant, schedule) for schedule in schedules}
    launches: dict[Schedule, Run] = {}
    console = Console(stderr=True)
    hidden = not (spec.max_autotune and console.is_terminal)
    with Progress(console=console, transient=True, disable=hidden, redirect_stdout=False, redirect_stderr=False) as bar:
        scratch.fill(exact=True)
        for schedule in bar.track(schedules, description=f"Tuning {name}"):
            try:
                scratch.run(builds[schedule].result())
                if launches and not scratch.agrees():
                    raise MmaError(f"its numbers differ from those of {next(iter(launches))}")
            except torch.OutOfMemoryError:
                raise
            except Refused as error:
                log.info("%s: dropped %s from autotuning: %s", name, schedule, error)
            except _FAILURES as error:
                warnings.warn(f"{name}: dropped {schedule} from autotuning: {error}", stacklevel=2)
            else:
                if not launches:
                    scratch.keep_as_expected()
                launches[schedule] = builds[schedule].result()
    scratch.fill(exact=False)
    arguments = scratch.layers(spec.target.l2_bytes) if layers else [scratch.args]
    timed = {
        schedule: timer([Timed.of(schedule, launch, *each) for each in arguments])
        for schedule, launch in launches.items()
    }
    return {schedule: timed.get(schedule) for schedule in schedules}


def _build(spec: Spec, variant: Variant, schedule: Schedule) -> Run:
    loaded = module_for(spec, variant, schedule)
    loaded.machine_code(schedule)
    return loaded.launch(schedule)
