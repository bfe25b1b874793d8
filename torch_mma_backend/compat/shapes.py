"""torch's symbolic sizes and fake tensors."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import sympy
import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true
from torch.utils._sympy import functions

__all__ = ["statically_known_true"]


def expression(size: torch.SymInt) -> sympy.Expr:
    return size.node.expr


def example_value(size: int | torch.SymInt) -> Any:
    """Return the size in the traced call, or None if it depends on data. It adds no guard, so it is only a guess."""
    return size if isinstance(size, int) else size.node.hint


def expected(size: int | torch.SymInt, least: int) -> int:
    """Return a size's value in the traced call, raised to `least` if it is dynamic and may be. This adds no guard."""
    if isinstance(size, int):
        return size
    high = proven_range(size, expression(size))[1]
    return max(example_value(size) or 0, least if high is None else min(least, high))


def make_static(size: int | torch.SymInt) -> None:
    """Guard on the traced value of each symbol in a size, unless the program has marked one of them as dynamic."""
    if isinstance(size, int) or unbacked_symbols(size):
        return
    environment: Any = size.node.shape_env
    symbols = expression(size).free_symbols
    for tracked in environment.tracked_fakes or ():
        constraints = getattr(tracked.symbolic_context, "constraint_sizes", None) or ()
        marked = (tracked.fake.shape[dim] for dim, mark in enumerate(constraints) if mark and not mark.warn_only)
        if any(isinstance(other, torch.SymInt) and symbols & expression(other).free_symbols for other in marked):
            return
    for symbol in symbols:
        value = int(environment.create_symintnode(symbol, hint=None))
        if (
            symbol not in environment.replacements
        ):  # guards are suppressed, as they are for a graph that is only counted
            environment._set_replacement(symbol, sympy.Integer(value), "make_static")


def static_float(value: torch.SymFloat) -> float | None:
    term = value.node.expr
    return float(term) if term.is_Number else None


def divides_by_a_symbol(size: int | torch.SymInt) -> bool:
    quotients = () if isinstance(size, int) else expression(size).atoms(functions.FloorDiv)
    return any(quotient.args[1].free_symbols for quotient in quotients)


def require(condition: bool | torch.SymBool, message: str) -> None:
    """Raise RuntimeError now, or else make the condition one of the graph's own."""
    torch._check(condition, lambda: message)


def proven_range(size: torch.SymInt, part: sympy.Expr) -> tuple[int | None, int | None]:
    """Return the bounds of `part` of a size's expression. None stands for no bound."""
    environment: Any = size.node.shape_env
    bounds = environment.bound_sympy(part)
    low, high = (int(end) if isinstance(end, sympy.Integer) else None for end in (bounds.lower, bounds.upper))
    return low, high


def proven_divisor(size: torch.SymInt, part: sympy.Expr) -> int:
    """Return the largest number that a guard or a `torch._check` shows `part` to be a multiple of."""
    environment: Any = size.node.shape_env
    facts = (fact.args for fact in environment.divisible)
    return max((int(by) for what, by in facts if what == part and by.is_Integer), default=1)


@lru_cache(maxsize=1024)
def parse(text: str) -> sympy.Expr:
    """Invert `sympy.srepr`, for an expression that may have torch's functions."""
    known = {name: value for name, value in vars(functions).items() if isinstance(value, type)}
    return sympy.sympify(text, locals=known)


def symint(size: int | sympy.Expr, like: Iterable[torch.Tensor]) -> int | torch.SymInt:
    """Return a size for a fake tensor of the same mode as `like`."""
    if isinstance(size, int):
        return size
    mode: Any = detect_fake_mode(list(like))
    return mode.shape_env.create_symintnode(size, hint=None)


def unbacked_symbols(value: object) -> set[sympy.Symbol]:
    return set(free_unbacked_symbols(value))


def share_storage(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first.untyped_storage()._cdata == second.untyped_storage()._cdata


@contextmanager
def faking(like: torch.Tensor) -> Iterator[None]:
    """Have operators run on fake tensors of the same mode as `like`."""
    mode: Any = detect_fake_mode([like])
    with mode, enable_python_dispatcher():
        yield


def are_alike(first: object, second: object) -> bool:
    """Whether both are tensors, and provably have one type, one device and one shape."""
    if not isinstance(first, torch.Tensor) or not isinstance(second, torch.Tensor):
        return False
    if (first.dtype, first.device, first.dim()) != (second.dtype, second.device, second.dim()):
        return False
    return all(statically_known_true(a == b) for a, b in zip(first.shape, second.shape, strict=True))


def is_same_view(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether two views of one storage provably have the same elements in the same places."""
    ours, theirs = ([*view.shape, *view.stride(), view.storage_offset()] for view in (first, second))
    return len(ours) == len(theirs) and all(statically_known_true(a == b) for a, b in zip(ours, theirs, strict=True))
