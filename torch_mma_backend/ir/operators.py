"""The operators of programs. Each is one row of one table: its types, its cost, its Triton and its reference."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum

import torch

from .dtype import DType


class Takes(StrEnum):
    """The types of an operator's arguments, which are all alike."""

    ANY = "any type"
    NUMBERS = "numbers"
    FLOATS = "floats"
    BITS = "integers or booleans"

    def includes(self, dtype: DType) -> bool:
        if self is Takes.NUMBERS:
            return dtype is not DType.BOOL
        return self is Takes.ANY or dtype.is_float == (self is Takes.FLOATS)


@dataclass(frozen=True)
class Operator:
    """An arithmetic op. `triton` is a function's name or a Python operator's sign; `reference` is the same in torch."""

    name: str
    arity: int
    takes: Takes
    cost: int  # instructions for each element, roughly
    triton: str
    reference: Callable[..., torch.Tensor]
    is_test: bool = False  # its result is a boolean


@dataclass(frozen=True)
class Structural:
    """An op that is no arithmetic: it brings a value into a program, or changes its type or its shape."""

    name: str
    fields: str  # the fields of `Op` that it sets
    arities: tuple[int, ...]
    cost: int
    meaning: str


def _function(name: str, cost: int, home: str = "libdevice", arity: int = 1) -> Operator:
    """Returns the row of a function of floats that ATen, torch and Triton all know by this name."""
    return Operator(name, arity, Takes.FLOATS, cost, f"{home}.{name}", getattr(torch, name))


def _test(name: str, sign: str) -> Operator:
    return Operator(name, 2, Takes.ANY, 1, sign, getattr(torch, name), is_test=True)


_ROWS = (
    Operator("add", 2, Takes.NUMBERS, 1, "+", torch.add),
    Operator("sub", 2, Takes.NUMBERS, 1, "-", torch.sub),
    Operator("mul", 2, Takes.NUMBERS, 1, "*", torch.mul),
    Operator("div", 2, Takes.FLOATS, 4, "/", torch.div),
    Operator("abs", 1, Takes.NUMBERS, 1, "tl.abs", torch.abs),
    Operator("maximum", 2, Takes.ANY, 1, "tl.maximum", torch.maximum),
    Operator("minimum", 2, Takes.ANY, 1, "tl.minimum", torch.minimum),
    Operator("where", 3, Takes.ANY, 1, "tl.where", torch.where),  # its first argument is a boolean
    Operator("and", 2, Takes.BITS, 1, "&", torch.bitwise_and),
    Operator("or", 2, Takes.BITS, 1, "|", torch.bitwise_or),
    Operator("xor", 2, Takes.BITS, 1, "^", torch.bitwise_xor),
    Operator("not", 1, Takes.BITS, 1, "~", torch.bitwise_not),
    Operator("shl", 2, Takes.BITS, 1, "<<", torch.bitwise_left_shift),
    Operator("shr", 2, Takes.BITS, 1, ">>", torch.bitwise_right_shift),
    Operator("quotient", 2, Takes.BITS, 4, "//", torch.floor_divide),  # of integers that are not negative
    _test("eq", "=="),
    _test("ne", "!="),
    _test("lt", "<"),
    _test("le", "<="),
    _test("gt", ">"),
    _test("ge", ">="),
    _function("asinh", 20),
    _function("atan", 20),
    _function("ceil", 1, "tl"),
    _function("cos", 20),
    _function("cosh", 20),
    _function("erf", 20, "tl"),
    _function("erfc", 20),
    _function("exp", 3),  # `tl.exp` loses up to 6 bits where the argument is large
    _function("exp2", 2, "tl"),
    _function("expm1", 20),
    _function("floor", 1, "tl"),
    _function("fmod", 20, arity=2),
    _function("log", 16, "tl"),
    _function("log10", 20),
    _function("log1p", 20),
    _function("log2", 16, "tl"),
    _function("pow", 20, arity=2),
    _function("rsqrt", 2),
    _function("sin", 20),
    _function("sinh", 20),
    _function("sqrt", 8),
    _function("tan", 20),
    _function("tanh", 20),
    _function("trunc", 1),
)
OPERATORS = {row.name: row for row in _ROWS}

_STRUCTURAL_ROWS = (
    Structural("load", "memory", (0, 1), 0, "reads a tensor; a gather takes its index as the argument"),
    Structural("partials", "memory reduction", (0,), 1, "sums a workspace over the splits of K"),
    Structural("scalar", "memory", (0,), 0, "the value of a 0-d tensor on the host"),
    Structural("position", "memory", (0,), 1, "the offset that an access gives, as an arange holds it"),
    Structural("checked", "memory", (1,), 3, "its argument as a position of an indexed dimension, or an error"),
    Structural("constant", "literal", (0,), 0, "a number"),
    Structural("size", "size", (0,), 0, "a symbolic size"),
    Structural("product", "index", (0,), 0, "an accumulator, after its K loops"),
    Structural("statistic", "index", (0,), 0, "one of the region's row statistics"),
    Structural("reduce", "reduction", (1,), 2, "combines runs of its argument along m or n"),
    Structural("top", "reduction", (1,), 8, "its argument's best values, or as int64 their positions"),
    Structural("keys", "reduction", (1,), 8, "the best that one sweep finds, each value and position as one int64"),
    Structural("softmax", "reduction", (1, 2), 6, "its argument's softmax along n; a second argument is a sink"),
    Structural("softmax_state", "index", (0,), 0, "the maximum (0) or the sum (1) of a softmax over a split's keys"),
    Structural("merged", "reduction", (3, 4), 4, "attention, from each split's result, maximum and sum, and a sink"),
    Structural("cast", "", (1,), 1, "converts its argument"),
    Structural("bitcast", "", (1,), 0, "its argument's bits, as another type of the same width"),
)
STRUCTURAL = {row.name: row for row in _STRUCTURAL_ROWS}


def cost_of(kind: str) -> int:
    return OPERATORS[kind].cost if kind in OPERATORS else STRUCTURAL[kind].cost
