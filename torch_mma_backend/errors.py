"""The errors that users see."""

import difflib
from collections.abc import Iterable


class MmaError(RuntimeError):
    """The base of every error that this package raises on purpose."""


class OptionError(MmaError, ValueError):
    """An option, target or argument that we don't know or can't honour."""


class CompileError(MmaError):
    """Triton failed on a kernel, or made code that the chip can't load. Another candidate then steps in."""


def unknown(kind: str, given: object, valid: Iterable[str], *, listed: bool = True) -> OptionError:
    """An error that names the valid choice nearest to `given`, and lists the others."""
    choices = list(valid)
    (nearest,) = difflib.get_close_matches(str(given).lower(), choices, n=1, cutoff=0)
    others = f" Valid: {', '.join(choices)}." if listed else ""
    return OptionError(f"Unknown {kind} {given!r}. Did you mean {nearest!r}?{others}")
