"""Keeps a loop from overwriting the registers that its last round's wgmma still reads. See `targets/hazards.py`.

Triton gives wgmma its left operand through shared memory if that comes straight from a load, and else in registers.
It leaves a round's last wgmma in flight, and the next round's operand may then land in the same registers. A wait at
the start of each round prevents that. The loads for later rounds, which Triton issues last, still overlap the wgmma,
and so does computing the second half of the operand.
"""

from dataclasses import replace

from ...targets.hazards import WGMMA_OPERAND
from ..context import Context
from ..kernel_ir import ops
from ..kernel_ir.nodes import Assign, Block, Call, Effect, Expr, For, Statement, Var, calls, map_statements, statements

_WAIT = Effect(ops.call("wait_for_wgmma"))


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

    def with_wait(loop: Statement) -> Block:
        if not isinstance(loop, For) or not any(map(reads_registers, loop.body)):
            return (loop,)
        return (replace(loop, body=(_WAIT, *loop.body)),)

    return map_statements(body, with_wait)
