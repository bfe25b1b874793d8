"""The errors that users see, and the refusals that a report shows."""

import difflib
from collections.abc import Iterable
from enum import StrEnum


class MmaError(RuntimeError):
    """The base of every error that this package raises on purpose."""


class OptionError(MmaError, ValueError):
    """An option, target or argument that we don't know or can't honour."""


class CompileError(MmaError):
    """Triton failed on a kernel, or made code that the chip can't load. Another candidate then steps in."""


class Cause(StrEnum):
    """Why something is refused. Code tests this, and never the words of the reason."""

    STRUCTURE = "structure"  # what the program computes
    TYPES = "types"
    SIZES = "sizes"
    LAYOUT = "layout"  # strides and alignment
    TARGET = "target"  # the chip, Triton or the vendor's library lacks something
    COST = "cost"  # it could be done, and would not pay
    JOINS_LOOPS = "joins loops"  # Inductor does it inside a kernel that runs anyway


class Refusal(Exception):
    """Says why a matmul, a fusion, a strategy or a kernel family is not taken. That is no error.

    A function that only judges returns one, or None. One that gives up halfway through its work raises it.
    """

    def __init__(self, cause: Cause, reason: str) -> None:
        super().__init__(cause, reason)
        self.cause = cause
        self.reason = reason

    def __str__(self) -> str:
        return self.reason


def unknown(kind: str, given: object, valid: Iterable[str], *, listed: bool = True) -> OptionError:
    """An error that names the valid choice nearest to `given`, and lists the others."""
    choices = list(valid)
    (nearest,) = difflib.get_close_matches(str(given).lower(), choices, n=1, cutoff=0)
    others = f" Valid: {', '.join(choices)}." if listed else ""
    return OptionError(f"Unknown {kind} {given!r}. Did you mean {nearest!r}?{others}")
