"""The work on one tile of one section: its rows' statistics, such as a norm's, then its K loops, and its epilogue."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from ...ir import Program, Reduction, Section, Size, guesses
from ...ir.program import loads
from ...ir.sizes import cdiv, divides, is_static, next_power_of_two, typical
from ..config import Context
from ..kernel_ir import ops
from ..kernel_ir.nodes import INT, Comment, Effect, Expr, Index, binary
from .emitter import Emitter
from .epilogue import emit_epilogue, with_row_indices
from .frame import Frame, Span, make_span, split_columns
from .programs import Expansion
from .reductions import carry, reduce_along, without_masked
from .row_sums import with_row_sums, with_totals

_LANE_ELEMENTS = 32  # few rounds, as each waits for its load


@dataclass(frozen=True)
class TilePlace:
    """Where a tile lies. In a grouped product, its group gives the end of its rows or its range of K."""

    m_start: Index
    n_start: Index
    scalars: Mapping[str, Index]  # its batch, group and split
    m_end: Index | None = None
    k_range: tuple[Index, Index] | None = None
    has_expert: Expr | bool = True  # rows after the last group belong to no expert, read no operand, and sum to 0


Epilogue = Callable[[Section, Frame, Mapping[int, Expr]], object]


def emit_tile(out: Emitter, section: Section, place: TilePlace, epilogue: Epilogue = emit_epilogue) -> None:
    region, config = out.region, out.config
    columns = out.context.columns(section)
    frame = _indexed(Frame(out, {}, place.scalars), section, place, columns)
    frame = with_row_sums(frame) if region.sums_in_main_loop else with_statistics(frame)
    when = place.has_expert if isinstance(place.has_expert, Expr) else None
    if place.has_expert is False:
        sums = section.accumulator_values.items()
        accumulators = {index: ops.zeros(frame.shape, section.epilogue[value].dtype) for index, value in sums}
    else:
        accumulators = config.main_loop(section, _clamped_to_group(frame, place), place.k_range, when)
    if when and any("g" in memory.access.axes for _, memory in loads(section.epilogue)):
        expert = out.let("expert", ops.where(when, place.scalars["g"], 0))
        frame = replace(frame, scalars={**place.scalars, "g": expert})
    if config.dependent_launch:
        out.add(Effect(ops.call("tl.extra.cuda.gdc_launch_dependents")))
    if accumulators:
        out.add(Comment("Epilogue"))
    frame = with_totals(frame)
    parts = math.gcd(config.subtiles, columns // region.tile_multiple("n")) if accumulators else 1
    if parts == 1:
        if out.config.persistent:  # m and n are computed again, so that they hold no registers during the K loops
            frame = _indexed(frame, section, place, columns)
        epilogue(section, frame, accumulators)
        return
    subtiles = {index: split_columns(out, value, parts) for index, value in accumulators.items()}
    if config.persistent:
        frame = with_row_indices(section, _indexed(frame, section, place, columns))
    for i in range(parts):
        part = _indexed(frame, section, replace(place, n_start=place.n_start + i * columns // parts), columns // parts)
        epilogue(section, part, {index: pieces[i] for index, pieces in subtiles.items()})


def _indexed(frame: Frame, section: Section, place: TilePlace, columns: int) -> Frame:
    """Emits the indices of the tile's rows and of so many of its columns, and returns the frame with them."""
    context = frame.out.context
    rows = context.config.tile[0]
    whole = place.m_end is None and divides(rows, context.region.m)
    m = make_span(frame.out, "m", place.m_start, rows, place.m_end or ops.size(context.region.m), whole=whole)
    # A subtile may lie past the end even where its own width divides N.
    whole = divides(context.columns(section), section.n)
    n = make_span(frame.out, "n", place.n_start, columns, ops.size(section.n), whole=whole)
    return replace(frame, spans={"m": m, "n": n})


def _clamped_to_group(frame: Frame, place: TilePlace) -> Frame:
    """In a persistent kernel, rows past a group's end repeat its last row in the K loop, which then needs no mask.

    Triton would carry a mask, and any indices that the epilogue shares, through every stage of the flattened loop.
    """
    out = frame.out
    if not (out.config.persistent and place.m_end):
        return frame
    span = frame.spans["m"]
    places = out.arange(span.size)
    clamped = ops.call("tl.minimum", places, place.m_end - place.m_start - 1, gives=places.type)
    return frame.with_span("m", replace(span, index=out.let("rows", place.m_start + clamped), mask=None))


def with_statistics(frame: Frame) -> Frame:
    for statistic in frame.out.region.statistics:
        value = _statistic(statistic.program, statistic.reduction, frame.pick("m"))
        named = frame.out.let(f"row_{statistic.reduction.combine}", value)
        frame = replace(frame, statistics=(*frame.statistics, named))
    return frame


def has_statistic_loops(context: Context) -> bool:
    return not all(_takes_one_round(statistic.reduction.extent, context) for statistic in context.region.statistics)


def count_statistic_rounds(k: int, context: Context) -> int:
    """Returns how many loads a statistic's own loop waits for in turn."""
    return cdiv(k, _depth(k, context))


def _depth(k: Size, context: Context) -> int:
    lanes = context.config.warps * context.target.arch.warp_size
    depth = max(_LANE_ELEMENTS * lanes // context.config.tile[0], 1)
    return min(depth, next_power_of_two(typical(k, guesses.NORM_WIDTH)))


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
