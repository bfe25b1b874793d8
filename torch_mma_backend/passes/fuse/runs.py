"""`mma.reduce_runs`, `mma.below_maximum` and `mma.top_k`, as operations of an epilogue."""

import math
from dataclasses import replace
from typing import Any

from torch.fx import Node

from ...ir.dtype import DType
from ...ir.indexing import IndexMap, SubAxis, spread
from ...ir.program import Builder, Combine, Op, Reduction
from ..graph.nodes import dtype_of, our_name
from ..graph.scope import Scope
from .translate import compute_type, position


def is_reduction(node: Node) -> bool:
    """Only the product's own kernel can compute these, and their results are small."""
    return our_name(node) in ("reduce_runs", "top_k")


def reduction_name(node: Node) -> str:
    """For the report."""
    return "topk" if our_name(node) == "top_k" else str(node.args[3])


def reduced(node: Node, value: int, index_map: IndexMap, builder: Builder, scope: Scope) -> tuple[int, IndexMap]:
    """The node's value and index map, from those of its argument."""
    return (_best if our_name(node) == "top_k" else _runs)(node, value, index_map, builder, scope)


def below_maximum(node: Node, value: int, index_map: IndexMap, builder: Builder) -> int:
    """A value less the maximum of its run, unless that is infinite. The node gives the dimension and the run."""
    arguments: Any = node.args
    _, dim, run, *_ = arguments
    dtype = builder.dtype(value)
    top = builder.add(Op("reduce", dtype, (value,), reduction=Reduction(Combine.MAX, index_map[dim][0].axis, run)))
    infinite = builder.apply("eq", builder.apply("abs", top), builder.constant(math.inf, dtype), dtype=DType.BOOL)
    return builder.apply("sub", value, builder.apply("where", infinite, builder.constant(0, dtype), top))


def _best(node: Node, value: int, index_map: IndexMap, builder: Builder, scope: Scope) -> tuple[int, IndexMap]:
    arguments: Any = node.args
    _, dim, count, largest, positions = arguments
    axis, dtype = index_map[dim][0].axis, DType.I64 if positions else builder.dtype(value)
    top_k = Reduction(Combine.LARGEST if largest else Combine.SMALLEST, axis, count=count)
    best = builder.add(Op("top", dtype, (value,), reduction=top_k))
    return best, (*index_map[:dim], *spread(axis, count), *index_map[dim + 1 :])


def _runs(node: Node, value: int, index_map: IndexMap, builder: Builder, scope: Scope) -> tuple[int, IndexMap]:
    arguments: Any = node.args
    _, dim, run, kind = arguments
    (subaxis,), runs, dtype = index_map[dim], scope.shape(node)[dim], dtype_of(node)
    assert dtype
    x = builder.cast(value, compute_type(builder.dtype(value)))
    apply, wide = builder.apply, builder.dtype(x)

    def combined(combine: Combine, each: int) -> int:
        return builder.add(Op("reduce", builder.dtype(each), (each,), reduction=Reduction(combine, subaxis.axis, run)))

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
