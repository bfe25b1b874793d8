"""Keeps Triton's ping-pong schedule for AMD from the loops in which it races. See `targets/hazards.py`.

In that schedule the two waves of a SIMD take turns: one multiplies while the other loads.

Triton has no switch for it but an environment variable. It skips that pass, though, in a kernel whose `num_stages`
is 1, and still pipelines a loop that names its own. So such a kernel's loops carry the stages, and its launch says 1.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

from ...targets.hazards import PING_PONG_MASK, PING_PONG_READS
from ..context import Context
from ..kernel_ir.nodes import Block, Call, For, Statement, Var, calls, map_statements, statements, walk, writes

# With 8 warps and 2 stages, a round is cut into two clusters if its dot's sides and bits have this product.
_TWO_CLUSTERS = 256 * 128 * 64 * 16


def stage_loops_themselves(body: Block, context: Context) -> Block:
    if not must_avoid_ping_pong(body, context):
        return body

    def staged(loop: Statement) -> Block:
        if not (isinstance(loop, For) and any(calls(loop.body, "tl.dot", "tl.dot_scaled"))):
            return (loop,)
        return (replace(loop, hints=tuple((dict(loop.hints) | {"num_stages": context.config.stages}).items())),)

    return map_statements(body, staged)


def must_avoid_ping_pong(body: Block, context: Context) -> bool:
    config = context.config
    if PING_PONG_MASK.affects(context.target) and config.stages > 1 and masks_k(body):
        return True
    if not PING_PONG_READS.affects(context.target) or (config.warps, config.stages) != (8, 2):
        return False
    return any(_tile_bits(dot) == _TWO_CLUSTERS for _, dot in _loops_of_one_dot(body))


def masks_k(body: Block) -> bool:
    """Whether a loop that could get the schedule has a load whose mask changes from round to round."""
    for loop, _ in _loops_of_one_dot(body):
        varying = {name for statement in statements((loop,)) for name in writes(statement)}
        masks = [dict(load.keywords).get("mask") for load in calls(loop.body, "tl.load")]
        if any(isinstance(value, Var) and value.name in varying for value in walk(masks)):
            return True
    return False


def _tile_bits(dot: Call) -> int:
    left = dot.args[0]
    return math.prod(dot.shape) * left.shape[1] * left.dtype.bits


def _loops_of_one_dot(body: Block) -> Iterator[tuple[For, Call]]:
    """Triton gives the schedule to no other loop."""
    for loop in statements(body):
        if isinstance(loop, For) and len(dots := list(calls(loop.body, "tl.dot", "tl.dot_scaled"))) == 1:
            yield loop, dots[0]
