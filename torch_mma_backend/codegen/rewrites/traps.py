"""An index that is out of range is clamped where it is used, and stops the kernel afterwards."""

from dataclasses import replace

from ...ir import DType
from ..config import Context
from ..kernel_ir import ops
from ..kernel_ir.builder import Names
from ..kernel_ir.nodes import Assign, Block, Effect, For, If, Statement, Trap, Type, Var, binary, reads, writes


def defer_traps(body: Block, context: Context) -> Block:
    """Each trap moves to the end of its tile, since a branch in a K loop would break its pipeline.

    In a persistent kernel it moves on to the kernel's end. That spares each tile a reduction over its warps, and a
    branch that ptxas must take to be divergent.
    """
    names = Names.beside(body)

    def out_of(loop: For) -> tuple[list[Statement], list[Trap]]:
        """Takes the traps out of a loop, which then carries a flag for each shape of index that changes in it."""
        statements = out_of_inner_loops(loop.body)
        varying = {name for statement in statements for name in writes(statement)}
        flags: dict[Type, Var] = {}
        inside: list[Statement] = []
        traps = []
        for statement in statements:
            if isinstance(statement, Trap) and reads(statement) & varying:
                kind = statement.outside.type
                flag = flags[kind] = flags.get(kind) or names.var("ever_outside", kind)
                inside.append(Assign((flag,), binary("|", flag, statement.outside)))
            elif isinstance(statement, Trap):
                traps.append(statement)
            else:
                inside.append(statement)
        cleared = [Assign((flag,), ops.zeros(flag.shape, DType.BOOL)) for flag in flags.values()]
        return [*cleared, replace(loop, body=tuple(inside))], [*traps, *map(Trap, flags.values())]

    def out_of_inner_loops(block: Block) -> list[Statement]:
        """Leaves each trap of a loop just behind it."""
        result: list[Statement] = []
        for statement in block:
            if isinstance(statement, For) and (statement.over != "tiles" or context.config.persistent):
                loop, traps = out_of(statement)
                result += *loop, *traps
            elif isinstance(statement, For | If):
                result.append(replace(statement, body=to_the_end(statement.body)))
            else:
                result.append(statement)
        return result

    def to_the_end(block: Block) -> Block:
        statements = out_of_inner_loops(block)
        kept = (statement for statement in statements if not isinstance(statement, Trap))
        traps = (statement for statement in statements if isinstance(statement, Trap))
        instruction = context.target.arch.platform.trap
        return *kept, *(Effect(ops.call("trap_if_any", trap.outside, instruction)) for trap in traps)

    return to_the_end(body)
