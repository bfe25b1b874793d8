"""Triton pipelines no loop that holds a barrier, such as the one before an epilogue's stores in place."""

from dataclasses import replace

from ..context import Context
from ..kernel_ir.nodes import Block, For, Statement, calls, map_statements


def keep_barriers_out_of_k_loops(body: Block, context: Context) -> Block:
    """A persistent loop that holds a barrier is not flattened into its K loop, which then keeps its pipeline."""

    def nested(loop: Statement) -> Block:
        if not (isinstance(loop, For) and any(calls(loop.body, "tl.debug_barrier"))):
            return (loop,)
        return (replace(loop, hints=tuple((name, value) for name, value in loop.hints if name != "flatten")),)

    return map_statements(body, nested)
