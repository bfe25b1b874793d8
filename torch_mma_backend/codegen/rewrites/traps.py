"""An index that is out of range is clamped where it is used, and stops the kernel afterwards."""

from dataclasses import replace

from ...ir import DType
from ..config import Context
from ..kernel_ir import ops
from ..kernel_ir.builder import Names
from ..kernel_ir.nodes import Assign, Block, Effect, For, If, Statement, Trap, binary, reads, writes


def defer_traps(body: Block, context: Context) -> Block:
    """Each trap moves to the end of its tile, since a branch in a K loop would break its pipeline."""
    names = Names.beside(body)

    def out_of(loop: For) -> tuple[list[Statement], list[Trap]]:
        """Takes the traps out of a loop, which then carries a flag for each index that changes in it."""
        varying = {name for statement in loop.body for name in writes(statement)}
        before: list[Statement] = []
        inside: list[Statement] = []
        traps = []
        for statement in loop.body:
            if isinstance(statement, Trap) and reads(statement) & varying:
                flag = names.var("ever_outside", statement.outside.type)
                before.append(Assign((flag,), ops.zeros(flag.shape, DType.BOOL)))
                inside.append(Assign((flag,), binary("|", flag, statement.outside)))
                traps.append(Trap(flag))
            elif isinstance(statement, Trap):
                traps.append(statement)
            else:
                inside.append(statement)
        return [*before, replace(loop, body=tuple(inside))], traps

    def to_the_end(block: Block) -> Block:
        kept: list[Statement] = []
        traps: list[Trap] = []
        for statement in block:
            if isinstance(statement, Trap):
                traps.append(statement)
            elif isinstance(statement, For) and statement.over != "tiles":
                loop, carried = out_of(statement)
                kept += loop
                traps += carried
            elif isinstance(statement, For | If):
                kept.append(replace(statement, body=to_the_end(statement.body)))
            else:
                kept.append(statement)
        instruction = context.target.arch.platform.trap
        return *kept, *(Effect(ops.call("trap_if_any", trap.outside, instruction)) for trap in traps)

    return to_the_end(body)
