"""Some chips sum fp8 products in about 14 bits. Their partial sums are added up in f32 instead."""

from dataclasses import replace

from ...analysis.accumulator import promotion_interval
from ...ir.sizes import cdiv
from ..config import Context
from ..kernel_ir import ops
from ..kernel_ir.builder import Names
from ..kernel_ir.nodes import Assign, Block, Call, For, If, Statement, Var, binary, map_loops, map_statements


def promote_fp8_sums(body: Block, context: Context) -> Block:
    """Dots go into a partial sum, which joins the accumulator after each `promotion_interval` of K."""
    interval, depth = promotion_interval(context.region.types, context.target), context.config.tile[2]
    if not interval:
        return body
    names = Names.beside(body)

    def every_round(statement: Statement) -> Block:
        if not (found := _accumulating_dot(statement)):
            return (statement,)
        accumulator, dot = found
        # With 0 here, Triton would fold the addition back into the dot.
        alone = replace(dot, args=dot.args[:2], keywords=(*dot.keywords, ("max_num_imprecise_acc", depth)))
        return (Assign((accumulator,), accumulator + alone),)

    def every_few_rounds(loop: For) -> Block:
        partials: dict[Var, Var] = {}
        inside: list[Statement] = []
        for statement in loop.body:
            if found := _accumulating_dot(statement):
                accumulator, dot = found
                partial = partials[accumulator] = partials.get(accumulator) or names.var("partial", accumulator.type)
                statement = Assign((partial,), replace(dot, args=(*dot.args[:2], partial)))
            inside.append(statement)
        if not partials:
            return (loop,)
        clear = tuple(Assign((partial,), ops.zeros(partial.shape, partial.dtype)) for partial in partials.values())
        promote = tuple(Assign((total,), total + partial) for total, partial in partials.items())
        is_due = binary("==", loop.counter % interval, interval - depth)
        length = loop.bounds[1]
        ends_when_due = isinstance(length, int) and cdiv(length, depth) * depth % interval == 0
        rest = () if ends_when_due else promote
        return *clear, replace(loop, body=(*inside, If(is_due, promote + clear))), *rest

    return map_loops(body, every_few_rounds) if interval > depth else map_statements(body, every_round)


def _accumulating_dot(statement: Statement) -> tuple[Var, Call] | None:
    match statement:
        case Assign((accumulator,), Call("tl.dot", (_, _, _)) as dot):
            return accumulator, dot
    return None
