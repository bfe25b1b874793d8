"""The dynamic sizes of attention: their simplest form, the guards that a kernel needs, and who asks for them."""

import math
import operator
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce
from typing import Any

import sympy
import torch
from torch import SymInt
from torch.fx import Graph, Node

from ...compat import shapes
from ...errors import Cause, Refusal
from ...ir import Size, Symbol
from ...ir.sizes import bounds, is_static, quotient
from ..graph.dataflow import never_read
from ..graph.edits import erase_unused
from ..graph.nodes import CONVERT, aten_name, fake, positional
from ..graph.scope import Scope, Symbols, graph_expression
from ..graph.views import RESHAPES, lineage, viewed
from .sdpa import Call
from .written_out import WrittenOut

Site = Call | WrittenOut


class ExactSymbols(Symbols):
    """Symbols in which exact divisions cancel, so that the scores can be followed through a view that infers a size.

    After `scores.view(-1, 2, ...)` torch has the sizes `s // 2` and `s // (s // 2)`. Here `s` is `2 * d`, so they are
    `d` and 2.
    """

    def __init__(self, factors: Mapping[sympy.Symbol, int], positive: tuple[SymInt, ...] = ()) -> None:
        super().__init__()
        self.factors = factors  # by which the graph divides each of these symbols
        self.positive = positive  # the sizes that are taken to be at least 1

    @staticmethod
    def of(graph: Graph) -> "ExactSymbols":
        factors: dict[sympy.Symbol, int] = {}
        sizes = (size for node in graph.nodes if aten_name(node) in RESHAPES for size in fake(node).shape)
        for size in (size for size in sizes if isinstance(size, SymInt)):
            for symbol, number in shapes.exact_divisions(size):
                factors[symbol] = math.lcm(factors.get(symbol, 1), number)
        return ExactSymbols(factors)

    def _convert(self, term: sympy.Expr, whole: SymInt) -> Size:
        if term not in self._known and (simpler := self._simplified(term, whole)) is not None:
            self._known[term] = simpler
        return super()._convert(term, whole)

    def _simplified(self, term: sympy.Expr, whole: SymInt) -> Size | None:
        if factor := self.factors.get(term):
            return factor * self._symbol(shapes.floor_quotient(term, factor), whole)
        operation, parts = shapes.operation_of(term)
        return quotient(*(self._convert(part, whole) for part in parts)) if operation is operator.floordiv else None

    def _symbol(self, term: sympy.Expr, whole: SymInt) -> Symbol:
        symbol = super()._symbol(term, whole)
        sums = (shapes.expression(size).as_coeff_Add() for size in self.positive)
        low = max([symbol.low, *(1 - int(number) for number, rest in sums if rest == term)])
        return Symbol(symbol.name, low, *symbol.facts[2:])


@dataclass(frozen=True)
class Guards:
    """What a kernel needs of dynamic sizes: it is built for one head size and one group, and for at least one key."""

    static: tuple[SymInt, ...]
    positive: tuple[SymInt, ...]

    @staticmethod
    def needed_by(site: Site, scope: Scope) -> "Guards | None":
        """Raises Refusal if a guard would fix a head size that is likely to change."""

        def dynamic(*sizes: int | SymInt) -> list[SymInt]:
            return [size for size in sizes if isinstance(size, SymInt) and not is_static(scope.symbols.size(size))]

        heads = dynamic(*site.head_sizes)
        if not all(shapes.is_dynamic_by_default(size) and site.is_head_size(size, scope) for size in heads):
            raise Refusal(Cause.SIZES, "its head size may change from call to call, and a kernel is built for one")
        groups = filter(shapes.is_dynamic_by_default, dynamic(*site.head_counts, *_repeat_counts(site, scope)))
        static = *heads, *groups
        keys = (size for size in dynamic(site.key_count) if shapes.example_value(size))
        positive = tuple(size for size in keys if bounds(scope.symbols.size(size))[0] <= 0)
        return Guards(static, positive) if static or positive else None

    @contextmanager
    def assumed(self, scope: Scope) -> Iterator[None]:
        """Give the scope the sizes that it would have after `add`, for a while."""
        before = scope.symbols
        self._renew_symbols(scope)
        try:
            with shapes.assuming_static(self.static):
                yield
        finally:
            scope.symbols = before

    def add(self, scope: Scope) -> None:
        for size in self.static:
            shapes.make_static(size)
        for size in self.positive:
            shapes.require(size >= 1, "The attention has no keys.")
        self._renew_symbols(scope)

    def _renew_symbols(self, scope: Scope) -> None:
        """A symbol keeps the bounds with which it was made, so new bounds need new symbols."""
        assert isinstance(scope.symbols, ExactSymbols)
        scope.symbols = ExactSymbols(scope.symbols.factors, (*scope.symbols.positive, *self.positive))


def _repeat_counts(site: Site, scope: Scope) -> list[SymInt]:
    """Return each count by which the values are repeated, if it is a quotient of dynamic sizes: `heads // kv_heads`."""

    def source_of(node: Node) -> Node | None:
        return positional(node)[0] if aten_name(node) == "clone" or node.target is CONVERT else viewed(node)

    repeats = (node for node in lineage(site.operands[-1], source_of) if aten_name(node) in ("expand", "repeat"))
    counts = []
    for node in repeats:
        source, sizes = positional(node)[:2]
        for size in (fake(size) for size in sizes if isinstance(size, Node)):
            count = scope.symbols.size(size)
            if count not in scope.shape(source) and shapes.divides_by_a_symbol(graph_expression(count)):
                counts.append(size)
    return counts


def spare_measured_tensors(graph: Graph) -> None:
    """Erase the scores that are only asked for a size, and compute that size from the graph's inputs instead."""
    queries = graph.find_nodes(op="call_function", target=torch.ops.aten.sym_size.int)
    if not queries:
        return
    unread = never_read(graph)
    sizes = (node for node in graph.find_nodes(op="placeholder") if isinstance(fake(node), SymInt))
    inputs = {shapes.expression(fake(node)): node for node in sizes}
    queries = [query for query in queries if positional(query)[0] in unread and isinstance(fake(query), SymInt)]
    for query in queries:
        with graph.inserting_before(query):
            size = _computed(shapes.expression(fake(query)), inputs, graph)
        if size is not None:
            _replace(query, size)
    erase_unused(queries)


def _replace(query: Node, size: int | Node) -> None:
    for user in list(query.users):
        user.args, user.kwargs = torch.fx.map_arg((user.args, user.kwargs), lambda arg: size if arg is query else arg)


def _computed(term: sympy.Expr, inputs: Mapping[sympy.Expr, Node], graph: Graph) -> int | Node | None:
    """Add the nodes that compute a size from the `inputs`, and return the last. None means that they can't."""
    if term.is_Integer or term in inputs:
        return int(term) if term.is_Integer else inputs[term]
    operation, parts = shapes.operation_of(term)
    operands = [_computed(part, inputs, graph) for part in parts]
    if operation is None or None in operands:
        return None

    def call(*args: Any) -> Node:
        node = graph.call_function(operation, args)
        node.meta["val"] = operation(*torch.fx.map_arg(args, fake))
        return node

    return reduce(call, operands)
