"""The call on which a decode step's candidates are checked and timed.

A cache enters each range at its shortest and its emptiest, where a kernel with too few splits might win, and
where its loop over the keys hardly runs.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from ..analysis.ranges import FEW_QUERIES
from ..families.attention.masks import mask_of
from ..ir import Region, Size
from ..ir.sizes import evaluate
from ..planning.plan import Variant
from ..strategies.schedule import Schedule
from . import passed, worker
from .examples import Example
from .numeric_check import FAILURES, CannotJudge, NumericCheck
from .spec import Spec


class Checks:
    """What admits a candidate for a call: a check at its own sizes, and for a decode step one with a full cache."""

    def __init__(self, spec: Spec, variant: Variant, args: Sequence[Any]) -> None:
        self.own = NumericCheck(spec, variant, args)

    @cached_property
    def full(self) -> NumericCheck | None:
        """None if the call's own cache will do, or if a full one can't be made."""
        if _is_decode_step(self.own.spec.region, self.own.variant):
            with suppress(*FAILURES):
                return worker.beside(self.own.output, partial(_with_a_full_cache, self.own))
        return None

    def give_up_full(self) -> None:
        """Frees the full cache. The faults that it has shown stand."""
        self.full = None

    def admit(self, schedule: Schedule) -> None:
        """Raises Rejected unless the candidate has passed both, or does now. Raises CannotJudge."""
        if not passed.has(_full_mark(self.own, schedule)) and self.full:
            try:
                self.full.admit(schedule)
            except CannotJudge:
                self.give_up_full()
        self.own.admit(schedule)


class _FullCheck(NumericCheck):
    """The call's own check refuses what this one finds wrong. Neither's pass spares the other."""

    def __init__(self, own: NumericCheck, args: Sequence[Any]) -> None:
        super().__init__(own.spec, own.variant, args)
        self.faults = own.faults
        self._own = own

    def mark(self, schedule: Schedule) -> Path:
        return _full_mark(self._own, schedule)


def _full_mark(own: NumericCheck, schedule: Schedule) -> Path:
    return own.mark(schedule).with_suffix(".full")


def grown(called: Example, variant: Variant) -> Example:
    """Returns the call with as many keys as its range is planned for, if it is a decode step that has fewer."""
    if not _is_decode_step(called.region, variant):
        return called
    longer = called.with_keys(variant.sizes.keys)
    before, after = (evaluate(called.region.keys, example.values) for example in (called, longer))
    return longer if after > before and longer.is_within_its_tensors() else called


def _with_a_full_cache(own: NumericCheck) -> NumericCheck | None:
    """Returns a check with a longer or a fuller cache than the call's, or None if the call's own will do.

    Scalars on the host keep their values. A position that is a Python int moves to the last key, if more is then seen.
    """
    region = own.spec.region
    called = Example.of(region, own.args)
    longer = grown(called, own.variant)
    fuller = longer.with_positions(_sizes_that_end_the_keys(region), evaluate(region.keys, longer.values) - 1)
    if fuller == called:
        return None
    made_up = zip(region.buffers, own.args, longer.arguments(longer.device), strict=False)
    tensors = [given if buffer.on_host else zeros for buffer, given, zeros in made_up]

    def check(example: Example) -> NumericCheck:
        sizes = (example.values[symbol.name] for symbol in region.symbols)
        return _FullCheck(own, [*tensors, *sizes])

    of_longer = check(longer)
    if fuller != longer and (of_fuller := check(fuller)).visible_share() > of_longer.visible_share():
        return of_fuller
    return None if longer == called else of_longer


def _is_decode_step(region: Region, variant: Variant) -> bool:
    return region.softmax is not None and variant.sizes.m <= FEW_QUERIES


def _sizes_that_end_the_keys(region: Region) -> list[Size]:
    """Returns the sizes from which a row's last key follows, such as `n` under the mask `arange(keys) <= n`."""
    end = mask_of(region).seen.end or ()
    offsets = [op.memory.access.offset for op in end if op.kind == "position" and op.memory]
    return [*offsets, *(op.size for op in end if op.kind == "size")]
