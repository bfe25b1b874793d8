"""The loops that take a tile's row statistics, such as a norm's sum of squares, before its K loops."""

from dataclasses import replace

from ...ir.region import Statistic
from ...ir.sizes import divides, is_static, next_power_of_two, typical
from ..context import Context
from ..kernel_ir import ops
from ..kernel_ir.nodes import INT, Expr, Index, Var, binary
from .frame import Frame, Span
from .programs import Expansion
from .reductions import combined, identity, reduce_along, without_masked

_LANE_ELEMENTS = 32  # few rounds, as each waits for its load


def with_statistics(frame: Frame) -> Frame:
    for each in frame.out.context.region.statistics:
        frame = replace(frame, statistics=(*frame.statistics, _statistic(each, frame.pick("m"))))
    return frame


def has_statistic_loops(context: Context) -> bool:
    return not all(_takes_one_round(each, context) for each in context.region.statistics)


def _depth(statistic: Statistic, context: Context) -> int:
    lanes = context.schedule.warps * context.target.arch.warp_size
    return min(
        max(_LANE_ELEMENTS * lanes // context.schedule.tile[0], 1), next_power_of_two(typical(statistic.k, 8192))
    )


def _takes_one_round(statistic: Statistic, context: Context) -> bool:
    return is_static(statistic.k) and statistic.k <= _depth(statistic, context)


def _statistic(statistic: Statistic, rows: Frame) -> Var:
    """Each lane combines its own elements in the loop, and the lanes meet once, after it."""
    out, program, combine = rows.out, statistic.program, statistic.combine
    depth, dtype, end = _depth(statistic, out.context), program[-1].dtype, ops.size(statistic.k)
    index = out.let("column", out.arange(depth))

    def values(counter: Index) -> Expr:
        mask = None if divides(depth, statistic.k) else out.let("column_mask", binary("<", index, end - counter))
        frame = rows.with_span("k", Span(index, 0, end, mask, counter))
        return without_masked(Expansion(program, frame).value(len(program) - 1), "k", combine, frame)

    if _takes_one_round(statistic, out.context):
        return out.let(f"row_{combine}", reduce_along(values(0), 1, combine))
    counter = out.var("column0", INT)
    lane_totals = out.let("lane_totals", ops.full(identity(combine, dtype), dtype, (*rows.shape, depth)))
    with out.loop("rows", counter, (0, end, depth)):
        out.update(lane_totals, combined(lane_totals, values(counter), combine))
    return out.let(f"row_{combine}", reduce_along(lane_totals, 1, combine))
