"""Writes records as JSON text and reads them back, so that a compiled graph can carry them into another process."""

import dataclasses
import json
import math
import types
import typing
from enum import Enum
from functools import cache
from typing import Any, TypeVar

import sympy

from .sizes import Symbol, monomials, normal

T = TypeVar("T")


def dumps(record: object) -> str:
    return json.dumps(to_data(record), separators=(",", ":"))


def loads(cls: type[T], text: str) -> T:
    return from_data(cls, json.loads(text))


def to_data(value: Any) -> Any:
    """Returns a record as JSON's types, without the fields that are at their default."""
    if dataclasses.is_dataclass(value):
        fields = ((field, getattr(value, field.name)) for field in dataclasses.fields(value))
        return {field.name: to_data(item) for field, item in fields if item != field.default}
    if isinstance(value, tuple):
        return [to_data(item) for item in value]
    if isinstance(value, sympy.Expr):
        return {"sum": [[c, [symbol.facts for symbol in factors]] for c, factors in monomials(value)]}
    return value


def from_data(hint: Any, data: Any) -> Any:
    if isinstance(data, dict) and "sum" in data:
        return normal(sum(c * math.prod(Symbol(*facts) for facts in factors) for c, factors in data["sum"]))
    if data is None:
        return None
    args = typing.get_args(hint)
    if typing.get_origin(hint) in (types.UnionType, typing.Union):
        return from_data(args[0], data)
    if typing.get_origin(hint) is tuple:
        hints = [args[0]] * len(data) if args[-1] is Ellipsis else args
        return tuple(from_data(*pair) for pair in zip(hints, data, strict=True))
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        return hint(**{name: from_data(field_types(hint)[name], item) for name, item in data.items()})
    return hint(data) if isinstance(hint, type) and issubclass(hint, Enum) else data


@cache
def field_types(cls: Any) -> dict[str, Any]:
    hints = typing.get_type_hints(cls)
    return {field.name: hints[field.name] for field in dataclasses.fields(cls)}
