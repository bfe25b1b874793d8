"""The loops that take a tile's row statistics, such as a norm's sum of squares, before its K loops."""

from dataclasses import replace

from ...ir import guesses
from ...ir.program import Program, Reduction
from ...ir.sizes import Size, divides, is_static, next_power_of_two, typical
from ..context import Context
from ..kernel_ir import ops
from ..kernel_ir.nodes import INT, Expr, Index, binary
from .frame import Frame, Span
from .programs import Expansion
from .reductions import carry, reduce_along, without_masked

_LANE_ELEMENTS = 32  # few rounds, as each waits for its load


def with_statistics(frame: Frame) -> Frame:
    for statistic in frame.out.context.region.statistics:
        value = _statistic(statistic.program, statistic.reduction, frame.pick("m"))
        frame = replace(
            frame, statistics=(*frame.statistics, frame.out.let(f"row_{statistic.reduction.combine}", value))
        )
    return frame


def has_statistic_loops(context: Context) -> bool:
    return not all(_takes_one_round(statistic.reduction.extent, context) for statistic in context.region.statistics)


def _depth(k: Size, context: Context) -> int:
    lanes = context.config.warps * context.target.arch.warp_size
    return min(
        max(_LANE_ELEMENTS * lanes // context.config.tile[0], 1), next_power_of_two(typical(k, guesses.NORM_WIDTH))
    )


def _takes_one_round(k: Size, context: Context) -> bool:
    return is_static(k) and k <= _depth(k, context)


def _statistic(program: Program, reduction: Reduction, rows: Frame) -> Expr:
    out = rows.out
    depth = _depth(reduction.extent, out.context)
    end = ops.size(reduction.extent)
    index = out.let("column", out.arange(depth))

    def values(counter: Index) -> tuple[Expr, Frame]:
        mask = None if divides(depth, reduction.extent) else out.let("column_mask", binary("<", index, end - counter))
        frame = rows.with_span("k", Span(index, 0, end, mask, counter))
        return Expansion(program, frame).value(len(program) - 1), frame

    if _takes_one_round(reduction.extent, out.context):
        value, frame = values(0)
        return reduce_along(without_masked(value, "k", reduction.combine, frame), 1, reduction.combine)
    counter = out.var("column0", INT)
    state = carry(out, reduction, program[-1].dtype, (*rows.shape, depth))
    with out.loop("rows", counter, (0, end, depth)):
        state.update(*values(counter))
    return state.result()
