"""The entry point of compiled graphs: `load(spec)` gives the function that their wrappers call."""

import threading
import warnings
from concurrent.futures import wait
from functools import lru_cache, partial
from typing import Any

import torch

from ..codegen.printers.launcher import print_dispatcher
from ..errors import CompileError
from ..ir import codec
from ..ir.plan import Variant
from . import autotune
from .check import compile_and_check, compile_soon
from .choice import Choice, Failures, choices
from .history import note
from .module import Run, module_for
from .reference import run_reference
from .spec import Spec

__all__ = ["load", "note"]

_choosing = threading.RLock()  # two ranges that are autotuned at once would time each other
_uncalled: dict[Spec, None] = {}
_warned: set[str] = set()  # the targets for which a failed compile has been reported
forget_warnings = _warned.clear


@lru_cache(maxsize=1024)
def load(text: str) -> Run:
    """Takes the region's inputs, its outputs, then its symbols. A range of sizes compiles when first called."""
    spec = codec.loads(Spec, text)
    slots: dict[str, Any] = {}
    for i, variant in enumerate(spec.plan.variants):
        slots[f"range_{i}"] = partial(_first_call, slots, f"range_{i}", spec, variant, ())
    exec(print_dispatcher(spec.region, spec.plan, list(slots)), slots)
    _uncalled[spec] = None
    return slots["run"]


def _first_call(slots: dict[str, Any], slot: str, spec: Spec, variant: Variant, failures: Failures, *args: Any) -> None:
    with _choosing:
        # Nothing can be timed during a capture, so the choice stays open.
        provisional = args[len(spec.region.inputs)].is_cuda and torch.cuda.is_current_stream_capturing()
        _uncalled.pop(spec, None)
        compile_soon(spec, variant)
        _compile_others(variant)
        clock = None if provisional or spec.interpreted else autotune.device_clock
        choice = choices[spec, variant] = autotune.decide(
            spec, variant, compile_and_check(spec, variant, failures), args, clock
        )
        _warn(spec, choice)
        if choice.by_reference:
            launch: Run = partial(run_reference, spec.region)
        else:
            launch = module_for(spec, variant, choice.schedule).launch(choice.schedule)

        def guarded(*args: Any) -> None:
            """A misaligned or a very large call gets machine code of its own, whose compile may fail in its turn."""
            try:
                launch(*args)
            except CompileError as error:
                _first_call(slots, slot, spec, variant, (*choice.failures, (choice.schedule, str(error))), *args)

        if not provisional:
            slots[slot] = guarded
    guarded(*args)


def _compile_others(like: Variant) -> None:
    """The graph's other regions are about to be called too, most likely with sizes in the same range."""
    specs = [_uncalled.popitem()[0] for _ in range(len(_uncalled))]
    wait([compile_soon(spec, next(v for v in spec.plan.variants if v.covers(like.limits))) for spec in specs])


def _warn(spec: Spec, choice: Choice) -> None:
    if choice.failures and spec.chip.name not in _warned:
        _warned.add(spec.chip.name)
        instead = "torch's own operators, which are slow," if choice.by_reference else choice.schedule
        warnings.warn(
            f"An mma kernel could not be compiled, so {instead} stepped in. {choice.failures[0][1].rstrip('.')}. "
            "mma.what_ran() lists any others.",
            stacklevel=2,
        )
