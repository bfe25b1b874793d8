"""Which schedule serves each range of sizes in this process."""

from dataclasses import dataclass

from ..ir.plan import Schedule, Variant
from .spec import Spec

Failures = tuple[tuple[Schedule, str], ...]  # schedules that don't compile, each with the cause


@dataclass(frozen=True)
class Choice:
    """`notes` say how it came to be chosen, if it is not simply the planned one."""

    schedule: Schedule
    notes: tuple[str, ...] = ()
    failures: Failures = ()
    by_reference: bool = False  # nothing compiles, not even the epilogue of the vendor's path


choices: dict[tuple[Spec, Variant], Choice] = {}
