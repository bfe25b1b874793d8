"""Reductions as programs: ATen's, of which norms and quantisation's scales are made, and those of `torch.ops.mma`.

Over K they become a region's row statistics. Over a head, a block or a run they become an epilogue's "reduce" ops.
"""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch.fx import Node

from ...ir import Builder, Combine, Dimension, DType, IndexMap, Op, Reduction, Size, SubAxis
from ...ir.indexing import spread
from ...ir.sizes import is_static
from ..graph.nodes import argument, aten_name, dtype_of, fake, known_dtype, op_name, our_name, positional
from ..graph.scope import Scope
from .translate import compute_type, position

_ONE_RESULT = ("sum", "mean", "amax", "amin", "var")
_TWO_RESULTS = {"var_mean": ("var", "mean"), "max": ("amax", ""), "min": ("amin", "")}

Total = Callable[[Combine, Sequence[int]], int]  # combines values, each of them over all that is reduced


@dataclass(frozen=True)
class AtenReduction:
    """`node` is the `kind` of `source` over the adjacent dimensions `dims`."""

    node: Node
    kind: str
    source: Node
    dims: range
    keeps_dims: bool
    correction: float

    def of_source(self, index_map: IndexMap, reduced: Sequence[Dimension]) -> IndexMap:
        """Return the source's index map, from the result's."""
        first = self.dims.start
        return *index_map[:first], *reduced, *index_map[self.dims.stop if self.keeps_dims else first :]

    def of_result(self, index_map: IndexMap) -> IndexMap:
        kept = ((),) * len(self.dims) if self.keeps_dims else ()
        return *index_map[: self.dims.start], *kept, *index_map[self.dims.stop :]

    def result(self, builder: Builder, parts: Sequence[int], count: Size, total: Total) -> int:
        """Reduce `parts`, which between them hold the `count` elements. Like eager, sum in f32 or wider."""
        dtype = known_dtype(self.node)
        wide = compute_type(dtype)
        values = [builder.cast(builder.cast(part, dtype), wide) for part in parts]
        if self.kind in ("amax", "amin", "sum"):
            return builder.cast(total(Combine(self.kind.removeprefix("a")), values), dtype)
        size = builder.constant(count, wide) if is_static(count) else builder.add(Op("size", wide, size=count))
        result = builder.apply("div", total(Combine.SUM, values), size)
        if self.kind == "var":
            deviations = (builder.apply("sub", value, result) for value in values)
            squares = total(Combine.SUM, [builder.apply("mul", deviation, deviation) for deviation in deviations])
            if self.correction:
                size = builder.apply("sub", size, builder.constant(self.correction, wide))
                size = builder.apply("maximum", size, builder.constant(0, wide))
            result = builder.apply("div", squares, size)
        return builder.cast(result, dtype)


def has_two_results(node: Node) -> bool:
    return aten_name(node) in _TWO_RESULTS and isinstance(fake(node), tuple | list)


def name_of(node: Node) -> str:
    """Return the node's name in the report. A result of `var_mean` is "var" or "mean"."""
    if is_our_reduction(node):
        return "topk" if our_name(node) == "top_k" else str(node.args[3])
    return reduced.kind if (reduced := aten_reduction(node)) else op_name(node)


def aten_reduction(node: Node) -> AtenReduction | None:
    """Return the reduction of floats of which the node is a result, if we can compute it."""
    call, kind = node, aten_name(node) if aten_name(node) in _ONE_RESULT else ""
    if node.target is operator.getitem and has_two_results(positional(node)[0]):
        call, number = positional(node)
        kind = _TWO_RESULTS[aten_name(call)][number]
    source: Any = call.args[0] if kind else None
    if not all(dtype and dtype.is_float and dtype.bits >= 16 for dtype in map(dtype_of, (source, node))):
        return None
    given, rank = argument(call, "dim"), fake(source).dim()
    listed = given if isinstance(given, list | tuple) else [] if given is None else [given]
    dims = sorted(dim % rank for dim in listed if isinstance(dim, int) and rank)
    correction = argument(call, "correction")
    correction = argument(call, "unbiased") is not False if correction is None else correction
    if not dims or dims != list(range(dims[0], dims[-1] + 1)) or not isinstance(correction, int | float):
        return None
    return AtenReduction(node, kind, source, range(dims[0], dims[-1] + 1), fake(node).dim() == rank, float(correction))


def is_our_reduction(node: Node) -> bool:
    """Whether the node is one of our reductions, which only the product's own kernel can compute."""
    return our_name(node) in ("reduce_runs", "top_k")


def reduction_value(
    node: Node, value: int, index_map: IndexMap, builder: Builder, scope: Scope
) -> tuple[int, IndexMap]:
    """Return the node's value and index map, from those of its argument."""
    return (_top_k if our_name(node) == "top_k" else _runs)(node, value, index_map, builder, scope)


def below_maximum(node: Node, value: int, index_map: IndexMap, builder: Builder) -> int:
    """Subtract its run's maximum from a value, unless that is infinite. The node gives the dimension and the run."""
    _, dim, run, *_ = positional(node)
    dtype = builder.dtype(value)
    top = builder.add(Op("reduce", dtype, (value,), reduction=Reduction(Combine.MAX, index_map[dim][0].axis, run)))
    infinite = builder.apply("eq", builder.apply("abs", top), builder.constant(math.inf, dtype), dtype=DType.BOOL)
    return builder.apply("sub", value, builder.apply("where", infinite, builder.constant(0, dtype), top))


def _top_k(node: Node, value: int, index_map: IndexMap, builder: Builder, scope: Scope) -> tuple[int, IndexMap]:
    _, dim, count, largest, positions = positional(node)
    axis, dtype = index_map[dim][0].axis, DType.I64 if positions else builder.dtype(value)
    top_k = Reduction(Combine.LARGEST if largest else Combine.SMALLEST, axis, count=count)
    best = builder.add(Op("top", dtype, (value,), reduction=top_k))
    return best, (*index_map[:dim], *spread(axis, count), *index_map[dim + 1 :])


def _runs(node: Node, value: int, index_map: IndexMap, builder: Builder, scope: Scope) -> tuple[int, IndexMap]:
    _, dim, run, kind = positional(node)
    (subaxis,) = index_map[dim]
    runs = scope.shape(node)[dim]
    dtype = known_dtype(node)
    x = builder.cast(value, compute_type(builder.dtype(value)))
    apply, wide = builder.apply, builder.dtype(x)

    def combined(combine: Combine, term: int) -> int:
        return builder.add(Op("reduce", builder.dtype(term), (term,), reduction=Reduction(combine, subaxis.axis, run)))

    if kind == "exp_sum":
        # The cheap `exp2` errs only on terms that are far below the largest, which is 1.
        exponent = apply("mul", below_maximum(node, x, index_map, builder), builder.constant(math.log2(math.e), wide))
        result = combined(Combine.SUM, apply("exp2", exponent))
    elif kind in ("argmax", "argmin"):
        # The first that equals the extreme. If there is a NaN, the extreme is NaN and equals nothing.
        found = apply("eq", x, combined(Combine(kind.removeprefix("arg")), x), dtype=DType.BOOL)
        if wide.is_float:
            found = apply("or", found, apply("ne", x, x, dtype=DType.BOOL))
        within = position(builder, ((SubAxis(subaxis.axis, 1, run, leading=False),),), DType.I32)
        result = combined(Combine.MIN, apply("where", found, within, builder.constant(run, DType.I32)))
    else:
        result = combined(Combine(kind), x)
    coarse = () if runs == 1 else (replace(subaxis, step=run, extent=runs),)
    return builder.cast(result, dtype), (*index_map[:dim], coarse, *index_map[dim + 1 :])
