"""Reads an operand of attention from beneath its repeats, and makes rows of the heads that share their keys.

With 32 query heads on 8 key heads, the keys at batch index b lie at `b // 4`. They don't depend on the digit `b % 4`,
so that digit is *shared*, and moves from b to m. Each key is then read once, for four times as many rows.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cmp_to_key
from itertools import pairwise, takewhile
from typing import NamedTuple

from torch.fx import Node

from ...errors import Cause, Refusal
from ...ir import Access, Builder, Dimension, DType, Program, Size
from ...ir.indexing import spread
from ...ir.sizes import normal, prod, quotient
from ..fuse.translate import can_translate, literal
from ..graph.coordinates import Coordinates, offset_of, source_element
from ..graph.nodes import CONVERT, aten_name, dtype_of, fake, is_backward, is_sdpa, known_dtype, positional
from ..graph.scope import Scope
from ..graph.views import viewed
from ..match import is_contraction
from .scores import load_at


class Digit(NamedTuple):
    """A factor of the batch. It is shared if neither the keys nor the values depend on it."""

    extent: Size
    is_shared: bool = False


def digits_of(batch: Size, indices: Iterable[Access]) -> list[Digit]:
    """Cut the axis b into digits, outermost first, by what these accesses use of it."""
    subaxes = [term.subaxis for index in indices for term in index.along("b")]
    used = [(subaxis.step, normal(subaxis.step * subaxis.extent)) for subaxis in subaxes]

    def divides(factor: Size, size: Size) -> bool:
        return quotient(size, factor) is not None

    ends = dict.fromkeys([1, batch, *(end for span in used for end in span)])
    ordered = sorted(ends, key=cmp_to_key(lambda first, second: -1 if divides(first, second) else 1))
    if not all(divides(low, high) for low, high in pairwise(ordered)):
        return [Digit(batch)]
    return [
        Digit(quotient(high, low), not any(divides(start, low) and divides(high, end) for start, end in used))
        for low, high in pairwise(ordered)
    ][::-1]


@dataclass(frozen=True)
class Rows:
    """How the program's batch and queries lie along a region's b and m."""

    batch: Size
    m: Size
    batch_index: Dimension
    query_index: Dimension

    @staticmethod
    def of(digits: Sequence[Digit], queries: Size) -> "Rows":
        """Put a query's heads in adjacent rows. Its position then only grows with m, so a mask excludes whole tiles."""
        own = [digit.extent for digit in digits if not digit.is_shared]
        shared = [digit.extent for digit in digits if digit.is_shared]
        query_index, *heads = spread("m", queries, *shared)
        indices = {False: iter(spread("b", *own)), True: iter(heads)}
        batch_index = tuple(subaxis for digit in digits for subaxis in next(indices[digit.is_shared]))
        return Rows(prod(own), prod([queries, *shared]), batch_index, query_index)


class Step(NamedTuple):
    """One tensor from which an operand is made. The operand's element is this one times `scale`, after casts."""

    node: Node
    coordinates: Coordinates
    scale: float = 1


def trail(node: Node, coordinates: Coordinates, anchor: Node, scope: Scope) -> list[Step]:
    """Return an operand, and each tensor of which it is a view, a copy, a repeat, a cast or a multiple, in turn.

    The trail ends at a tensor that is written in any case, or whose argument may have changed by `anchor`.
    """
    steps = [Step(node, coordinates)]
    while True:
        node, coordinates, scale = steps[-1]
        if scope.flow.producer(node) or not (step := _step_back(node, coordinates, scope)):
            return steps
        is_written = not viewed(node) and scope.flow.is_written(node, _may_follow_a_trail)
        if is_written or dtype_of(step.node) is None or not scope.effects.may_move(node, anchor):
            return steps
        steps.append(step._replace(scale=scale * step.scale))


def _may_follow_a_trail(user: Node) -> bool:
    return (is_contraction(user) or is_sdpa(user)) and not is_backward(user)


def _step_back(node: Node, coordinates: Coordinates, scope: Scope) -> Step | None:
    if element := source_element(node, coordinates, scope.symbols):
        return Step(*element)
    if not fake(node).is_floating_point():
        return None
    if node.target is CONVERT:
        return Step(positional(node)[0], coordinates)
    if aten_name(node) not in ("mul", "div") or not can_translate(node):
        return None
    source, factor = map(literal, positional(node))
    if not isinstance(factor, int | float) or not math.isfinite(factor) or factor == 0:
        return None
    return Step(source, coordinates, factor if aten_name(node) == "mul" else 1 / factor)


def read_operand(steps: Sequence[Step], dtype: DType, anchor: Node, scope: Scope) -> tuple[Program, float]:
    """Return a program of type `dtype` that reads from as far back on a trail as pays, and the scale that it omits."""
    steps = _worth_following(steps, anchor, scope)
    builder = Builder()
    value = load_at(steps[-1].node, steps[-1].coordinates, builder, anchor, scope)
    for step in reversed(steps):
        value = builder.cast(value, known_dtype(step.node))
    last = builder.ops[value]
    was_widened = last.kind == "cast" and builder.dtype(last.args[0]) is dtype
    if last.dtype is not dtype and last.dtype.bits >= dtype.bits and not was_widened:
        raise Refusal(Cause.TYPES, f"its first product is in {last.dtype} and its second in {dtype}")
    return builder.finish([builder.cast(value, dtype)])[0], steps[-1].scale


def without_scales(steps: Sequence[Step]) -> list[Step]:
    return list(takewhile(lambda step: step.scale == 1, steps))


def _worth_following(steps: Sequence[Step], anchor: Node, scope: Scope) -> Sequence[Step]:
    """Cut a trail short where going on would overflow, lose the wide loads, or only have Inductor write more."""
    arch = scope.settings.targets[fake(anchor).device].arch
    last = steps[-1].node
    narrowed = False
    kept = 1
    for count, (user, step) in enumerate(pairwise(steps), 2):
        dtype = known_dtype(step.node)
        narrows = dtype is not dtype_of(user.node) and dtype.bits >= known_dtype(user.node).bits
        spares_nothing = can_translate(last) and prod(scope.shape(last)) == prod(scope.shape(user.node))
        narrowed |= narrows
        if step.scale != user.scale and (narrowed or scope.settings.rounds_as_eager):
            break
        if (narrows and spares_nothing) or dtype is DType.BOOL or (dtype.is_fp8 and not arch.reads(dtype)):
            break
        if _is_contiguous(step, scope) >= _is_contiguous(steps[0], scope):
            kept = count
    return steps[:kept]


def _is_contiguous(step: Step, scope: Scope) -> bool:
    return offset_of(step.coordinates, scope.strides(step.node)).contiguous_axis() in ("n", "k")
