"""ATen's reductions in terms of sums, maxima and minima: what norms and quantisation's scales are made of.

Over K they become a region's row statistics. Over a head or a block of N they become an epilogue's "reduce" ops.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch.fx import Node

from ...ir.indexing import Dimension, IndexMap
from ...ir.program import Builder, Combine, Op
from ...ir.sizes import Size, is_static
from ..graph.nodes import argument, aten_name, dtype_of, fake, op_name
from .translate import compute_type

_ONE_RESULT = ("sum", "mean", "amax", "amin", "var")
_TWO_RESULTS = {"var_mean": ("var", "mean"), "max": ("amax", ""), "min": ("amin", "")}

Total = Callable[[Combine, Sequence[int]], int]  # combines values, each of them over all that is reduced


@dataclass(frozen=True)
class Reduced:
    """`node` is the `kind` of `source` over the adjacent dimensions `dims`."""

    node: Node
    kind: str
    source: Node
    dims: range
    keeps_dims: bool
    correction: float

    def of_source(self, index_map: IndexMap, reduced: Sequence[Dimension]) -> IndexMap:
        """The source's index map, from the result's."""
        first = self.dims.start
        return *index_map[:first], *reduced, *index_map[self.dims.stop if self.keeps_dims else first :]

    def of_result(self, index_map: IndexMap) -> IndexMap:
        kept = ((),) * len(self.dims) if self.keeps_dims else ()
        return *index_map[: self.dims.start], *kept, *index_map[self.dims.stop :]

    def result(self, builder: Builder, parts: Sequence[int], count: Size, total: Total) -> int:
        """`parts` are the values that between them hold the `count` elements. Like eager, it sums in f32 or wider."""
        dtype = dtype_of(self.node)
        assert dtype
        wide = compute_type(dtype)
        values = [builder.cast(builder.cast(each, dtype), wide) for each in parts]
        if self.kind in ("amax", "amin", "sum"):
            return builder.cast(total(Combine(self.kind.removeprefix("a")), values), dtype)
        size = builder.constant(count, wide) if is_static(count) else builder.add(Op("size", wide, size=count))
        result = builder.apply("div", total(Combine.SUM, values), size)
        if self.kind == "var":
            deviations = (builder.apply("sub", each, result) for each in values)
            squares = total(Combine.SUM, [builder.apply("mul", each, each) for each in deviations])
            if self.correction:
                size = builder.apply("sub", size, builder.constant(self.correction, wide))
                size = builder.apply("maximum", size, builder.constant(0, wide))
            result = builder.apply("div", squares, size)
        return builder.cast(result, dtype)


def has_two_results(node: Node) -> bool:
    return aten_name(node) in _TWO_RESULTS and isinstance(fake(node), tuple | list)


def name_of(node: Node) -> str:
    """For the report. A result of `var_mean` is "var" or "mean"."""
    return reduced.kind if (reduced := reduced_by(node)) else op_name(node)


def reduced_by(node: Node) -> Reduced | None:
    """None unless the node is the result of a reduction of floats that we can compute."""
    call, kind = node, aten_name(node) if aten_name(node) in _ONE_RESULT else ""
    if node.target is operator.getitem:
        pair, number = node.args
        if isinstance(pair, Node) and isinstance(number, int) and has_two_results(pair):
            call, kind = pair, _TWO_RESULTS[aten_name(pair)][number]
    source = call.args[0] if kind else None
    if not isinstance(source, Node) or not all(
        t and t.is_float and t.bits >= 16 for t in map(dtype_of, (source, node))
    ):
        return None
    given, rank = argument(call, "dim"), fake(source).dim()
    listed = given if isinstance(given, list | tuple) else [] if given is None else [given]
    dims = sorted(dim % rank for dim in listed if isinstance(dim, int) and rank)
    correction = argument(call, "correction")
    correction = argument(call, "unbiased") is not False if correction is None else correction
    if not dims or dims != list(range(dims[0], dims[-1] + 1)) or not isinstance(correction, int | float):
        return None
    return Reduced(node, kind, source, range(dims[0], dims[-1] + 1), fake(node).dim() == rank, float(correction))
