"""The call on which a decode step's candidates are timed.

A cache enters each range at its shortest and its emptiest, where a kernel with too few splits might win.
"""

from collections.abc import Sequence
from typing import Any

from ..analysis.ranges import FEW_QUERIES
from ..families.attention.masks import mask_of
from ..ir import Region, Size
from ..ir.sizes import evaluate
from ..planning.plan import Variant
from .examples import Example
from .numeric_check import NumericCheck
from .spec import Spec


def grown(called: Example, variant: Variant) -> Example:
    """Returns the call with as many keys as its range is planned for, if it is a decode step that has fewer."""
    if not _is_decode_step(called.region, variant):
        return called
    longer = called.with_keys(variant.sizes.keys)
    before, after = (evaluate(called.region.keys, example.values) for example in (called, longer))
    return longer if after > before and longer.is_within_its_tensors() else called


def check_with_a_full_cache(spec: Spec, variant: Variant, args: Sequence[Any]) -> NumericCheck | None:
    """Returns a check with a longer or a fuller cache than the call's, or None if the call's own will do.

    Scalars on the host keep their values. A position that is a Python int moves to the last key, if more is then seen.
    """
    region = spec.region
    if not _is_decode_step(region, variant):
        return None
    called = Example.of(region, args)
    longer = grown(called, variant)
    fuller = longer.with_positions(_sizes_that_end_the_keys(region), evaluate(region.keys, longer.values) - 1)
    if fuller == called:
        return None
    made_up = zip(region.buffers, args, longer.arguments(longer.device), strict=False)
    tensors = [own if buffer.on_host else zeros for buffer, own, zeros in made_up]

    def check(example: Example) -> NumericCheck:
        return NumericCheck(spec, variant, [*tensors, *(example.values[symbol.name] for symbol in region.symbols)])

    if fuller != longer and check(fuller).visible_share() > check(longer).visible_share():
        return check(fuller)
    return None if longer == called else check(longer)


def _is_decode_step(region: Region, variant: Variant) -> bool:
    return region.softmax is not None and variant.sizes.m <= FEW_QUERIES


def _sizes_that_end_the_keys(region: Region) -> list[Size]:
    """Returns the sizes from which a row's last key follows, such as `n` under the mask `arange(keys) <= n`."""
    end = mask_of(region).seen.end or ()
    offsets = [op.memory.access.offset for op in end if op.kind == "position" and op.memory]
    return [*offsets, *(op.size for op in end if op.kind == "size")]
