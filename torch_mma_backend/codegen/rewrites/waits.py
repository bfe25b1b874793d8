"""Moves waits to where they stall least: barriers, and under dependent launch the wait for the kernel before."""

from dataclasses import replace

from ..config import Context
from ..kernel_ir import nodes
from ..kernel_ir.nodes import Assign, Block, Call, Comment, Effect, Expr, For, If, Statement

_ADDRESS_ARITHMETIC = ("+", "[]", ".to", "tl.cast", "either_tensor", "prefetch_l2")


def keep_barriers_out_of_k_loops(body: Block, context: Context) -> Block:
    """Triton pipelines no loop that holds a barrier, so such a persistent loop is not flattened into its K loop."""

    def nested(loop: For) -> Block:
        if not any(nodes.calls(loop.body, "tl.debug_barrier")):
            return (loop,)
        return (replace(loop, hints=tuple((name, value) for name, value in loop.hints if name != "flatten")),)

    return nodes.map_loops(body, nested)


def sink_wait(body: Block, context: Context) -> Block:
    """Indices, addresses and prefetches come before the wait, and so overlap the kernel before.

    The wait enters branches but never a loop, where Triton's pipeliner would lift loads above it.
    """
    return _sink(body[0], body[1:]) if context.config.dependent_launch else body


def _sink(wait: Statement, block: Block) -> Block:
    before: list[Statement] = []
    for i, statement in enumerate(block):
        if not _may_run_early(statement):
            return *before, wait, *block[i:]
        if isinstance(statement, If):
            statement = replace(statement, body=_sink(wait, statement.body))
        before.append(statement)
    return *before, wait


def _may_run_early(statement: Statement) -> bool:
    calls = [value for value in nodes.walk(nodes.operands(statement)) if isinstance(value, Call)]
    if any(map(_touches_memory, calls)):
        return False
    if isinstance(statement, Effect):
        return calls[0].function in ("prefetch_l2", "tl.assume")
    return isinstance(statement, Assign | Comment | If)


def _touches_memory(call: Call) -> bool:
    takes_memory = any(isinstance(arg, Expr) and arg.type.kind != "value" for arg in call.args)
    return takes_memory and call.function not in _ADDRESS_ARITHMETIC
