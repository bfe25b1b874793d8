"""The cures for the races that `targets/hazards.py` lists.

On Hopper, a loop may overwrite the registers that its last round's wgmma still reads.
Triton gives wgmma its left operand through shared memory if that comes straight from a load, and else in registers.
It leaves a round's last wgmma in flight, and the next round's operand may then land in the same registers. A wait at
the start of each round prevents that. The loads for later rounds, which Triton issues last, still overlap the wgmma,
and so does computing the second half of the operand.

On AMD, Triton's ping-pong schedule, in which the two waves of a SIMD take turns to multiply and to load, races in some
loops. Triton has no switch for it but an environment variable. It skips that pass, though, in a kernel whose
`num_stages` is 1, and still pipelines a loop that names its own. So such a kernel's loops carry the stages, and its
launch says 1.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

from ...targets.hazards import PING_PONG_MASK, PING_PONG_READS, WGMMA_OPERAND
from ..config import Context
from ..kernel_ir import nodes, ops
from ..kernel_ir.nodes import Assign, Block, Call, Effect, Expr, For, Statement, Var, calls, map_loops, statements

_WAIT = Effect(ops.call("wait_for_wgmma"))
# With 8 warps and 2 stages, a round is cut into two clusters if its dot's sides and bits have this product.
_TWO_CLUSTERS = 256 * 128 * 64 * 16


def wait_for_register_operands(body: Block, context: Context) -> Block:
    if not (WGMMA_OPERAND.affects(context.target) and context.config.uses_wgmma):
        return body
    values = {var: line.value for line in statements(body) if isinstance(line, Assign) for var in line.targets}

    def is_loaded(value: Expr) -> bool:
        match value:
            case Var() if value in values:
                return is_loaded(values[value])
            case Call("tl.trans", (inner,)):
                return is_loaded(inner)
            case Call("tl.reshape", (inner, shape)):
                return inner.shape[-2:] == shape and is_loaded(inner)  # it drops a descriptor's batch
        return isinstance(value, Call) and value.function in ("tl.load", ".load")

    def reads_registers(statement: Statement) -> bool:
        dots = calls((statement,), "tl.dot", "tl.dot_scaled") if isinstance(statement, Assign) else ()
        return any(dot.function == "tl.dot_scaled" or not is_loaded(dot.args[0]) for dot in dots)

    def with_wait(loop: For) -> Block:
        return (replace(loop, body=(_WAIT, *loop.body)) if any(map(reads_registers, loop.body)) else loop,)

    return map_loops(body, with_wait)


def stage_loops_themselves(body: Block, context: Context) -> Block:
    if not must_avoid_ping_pong(body, context):
        return body

    def staged(loop: For) -> Block:
        if not any(calls(loop.body, "tl.dot", "tl.dot_scaled")):
            return (loop,)
        return (replace(loop, hints=tuple((dict(loop.hints) | {"num_stages": context.config.stages}).items())),)

    return map_loops(body, staged)


def must_avoid_ping_pong(body: Block, context: Context) -> bool:
    config = context.config
    if PING_PONG_MASK.affects(context.target) and config.stages > 1 and masks_k(body):
        return True
    if not PING_PONG_READS.affects(context.target) or (config.warps, config.stages) != (8, 2):
        return False
    return any(_tile_bits(dot) == _TWO_CLUSTERS for _, dot in _loops_of_one_dot(body))


def masks_k(body: Block) -> bool:
    """Says whether a loop that could get the ping-pong schedule has a load whose mask changes from round to round."""
    for loop, _ in _loops_of_one_dot(body):
        varying = nodes.assigned_in((loop,))
        masks = [dict(load.keywords).get("mask") for load in calls(loop.body, "tl.load")]
        if any(isinstance(value, Var) and value.name in varying for value in nodes.walk(masks)):
            return True
    return False


def _tile_bits(dot: Call) -> int:
    left = dot.args[0]
    return math.prod(dot.shape) * left.shape[1] * left.dtype.bits


def _loops_of_one_dot(body: Block) -> Iterator[tuple[For, Call]]:
    """Yields each loop that has exactly one dot, with that dot. Triton gives the ping-pong schedule to no other."""
    for loop in statements(body):
        if isinstance(loop, For) and len(dots := list(calls(loop.body, "tl.dot", "tl.dot_scaled"))) == 1:
            yield loop, dots[0]
