"""Lowering emits each value where it is used. These move out what a loop need not repeat, and drop what is unused."""

from collections import Counter
from dataclasses import replace

from ..config import Context
from ..kernel_ir.nodes import (
    Assign,
    Block,
    Effect,
    For,
    If,
    Induction,
    Statement,
    map_statements,
    reads,
    statements,
    writes,
)


def hoist_invariants(body: Block, context: Context) -> Block:
    """What is the same in every round of a loop along K, such as a column's scale, is computed before it.

    Such a loop stores nothing, so loads may move too.
    """
    assignments = Counter(name for each in statements(body) for name in writes(each))

    def hoist(loop: Statement) -> Block:
        if not isinstance(loop, For) or loop.over == "tiles":
            return (loop,)
        varying = {name for each in statements((loop,)) for name in writes(each)}
        before: list[Statement] = []
        inside: list[Statement] = []
        for each in loop.body:
            is_pure = isinstance(each, Assign) and not isinstance(each.value, Induction)
            if is_pure and not reads(each) & varying and all(assignments[name] == 1 for name in writes(each)):
                varying -= set(writes(each))
                before.append(each)
            else:
                inside.append(each)
        return *before, replace(loop, body=tuple(inside))

    return map_statements(body, hoist)


def advance_pointers(body: Block, context: Context) -> Block:
    """Pointers that move by a constant step are made before the loop, which then only adds that step."""

    def advance(loop: Statement) -> Block:
        if not isinstance(loop, For):
            return (loop,)
        before: list[Statement] = []
        inside: list[Statement] = []
        steps: list[Statement] = []
        for each in loop.body:
            if isinstance(each, Assign) and isinstance(each.value, Induction):
                before.append(Assign(each.targets, each.value.first))
                steps.append(Assign(each.targets, each.targets[0] + each.value.step))
            else:
                inside.append(each)
        return *before, replace(loop, body=(*inside, *steps))

    return map_statements(body, advance)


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
        for each in backwards:
            if is_needed(each):
                live |= reads(each)
    return map_statements(
        body, lambda each: () if isinstance(each, Assign | For | If) and not is_needed(each) else (each,)
    )
