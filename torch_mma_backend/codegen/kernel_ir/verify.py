"""Checks what no single expression can: scopes, the types of carried values, and that lowering is complete."""

from collections.abc import Iterable

from ...ir.verify import MalformedIR
from .nodes import OPAQUE, Assign, Block, For, If, Induction, Trap, Type, Var, operands, walk


def verify_kernel(body: Block, parameters: Iterable[Var]) -> None:
    _verify(body, {each.name: each.type for each in parameters})


def _verify(block: Block, visible: dict[str, Type]) -> None:
    for statement in block:
        for each in walk(operands(statement)):
            if isinstance(each, Induction) or isinstance(statement, Trap):
                raise MalformedIR(f"A kernel still holds what its rewrites should have lowered: {statement}.")
            if isinstance(each, Var) and visible.get(each.name) != each.type:
                raise MalformedIR(f"A kernel reads {each.name} as {each.type}, where it is {visible.get(each.name)}.")
        if isinstance(statement, For):
            _verify(statement.body, visible | {statement.counter.name: statement.counter.type})
        elif isinstance(statement, If):
            _verify(statement.body, dict(visible))
        elif isinstance(statement, Assign):
            given = statement.value.type
            for target in statement.targets:
                if visible.setdefault(target.name, target.type) != target.type or given not in (target.type, OPAQUE):
                    raise MalformedIR(f"A kernel assigns {given} to {target.name}, which is {visible[target.name]}.")
