"""An index that is out of range is clamped where it is used, and stops the kernel afterwards."""

from dataclasses import replace

from ...ir.dtype import DType
from ..config import Context
from ..kernel_ir import ops
from ..kernel_ir.builder import Names
from ..kernel_ir.nodes import Assign, Block, Effect, For, If, Statement, Trap, binary, reads, writes


def defer_traps(body: Block, context: Context) -> Block:
    """Each trap moves to the end of its tile, since a branch in a K loop would break its pipeline."""
    names = Names.beside(body)

    def out_of(loop: For) -> tuple[list[Statement], list[Trap]]:
        """The loop carries a flag for each index that changes in it."""
        varying = {name for each in loop.body for name in writes(each)}
        before: list[Statement] = []
        inside: list[Statement] = []
        traps = []
        for each in loop.body:
            if isinstance(each, Trap) and reads(each) & varying:
                flag = names.var("ever_outside", each.outside.type)
                before.append(Assign((flag,), ops.zeros(flag.shape, DType.BOOL)))
                inside.append(Assign((flag,), binary("|", flag, each.outside)))
                traps.append(Trap(flag))
            elif isinstance(each, Trap):
                traps.append(each)
            else:
                inside.append(each)
        return [*before, replace(loop, body=tuple(inside))], traps

    def to_the_end(block: Block) -> Block:
        kept: list[Statement] = []
        traps: list[Trap] = []
        for each in block:
            if isinstance(each, Trap):
                traps.append(each)
            elif isinstance(each, For) and each.over != "tiles":
                loop, carried = out_of(each)
                kept += loop
                traps += carried
            else:
                kept.append(replace(each, body=to_the_end(each.body)) if isinstance(each, For | If) else each)
        return *kept, *(
            Effect(ops.call("trap_if_any", each.outside, context.target.arch.platform.trap)) for each in traps
        )

    return to_the_end(body)
