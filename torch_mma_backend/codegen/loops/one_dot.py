"""The columns of a tile that holds two weights, and its sums' way back to two accumulators. See `planning/one_dot`."""

from dataclasses import replace

from ...planning.one_dot import BothWeights
from ..kernel_ir import ops
from ..kernel_ir.nodes import Expr, Type
from ..lowering.emitter import Emitter
from ..lowering.frame import Frame, make_span, split_columns


def over_both(frame: Frame, both: BothWeights) -> Frame:
    """The frame with twice the columns."""
    out, span = frame.out, frame.spans["n"]
    if both.interleaved:
        doubled = make_span(out, "n", 2 * span.first, 2 * span.size, 2 * span.end, whole=not span.mask)
        return frame.with_span("n", doubled)
    places = out.arange(2 * span.size)
    return frame.with_span("n", replace(span.at(out, places % span.size), half=out.let("half", places // span.size)))


def split_sums(out: Emitter, sums: Expr, both: BothWeights) -> tuple[Expr, ...]:
    if not both.interleaved:
        return split_columns(out, sums)
    half = Type(sums.dtype, (sums.shape[0], sums.shape[1] // 2))
    return out.unpack(ops.call("tl.split", ops.reshape(sums, (*half.shape, 2))), even=half, odd=half)
