"""Settles what serves a range: the fastest candidate whose machine code is sound and whose numbers have passed."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from ..errors import CompileError
from ..planning.plan import Variant
from ..strategies.schedule import Schedule
from . import autotune
from .check import Choice, Failures, compile_and_check
from .clocks import Clock
from .kernels import Rejected
from .module import build
from .numeric_check import CannotJudge, NumericCheck
from .spec import Spec

Errors = dict[Schedule, CompileError]  # the candidates that are ruled out


def settle(
    spec: Spec, variant: Variant, args: Sequence[Any], clock: Clock | None, errors: Errors, is_captured: bool = False
) -> Choice:
    """Chooses what serves a range, and adds the candidates that fail to `errors`. With no clock, nothing launches."""
    check = NumericCheck(spec, variant, args) if clock else None
    admitted = partial(_admitted, spec, variant, args, clock, errors, check)
    choice = admitted(is_captured)
    return replace(choice, captured=admitted(True)) if choice.captured else choice


def _admitted(
    spec: Spec,
    variant: Variant,
    args: Sequence[Any],
    clock: Clock | None,
    errors: Errors,
    check: NumericCheck | None,
    is_captured: bool,
) -> Choice:
    while True:
        known: Failures = tuple((schedule, str(error)) for schedule, error in errors.items())
        planned = compile_and_check(spec, variant, known)
        choice = autotune.decide(spec, variant, planned, args, clock, check, is_captured)
        failures = tuple(pair for pair in choice.failures if not isinstance(errors.get(pair[0]), Rejected))
        choice = replace(choice, failures=failures)
        if choice.by_reference:
            return replace(choice, checked=True)
        try:
            build(spec, variant, choice.schedule)  # a tuning file's winner has not been compiled yet
            if check:
                check.admit(choice.schedule)
        except CompileError as error:
            errors |= ruled_out(choice.schedule, error)
        except CannotJudge as reason:
            return choice.noting(f"its numbers were not checked: {reason}")
        else:
            return replace(choice, checked=check is not None)


def ruled_out(schedule: Schedule, error: CompileError) -> Errors:
    """Returns an entry for `Errors` with a copy of the error, whose traceback would keep a call's tensors alive."""
    return {schedule: type(error)(str(error))}
