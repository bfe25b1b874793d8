"""Between torch's symbolic sizes and ours."""

from collections.abc import Iterable

import sympy
import torch

from ...compat import shapes
from ...ir.sizes import UNBOUNDED, Size, Symbol, is_static, normal


class Symbols:
    """Converts the sizes of one graph."""

    def __init__(self) -> None:
        self._known: dict[sympy.Expr, Size] = {}
        self._derived = 0

    def size(self, size: int | torch.SymInt) -> Size:
        return size if isinstance(size, int) else self._convert(shapes.expression(size), size)

    def sizes(self, sizes: Iterable[int | torch.SymInt]) -> tuple[Size, ...]:
        return tuple(map(self.size, sizes))

    def _convert(self, term: sympy.Expr, whole: torch.SymInt) -> Size:
        if term.is_Integer:
            return int(term)
        if term not in self._known:
            is_power = term.is_Pow and term.exp.is_Integer and term.exp > 0
            if (term.is_Add or term.is_Mul or is_power) and all(arg.is_integer for arg in term.args):
                self._known[term] = normal(term.func(*(self._convert(arg, whole) for arg in term.args)))
            else:
                self._known[term] = self._symbol(term, whole)
        return self._known[term]

    def _symbol(self, term: sympy.Expr, whole: torch.SymInt) -> Symbol:
        name = term.name if term.is_Symbol else f"d{self._derived}"
        self._derived += not term.is_Symbol
        low, high = shapes.proven_range(whole, term)
        low, high = -UNBOUNDED if low is None else low, UNBOUNDED if high is None else min(high, UNBOUNDED)
        return Symbol(name, low, high, shapes.proven_divisor(whole, term), sympy.srepr(term), str(term))


def graph_expression(size: Size) -> Size:
    """The inverse of `Symbols.size`."""
    if is_static(size):
        return size
    return size.xreplace({symbol: shapes.parse(symbol.origin) for symbol in size.free_symbols})
