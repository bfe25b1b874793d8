"""`warm_up`: does now all the compiling and timing that later calls would do."""

from contextlib import nullcontext, suppress
from typing import Any

import torch
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from ..errors import CompileError, MmaError
from ..ir.plan import Variant
from . import autotune, history, loader
from .check import compile_soon
from .examples import Example
from .loader import LoadedRegion
from .module import module_for

_META = torch.device("meta")


def warm_up() -> int:
    """Compile and autotune every size range of the graphs that have run, so that no later call of them does.

    Returns how many ranges had not been called yet. It touches neither the model's tensors nor the random state.
    """
    specs = dict.fromkeys(each.spec for each in history.findings() if each.claimed)
    regions = [loader.region_for(spec) for spec in specs if spec]
    if any(not each.spec.interpreted for each in regions) and _is_capturing():
        raise MmaError("mma.warm_up() can't time anything while a CUDA graph is being captured. Call it before.")
    ranges = [(region, variant) for region in regions for variant in region.spec.plan.variants]
    new = [(region, variant) for region, variant in ranges if variant not in region.chosen]
    for region, variant in new:
        compile_soon(region.spec, variant)
        autotune.build_soon(region.spec, variant)
    console = Console(stderr=True)
    with Progress(
        *Progress.get_default_columns(), MofNCompleteColumn(), console=console, transient=True,
        disable=not (ranges and console.is_terminal), redirect_stdout=False, redirect_stderr=False,
    ) as progress:  # fmt: skip
        for region, variant in progress.track(ranges, description="Warming up mma kernels"):
            _warm(region, variant)
    return len(new)


def _is_capturing() -> bool:
    return torch.cuda.is_available() and torch.cuda.is_current_stream_capturing()


def _warm(region: LoadedRegion, variant: Variant) -> None:
    spec = region.spec
    # A region in a branch that was never taken has had no call.
    first = region.example or Example(spec.region, torch.device("cpu" if spec.interpreted else "cuda"), {})
    example = first.resized(variant.sizes)
    with torch.cuda.device(example.device) if example.device.type == "cuda" else nullcontext():
        if variant not in region.chosen:
            region.choose(variant, _timing_arguments(region, variant, example))
        while not (choice := region.chosen[variant]).by_reference:
            try:
                module = module_for(spec, variant, choice.schedule)
                for each in example.specialisations(variant):
                    module.rehearse(choice.schedule, each.arguments(_META))
                return
            except CompileError as error:
                region.choose(variant, (), (*choice.failures, (choice.schedule, str(error))))


def _timing_arguments(region: LoadedRegion, variant: Variant, example: Example) -> list[Any]:
    """None where nothing is to be timed, no call can reach the range, or its tensors don't fit."""
    spec = region.spec
    may_time = spec.tuned and autotune.clock_for(spec)
    if may_time and example.variant_of(spec.plan) == variant and example.is_within_its_tensors():
        with suppress(torch.OutOfMemoryError):
            return example.arguments(example.device)
    return []
