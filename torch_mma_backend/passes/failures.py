"""A fault in our own passes, planning or code generation must not stop a model. Inductor compiles that work instead."""

import logging
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

log = logging.getLogger(__name__)
Result = TypeVar("Result")


@dataclass(frozen=True)
class Failure:
    reason: str  # for the report


def attempt(doing: str, work: Callable[[], Result]) -> Result | Failure:
    """The result of `work`. If that raises, the user is warned, and the caller takes back whatever it had changed."""
    try:
        return work()
    except Exception as error:
        log.debug("The failure while %s:", doing, exc_info=True)
        cause = str(error).strip().partition("\n")[0]
        reason = f"we failed while {doing}, with {type(error).__name__}{f': {cause}' if cause else ''}"
        warnings.warn(
            f"The mma backend leaves some work to Inductor, because {reason}. This is a fault of ours, so please "
            "report it, with the traceback that TORCH_LOGS=+torch_mma_backend prints.",
            stacklevel=2,
        )
        return Failure(reason)
