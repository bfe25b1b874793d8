"""Builds expressions. Each function works out its result's type, and refuses arguments that don't fit."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

from ...ir import DType, MalformedIR, Size
from ...ir.sizes import cdiv, is_static, monomials
from .nodes import INT, OPAQUE, Call, Expr, Index, Shape, Type, Var, binary, broadcast


class Bits(int):
    """An integer that reads best in hexadecimal."""


def call(function: str, *args: Any, gives: Type = OPAQUE, **keywords: Any) -> Expr:
    """Builds a call whose result has the type `gives`. Keywords that are None are left out."""
    return Call(function, args, gives, tuple((name, value) for name, value in keywords.items() if value is not None))


def size(value: Size) -> Index:
    """Turns a symbolic size into index arithmetic, such as `2 * s0 * s1 + 5`."""
    if is_static(value):
        return value
    terms = sorted(
        ((sorted(symbol.name for symbol in factors), coefficient) for coefficient, factors in monomials(value)),
        key=lambda term: (not term[0], term[1] < 0, term[0]),
    )
    result: Index = 0
    for names, coefficient in terms:
        subtracts = coefficient < 0 and result != 0
        term: Index = -coefficient if subtracts else coefficient
        for name in names:
            term *= Var(name, INT)
        result = result - term if subtracts else result + term
    return result


def total(terms: Iterable[Index]) -> Index:
    """Adds the terms, with their constants gathered at the end."""
    terms = list(terms)
    variable = [term for term in terms if isinstance(term, Expr)]
    constant = sum(term for term in terms if isinstance(term, int))
    return reduce(Expr.__add__, variable) + constant if variable else constant


def count_tiles(extent: Index, tile: int) -> Index:
    return cdiv(extent, tile) if isinstance(extent, int) else (extent + (tile - 1)) // tile


def both(conditions: Iterable[Expr | None]) -> Expr | None:
    present = [condition for condition in conditions if condition is not None]
    return reduce(lambda left, right: binary("&", left, right), present) if present else None


def arange(length: int) -> Expr:
    return call("tl.arange", 0, length, gives=Type(DType.I32, (length,)))


def zeros(shape: Shape, dtype: DType) -> Expr:
    return call("tl.zeros", shape, dtype, gives=Type(dtype, shape))


def full(value: Expr | float, dtype: DType, shape: Shape = ()) -> Expr:
    """Builds a constant. Triton keeps only six decimals of a bf16 literal, so a small one is written as an f32."""
    if dtype is DType.BF16 and isinstance(value, float) and 0 < abs(value) < 2**-10:
        return cast(full(value, DType.F32, shape), dtype)
    return call("tl.full", shape, value, dtype, gives=Type(dtype, shape))


def cast(value: Expr, dtype: DType, **how: Any) -> Expr:
    return call(".to", value, dtype, gives=Type(dtype, value.shape), **how)


def bitcast(value: Expr, dtype: DType) -> Expr:
    _require(value.dtype.bits == dtype.bits, f"{value.type} has not the bits of {dtype}")
    return cast(value, dtype, bitcast=True)


def where(condition: Expr, then: Expr | float, otherwise: Expr | float) -> Expr:
    _require(condition.dtype is DType.BOOL, f"a condition can't be {condition.type}")
    chosen = binary("+", then, otherwise).type
    shape = broadcast(condition.shape, chosen.shape)
    return call("tl.where", condition, then, otherwise, gives=replace(chosen, shape=shape))


def place(vector: Expr, dim: int, rank: int) -> Expr:
    """Makes a vector the dimension `dim` of a tile, as `vector[:, None]` does."""
    (length,) = vector.shape
    if rank == 1:
        return vector
    pattern = tuple(... if axis == dim else None for axis in range(rank))
    shape = tuple(length if axis == dim else 1 for axis in range(rank))
    return call("[]", vector, pattern, gives=replace(vector.type, shape=shape))


def reshape(value: Expr, shape: Sequence[int]) -> Expr:
    _require(math.prod(shape) == math.prod(value.shape), f"{value.type} can't be reshaped to {shape}")
    if isinstance(value, Call) and value.function == "tl.reshape":
        return reshape(value.args[0], shape)
    if value.shape == tuple(shape):
        return value
    return call("tl.reshape", value, tuple(shape), gives=replace(value.type, shape=tuple(shape)))


def permute(value: Expr, order: Sequence[int]) -> Expr:
    if list(order) == sorted(order):
        return value
    shape = tuple(value.shape[dim] for dim in order)
    return call("tl.permute", value, tuple(order), gives=replace(value.type, shape=shape))


def transpose(value: Expr) -> Expr:
    return call("tl.trans", value, gives=replace(value.type, shape=value.shape[::-1]))


def join(first: Expr, second: Expr) -> Expr:
    _require(first.type == second.type, f"{first.type} and {second.type} can't be joined")
    return call("tl.join", first, second, gives=replace(first.type, shape=(*first.shape, 2)))


def repeat_to(value: Expr, shape: Shape) -> Expr:
    """Repeat each element of a matrix along the sides that are shorter than `shape`'s, and longer than 1."""
    for dim, helper in enumerate(("repeat_rows", "repeat_columns")[: len(value.shape)]):
        if 1 < value.shape[dim] < shape[dim]:
            longer = (*value.shape[:dim], shape[dim], *value.shape[dim + 1 :])
            value = call(helper, value, shape[dim] // value.shape[dim], gives=replace(value.type, shape=longer))
    return value


def fill(value: Expr, shape: Shape) -> Expr:
    """Repeats and broadcasts a value to exactly this shape."""
    value = repeat_to(value, shape)
    _require(broadcast(value.shape, shape) == shape, f"{value.type} is larger than {shape}")
    return value if value.shape == shape else call("tl.broadcast_to", value, shape, gives=Type(value.dtype, shape))


def load(pointers: Expr, mask: Expr | None, other: float | None = None, **hints: Any) -> Expr:
    _require(pointers.type.kind == "pointer", f"{pointers.type} is no pointer")
    gives = Type(pointers.dtype, broadcast(pointers.shape, mask.shape if mask else ()))
    return call("tl.load", pointers, gives=gives, mask=mask, other=other if mask else None, **hints)


def store(pointers: Expr, value: Expr, mask: Expr | None) -> Expr:
    fits = value.dtype is pointers.dtype and broadcast(pointers.shape, value.shape) == pointers.shape
    _require(fits and pointers.type.kind == "pointer", f"{value.type} can't be stored through {pointers.type}")
    return call("tl.store", pointers, value, mask=mask)


def dot(left: Expr, right: Expr, accumulator: Expr | None, dtype: DType, **options: Any) -> Expr:
    gives = Type(dtype, (left.shape[0], right.shape[1]))
    fits = left.shape[1] == right.shape[0] and left.dtype.bits == right.dtype.bits
    _require(fits and (accumulator is None or accumulator.type == gives), f"{left.type} @ {right.type} doesn't fit")
    args = (left, right) if accumulator is None else (left, right, accumulator)
    return call("tl.dot", *args, gives=gives, **options, out_dtype=dtype)


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise MalformedIR(f"In a kernel, {problem}.")
