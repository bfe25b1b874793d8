"""Expressions and statements.

Expressions are shallow trees over variables. A variable is assigned once, unless a loop carries it, as it does an
accumulator. Python's operators build index arithmetic, in which a plain `int` is a constant that folds.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any, Literal, TypeAlias

from ...ir import DType, MalformedIR

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Type:
    """A scalar has the shape (). A pointer's `dtype` is what it points to."""

    dtype: DType
    shape: Shape = ()
    kind: Literal["value", "pointer", "opaque"] = "value"

    def __str__(self) -> str:
        return f"{'*' if self.kind == 'pointer' else ''}{self.dtype.short}{list(self.shape) or ''}"


INT = Type(DType.I32)  # an index, which is 64 bits wide in a kernel whose offsets need that
OPAQUE = Type(DType.U8, kind="opaque")  # no tensor: a descriptor, a tuple, or nothing at all


class Expr:
    type: Type

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def shape(self) -> Shape:
        return self.type.shape

    def __add__(self, other: "Index") -> "Expr":
        return self if other == 0 else binary("+", self, other)

    def __radd__(self, other: int) -> "Expr":
        return self if other == 0 else binary("+", other, self)

    def __sub__(self, other: "Index") -> "Expr":
        return self if other == 0 else binary("-", self, other)

    def __rsub__(self, other: int) -> "Expr":
        return binary("-", other, self)

    def __mul__(self, other: "Index") -> "Index":
        return 0 if other == 0 else self if other == 1 else binary("*", self, other)

    def __rmul__(self, other: int) -> "Index":
        return 0 if other == 0 else self if other == 1 else binary("*", other, self)

    def __floordiv__(self, other: "Index") -> "Expr":
        return self if other == 1 else binary("//", self, other)

    def __rfloordiv__(self, other: int) -> "Index":
        return 0 if other == 0 else binary("//", other, self)

    def __mod__(self, other: "Index") -> "Expr":
        return binary("%", self, other)

    def __rmod__(self, other: int) -> "Index":
        return 0 if other == 0 else binary("%", other, self)


Index: TypeAlias = Expr | int


@dataclass(frozen=True)
class Var(Expr):
    name: str
    type: Type


@dataclass(frozen=True)
class Global(Expr):
    """A name from outside the function, such as a helper's or `tl.PropagateNan.ALL`."""

    name: str
    type: Type = OPAQUE


@dataclass(frozen=True)
class Call(Expr):
    """`function` is a sign ("+"), a name ("tl.dot"), a method (".to"), or "[]" to add axes.

    An argument that is no expression is known at compile time: a number, a text, a DType or a tuple.
    """

    function: str
    args: tuple[Any, ...]
    type: Type
    keywords: tuple[tuple[str, Any], ...] = ()


@dataclass(frozen=True)
class Induction(Expr):
    """`first` in a loop's first round, and `step` more in each one after. `advance_pointers` removes it."""

    first: Expr
    step: Index
    type: Type


@dataclass(frozen=True)
class Assign:
    targets: tuple[Var, ...]
    value: Expr


@dataclass(frozen=True)
class Effect:
    """A call that is made for what it does: a store, a hint or a wait."""

    call: Expr


@dataclass(frozen=True)
class Trap:
    """Stop the kernel if an index was out of range anywhere in the tile. `defer_traps` removes it."""

    outside: Expr


@dataclass(frozen=True)
class Comment:
    text: str


@dataclass(frozen=True)
class For:
    """A loop `over` "k" multiplies and one over "rows" takes their statistics. Neither stores anything."""

    over: Literal["k", "rows", "tiles"]
    counter: Var
    bounds: tuple[Index, Index, Index]
    body: "Block"
    hints: tuple[tuple[str, Any], ...] = ()


@dataclass(frozen=True)
class If:
    condition: Expr
    body: "Block"


Statement: TypeAlias = Assign | Effect | Trap | Comment | For | If
Block: TypeAlias = tuple[Statement, ...]

TESTS = ("==", "!=", "<", "<=", ">", ">=")


def broadcast(*shapes: Shape) -> Shape:
    sides = [set(lengths) - {1} or {1} for lengths in zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1)]
    if any(len(lengths) > 1 for lengths in sides):
        raise MalformedIR(f"Tiles of shapes {shapes} don't broadcast.")
    return tuple(map(math.prod, reversed(sides)))


def binary(sign: str, left: Expr | float, right: Expr | float) -> Expr:
    """A bare number takes the type of the value beside it. Integers widen, and floats must agree."""
    types = [operand.type for operand in (left, right) if isinstance(operand, Expr)] or [INT]
    if types[0].dtype is not types[-1].dtype and any(side.dtype.is_float and side.kind == "value" for side in types):
        raise MalformedIR(f"{sign} can't take {types[0]} and {types[1]}.")
    leader = max(types, key=lambda side: (side.kind == "pointer", side.dtype.bits))
    shape = broadcast(*(side.shape for side in types))
    return Call(sign, (left, right), Type(DType.BOOL, shape) if sign in TESTS else replace(leader, shape=shape))


def walk(value: Any) -> Iterator[Expr]:
    """Yields every expression within a value, which may also be a tuple or a list of them."""
    if isinstance(value, Expr):
        yield value
    match value:
        case Call(_, args, _, keywords):
            yield from walk((args, keywords))
        case Induction(first, step):
            yield from walk((first, step))
        case tuple() | list():
            for item in value:
                yield from walk(item)


def statements(block: Block) -> Iterator[Statement]:
    """Yields every statement of the block, including those in loops and branches."""
    for statement in block:
        yield statement
        if isinstance(statement, For | If):
            yield from statements(statement.body)


def operands(statement: Statement) -> Any:
    """Returns what a statement itself evaluates, without its body."""
    match statement:
        case Assign(_, value) | Effect(value) | Trap(value) | If(value):
            return value
        case For(_, _, bounds):
            return bounds
    return ()


def calls(block: Block, *functions: str) -> Iterator[Call]:
    """Yields every call of one of these functions, in any statement of the block."""
    for value in walk([operands(statement) for statement in statements(block)]):
        if isinstance(value, Call) and value.function in functions:
            yield value


def reads(statement: Statement) -> set[str]:
    return {value.name for value in walk(operands(statement)) if isinstance(value, Var)}


def writes(statement: Statement) -> list[str]:
    if isinstance(statement, For):
        return [statement.counter.name]
    return [target.name for target in statement.targets] if isinstance(statement, Assign) else []


def read_in(block: Block) -> set[str]:
    return {name for statement in statements(block) for name in reads(statement)}


def assigned_in(block: Block) -> set[str]:
    return {name for statement in statements(block) for name in writes(statement)}


def map_statements(block: Block, change: Callable[[Statement], Block]) -> Block:
    """Replace each statement by any number of others, the innermost first."""
    result: list[Statement] = []
    for statement in block:
        if isinstance(statement, For | If):
            statement = replace(statement, body=map_statements(statement.body, change))
        result += change(statement)
    return tuple(result)


def map_loops(block: Block, change: Callable[[For], Block]) -> Block:
    """Replaces each loop by any number of statements, the innermost first."""
    return map_statements(block, lambda statement: change(statement) if isinstance(statement, For) else (statement,))
