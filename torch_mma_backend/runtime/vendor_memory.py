"""Keeps the vendor's path from taking memory that the model needs, and that our kernels do without."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..analysis.work import only_reduces
from ..ir import Size
from ..ir.sizes import evaluate, is_static, monomials, normal
from ..planning.plan import Variant
from ..strategies.vendor import VENDOR, copied_bytes, largest_workspace
from .examples import Example
from .full_cache import grown
from .spec import Spec

_ALWAYS_ALLOWED = 2**28  # bytes, which a timing takes anyway to clear L2


def why_it_does_not_fit(spec: Spec, variant: Variant, args: Sequence[Any]) -> str | None:
    """Refuses the vendor if, at the sizes that are timed, it would hold over half of the free memory."""
    if not args or (device := args[len(spec.region.inputs)].device).type != "cuda":
        return None
    if (needed := _held_when_timed(spec, variant, args)) == 0:
        return None
    free = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    if needed <= free / 2:
        return None
    what = "scores" if only_reduces(spec.region) else "operands"
    return f"the vendor's path would write {needed / 1e6:.3g} MB of {what}, and {free / 1e6:.3g} MB are free"


def size_guard(spec: Spec, variant: Variant, args: Sequence[Any]) -> Callable[[Sequence[Any]], str | None] | None:
    """Returns a function that says why a later call is too large for attention's rival, if any call can be.

    Scores grow with the square of the length, and only those of `args` were held against the free memory.
    """
    region = spec.region
    if not region.softmax or is_static(held := _held(spec, variant)):
        return None
    allowed = max(_held_when_timed(spec, variant, args) if args else 0, _ALWAYS_ALLOWED)
    # It runs on every call, for which sympy is too slow.
    place = {symbol: i for i, symbol in enumerate(region.symbols, len(region.buffers))}
    terms = [(coefficient, [place[symbol] for symbol in factors]) for coefficient, factors in monomials(held)]

    def why_too_large(later: Sequence[Any]) -> str | None:
        needed = sum(coefficient * math.prod(later[i] for i in places) for coefficient, places in terms)
        if needed <= allowed:
            return None
        return f"a call would have it write {needed / 1e6:.3g} MB, and it was chosen for up to {allowed / 1e6:.3g} MB"

    return why_too_large


def _held(spec: Spec, variant: Variant) -> Size:
    """Returns the bytes that it holds beyond our kernels: copies of operands, and a product that ours only reduce."""
    candidate = VENDOR.candidate(spec.problem(variant))
    product = largest_workspace(candidate) if only_reduces(spec.region) else 0
    if spec.region.softmax:
        product *= 2  # the scores, and their softmax if that can't overwrite them
    return normal(product + copied_bytes(candidate))


def _held_when_timed(spec: Spec, variant: Variant, args: Sequence[Any]) -> int:
    return evaluate(_held(spec, variant), grown(Example.of(spec.region, args), variant).values)
