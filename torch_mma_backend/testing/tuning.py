"""Autotuning without a GPU, so that a test runs what a GPU's first call runs."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from unittest import mock

from ..compat.interpreter.launch import shuffled_programs
from ..errors import OptionError
from ..runtime import autotune, loader, tuning
from ..runtime.clocks import Timed
from ..strategies.vendor import VENDOR


@contextmanager
def autotuning(clock: Callable[[str], float] | None = None) -> Iterator[None]:
    """Checks and autotunes kernels on CPU tensors as on a GPU's, in the interpreter, with programs in a shuffled order.

    `clock(kind)` gives a candidate's microseconds, where `kind` is "vendor", "tiled", "persistent", "vector",
    "chained", "unchained" or "attention". By default our planned kernel wins. On a GPU, it stands in for the device's
    clock too.

    The block has a tuning file of its own. Every region chooses afresh inside it, and again after it.
    """
    if clock is not None and not callable(clock):
        raise OptionError(f"clock must be a function from a candidate's kind to its microseconds, not {clock!r}.")

    def made_up(call: Timed) -> float:
        kind = call.schedule.kind
        microseconds = clock(kind) if clock else 2.0 if kind == VENDOR.kind else 1.0
        if not tuning.is_measurement(microseconds):
            raise OptionError(f"clock({kind!r}) must be a number of microseconds, not {microseconds!r}.")
        return microseconds

    with (
        tempfile.TemporaryDirectory() as folder,
        _tuning_file(os.path.join(folder, "tuning.json")),
        # No kernel counts as short, since the clock gives the time of one launch, and not of a graph of many.
        mock.patch.multiple(autotune, device_clock=made_up, interpreter_clock=made_up, _SHORT=0),
        shuffled_programs(),
    ):
        loader.reopen()
        try:
            yield
        finally:
            loader.reopen()


@contextmanager
def _tuning_file(path: str) -> Iterator[None]:
    """Names another tuning file for a block. Only that variable is put back, since the block may set others."""
    before = os.environ.get(tuning.VARIABLE)
    os.environ[tuning.VARIABLE] = path
    try:
        yield
    finally:
        os.environ.pop(tuning.VARIABLE, None)
        if before is not None:
            os.environ[tuning.VARIABLE] = before
