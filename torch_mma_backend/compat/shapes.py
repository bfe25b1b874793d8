"""torch's symbolic sizes and fake tensors."""

import math
import operator
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import lru_cache
from typing import Any

import sympy
import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch.fx.experimental.symbolic_shapes import DimDynamic, free_unbacked_symbols, statically_known_true
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._sympy import functions

__all__ = ["statically_known_true"]

_ASSUMED: ContextVar[dict[sympy.Symbol, int]] = ContextVar("assumed")
_OPERATORS: dict[type, Callable[..., Any]] = {
    sympy.Add: operator.add,
    sympy.Mul: operator.mul,
    functions.FloorDiv: operator.floordiv,
    functions.CleanDiv: operator.floordiv,
    functions.Mod: operator.mod,
    functions.PythonMod: operator.mod,
    functions.Min: torch.sym_min,
    functions.Max: torch.sym_max,
}


def expression(size: torch.SymInt | torch.SymFloat) -> sympy.Expr:
    assumed = _ASSUMED.get(None)
    return sympy.sympify(size.node.expr.xreplace(assumed)) if assumed else size.node.expr


def operation_of(term: sympy.Expr) -> tuple[Callable[..., Any] | None, tuple[sympy.Expr, ...]]:
    """Return the binary operator that joins the parts of a size's expression, if there is one, and those parts."""
    if term.is_Pow and term.exp.is_Integer and term.exp > 0:
        return operator.mul, (term.base,) * int(term.exp)
    return _OPERATORS.get(type(term)), term.args


def floor_quotient(term: sympy.Expr, by: int) -> sympy.Expr:
    return functions.FloorDiv(term, by)


def example_value(size: int | torch.SymInt) -> Any:
    """Return the size in the traced call, or None if it depends on data. It adds no guard, so it is only a guess."""
    return size if isinstance(size, int) else size.node.hint


def expected(size: int | torch.SymInt, least: int) -> int:
    """Return a size's value in the traced call, raised to `least` if it is dynamic and may be. This adds no guard."""
    if isinstance(size, int):
        return size
    high = proven_range(size, expression(size))[1]
    return max(example_value(size) or 0, least if high is None else min(least, high))


def _symbols_of(size: int | torch.SymInt) -> set[sympy.Symbol]:
    return set() if isinstance(size, int) else expression(size).free_symbols


def _traced_inputs(size: torch.SymInt) -> list[Any]:
    """Return Dynamo's record of each tensor that the size's graph takes."""
    environment: Any = size.node.shape_env
    return [tracked for tracked in environment.tracked_fakes or () if isinstance(tracked.fake, torch.Tensor)]


def is_dynamic_by_default(size: torch.SymInt) -> bool:
    """Whether only `dynamic=True` has made a symbol of the size: it has no mark, and hasn't changed between calls."""
    dimensions = [
        dimension
        for tracked in _traced_inputs(size)
        for dimension in zip(tracked.fake.shape, getattr(tracked.symbolic_context, "dynamic_sizes", ()), strict=False)
    ]
    varying = {symbol for other, kind in dimensions if kind is DimDynamic.DYNAMIC for symbol in _symbols_of(other)}
    is_default = any(kind is DimDynamic.DUCK for _, kind in dimensions)
    return is_default and varying.isdisjoint(_symbols_of(size)) and not unbacked_symbols(size)


def follows_a_last_dimension(size: torch.SymInt) -> bool:
    """Whether the size shares a symbol with the last dimension of an input."""
    widths = (width for tracked in _traced_inputs(size) for width in tracked.fake.shape[-1:])
    return any(_symbols_of(size) & _symbols_of(width) for width in widths)


@contextmanager
def assuming_static(sizes: Iterable[torch.SymInt]) -> Iterator[None]:
    """Have `expression` answer as it would after `make_static` of these sizes. This adds no guard."""
    values = {}
    for size in sizes:
        environment: Any = size.node.shape_env
        for symbol in _symbols_of(size):
            values[symbol] = sympy.Integer(example_value(environment.create_symintnode(symbol, hint=None)))
    token = _ASSUMED.set(values)
    try:
        yield
    finally:
        _ASSUMED.reset(token)


def make_static(size: torch.SymInt) -> None:
    """Guard on the traced value of each symbol in a size."""
    environment: Any = size.node.shape_env
    for symbol in _symbols_of(size):
        value = int(environment.create_symintnode(symbol, hint=None))
        # The guard has replaced the symbol, unless guards are suppressed, as they are for a graph that is only counted.
        if symbol not in environment.replacements:
            environment._set_replacement(symbol, sympy.Integer(value), "make_static")


def static_float(value: torch.SymFloat) -> float | None:
    term = expression(value)
    return float(term) if term.is_Number else None


def exact_divisions(size: torch.SymInt) -> list[tuple[sympy.Symbol, int]]:
    """Return each `symbol // number` in the size of which a guard shows that it leaves no remainder."""
    environment: Any = size.node.shape_env
    found = []
    for quotient in expression(size).atoms(functions.FloorDiv):
        symbol, number = quotient.args
        if symbol.is_Symbol and number.is_Integer and number > 1:
            facts = ((*fact.args[0].as_coeff_Mul(), fact.args[1]) for fact in environment.divisible)
            divisors = (by // math.gcd(times, by) for times, what, by in facts if what == symbol and by.is_Integer)
            if any(divisor % number == 0 for divisor in divisors):
                found.append((symbol, int(number)))
    return found


def divides_by_a_symbol(term: int | sympy.Expr) -> bool:
    quotients = () if isinstance(term, int) else term.atoms(functions.FloorDiv)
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


def not_faking() -> AbstractContextManager[object]:
    """Have operators run on real tensors, even while a graph is compiled."""
    return _disable_current_modes()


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
