"""Times a range's schedules against each other on the user's own GPU, and against the vendor's GEMM."""

import logging
import threading
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from rich.console import Console
from rich.progress import Progress
from triton import TritonError
from triton.testing import do_bench

from ..errors import MmaError
from ..ir.plan import VENDOR, Kind, Schedule, Variant
from ..planning.candidates import refinements
from ..planning.dispatch import every_candidate
from ..planning.vendor import vendor_path, waits_for_host
from . import tuning
from .check import compilers
from .choice import Choice
from .module import Run, module_for
from .scratch import Scratch
from .spec import Spec
from .tuning import Times

log = logging.getLogger(__name__)

Clock = Callable[[Callable[[], object]], float]  # the microseconds that a call takes on the device

_CANDIDATES = 5
_THREAD = "mma-timing"
_FAILURES = (RuntimeError, TritonError)


def device_clock(call: Callable[[], object]) -> float:
    """With a cold L2, as a model's weights meet it. Clearing it also hides the host's share of a launch."""
    return 1000 * do_bench(call, warmup=2, rep=10, return_mode="median")


def decide(spec: Spec, variant: Variant, planned: Choice, args: Sequence[Any], clock: Clock | None) -> Choice:
    """The fastest schedule, by the tuning file or else by timing at the sizes of `args`, if there is a clock."""
    if not spec.tuned or planned.schedule == VENDOR:
        return planned
    key, failed = tuning.key_of(spec, variant), dict(planned.failures)
    schedules = [schedule for schedule in candidates(spec, variant, planned.schedule) if schedule not in failed]
    times = {s: time for s, time in _usable(tuning.store().get(key), spec, variant).items() if s not in failed}
    if clock and len(schedules) > 1 and any(schedule not in times for schedule in schedules):
        try:
            times = time_candidates(spec, variant, list(dict.fromkeys([*schedules, *times])), args, clock)
        except torch.OutOfMemoryError:
            return replace(planned, notes=(*planned.notes, "there was too little free memory for a race"))
        tuning.store().put(key, times)
    timed = sorted(((time, schedule) for schedule, time in times.items() if time is not None), key=lambda t: t[0])
    if not timed:
        return planned
    results = "; ".join(f"{schedule} took {time:.1f} us" for time, schedule in timed)
    log.info("%s: %s", key.problem, results)
    return replace(planned, schedule=timed[0][1], notes=(*planned.notes, f"raced: {results}"))


def candidates(spec: Spec, variant: Variant, planned: Schedule) -> list[Schedule]:
    """The first is the one whose numbers the others must match."""
    schedules = [VENDOR, planned] if _may_use_vendor(spec) else [planned]
    if spec.autotune_vendor or spec.max_autotune:
        schedules += (each for each in variant.alternatives if each.kind is Kind.UNCHAINED)
    if spec.max_autotune:
        schedules += [*variant.alternatives[: _CANDIDATES - 1], *refinements(planned, spec.target)]
    return list(dict.fromkeys(schedules))


def _may_use_vendor(spec: Spec) -> bool:
    region, target = spec.region, spec.target
    return (
        spec.autotune_vendor and not isinstance(vendor_path(region, target), str) and not waits_for_host(region, target)
    )


def _usable(stored: Times, spec: Spec, variant: Variant) -> Times:
    """A file can rank the schedules that are valid for this region, and can't bring in others."""
    if not stored:
        return {}
    ranked = [each.schedule for each in every_candidate(spec.region, variant.sizes, spec.target)]
    if variant.unaligned is None:
        ranked = [each for each in ranked if not each.needs_alignment]
    valid = {*ranked, *(other for each in ranked for other in refinements(each, spec.target))}
    if _may_use_vendor(spec):
        valid.add(VENDOR)
    return {schedule: time for schedule, time in stored.items() if schedule in valid}


def time_candidates(
    spec: Spec, variant: Variant, schedules: list[Schedule], args: Sequence[Any], clock: Clock
) -> Times:
    """Check each schedule against the first that runs, then time it, all on scratch tensors.

    It runs on a thread of its own. Inductor sends what the calling thread allocates to a CUDA graph's private pool,
    which would keep the scratch tensors for good.
    """
    out = args[len(spec.region.inputs)]
    stream = torch.cuda.current_stream(out.device) if out.device.type == "cuda" else None

    def on_the_same_stream() -> Times:
        with torch.no_grad(), torch.cuda.stream(stream) if stream else nullcontext():
            return _time_candidates(spec, variant, schedules, args, clock)

    with ThreadPoolExecutor(1, _THREAD) as pool:
        return pool.submit(on_the_same_stream).result()


def is_autotuning() -> bool:
    """Whether this thread's launches are autotuning's, and so no part of the model's work."""
    return threading.current_thread().name.startswith(_THREAD)


def _time_candidates(
    spec: Spec, variant: Variant, schedules: list[Schedule], args: Sequence[Any], clock: Clock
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
            except _FAILURES as error:
                warnings.warn(f"{name}: dropped {schedule} from autotuning: {error}", stacklevel=2)
            else:
                if not launches:
                    scratch.keep_as_expected()
                launches[schedule] = builds[schedule].result()
    scratch.fill(exact=False)
    timed = {schedule: clock(partial(launch, *scratch.args)) for schedule, launch in launches.items()}
    return {schedule: timed.get(schedule) for schedule in schedules}


def _build(spec: Spec, variant: Variant, schedule: Schedule) -> Run:
    program = module_for(spec, variant, schedule)
    program.machine_code(schedule)
    return program.launch(schedule)
