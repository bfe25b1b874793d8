"""Between torch's symbolic sizes and ours."""

from collections.abc import Iterable

import sympy
import torch

from ..compat import shapes
from ..ir.sizes import UNBOUNDED, Size, Symbol, is_static, normal


class Symbols:
    """Converts the sizes of one graph."""

    def __init__(self) -> None:
        self._known: dict[sympy.Expr, Size] = {}
        self._derived = 0

    def size(self, size: int | torch.SymInt) -> Size:
        return size if isinstance(size, int) else self._convert(shapes.expression(size), size)

    def sizes(self, sizes: Iterable[int | torch.SymInt]) -> tuple[Size, ...]:
        return tuple(map(self.size, sizes))

    def _convert(self, part: sympy.Expr, whole: torch.SymInt) -> Size:
        if part.is_Integer:
            return int(part)
        if part not in self._known:
            is_power = part.is_Pow and part.exp.is_Integer and part.exp > 0
            if (part.is_Add or part.is_Mul or is_power) and all(arg.is_integer for arg in part.args):
                self._known[part] = normal(part.func(*(self._convert(arg, whole) for arg in part.args)))
            else:
                self._known[part] = self._symbol(part, whole)
        return self._known[part]

    def _symbol(self, part: sympy.Expr, whole: torch.SymInt) -> Symbol:
        name = part.name if part.is_Symbol else f"d{self._derived}"
        self._derived += not part.is_Symbol
        low, high = shapes.proven_range(whole, part)
        low, high = -UNBOUNDED if low is None else low, UNBOUNDED if high is None else min(high, UNBOUNDED)
        return Symbol(name, low, high, shapes.proven_divisor(whole, part), sympy.srepr(part), str(part))


def graph_expression(size: Size) -> Size:
    """The inverse of `Symbols.size`."""
    if is_static(size):
        return size
    return size.xreplace({symbol: shapes.parse(symbol.origin) for symbol in size.free_symbols})
