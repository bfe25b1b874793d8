"""The entry point of compiled graphs: `load(spec)` gives the function that their wrappers call."""

from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future, wait
from functools import lru_cache, partial
from typing import Any
from weakref import WeakValueDictionary

import torch

from ..codegen.module import print_dispatcher
from ..errors import CompileError
from ..ir import codec
from ..planning.plan import Variant
from ..strategies.vendor import VENDOR
from . import admission, autotune, shared_norms
from .admission import Errors
from .check import Choice, choices, compile_soon, warn_of_failure, warned
from .examples import Example
from .full_cache import Checks
from .history import note
from .kernels import TooLarge, serving
from .module import Run, module_for
from .numeric_check import CannotJudge
from .precision import following_switches
from .reference import run_reference
from .shared_norms import choosing, following_verdict
from .spec import Spec
from .vendor_memory import size_guard

__all__ = ["load", "note"]

_MORE_TRIES = 3  # at a check for which memory was short. Each may make the allocator empty its cache.

loaded: dict[Spec, "LoadedRegion"] = {}  # since the last reset
_alive: WeakValueDictionary[Spec, "LoadedRegion"] = WeakValueDictionary()  # also those that a cached wrapper holds
_uncalled: dict[Spec, None] = {}


@lru_cache(maxsize=1024)
def load(text: str) -> Run:
    """Returns a function of the region's inputs, outputs and symbols. A range of sizes compiles when first called."""
    in_one_form = partial(following_switches, load=lambda spec: region_for(spec).run)
    return following_verdict(codec.loads(Spec, text), in_one_form)


def region_for(spec: Spec) -> "LoadedRegion":
    """Returns a spec's loaded region, which equal layers share in every graph."""
    if spec not in loaded:
        loaded[spec] = _alive.get(spec) or _alive.setdefault(spec, LoadedRegion(spec))
        _uncalled[spec] = None
    return loaded[spec]


def reopen() -> None:
    """Makes every range choose its kernel again at its next call."""
    with choosing:
        shared_norms.reopen()
        for region in list(_alive.values()):
            region.reopen()


def reset() -> None:
    """Forgets every region and choice. Inductor's cached wrappers outlive this, and their regions start afresh."""
    with choosing:
        reopen()
        load.cache_clear()
        for state in loaded, _uncalled, choices, warned:
            state.clear()


class LoadedRegion:
    """A dispatcher, with a slot for each range of sizes. A slot starts as a function that fills it."""

    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self._slots = {variant: f"range_{i}" for i, variant in enumerate(spec.plan.variants)}
        self._names: dict[str, Any] = {}
        source = print_dispatcher(spec.region, {variant.limits: slot for variant, slot in self._slots.items()})
        exec(source, self._names)
        self.run: Run = self._names["run"]
        self.reopen()

    def reopen(self) -> None:
        self.example: Example | None = None  # of the first call
        self.chosen: dict[Variant, Choice] = {}
        self._errors: dict[Variant, Errors] = {variant: {} for variant in self._slots}
        self._memory_failures: Counter[Variant] = Counter()  # since the range's last pass
        self._names.update({slot: self._open_slot(variant) for variant, slot in self._slots.items()})

    def _open_slot(self, variant: Variant) -> Run:
        return lambda *args: self._first_call(variant, {}, *args)

    def _first_call(self, variant: Variant, failures: Errors, *args: Any) -> None:
        self.example = self.example or Example.of(self.spec.region, args)
        self.choose(variant, args, failures)(*args)

    def choose(self, variant: Variant, args: Sequence[Any], failures: Errors, is_made_up: bool = False) -> Run:
        """Compiles a range's kernel, checks and autotunes it at the sizes of `args` if any, and fills its slot.

        `failures` are ruled out from now on. The slot stays open if a later call could check what this one could not.
        """
        spec = self.spec
        with choosing:
            loaded[spec] = self
            _uncalled.pop(spec, None)
            self._errors[variant] |= failures
            is_captured = bool(args) and _is_captured(spec, args)
            clock = autotune.clock_for(spec) if args and not is_captured else None
            _compile_side_by_side(spec, variant, timed=clock is not None)
            errors = self._errors[variant]
            choice = admission.settle(
                spec, variant, args, clock, errors, is_captured=is_captured, is_made_up=is_made_up
            )
            choices[spec, variant] = choice
            if choice.checked and not choice.lacked_memory:
                del self._memory_failures[variant]
            if choice.failures:
                instead = "torch's own operators, which are slow," if choice.by_reference else choice.schedule
                warn_of_failure(spec, choice.failures[0][1], f"{instead} stepped in")
            run = self._serving(variant, choice, args)
            if not is_captured:
                self.chosen[variant] = choice
                is_checked = choice.checked and (choice.captured or choice).checked
                awaits_real_call = is_made_up and not is_checked and autotune.clock_for(spec)
                is_open = awaits_real_call or (choice.lacked_memory and self._may_try_again(variant))
                self._names[self._slots[variant]] = self._choosing_again(variant, run) if is_open else run
        return run

    def _choosing_again(self, variant: Variant, run: Run) -> Run:
        """Returns a slot that chooses anew at the next call outside a capture."""
        return lambda *args: run(*args) if _is_captured(self.spec, args) else self._first_call(variant, {}, *args)

    def _may_try_again(self, variant: Variant) -> bool:
        self._memory_failures[variant] += 1
        return self._memory_failures[variant] <= _MORE_TRIES

    def admit(self, variant: Variant, choice: Choice, args: Sequence[Any], is_made_up: bool = False) -> bool:
        """Checks the machine code that these arguments get. Raises CompileError if it is wrong.

        Returns False if it could not be checked, and a later call should ask again.
        """
        if not choice.checked or _is_captured(self.spec, args):
            return False
        with choosing:
            try:
                Checks(self.spec, variant, args).admit(choice.schedule)
            except CannotJudge as reason:
                return not (is_made_up or (reason.lacks_memory and self._may_try_again(variant)))
            del self._memory_failures[variant]
        return True

    def _serving(self, variant: Variant, choice: Choice, chosen_on: Sequence[Any]) -> Run:
        if choice.by_reference:
            launch: Run = partial(run_reference, self.spec.region)
        else:
            launch = module_for(self.spec, variant, choice.schedule).launch(choice.schedule)
        admit = partial(self.admit, variant, choice)

        def guarded(*args: Any) -> None:
            """Launches the choice. A misaligned or very large call gets machine code of its own, which may fail."""
            serving.pending = admit, args
            try:
                return launch(*args)
            except CompileError as error:
                failures = admission.ruled_out(choice.schedule, error)
            finally:
                serving.pending = None
            return self._first_call(variant, failures, *args)

        run = self._until_outgrown(variant, guarded, chosen_on) if choice.schedule == VENDOR else guarded
        if choice.captured is None:
            return run
        captured = self._serving(variant, choice.captured, chosen_on)
        return lambda *args: (captured if _is_captured(self.spec, args) else run)(*args)

    def _until_outgrown(self, variant: Variant, vendor: Run, chosen_on: Sequence[Any]) -> Run:
        """Has a rival that was preferred to our kernels give its range to them, once a call is too large for it."""
        ours = {variant.schedule, *variant.alternatives} - {VENDOR, *self._errors[variant]}
        if not (self.spec.tuned and ours and (why_too_large := size_guard(self.spec, variant, chosen_on))):
            return vendor

        def guarded(*args: Any) -> None:
            if reason := why_too_large(args):
                return self._first_call(variant, {VENDOR: TooLarge(reason)}, *args)
            return vendor(*args)

        return guarded


def _is_captured(spec: Spec, args: Sequence[Any]) -> bool:
    """Returns whether a CUDA graph is being captured, during which nothing can be checked or timed."""
    return args[len(spec.region.inputs)].is_cuda and torch.cuda.is_current_stream_capturing()


def _compile_side_by_side(called: Spec, like: Variant, *, timed: bool) -> None:
    """Compiles a range, and the same range of the graph's other regions, which are about to be called too."""
    others = [_uncalled.popitem()[0] for _ in range(len(_uncalled))]
    ranges = [(called, like), *((spec, spec.variant_covering(like.limits)) for spec in others)]
    builds: list[Future[Any]] = [compile_soon(spec, variant) for spec, variant in ranges]
    if timed:
        builds += [build for spec, variant in ranges for build in autotune.build_soon(spec, variant)]
    wait(builds)
