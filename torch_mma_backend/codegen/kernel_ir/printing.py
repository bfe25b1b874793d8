"""Prints a kernel's IR as a `@triton.jit` function. The `ast` module places an expression's parentheses."""

import ast
import math
from collections.abc import Sequence
from typing import Any

from ...ir import DType
from ..parameters import Parameter
from . import ops
from .nodes import Assign, Block, Call, Comment, Effect, For, Global, If, Statement, Var
from .ops import Bits

_ANNOTATIONS = {"constexpr": ": tl.constexpr", "fp64": ": tl.float64"}
ARITHMETIC = {
    "+": ast.Add, "-": ast.Sub, "*": ast.Mult, "/": ast.Div, "//": ast.FloorDiv, "%": ast.Mod,
    "&": ast.BitAnd, "|": ast.BitOr, "^": ast.BitXor, "<<": ast.LShift, ">>": ast.RShift,
}  # fmt: skip
_TESTS = {"==": ast.Eq, "!=": ast.NotEq, "<": ast.Lt, "<=": ast.LtE, ">": ast.Gt, ">=": ast.GtE}


def print_kernel(name: str, parameters: Sequence[Parameter], body: Block) -> str:
    declared = ", ".join(parameter.name + _ANNOTATIONS.get(parameter.type, "") for parameter in parameters)
    return "\n".join(["@triton.jit", f"def {name}({declared}):", *_block(body), ""])


def _block(block: Block) -> list[str]:
    return indented([line for statement in block for line in _statement(statement)])


def _statement(statement: Statement) -> list[str]:
    match statement:
        case Assign((target,), Call(sign, (left, right))) if sign in ARITHMETIC and left == target:
            return [f"{target.name} {sign}= {text(right)}"]
        case Assign(targets, value):
            return [f"{', '.join(target.name for target in targets)} = {text(value)}"]
        case Effect(call):
            return [text(call)]
        case Comment(words):
            return ["", f"# {words}"]
        case For(_, counter, bounds, body, hints):
            rounds = ops.call("tl.range" if hints else "range", *bounds, **dict(hints))
            return [f"for {counter.name} in {text(rounds)}:", *_block(body)]
        case If(condition, body):
            return [f"if {text(condition)}:", *_block(body)]
    raise AssertionError(statement)


def text(value: Any) -> str:
    return ast.unparse(_syntax(value))


def indented(lines: list[str]) -> list[str]:
    return [f"    {line}" if line else "" for line in lines]


def _syntax(value: Any) -> Any:
    match value:
        case Var(name) | Global(name):
            return ast.Name(name)
        case Call():
            return _call(value)
        case DType():
            return ast.Name(f"tl.{value.triton}")
        case Bits():
            return ast.Name(f"{value:#x}")
        case str() if value.isprintable() and not {'"', "\\"} & set(value):
            return ast.Name(f'"{value}"')
        case float() if not math.isfinite(value):
            return ast.Name(f'float("{value}")')
        case tuple():
            return ast.Tuple(list(map(_syntax, value)))
        case list():
            return ast.List(list(map(_syntax, value)))
    return ast.Slice() if value is ... else ast.Constant(value)


def _call(call: Call) -> ast.expr:
    function, args = call.function, list(map(_syntax, call.args))
    if function in ARITHMETIC:
        return ast.BinOp(args[0], ARITHMETIC[function](), args[1])
    if function in _TESTS:
        return ast.Compare(args[0], [_TESTS[function]()], args[1:])
    match function:
        case "~":
            return ast.UnaryOp(ast.Invert(), args[0])
        case "[]":
            return ast.Subscript(*args)
        case "if":
            return ast.IfExp(*args)
    keywords = [ast.keyword(name, _syntax(value)) for name, value in call.keywords]
    if function.startswith("."):
        return ast.Call(ast.Attribute(args[0], function[1:]), args[1:], keywords)
    return ast.Call(ast.Name(function), args, keywords)
