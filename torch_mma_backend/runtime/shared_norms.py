"""Decides whether the regions that share a norm keep doing so, or all run as the program wrote them.

What the writer stores means something else in each form, so no region may choose alone. The first call of any of them
times both forms of all, on made-up tensors for the others, and the verdict then stands for the process.
"""

import logging
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from ..errors import CompileError
from . import admission, autotune, tuning, worker
from .examples import Example
from .module import Run
from .numeric_check import CannotJudge
from .precision import Precision
from .spec import Spec

log = logging.getLogger(__name__)

choosing = threading.RLock()  # two ranges that are autotuned at once would time each other


@dataclass
class _Verdict:
    is_as_written: bool | None = None  # None until the group's first call


_verdicts: dict[Spec, _Verdict] = {}  # by the group's first member


def _verdict_of(spec: Spec) -> _Verdict:
    return _verdicts.setdefault(spec.members[0], _Verdict())


def reopen() -> None:
    """Makes every group decide again at its next call."""
    for verdict in _verdicts.values():
        verdict.is_as_written = None


def as_planned(spec: Spec) -> Spec:
    """Returns the spec that runs unless a timing says otherwise."""
    return spec.rival if spec.candidate == "vendor" else spec


def as_decided(spec: Spec) -> Spec:
    """Returns the spec that has run, or else the planned one."""
    return spec.rival if spec.norm_group and _verdict_of(spec).is_as_written else as_planned(spec)


def following_verdict(spec: Spec, load: Callable[[Spec], Run]) -> Run:
    """Returns the function that runs a region in its group's form. `load` gives that of one fixed spec."""
    if not spec.norm_group or spec.candidate == "vendor":
        return load(as_planned(spec))
    verdict = _verdict_of(spec)
    runs = {False: load(spec)}

    def run(*args: Any) -> None:
        if verdict.is_as_written is None:
            _decide(spec, args)
        if verdict.is_as_written not in runs:
            runs[True] = load(spec.rival)
        return runs[bool(verdict.is_as_written)](*args)

    return run


def _decide(spec: Spec, args: Sequence[Any]) -> None:
    """Settles the form of a region's group at its call with `args`, unless another thread has just done so."""
    with choosing:
        if (verdict := _verdict_of(spec)).is_as_written is not None:
            return
        output = args[len(spec.region.inputs)]
        times = [_times(member, output, args if member == spec else ()) for member in spec.members]
        known = [pair for pair in times if pair]
        shared = sum(pair[0] for pair in known)
        as_written = sum(pair[1] for pair in known)
        verdict.is_as_written = len(known) == len(times) and not autotune.is_clearly_faster(shared, as_written)
        if len(known) == len(times):
            log.info("regions that share a norm took %.1f us, and %.1f us as written", shared, as_written)


def _times(member: Spec, beside: torch.Tensor, args: Sequence[Any]) -> tuple[float, float] | None:
    """Returns a region's microseconds at its best and as written, from the tuning file or else by timing it.

    With no `args` it makes some up, on the device of the tensor `beside`.
    """
    spec = Precision.current().applied_to(member)
    rival = Precision.current().applied_to(member.rival)
    (variant,) = spec.plan.variants
    is_captured = beside.device.type == "cuda" and torch.cuda.is_current_stream_capturing()
    clock = None if is_captured or tuning.is_from_earlier_format(spec, variant) else autotune.clock_for(spec)
    if clock and autotune.times_against_rival(spec, variant, is_captured) is None:
        with suppress(torch.OutOfMemoryError, CannotJudge, CompileError):
            args = args or worker.beside(
                beside, lambda: Example(spec.region, beside.device, {}).arguments(beside.device)
            )
            admission.settle(spec, variant, args, clock, {})
            autotune.time_rival(spec, variant, rival, args, clock)
    return autotune.times_against_rival(spec, variant, is_captured)
