"""Expressions as Python. The `ast` module places the parentheses."""

import ast
import math
from typing import Any

from ...ir.dtype import DType
from ..kernel_ir.nodes import Call, Global, Var
from ..kernel_ir.ops import Bits

ARITHMETIC = {
    "+": ast.Add, "-": ast.Sub, "*": ast.Mult, "/": ast.Div, "//": ast.FloorDiv, "%": ast.Mod,
    "&": ast.BitAnd, "|": ast.BitOr, "^": ast.BitXor, "<<": ast.LShift, ">>": ast.RShift,
}  # fmt: skip
_TESTS = {"==": ast.Eq, "!=": ast.NotEq, "<": ast.Lt, "<=": ast.LtE, ">": ast.Gt, ">=": ast.GtE}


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
        case str():
            return (
                ast.Name(f'"{value}"') if value.isprintable() and not {'"', "\\"} & set(value) else ast.Constant(value)
            )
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
