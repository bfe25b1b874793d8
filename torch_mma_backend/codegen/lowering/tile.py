"""The work on one tile of one section: its rows' statistics, its K loops, and its epilogue."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from ...ir.program import loads
from ...ir.region import Section
from ...ir.sizes import divides
from ..kernel_ir import ops
from ..kernel_ir.nodes import Comment, Effect, Expr, Index, binary
from .emitter import Emitter
from .epilogue import emit_epilogue
from .frame import Frame, Span, make_span, split_columns
from .statistics import with_statistics


@dataclass(frozen=True)
class TilePlace:
    """Where a tile lies. In a grouped product, its group gives the end of its rows or its range of K."""

    m_start: Index
    n_start: Index
    scalars: Mapping[str, Index]  # its batch, group and split
    m_end: Index | None = None
    k_range: tuple[Index, Index] | None = None


Epilogue = Callable[[Section, Frame, Mapping[int, Expr]], object]


def emit_tile(out: Emitter, section: Section, place: TilePlace, epilogue: Epilogue = emit_epilogue) -> None:
    region, config = out.context.region, out.context.config
    rows, columns = config.tile[0], out.context.columns(section)
    frame = Frame(
        out, {"m": _rows(out, place, rows), "n": _columns(out, section, place.n_start, columns)}, place.scalars
    )
    frame = with_statistics(frame)
    # Rows after the last group belong to no expert, and read nothing.
    has_expert = binary("<", place.scalars["g"], region.groups.count) if region.groups and place.m_end else None
    accumulators = config.main_loop(section, frame, place.k_range, has_expert)
    if region.groups and has_expert and any("g" in memory.access.axes for _, memory in loads(section.epilogue)):
        expert = out.let("expert", ops.where(has_expert, place.scalars["g"], 0))
        frame = replace(frame, scalars={**place.scalars, "g": expert})
    if config.dependent_launch:
        out.add(Effect(ops.call("tl.extra.cuda.gdc_launch_dependents")))
    if accumulators:
        out.add(Comment("Epilogue"))
    parts = math.gcd(config.subtiles, columns // region.tile_multiple("n")) if accumulators else 1
    if parts == 1:
        if out.context.persistent:
            frame = _reindexed(frame, section, place, columns)
        epilogue(section, frame, accumulators)
        return
    subtiles = {index: _subtiles(out, value, parts) for index, value in accumulators.items()}
    for i in range(parts):
        part = _reindexed(
            frame, section, replace(place, n_start=place.n_start + i * columns // parts), columns // parts
        )
        epilogue(section, part, {index: pieces[i] for index, pieces in subtiles.items()})


def _subtiles(out: Emitter, tile: Expr, parts: int) -> list[Expr]:
    if parts == 1:
        return [tile]
    return [piece for half in split_columns(out, tile) for piece in _subtiles(out, half, parts // 2)]


def _reindexed(frame: Frame, section: Section, place: TilePlace, columns: int) -> Frame:
    """The frame with m and n computed again after the K loops, so that they hold no registers during them."""
    rows = _rows(frame.out, place, frame.shape[0])
    return replace(frame, spans={"m": rows, "n": _columns(frame.out, section, place.n_start, columns)})


def _rows(out: Emitter, place: TilePlace, size: int) -> Span:
    m = out.context.region.m
    whole = place.m_end is None and divides(size, m)
    return make_span(out, "m", place.m_start, size, place.m_end or ops.size(m), whole=whole)


def _columns(out: Emitter, section: Section, start: Index, size: int) -> Span:
    # A subtile may lie past the end even where its own width divides N.
    whole = divides(out.context.columns(section), section.n)
    return make_span(out, "n", start, size, ops.size(section.n), whole=whole)
