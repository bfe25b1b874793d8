"""Lets a range's slot hear that the call which it is serving is about to get machine code that is new."""

import threading
from collections.abc import Callable, Sequence
from typing import Any


class _Call(threading.local):
    """`pending` is a function that raises if the code must not run, and the call's arguments."""

    pending: tuple[Callable[[Sequence[Any]], None], Sequence[Any]] | None = None


call = _Call()


def announce_new_code() -> None:
    """A slot hears once for each call, since it checks all of the launch's kernels."""
    pending, call.pending = call.pending, None
    if pending:
        admit, args = pending
        admit(args)
