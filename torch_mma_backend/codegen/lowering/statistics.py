"""The loops that take a tile's row statistics, such as a norm's sum of squares, before its K loops."""

from dataclasses import replace

from ...ir.region import Statistic
from ...ir.sizes import divides, next_power_of_two, typical
from ..kernel_ir import ops
from ..kernel_ir.nodes import INT, Var, binary
from .frame import Frame, Span
from .programs import Expansion
from .reductions import combined, identity, reduce_along, without_masked

_LANE_ELEMENTS = 32  # few rounds, as each waits for its load


def with_statistics(frame: Frame) -> Frame:
    for each in frame.out.context.region.statistics:
        frame = replace(frame, statistics=(*frame.statistics, _statistic(each, frame.pick("m"))))
    return frame


def _statistic(statistic: Statistic, rows: Frame) -> Var:
    """Each lane combines its own elements in the loop, and the lanes meet once, after it."""
    out, program, combine = rows.out, statistic.program, statistic.combine
    lanes = out.context.schedule.warps * out.context.target.arch.warp_size
    depth = min(max(_LANE_ELEMENTS * lanes // rows.shape[0], 1), next_power_of_two(typical(statistic.k, 8192)))
    dtype, end = program[-1].dtype, ops.size(statistic.k)
    index, counter = out.let("column", out.arange(depth)), out.var("column0", INT)
    lane_totals = out.let("lane_totals", ops.full(identity(combine, dtype), dtype, (*rows.shape, depth)))
    with out.loop("rows", counter, (0, end, depth)):
        mask = None if divides(depth, statistic.k) else out.let("column_mask", binary("<", index, end - counter))
        frame = rows.with_span("k", Span(index, 0, end, mask, counter))
        values = without_masked(Expansion(program, frame).value(len(program) - 1), "k", combine, frame)
        out.update(lane_totals, combined(lane_totals, values, combine))
    return out.let(f"row_{combine}", reduce_along(lane_totals, 1, combine))
