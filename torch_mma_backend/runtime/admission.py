"""Settles what serves a range: the fastest candidate whose machine code is sound and whose numbers have passed."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from ..errors import CompileError
from ..planning.plan import Variant
from ..strategies.schedule import Schedule
from ..strategies.vendor import VENDOR
from . import autotune
from .check import Choice, Failures, compile_and_check
from .clocks import Clock
from .full_cache import Checks
from .kernels import Rejected
from .module import build
from .numeric_check import CannotJudge
from .spec import Spec

Errors = dict[Schedule, CompileError]  # the candidates that are ruled out


def settle(
    spec: Spec,
    variant: Variant,
    args: Sequence[Any],
    clock: Clock | None,
    errors: Errors,
    *,
    is_captured: bool = False,
    is_made_up: bool = False,
) -> Choice:
    """Chooses what serves a range, and adds the candidates that fail to `errors`. With no clock, nothing launches."""
    checks = Checks(spec, variant, args) if clock else None
    admitted = partial(_admitted, spec, variant, args, clock, errors, checks)
    choice = admitted(is_captured)
    if choice.captured:
        captured = admitted(True)
        choice = replace(choice, captured=captured, lacked_memory=choice.lacked_memory or captured.lacked_memory)
    # A capture may be the first to launch it, since this call is no real one or gets another candidate.
    in_graphs = choice.captured or choice
    if checks and not in_graphs.by_reference and (choice.captured or (is_made_up and choice.schedule == VENDOR)):
        checks.own.launch_here(in_graphs.schedule)
    return choice


def _admitted(
    spec: Spec,
    variant: Variant,
    args: Sequence[Any],
    clock: Clock | None,
    errors: Errors,
    checks: Checks | None,
    is_captured: bool,
) -> Choice:
    while True:
        known: Failures = tuple((schedule, str(error)) for schedule, error in errors.items())
        planned = compile_and_check(spec, variant, known)
        choice = autotune.decide(spec, variant, planned, args, clock, checks, is_captured)
        failures = tuple(pair for pair in choice.failures if not isinstance(errors.get(pair[0]), Rejected))
        choice = replace(choice, failures=failures)
        if choice.by_reference:
            return replace(choice, checked=True)
        try:
            build(spec, variant, choice.schedule)  # a tuning file's winner has not been compiled yet
            if checks is None:
                return choice
            try:
                checks.admit(choice.schedule)
            except CannotJudge as reason:
                errors |= {schedule: Rejected(fault) for schedule, fault in checks.own.faults.items()}
                if VENDOR not in errors and autotune.can_step_in(spec, variant, args):
                    choice = replace(choice, schedule=VENDOR, captured=None)
                    build(spec, variant, VENDOR)
                choice = replace(choice, lacked_memory=reason.lacks_memory)
                return choice.noting(f"its numbers were not checked: {reason}")
        except CompileError as error:
            errors |= ruled_out(choice.schedule, error)
        else:
            return replace(choice, checked=True)


def ruled_out(schedule: Schedule, error: CompileError) -> Errors:
    """Returns an entry for `Errors` with a copy of the error, whose traceback would keep a call's tensors alive."""
    return {schedule: type(error)(str(error))}
