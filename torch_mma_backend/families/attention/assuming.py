"""What becomes of the scores once some comparisons are known: a bound on them, and a shorter program for them.

`s + where(key <= query, 0, -3.4e38)` is about -3.4e38 where the comparison fails, and is `s` where it holds.

The bound rests on one assumption about a key that is never read. Its product with a query fits the operands' type, and
that and whatever else goes into its score are numbers below `MODERATE`. A tensor along the keys may also hold -inf.
"""

import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import replace

import torch

from ...ir import Builder, DType, Op, Program
from ...ir.operators import OPERATORS
from ...ir.program import number
from ...ir.values import rounded

Interval = tuple[float, float]  # the least and the greatest value, both included

MODERATE = 2.0**50
_ANYTHING = (-math.inf, math.inf)
_LARGEST_INTEGER = 2.0**63
_ON_CORNERS: dict[str, Callable[[float, float], float]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "maximum": max,
    "minimum": min,
}


def greatest_score(scores: Program, known: Mapping[int, bool], multiplied: DType) -> float:
    """Bounds the scores where the `known` values hold. `multiplied` is the type of the queries and the keys."""
    intervals: list[Interval] = []
    for value, op in enumerate(scores):
        if value in known:
            intervals.append((known[value], known[value]))
        elif op.kind == "product":
            most = min(torch.finfo(multiplied.torch).max, MODERATE)
            intervals.append((-most, most))
        else:
            intervals.append(_interval(op, [intervals[arg] for arg in op.args]))
    return intervals[-1][1]


def simplified(scores: Program, known: Mapping[int, bool]) -> Program:
    """Returns a program that gives the same scores where the `known` values hold."""
    builder = Builder()
    values: list[int] = []
    for value, op in enumerate(scores):
        if value in known:
            values.append(builder.constant(known[value], DType.BOOL))
        else:
            values.append(_folded(builder, replace(op, args=tuple(values[arg] for arg in op.args))))
    return builder.finish([values[-1]])[0]


def _folded(builder: Builder, op: Op) -> int:
    """Adds an op to the builder, or returns what its constant arguments make of it."""
    constants = {arg: number(builder.ops[arg]) for arg in op.args if builder.ops[arg].kind == "constant"}
    if op.kind == "cast":
        source = builder.ops[op.args[0]]
        if source.kind == "where" and op.dtype.is_float and all(builder.ops[arg].literal for arg in source.args[1:]):
            return builder.apply("where", source.args[0], *(builder.cast(arg, op.dtype) for arg in source.args[1:]))
        return builder.cast(op.args[0], op.dtype)
    if op.kind == "where" and op.args[0] in constants:
        return op.args[1 if constants[op.args[0]] else 2]
    if op.kind in OPERATORS and constants.keys() == set(op.args):
        low, high = _interval(op, [(constants[arg], constants[arg]) for arg in op.args])
        if low == high:
            return builder.constant(low, op.dtype)
    if op.kind == "sub" and constants.get(op.args[1]) == 0:
        return op.args[0]
    if op.kind in ("add", "mul") or (op.kind in ("and", "or") and op.dtype is DType.BOOL):
        for constant, other in op.args, op.args[::-1]:
            if constants.get(constant) == (op.kind in ("mul", "and")):
                return other
            if constant in constants and op.kind in ("and", "or"):
                return constant
    return builder.add(op)


def _interval(op: Op, args: list[Interval]) -> Interval:
    """Bounds an op's value, given the bounds of its arguments."""
    found = _unrounded(op, args)
    if op.dtype is DType.BOOL:
        return (0, 1) if found is None else found
    if not op.dtype.is_float:
        limits = torch.iinfo(op.dtype.torch)
        fits = found is not None and limits.min <= found[0] and found[1] <= limits.max
        return (int(found[0]), int(found[1])) if found and fits else (limits.min, limits.max)
    if found is None:
        if op.kind != "load" and any(abs(end) > _LARGEST_INTEGER for arg in args for end in arg):
            return _ANYTHING  # a mask's own number may have gone into it
        most = min(torch.finfo(op.dtype.torch).max, MODERATE)
        may_be_a_mask = op.memory is not None and (op.memory.gather or "n" in op.memory.access.axes)
        return -math.inf if may_be_a_mask else -most, most
    low, high = (rounded(end, op.dtype) for end in found)
    return (low, high) if low <= high else _ANYTHING


def _unrounded(op: Op, args: list[Interval]) -> Interval | None:
    """Returns the bounds of an op in exact arithmetic, or None if there is no rule for it."""
    is_exact = all(low == high for low, high in args)
    match op.kind:
        case "constant":
            return number(op), number(op)
        case "where":
            chosen = [args[1 if truth else 2] for truth in args[0]]
            return min(low for low, _ in chosen), max(high for _, high in chosen)
        case "cast" if op.dtype is DType.BOOL:
            return (args[0][0] != 0, args[0][0] != 0) if is_exact else None
        case "cast":
            return args[0]
        case "tanh":
            return -1, 1
        case "not" if op.dtype is DType.BOOL:
            return not args[0][1], not args[0][0]
        case "and" | "or" if op.dtype is DType.BOOL:
            combine = min if op.kind == "and" else max
            return combine(low for low, _ in args), combine(high for _, high in args)
        case "eq" | "ne" | "lt" | "le" | "gt" | "ge" if is_exact:
            truth = getattr(operator, op.kind)(args[0][0], args[1][0])
            return truth, truth
    if op.kind not in _ON_CORNERS or (op.kind == "div" and not (args[1][0] > 0 or args[1][1] < 0)):
        return None
    corners = [_ON_CORNERS[op.kind](left, right) for left in args[0] for right in args[1]]
    return _ANYTHING if any(map(math.isnan, corners)) else (min(corners), max(corners))
