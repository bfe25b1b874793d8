"""The entry point of compiled graphs: `load(spec)` gives the function that their wrappers call."""

import threading
from concurrent.futures import wait
from functools import lru_cache, partial
from typing import Any

import torch

from ..codegen.module import dispatcher
from ..ir import codec
from ..ir.plan import Variant
from . import history, race
from .history import Choice, note
from .program import Run, program_for
from .settle import settle, settle_soon
from .spec import Spec

__all__ = ["load", "note"]

_choosing = threading.RLock()  # two races at once would time each other
_uncalled: dict[Spec, None] = {}


@lru_cache(maxsize=1024)
def load(text: str) -> Run:
    """Takes the region's inputs, its outputs, then its symbols. A range of sizes compiles when first called."""
    spec = codec.loads(Spec, text)
    slots: dict[str, Any] = {}
    for i, variant in enumerate(spec.plan.variants):
        slots[f"range_{i}"] = partial(_first_call, slots, f"range_{i}", spec, variant)
    exec(dispatcher(spec.region, spec.plan, list(slots)), slots)
    if not spec.interpreted:
        _uncalled[spec] = None
    return slots["run"]


def _first_call(slots: dict[str, Any], slot: str, spec: Spec, variant: Variant, *args: Any) -> None:
    with _choosing:
        # Nothing can be timed during a capture, so the choice stays open.
        provisional = args[len(spec.region.inputs)].is_cuda and torch.cuda.is_current_stream_capturing()
        if spec.interpreted:
            choice = Choice(variant.schedule)
        else:
            _compile_others(variant)
            planned = settle(spec, variant)
            choice = race.decide(spec, variant, planned, args, None if provisional else race.device_clock)
        history.choices[spec, variant] = choice
        launch = program_for(spec, variant, choice.schedule).launch(choice.schedule)
        if not provisional:
            slots[slot] = launch
    launch(*args)


def _compile_others(like: Variant) -> None:
    """The graph's other regions are about to be called too, most likely with sizes in the same range."""
    specs = [_uncalled.popitem()[0] for _ in range(len(_uncalled))]
    wait([settle_soon(spec, next(v for v in spec.plan.variants if v.covers(like.limits))) for spec in specs])
