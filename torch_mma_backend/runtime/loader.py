"""The entry point of compiled graphs: `load(spec)` gives the function that their wrappers call."""

import threading
import warnings
from collections.abc import Sequence
from concurrent.futures import Future, wait
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch

from ..codegen.printers.launcher import print_dispatcher
from ..errors import CompileError
from ..ir import codec
from ..ir.plan import Variant
from . import autotune
from .check import compile_and_check, compile_soon
from .choice import Choice, Failures, choices
from .examples import Example
from .history import note
from .module import Run, module_for
from .reference import run_reference
from .spec import Spec

__all__ = ["load", "note"]

_choosing = threading.RLock()  # two ranges that are autotuned at once would time each other
loaded: dict[Spec, "LoadedRegion"] = {}  # since the last reset
_alive: WeakValueDictionary[Spec, "LoadedRegion"] = WeakValueDictionary()  # also those that a cached wrapper holds
_uncalled: dict[Spec, None] = {}
_warned: set[str] = set()  # the targets for which a failed compile has been reported


def load(text: str) -> Run:
    """Takes the region's inputs, its outputs, then its symbols. A range of sizes compiles when first called."""
    return region_for(codec.loads(Spec, text)).run


def region_for(spec: Spec) -> "LoadedRegion":
    """Equal layers share one region, in every graph."""
    if spec not in loaded:
        loaded[spec] = _alive.get(spec) or _alive.setdefault(spec, LoadedRegion(spec))
        _uncalled[spec] = None
    return loaded[spec]


def reopen() -> None:
    """Make every range choose its kernel again at its next call."""
    with _choosing:
        for region in list(_alive.values()):
            region.reopen()


def reset() -> None:
    """Forget every region and every choice. Inductor's cached wrappers outlive this, and their regions start afresh."""
    with _choosing:
        reopen()
        for state in loaded, _uncalled, choices, _warned:
            state.clear()


class LoadedRegion:
    """A dispatcher, with a slot for each range of sizes. A slot starts as a function that fills it."""

    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self._slots = {variant: f"range_{i}" for i, variant in enumerate(spec.plan.variants)}
        self._names: dict[str, Any] = {}
        exec(print_dispatcher(spec.region, spec.plan, list(self._slots.values())), self._names)
        self.run: Run = self._names["run"]
        self.reopen()

    def reopen(self) -> None:
        self.example: Example | None = None  # of the first call
        self.chosen: dict[Variant, Choice] = {}
        self._names.update({slot: partial(self._first_call, variant, ()) for variant, slot in self._slots.items()})

    def _first_call(self, variant: Variant, failures: Failures, *args: Any) -> None:
        self.example = self.example or Example.of(self.spec.region, args)
        self.choose(variant, args, failures)(*args)

    def choose(self, variant: Variant, args: Sequence[Any], failures: Failures = ()) -> Run:
        """Compile the range's kernel, autotune it at the sizes of `args` if there are any, and fill its slot."""
        spec = self.spec
        with _choosing:
            # Nothing can be timed during a capture, so the choice stays open.
            provisional = args and args[len(spec.region.inputs)].is_cuda and torch.cuda.is_current_stream_capturing()
            loaded[spec] = self
            _uncalled.pop(spec, None)
            clock = autotune.clock_for(spec) if args and not provisional else None
            _compile_side_by_side(spec, variant, timed=clock is not None)
            choice = choices[spec, variant] = autotune.decide(
                spec, variant, compile_and_check(spec, variant, failures), args, clock
            )
            _warn(spec, choice)
            if choice.by_reference:
                launch: Run = partial(run_reference, spec.region)
            else:
                launch = module_for(spec, variant, choice.schedule).launch(choice.schedule)

            def guarded(*args: Any) -> None:
                """A misaligned or a very large call gets machine code of its own, whose compile may fail too."""
                try:
                    launch(*args)
                except CompileError as error:
                    self._first_call(variant, (*choice.failures, (choice.schedule, str(error))), *args)

            if not provisional:
                self._names[self._slots[variant]], self.chosen[variant] = guarded, choice
        return guarded


def _compile_side_by_side(called: Spec, like: Variant, *, timed: bool) -> None:
    """The graph's other regions are about to be called too, most likely with sizes in the same range."""
    others = [_uncalled.popitem()[0] for _ in range(len(_uncalled))]
    ranges = [
        (called, like),
        *((spec, next(v for v in spec.plan.variants if v.covers(like.limits))) for spec in others),
    ]
    builds: list[Future[Any]] = [compile_soon(*each) for each in ranges]
    if timed:
        builds += [build for each in ranges for build in autotune.build_soon(*each)]
    wait(builds)


def _warn(spec: Spec, choice: Choice) -> None:
    if choice.failures and spec.chip.name not in _warned:
        _warned.add(spec.chip.name)
        instead = "torch's own operators, which are slow," if choice.by_reference else choice.schedule
        warnings.warn(
            f"An mma kernel could not be compiled, so {instead} stepped in. {choice.failures[0][1].rstrip('.')}. "
            "mma.what_ran() lists any others.",
            stacklevel=2,
        )
