"""`warm_up`: does now all the compiling and timing that later calls would do."""

from collections.abc import Sequence
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

import torch

from ..analysis.ranges import sizes_at
from ..errors import CompileError, MmaError
from ..planning.plan import Variant
from . import autotune, history, loader, shared_norms
from .admission import Errors, ruled_out
from .check import Choice, compile_soon
from .examples import Example
from .kernels import serving
from .loader import LoadedRegion
from .module import module_for
from .precision import Precision

_ROWS_TO_CHECK = 2**16
_META = torch.device("meta")


def warm_up() -> int:
    """Compile, check and autotune every size range of the graphs that have run, so that no later call of them does.

    Returns how many ranges had not been called yet. It touches neither the model's tensors nor the random state.
    The first call that needs 64-bit offsets is still checked.
    """
    compiled = dict.fromkeys(finding.spec for finding in history.findings() if finding.claimed)
    specs = dict.fromkeys(Precision.current().applied_to(shared_norms.as_decided(spec)) for spec in compiled if spec)
    regions = [loader.region_for(spec) for spec in specs]
    is_on_a_gpu = any(not spec.interpreted for spec in specs) and torch.cuda.is_available()
    if is_on_a_gpu and torch.cuda.is_current_stream_capturing():
        raise MmaError("mma.warm_up() can't time anything while a CUDA graph is being captured. Call it before.")
    # A region in a branch that was never taken has had no call. It is taken to be where the others are.
    devices = [region.example.device for region in regions if region.example and not region.spec.interpreted]
    device = devices[0] if devices else torch.device("cuda")
    ranges = [(region, variant) for region in regions for variant in region.spec.plan.variants]
    new = [(region, variant) for region, variant in ranges if variant not in region.chosen]
    for region, variant in new:
        compile_soon(region.spec, variant)
        autotune.build_soon(region.spec, variant)
    for region, variant in autotune.with_progress(ranges, "Warming up mma kernels", bool(ranges)):
        _warm(region, variant, torch.device("cpu") if region.spec.interpreted else device)
    return len(new)


def _warm(region: LoadedRegion, variant: Variant, device: torch.device) -> None:
    example = (region.example or Example(region.spec.region, device, {})).resized(variant.sizes)
    with torch.cuda.device(example.device) if example.device.type == "cuda" else nullcontext():
        failures = {} if variant not in region.chosen else _load(region, variant, example)
        while failures or variant not in region.chosen:
            is_reached = example.variant_of(region.spec.plan) == variant
            region.choose(variant, _arguments(region, example) if is_reached else [], failures, is_made_up=True)
            failures = _load(region, variant, example)


def _load(region: LoadedRegion, variant: Variant, example: Example) -> Errors:
    """Loads and checks the machine code that the range's other calls need. Returns the candidates that fail."""
    choice = region.chosen[variant]
    failures = _load_choice(region, variant, choice, example)
    return failures | (_load_choice(region, variant, choice.captured, example) if choice.captured else {})


def _load_choice(region: LoadedRegion, variant: Variant, choice: Choice, example: Example) -> Errors:
    if choice.by_reference:
        return {}
    most_rows = max(variant.sizes.m, _ROWS_TO_CHECK)

    def admit(other: Example, _: Sequence[Any]) -> bool:
        # The one with 64-bit offsets has billions of elements, so it is left for its first call to check.
        sizes = sizes_at(other.region, other.values)
        is_small = sizes["m"] <= most_rows and sizes["keys"] <= max(variant.sizes.keys, _ROWS_TO_CHECK)
        args = _arguments(region, other) if choice.checked and is_small else []
        return bool(args) and region.admit(variant, choice, args, is_made_up=True)

    try:
        module = module_for(region.spec, variant, choice.schedule)
        for other in example.specialisations(variant):
            serving.pending = partial(admit, other), ()
            module.rehearse(choice.schedule, other.arguments(_META))
    except CompileError as error:
        return ruled_out(choice.schedule, error)
    finally:
        serving.pending = None
    return {}


def _arguments(region: LoadedRegion, example: Example) -> list[Any]:
    """Returns an example's arguments, or none where nothing is checked or where the tensors don't fit."""
    if autotune.clock_for(region.spec) and example.is_within_its_tensors():
        with suppress(torch.OutOfMemoryError):
            return example.arguments(example.device)
    return []
