"""Tile schedulers: how a kernel's programs find their tiles."""

from dataclasses import replace

from ...ir.region import Section
from ...ir.sizes import next_power_of_two
from ...planning.selection import promotion_interval
from ..context import Context
from ..kernel_ir import ops
from ..kernel_ir.nodes import INT, Comment, Expr, Index, binary
from .chain import emit_chain
from .emitter import Emitter
from .prefetch import prefetch_weights
from .statistics import has_statistic_loops
from .tile import TilePlace, emit_tile

_PROGRAM = ops.call("tl.program_id", 0, gives=INT)
_PROGRAMS = ops.call("tl.num_programs", 0, gives=INT)


def count_tiles(context: Context) -> Index:
    region = context.region
    return ops.size(region.batch) * context.schedule.split_k * (_tiles_m(context) * _tiles_n(context, *region.sections))


def one_tile_each(out: Emitter, first_program: Index) -> None:
    """A program for each tile. Sections lie side by side along N, and a program runs the one that its column is in."""
    context = out.context
    sections, xcds = context.region.sections, context.target.xcds
    program = ops.call("remap_over_xcds", _PROGRAM, _PROGRAMS, xcds, gives=INT) if xcds > 1 else _PROGRAM
    place, tile_n = _locate(out, out.let("tile", out.widen(program) + first_program), _tiles_n(context, *sections))
    if context.region.is_chain:
        emit_chain(out, place)
        return
    if len(sections) == 1:
        _only_tile(out, sections[0], replace(place, n_start=tile_n * context.columns(sections[0])))
        return
    for i, section in enumerate(sections):
        first, end = _tiles_n(context, *sections[:i]), _tiles_n(context, *sections[: i + 1])
        after = binary(">=", tile_n, first) if i > 0 else None
        before = binary("<", tile_n, end) if i + 1 < len(sections) else None
        out.add(Comment(f"Section {i}"))
        # Under if and else, Triton would give each section shared memory of its own.
        with out.when(ops.both([after, before])):
            start = out.name("n_start", (tile_n - first) * context.columns(section))
            _only_tile(out, section, replace(place, n_start=start))


def _only_tile(out: Emitter, section: Section, place: TilePlace) -> None:
    prefetch_weights(out, section, place)
    emit_tile(out, section, place)


def persistent(out: Emitter) -> None:
    """A program for each SM, which takes tiles in turn. A section continues the turns of the one before."""
    context = out.context
    region, schedule = context.region, context.schedule
    in_a_column = ops.size(region.batch) * _tiles_m(context)
    promotes = promotion_interval(region.types, context.target) > schedule.tile[2]
    if schedule.dependent_launch:
        tiles_n = _tiles_n(context, region.sections[0])
        place, tile_n = _locate(out, out.let("first_tile", _PROGRAM % (in_a_column * tiles_n)), tiles_n)
        prefetch_weights(out, region.sections[0], replace(place, n_start=tile_n * context.columns(region.sections[0])))
    for i, section in enumerate(region.sections):
        done = in_a_column * _tiles_n(context, *region.sections[:i])
        first = (_PROGRAM + _PROGRAMS - done % _PROGRAMS) % _PROGRAMS if i else _PROGRAM
        hints = {}
        # Flattened with two accumulators, ptxas waits after every wgmma.
        is_one_dot = len(section.products) == 1 or context.one_dot(section)
        if is_one_dot and not promotes and not has_statistic_loops(context):
            hints["flatten"] = True
        if schedule.warp_specialize:
            hints["warp_specialize"] = True
        tile = out.var("tile", INT)
        with out.loop("tiles", tile, (first, in_a_column * _tiles_n(context, section), _PROGRAMS), **hints):
            place, tile_n = _locate(out, tile, _tiles_n(context, section))
            starts = out.name("m_start", place.m_start), out.name("n_start", tile_n * context.columns(section))
            emit_tile(out, section, replace(place, m_start=starts[0], n_start=starts[1]))


def _tiles_m(context: Context) -> Index:
    groups = context.region.groups
    # Each group, and the rows after the last, may end in a partial tile.
    spare = groups.count if groups and groups.axis == "m" else 0
    return ops.count_tiles(ops.size(context.region.m), context.schedule.tile[0]) + spare


def _tiles_n(context: Context, *sections: Section) -> Index:
    if context.region.is_chain:
        return 1  # a program takes whole rows
    return ops.total(ops.count_tiles(ops.size(section.n), context.columns(section)) for section in sections)


def _locate(out: Emitter, tile: Expr, tiles_n: Index) -> tuple[TilePlace, Index]:
    """From a tile's number to its batch, its split and its rows; and its column of tiles."""
    region, schedule, arch = out.context.region, out.context.schedule, out.context.target.arch
    tiles_m, tiles_n = out.name("tiles_m", _tiles_m(out.context)), out.name("tiles_n", tiles_n)
    within, plane = tile, tiles_m * tiles_n
    scalars: dict[str, Index] = {}
    if region.batch != 1:
        scalars["b"] = out.let("batch", tile // (plane * schedule.split_k))
        within = tile % (plane * schedule.split_k)
    if schedule.split_k > 1:
        scalars["s"] = out.let("split", within // plane)
        within = tile % plane
    tile_m, tile_n = (0 if tiles_m == 1 else within), (0 if tiles_n == 1 else within)
    if tiles_m != 1 and tiles_n != 1:
        order = ops.call("grouped_order", within, tiles_m, tiles_n, arch.platform.tile_rows_in_flight)
        tile_m, tile_n = out.unpack(order, tile_m=INT, tile_n=INT)
    return _within_group(out, TilePlace(tile_m * schedule.tile[0], 0, scalars), tile_m), tile_n


def _within_group(out: Emitter, place: TilePlace, tile_m: Index) -> TilePlace:
    region, groups = out.context.region, out.context.region.groups
    if groups is None:
        return place
    ends = out.tensor(groups.ends)
    if groups.axis == "k":
        found = ops.call("group_range", ends, place.scalars.get("b", 0), ops.size(region.k))
        start, end = out.unpack(found, group_start=INT, group_end=INT)
        return replace(place, k_range=(start, end))
    shape = groups.count, next_power_of_two(groups.count + 1), out.context.schedule.tile[0]
    found = ops.call("find_group", ends, tile_m, ops.size(region.m), *shape)
    group, start, end = out.unpack(found, group=INT, m_start=INT, m_end=INT)
    return replace(place, m_start=start, m_end=end, scalars={**place.scalars, "g": out.name("group", out.widen(group))})
