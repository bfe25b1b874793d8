"""Which schedule serves each range of sizes in this process."""

import warnings
from dataclasses import dataclass, replace

from ..planning.plan import Variant
from ..strategies.schedule import Schedule
from .spec import Spec

Failures = tuple[tuple[Schedule, str], ...]  # schedules that don't compile, each with the cause


@dataclass(frozen=True)
class Choice:
    """`notes` say how it came to be chosen, if it is not simply the planned one."""

    schedule: Schedule
    notes: tuple[str, ...] = ()
    failures: Failures = ()
    by_reference: bool = False  # nothing compiles, not even the epilogue of the vendor's path
    checked: bool = False  # it has passed the numeric check on this GPU

    def noting(self, note: str) -> "Choice":
        return replace(self, notes=(*self.notes, note))


choices: dict[tuple[Spec, Variant], Choice] = {}
warned: set[str] = set()  # the targets for which a failed compile has been reported


def warn_of_failure(spec: Spec, cause: str, consequence: str) -> None:
    """Warn once for each target, since what stops one kernel, such as a full disk, often stops all."""
    if spec.chip.name not in warned:
        warned.add(spec.chip.name)
        warnings.warn(
            f"An mma kernel could not be compiled, so {consequence}. {cause.rstrip('.')}. "
            "mma.what_ran() lists any others.",
            stacklevel=2,
        )
