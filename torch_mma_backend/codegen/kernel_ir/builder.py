"""Collects a kernel's statements, and verifies the finished body."""

import builtins
import keyword
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Literal, overload

from ...ir import MalformedIR
from . import nodes
from .nodes import OPAQUE, Assign, Block, Expr, For, If, Index, Induction, Statement, Trap, Type, Var


class Names:
    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = {*taken, *keyword.kwlist, *vars(builtins), "tl", "libdevice"}

    @staticmethod
    def beside(block: Block) -> "Names":
        """Returns a source of names that the block doesn't use yet."""
        return Names(nodes.read_in(block) | nodes.assigned_in(block))

    def fresh(self, stem: str) -> str:
        name, count = stem, 0
        while name in self._taken:
            count += 1
            name = f"{stem}_{count}"
        self._taken.add(name)
        return name

    def var(self, stem: str, holds: Type) -> Var:
        return Var(self.fresh(stem), holds)


class KernelBuilder(Names):
    def __init__(self, taken: Iterable[str]) -> None:
        super().__init__(taken)
        self._open: list[list[Statement]] = [[]]

    @property
    def block(self) -> Block:
        return tuple(self._open[0])

    def add(self, statement: Statement) -> None:
        self._open[-1].append(statement)

    def let(self, stem: str, value: Expr) -> Var:
        (var,) = self.unpack(value, **{stem: value.type})
        return var

    @overload
    def name(self, stem: str, value: Expr) -> Expr: ...
    @overload
    def name(self, stem: str, value: Index) -> Index: ...
    def name(self, stem: str, value: Index) -> Index:
        """Assigns an expression to a new variable, but returns a number or a variable as it is."""
        return value if isinstance(value, int | Var) else self.let(stem, value)

    def unpack(self, value: Expr, /, **results: Type) -> tuple[Var, ...]:
        """Assigns each result of a call to a new variable. The keywords give their names and types."""
        targets = tuple(self.var(stem, holds) for stem, holds in results.items())
        self.add(Assign(targets, value))
        return targets

    def update(self, var: Var, value: Expr) -> None:
        self.add(Assign((var,), value))

    @contextmanager
    def loop(
        self, over: Literal["k", "rows", "tiles"], counter: Var, bounds: tuple[Index, Index, Index], **hints: Any
    ) -> Iterator[None]:
        self._open.append([])
        yield
        self.add(For(over, counter, bounds, tuple(self._open.pop()), tuple(hints.items())))

    @contextmanager
    def when(self, condition: Expr | None) -> Iterator[None]:
        """Opens an `if`. With no condition, the statements run always."""
        if condition is None:
            yield
            return
        self._open.append([])
        yield
        self.add(If(condition, tuple(self._open.pop())))


def verify_kernel(body: Block, parameters: Iterable[Var]) -> None:
    """Checks what no single expression can: scopes, the types of carried values, and that lowering is complete."""
    _verify(body, {parameter.name: parameter.type for parameter in parameters})


def _verify(block: Block, visible: dict[str, Type]) -> None:
    for statement in block:
        for value in nodes.walk(nodes.operands(statement)):
            if isinstance(value, Induction) or isinstance(statement, Trap):
                raise MalformedIR(f"A kernel still holds what its rewrites should have lowered: {statement}.")
            if isinstance(value, Var) and (known := visible.get(value.name)) != value.type:
                raise MalformedIR(f"A kernel reads {value.name} as {value.type}, where it is {known}.")
        if isinstance(statement, For):
            _verify(statement.body, visible | {statement.counter.name: statement.counter.type})
        elif isinstance(statement, If):
            _verify(statement.body, dict(visible))
        elif isinstance(statement, Assign):
            given = statement.value.type
            for target in statement.targets:
                if visible.setdefault(target.name, target.type) != target.type or given not in (target.type, OPAQUE):
                    raise MalformedIR(f"A kernel assigns {given} to {target.name}, which is {visible[target.name]}.")
