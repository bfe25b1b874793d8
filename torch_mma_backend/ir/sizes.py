"""Sizes: integers, or sympy polynomials in symbols that carry their proven range.

Nothing here looks at a hint, so nothing here can add a guard.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import sympy

Size: TypeAlias = Any  # int | sympy.Expr; sympy has no type annotations

UNBOUNDED = 2**63 - 1


class Symbol(sympy.Symbol):
    """An integer that is only known at launch.

    `origin` is the graph's own expression, in sympy's `srepr` form, and `text` is how it reads.
    Whatever is no polynomial, such as `s0 // 2`, is a symbol of its own.
    """

    __slots__ = ("high", "low", "multiple_of", "origin", "text")

    def __new__(
        cls, name: str, low: int = 0, high: int = UNBOUNDED, multiple_of: int = 1, origin: str = "", text: str = ""
    ) -> "Symbol":
        self = sympy.Symbol.__xnew__(cls, name, integer=True)
        self.low, self.high, self.multiple_of = low, high, multiple_of
        self.origin, self.text = origin, text or name
        return self

    @property
    def facts(self) -> tuple[str, int, int, int, str, str]:
        return self.name, self.low, self.high, self.multiple_of, self.origin, self.text

    def _hashable_content(self) -> tuple[object, ...]:
        return self.facts

    def __getnewargs_ex__(self) -> tuple[tuple[object, ...], dict[str, object]]:
        return self.facts, {}


def normal(size: Size) -> Size:
    """Returns the one form of a size, so that equal sizes compare equal."""
    if isinstance(size, int):
        return size
    size = sympy.expand(size) if size.has(sympy.Add) else size
    return int(size) if size.is_Integer else size


def prod(sizes: Iterable[Size]) -> Size:
    return normal(math.prod(sizes))


def is_static(size: Size) -> bool:
    return isinstance(size, int)


def monomials(size: Size) -> Iterator[tuple[int, list[Symbol]]]:
    """Yields a size's terms: `3*s0**2 + 1` gives `(3, [s0, s0])` and `(1, [])`."""
    for term in sympy.Add.make_args(sympy.sympify(size)):
        coefficient, factors = term.as_coeff_mul()
        powers = (factor.as_base_exp() for factor in factors)
        yield int(coefficient), [base for base, power in powers for _ in range(power)]


def symbols_of(sizes: Iterable[Size]) -> tuple[Symbol, ...]:
    found = {symbol for size in sizes if not is_static(size) for symbol in size.free_symbols}
    return tuple(sorted(found, key=lambda symbol: symbol.name))


def divisor(size: Size) -> int:
    """Returns the largest integer that provably divides a size, or 0 for 0."""
    if is_static(size):
        return abs(size)
    return math.gcd(*(c * math.prod(s.multiple_of for s in factors) for c, factors in monomials(size)))


def divides(factor: int, size: Size) -> bool:
    return divisor(size) % factor == 0


def quotient(size: Size, by: Size) -> Size | None:
    """Returns `size / by`, if that is a polynomial with whole coefficients."""
    if by == 0:
        return None
    if is_static(size) and is_static(by):
        return None if size % by else size // by
    result = sympy.sympify(size) / by
    result = sympy.expand(sympy.cancel(result)) if result.has(sympy.Add) else result
    return normal(result) if sympy.denom(sympy.together(result)) == 1 else None


def bounds(size: Size) -> tuple[int, int]:
    """Returns the proven least and greatest value. The greatest is UNBOUNDED where there is none."""
    if is_static(size):
        return size, size
    least = most = 0
    for coefficient, factors in monomials(size):
        low = high = coefficient
        for symbol in factors:
            corners = [end * other for end in (low, high) for other in (symbol.low, symbol.high)]
            low, high = min(corners), max(corners)
        least, most = least + low, most + high
    unbounded = any(symbol.high == UNBOUNDED for symbol in size.free_symbols)
    return least, UNBOUNDED if unbounded else min(most, UNBOUNDED)


def typical(size: Size, guess: int) -> int:
    """Returns a value to rank by, which is `guess` moved into the proven range."""
    low, high = bounds(size)
    return max(low, min(guess, high), 1)


def evaluate(size: Size, values: Mapping[str, int]) -> int:
    """Returns the size at one launch, whose symbols have these values."""
    if is_static(size):
        return size
    return sum(c * math.prod(values[symbol.name] for symbol in factors) for c, factors in monomials(size))


def describe(size: Size) -> int | str:
    """Returns a size as the report gives it: a number, or the graph's own expression."""
    if is_static(size):
        return size
    return str(size.xreplace({symbol: sympy.Symbol(symbol.text) for symbol in size.free_symbols}))


def cdiv(size: int, by: int) -> int:
    return -(-size // by)


def next_power_of_two(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()
