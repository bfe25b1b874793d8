"""Lowering emits each value where it is used. These move out what a loop need not repeat, and drop what is unused."""

from collections import Counter
from dataclasses import replace

from ..config import Context
from ..kernel_ir import nodes
from ..kernel_ir.nodes import Assign, Block, Effect, For, If, Induction, Statement, reads, statements, writes


def hoist_invariants(body: Block, context: Context) -> Block:
    """Computes before a loop along K what is the same in every round, such as a column's scale.

    Such a loop stores nothing, so loads may move too.
    """
    assignments = Counter(name for statement in statements(body) for name in writes(statement))

    def hoist(loop: For) -> Block:
        if loop.over == "tiles":
            return (loop,)
        varying = nodes.assigned_in((loop,))
        before: list[Statement] = []
        inside: list[Statement] = []
        for statement in loop.body:
            is_pure = isinstance(statement, Assign) and not isinstance(statement.value, Induction)
            if is_pure and not reads(statement) & varying and all(assignments[name] == 1 for name in writes(statement)):
                varying -= set(writes(statement))
                before.append(statement)
            else:
                inside.append(statement)
        return *before, replace(loop, body=tuple(inside))

    return nodes.map_loops(body, hoist)


def advance_pointers(body: Block, context: Context) -> Block:
    """Pointers that move by a constant step are made before the loop, which then only adds that step."""

    def advance(loop: For) -> Block:
        before: list[Statement] = []
        inside: list[Statement] = []
        steps: list[Statement] = []
        for statement in loop.body:
            if isinstance(statement, Assign) and isinstance(statement.value, Induction):
                before.append(Assign(statement.targets, statement.value.first))
                steps.append(Assign(statement.targets, statement.targets[0] + statement.value.step))
            else:
                inside.append(statement)
        return *before, replace(loop, body=(*inside, *steps))

    return nodes.map_loops(body, advance)


def remove_dead_code(body: Block, context: Context) -> Block:
    """Keeps the effects, the assignments that they depend on, and the loops and branches around those."""
    live: set[str] = set()

    def is_needed(statement: Statement) -> bool:
        if isinstance(statement, For | If):
            return any(map(is_needed, statement.body))
        return isinstance(statement, Effect) or not live.isdisjoint(writes(statement))

    backwards, count = list(statements(body))[::-1], -1
    while count < len(live):
        count = len(live)
        for statement in backwards:
            if is_needed(statement):
                live |= reads(statement)

    def unless_dead(statement: Statement) -> Block:
        return () if isinstance(statement, Assign | For | If) and not is_needed(statement) else (statement,)

    return nodes.map_statements(body, unless_dead)
