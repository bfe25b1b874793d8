"""The entry point of compiled graphs: `load(spec)` gives the function that their wrappers call."""

import threading
import warnings
from collections.abc import Sequence
from concurrent.futures import Future, wait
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
from .examples import Example
from .history import note
from .module import Run, module_for
from .reference import run_reference
from .spec import Spec

__all__ = ["load", "note"]

_choosing = threading.RLock()  # two ranges that are autotuned at once would time each other
loaded: dict[Spec, "LoadedRegion"] = {}
_uncalled: dict[Spec, None] = {}
_warned: set[str] = set()  # the targets for which a failed compile has been reported
forget_warnings = _warned.clear


@lru_cache(maxsize=1024)
def load(text: str) -> Run:
    """Takes the region's inputs, its outputs, then its symbols. A range of sizes compiles when first called."""
    spec = codec.loads(Spec, text)
    region = loaded[spec] = LoadedRegion(spec)
    _uncalled[spec] = None
    return region.run


class LoadedRegion:
    """A dispatcher, with a slot for each range of sizes. A slot starts as a function that fills it."""

    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self.example: Example | None = None  # of the first call
        self.chosen: dict[Variant, Choice] = {}
        self._slots = {variant: f"range_{i}" for i, variant in enumerate(spec.plan.variants)}
        self._names: dict[str, Any] = {slot: partial(self._first_call, each, ()) for each, slot in self._slots.items()}
        exec(print_dispatcher(spec.region, spec.plan, list(self._names)), self._names)
        self.run: Run = self._names["run"]

    def _first_call(self, variant: Variant, failures: Failures, *args: Any) -> None:
        self.example = self.example or Example.of(self.spec.region, args)
        self.choose(variant, args, failures)(*args)

    def choose(self, variant: Variant, args: Sequence[Any], failures: Failures = ()) -> Run:
        """Compile the range's kernel, autotune it at the sizes of `args` if there are any, and fill its slot."""
        spec = self.spec
        with _choosing:
            # Nothing can be timed during a capture, so the choice stays open.
            provisional = args and args[len(spec.region.inputs)].is_cuda and torch.cuda.is_current_stream_capturing()
            _uncalled.pop(spec, None)
            clock = autotune.device_clock if args and not (provisional or spec.interpreted) else None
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
