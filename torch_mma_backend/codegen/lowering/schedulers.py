"""Tile schedulers: how a kernel's programs find their tiles."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from ...analysis.accumulator import promotion_interval
from ...ir import Reduction, Region, Section, Size
from ...ir.sizes import divides, next_power_of_two
from ..config import Context, Scheduler
from ..kernel_ir import ops
from ..kernel_ir.nodes import INT, Comment, Effect, Expr, Index, binary
from .emitter import Emitter
from .frame import Frame, make_span
from .pointers import Pointers
from .prefetch import prefetch_weights
from .programs import Expansion
from .reductions import before_rounding, carry
from .tile import TilePlace, emit_tile, has_statistic_loops

_PROGRAM = ops.call("tl.program_id", 0, gives=INT)
_PROGRAMS = ops.call("tl.num_programs", 0, gives=INT)


def count_programs(context: Context) -> Index:
    """Returns the size of a kernel's grid under its config's scheduler."""
    region = context.region
    if context.config.scheduler is Scheduler.SWEEP:
        return ops.size(region.batch) * _count_sweeps(region) * _count_lines(context)
    tiles = ops.size(region.batch) * context.config.split_k * (_tiles_m(context) * _tiles_n(context, *region.sections))
    if not context.config.persistent:
        return tiles
    return min(tiles, context.target.units) if isinstance(tiles, int) else ops.call("min", tiles, context.target.units)


def emit_tiles(out: Emitter, first_program: Index) -> None:
    """Emits the body of a kernel under its config's scheduler."""
    match out.config.scheduler:
        case Scheduler.TILE_PER_PROGRAM:
            _tile_per_program(out, first_program)
        case Scheduler.PERSISTENT:
            _persistent(out)
        case Scheduler.SWEEP:
            _sweep(out, first_program)


def locate_program(out: Emitter, first_program: Index, tiles_n: Index) -> tuple[TilePlace, Index]:
    """Returns where the rows of the program's only tile lie, and which of `tiles_n` columns of tiles it is in."""
    return _locate(out, program_number(out, first_program), _tiles_m(out.context), tiles_n, _tile_groups(out))


def program_number(out: Emitter, first_program: Index) -> Expr:
    """Returns the number of the program's only tile. Neighbouring numbers share an L2."""
    xcds = out.target.xcds
    program = ops.call("remap_over_xcds", _PROGRAM, _PROGRAMS, xcds, gives=INT) if xcds > 1 else _PROGRAM
    return out.let("tile", out.widen(program) + first_program)


def _tile_per_program(out: Emitter, first_program: Index) -> None:
    """Sections lie side by side along N, and a program runs the one that its column is in."""
    context = out.context
    sections = out.region.sections
    place, tile_n = locate_program(out, first_program, _tiles_n(context, *sections))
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


def _persistent(out: Emitter) -> None:
    """Each SM has one program, which takes tiles in turn. A section continues the turns of the one before.

    Groups of rows are tiled once, before the loop, which then visits only the tiles that they really have.
    """
    context = out.context
    region, config = context.region, context.config
    tiles_m = _tiles_m(context)
    groups = _tile_groups(out)
    if groups and region.groups:
        found = ops.call("end_of_groups", groups, region.groups.count)
        tiles_m, spare_start = out.unpack(found, tiles_m=INT, spare_start=INT)
        if config.uses_tma:
            out.update(tiles_m, ops.call("warp_uniform", tiles_m, gives=INT))
    in_a_column = ops.size(region.batch) * config.split_k * tiles_m
    if config.dependent_launch and not region.groups:
        tiles_n = _tiles_n(context, region.sections[0])
        first_tile = out.let("first_tile", out.widen(_PROGRAM) % (in_a_column * tiles_n))
        place, tile_n = _locate(out, first_tile, tiles_m, tiles_n, None)
        prefetch_weights(out, region.sections[0], replace(place, n_start=tile_n * context.columns(region.sections[0])))
    for i, section in enumerate(region.sections):
        done = in_a_column * _tiles_n(context, *region.sections[:i])
        first = (_PROGRAM + _PROGRAMS - done % _PROGRAMS) % _PROGRAMS if i else _PROGRAM
        tile = out.var("tile", INT)
        bounds = first, in_a_column * _tiles_n(context, section), _PROGRAMS
        with out.loop("tiles", tile, bounds, **_persistent_hints(context, section)):
            place, tile_n = _locate(out, out.widen(tile), tiles_m, _tiles_n(context, section), groups)
            place = replace(place, m_start=out.name("m_start", place.m_start), has_expert=True)
            emit_tile(out, section, replace(place, n_start=out.name("n_start", tile_n * context.columns(section))))
    if groups:
        _spare_rows(out, spare_start)


def _persistent_hints(context: Context, section: Section) -> dict[str, bool]:
    config = context.config
    promotes = promotion_interval(context.region.types, context.target) > config.tile[2]
    hints = {}
    # Flattened with two accumulators, ptxas waits after every wgmma.
    is_one_dot = len(section.products) == config.weights_per_dot(section)
    if is_one_dot and not promotes and not has_statistic_loops(context):
        hints["flatten"] = True
    if config.warp_specialize:
        hints["warp_specialize"] = True
    return hints


def _spare_rows(out: Emitter, start: Expr) -> None:
    """Runs the epilogue for the rows after the last group. A branch around the K loop would prevent flattening it."""
    context = out.context
    rows = out.config.tile[0]
    end = ops.size(out.region.m)
    out.add(Comment("Rows after the last group"))
    for section in out.region.sections:
        tiles_n = _tiles_n(context, section)
        tile = out.var("spare_tile", INT)
        with out.loop("tiles", tile, (_PROGRAM, ops.count_tiles(end - start, rows) * tiles_n, _PROGRAMS)):
            m_start = out.name("m_start", start + out.widen(tile) // tiles_n * rows)
            n_start = out.name("n_start", out.widen(tile) % tiles_n * context.columns(section))
            emit_tile(out, section, TilePlace(m_start, n_start, {"g": 0}, m_end=end, has_expert=False))


def _sweep(out: Emitter, first_program: Index) -> None:
    """A program takes every so many tiles along the reduced axis, and then stores the state that it has carried."""
    (section,) = out.region.sections
    (store,) = section.stores
    reduction, other, _ = carried_over(out.region)
    sides = dict(zip("mn", out.config.tile, strict=False))
    start, scalars = locate_lines(out, first_program)
    (scores,) = section.epilogue[store.value].args
    value, dtype = before_rounding(section.epilogue, scores)
    state = carry(out, reduction, dtype, (sides[other], sides[reduction.axis]))

    def update(section: Section, frame: Frame, accumulators: Mapping[int, Expr]) -> None:
        given = {sums: accumulators[index] for index, sums in section.accumulator_values.items()}
        state.update(Expansion(section.epilogue, frame, [scores], given).value(value), frame)

    first = out.var(f"{reduction.axis}_start", INT)
    step = sides[reduction.axis]
    end = ops.size(getattr(out.region, reduction.axis))
    with out.loop("tiles", first, (scalars["s"] * step, end, _count_sweeps(out.region) * step)):
        place = TilePlace(start, first, scalars) if other == "m" else TilePlace(first, start, scalars)
        emit_tile(out, section, place, update)
    store_results(out, start, scalars, [state.result()], reduction.width)


def locate_lines(out: Emitter, first_program: Index) -> tuple[Index, Mapping[str, Index]]:
    """Returns where a sweep starts along the axis that is not reduced, and its batch and its number.

    Neighbouring programs have other lines of the same sweep, so they share the swept operand in L2.
    """
    _, other, _ = carried_over(out.region)
    tiles = out.name("tiles", _count_lines(out.context))
    sweeps = _count_sweeps(out.region)
    program = out.let("program", out.widen(_PROGRAM) + first_program)
    scalars = {"b": out.name("batch", program // (tiles * sweeps)), "s": out.name("sweep", program // tiles % sweeps)}
    return out.name(f"{other}_start", program % tiles * out.config.tile[other == "n"]), scalars


def store_results(out: Emitter, start: Index, scalars: Mapping[str, Index], values: Sequence[Expr], count: int) -> None:
    """Stores the first `count` places of each of a sweep's lines, with one value for each of the section's stores."""
    reduction, other, lines = carried_over(out.region)
    side = out.config.tile[other == "n"]
    spans = {
        other: make_span(out, other, start, side, ops.size(lines), whole=divides(side, lines)),
        reduction.axis: make_span(out, "rank", 0, reduction.width, reduction.count, whole=count == reduction.width),
    }
    for store, value in zip(out.region.sections[0].stores, values, strict=True):
        out.add(Effect(Pointers.of(store.memory, Frame(out, spans, scalars), whole=True).store(value)))


def carried_over(region: Region) -> tuple[Reduction, str, Size]:
    """Returns the region's carried reduction, the axis that it keeps, and the size of that axis."""
    assert region.carried
    return (region.carried, "m", region.m) if region.carried.axis == "n" else (region.carried, "n", region.n)


def _count_lines(context: Context) -> Index:
    _, other, lines = carried_over(context.region)
    return ops.count_tiles(ops.size(lines), context.config.tile[other == "n"])


def _count_sweeps(region: Region) -> int:
    terms = region.sections[0].stores[0].memory.access.along("s")
    return terms[0].subaxis.extent if terms else 1


def _tiles_m(context: Context) -> Index:
    groups = context.region.groups
    # Each group, and the rows after the last, may end in a partial tile.
    spare = groups.count if groups and groups.axis == "m" else 0
    return ops.count_tiles(ops.size(context.region.m), context.config.tile[0]) + spare


def _tiles_n(context: Context, *sections: Section) -> Index:
    return ops.total(ops.count_tiles(ops.size(section.n), context.columns(section)) for section in sections)


def _locate(out: Emitter, tile: Expr, tiles_m: Index, tiles_n: Index, groups: Expr | None) -> tuple[TilePlace, Index]:
    """Finds a tile's batch, split and rows from its number, and also returns its column of tiles."""
    config = out.config
    tiles_m, tiles_n = out.name("tiles_m", tiles_m), out.name("tiles_n", tiles_n)
    within, plane = tile, tiles_m * tiles_n
    scalars: dict[str, Index] = {}
    if out.region.batch != 1:
        scalars["b"] = out.let("batch", tile // (plane * config.split_k))
        within = tile % (plane * config.split_k)
    if config.split_k > 1:
        scalars["s"] = out.let("split", within // plane)
        within = tile % plane
    tile_m, tile_n = (0 if tiles_m == 1 else within), (0 if tiles_n == 1 else within)
    if tiles_m != 1 and tiles_n != 1:
        order = ops.call("grouped_order", within, tiles_m, tiles_n, out.target.arch.platform.tile_rows_in_flight)
        tile_m, tile_n = out.unpack(order, tile_m=INT, tile_n=INT)
    return _within_group(out, TilePlace(tile_m * config.tile[0], 0, scalars), tile_m, groups), tile_n


def _tile_groups(out: Emitter) -> Expr | None:
    """Emits the table of where each group's rows and tiles lie, if the region has groups of rows."""
    groups = out.region.groups
    if groups is None or groups.axis != "m":
        return None
    shape = groups.count, next_power_of_two(groups.count + 1), out.config.tile[0]
    return out.let("groups", ops.call("tile_groups", out.tensor(groups.ends), ops.size(out.region.m), *shape))


def _within_group(out: Emitter, place: TilePlace, tile_m: Index, table: Expr | None) -> TilePlace:
    region, groups = out.region, out.region.groups
    if groups is None:
        return place
    if groups.axis == "k":
        found = ops.call("group_range", out.tensor(groups.ends), place.scalars.get("b", 0), ops.size(region.k))
        start, end = out.unpack(found, group_start=INT, group_end=INT)
        return replace(place, k_range=(start, end))
    found = ops.call("find_group", table, tile_m, groups.count, out.config.tile[0])
    group, start, end = out.unpack(found, group=INT, m_start=INT, m_end=INT)
    expert = out.name("group", out.widen(group))
    scalars = {**place.scalars, "g": expert}
    return replace(place, m_start=start, m_end=end, scalars=scalars, has_expert=binary("<", expert, groups.count))
