"""Prints one kernel: how its programs find their tiles."""

import re
import textwrap
from dataclasses import dataclass

from ..ir.plan import Kind, Schedule
from ..ir.region import Region, Section
from ..ir.sizes import Size, next_power_of_two
from ..planning.selection import promotion_interval
from ..targets import Target
from .context import Context, Parameter, Role
from .text import Lines, atom, count_tiles, plus, show, times
from .tile import Tile

# HIP counts a grid in threads, of which there must be fewer than 2**32; a program has at most 512.
MAX_PROGRAMS = {"amd": 2**23 - 1, "nvidia": 2**31 - 1}
_GROUP_ROWS = {"amd": 4, "nvidia": 8}
_RESERVED = (
    "tl", "libdevice", "tile", "tile_m", "tile_n", "tiles_m", "tiles_n", "batch", "split", "group", "m_end",
)  # fmt: skip


@dataclass(frozen=True)
class Kernel:
    """A printed kernel, and what it takes to compile and launch it."""

    name: str
    source: str
    parameters: tuple[Parameter, ...]
    options: dict[str, object]
    programs: Size | str
    context: Context


def print_kernel(name: str, region: Region, schedule: Schedule, target: Target) -> Kernel:
    persistent = schedule.kind is Kind.PERSISTENT
    context = Context(region, schedule, target, narrow=persistent)
    tiles = times(times(region.batch, schedule.split_k), times(_tiles_m(context), _tiles_n(context, *region.sections)))
    fits = isinstance(tiles, int) and tiles <= MAX_PROGRAMS[target.arch.vendor]
    context.chunked = target.arch.vendor == "amd" and not fits

    out, helpers = _lines(context), []
    if schedule.dependent_launch:
        out("tl.extra.cuda.gdc_wait()")
    if context.index_type:
        for symbol in region.index_symbols:
            out(f"{symbol} = tl.cast({symbol}, {context.index_type})")
    if persistent:
        _persistent(out, context)
        tiles = min(tiles, target.units) if isinstance(tiles, int) else f"min({show(tiles)}, {target.units})"
    else:
        helpers = _one_tile(out, context, name)
    parameters = _used(context.parameters(), str(out))
    source = "\n\n".join([*helpers, _function(name, [_declare(p) for p in parameters], out)])
    return Kernel(name, source, tuple(parameters), _options(context), tiles, context)


def _lines(context: Context) -> Lines:
    return Lines([*_RESERVED, *(parameter.name for parameter in context.parameters())])


def _tiles_m(context: Context) -> Size | str:
    groups = context.region.groups
    # Each group, and the rows after the last, may end in a partial tile.
    spare = groups.count if groups and groups.axis == "m" else 0
    return plus(count_tiles(context.region.m, context.schedule.tile[0]), spare)


def _tiles_n(context: Context, *sections: Section) -> Size | str:
    return plus(*(count_tiles(section.n, context.schedule.tile[1]) for section in sections))


def _locate(out: Lines, context: Context, tiles_n: Size | str) -> tuple[Size | str, Size | str]:
    """Turn `tile` into its batch, its split, and its row and column of tiles."""
    region, schedule, tiles_m = context.region, context.schedule, _tiles_m(context)
    if not isinstance(tiles_m, int):
        out(f"tiles_m = {show(tiles_m)}")
        tiles_m = "tiles_m"
    if not isinstance(tiles_n, int):
        out(f"tiles_n = {show(tiles_n)}")
        tiles_n = "tiles_n"
    tile, plane = "tile", times(tiles_m, tiles_n)
    if region.batch != 1:
        volume = atom(times(plane, schedule.split_k))
        out(f"batch = tile // {volume}")
        tile = f"tile % {volume}"
    if schedule.split_k > 1:
        out(f"split = {tile} // {atom(plane)}")
        tile = f"tile % {atom(plane)}"
    if tiles_m == 1 or tiles_n == 1:
        return (0 if tiles_m == 1 else tile), (0 if tiles_n == 1 else tile)
    out(f"tile_m, tile_n = grouped_order({tile}, {tiles_m}, {tiles_n}, {_GROUP_ROWS[context.target.arch.vendor]})")
    return "tile_m", "tile_n"


def _one_tile(out: Lines, context: Context, name: str) -> list[str]:
    """A program per tile. Each section becomes a function, which is returned."""
    region, (rows, columns, _), dies = context.region, context.schedule.tile, context.target.xcds
    program = "tl.program_id(0)"
    program = f"remap_over_xcds({program}, tl.num_programs(0), {dies})" if dies > 1 else program
    out(f"tile = {program}{context.cast}{' + first_program' * context.chunked}")
    tile_m, tile_n = _locate(out, context, _tiles_n(context, *region.sections))
    m_start = times(tile_m, rows)
    if (groups := region.groups) and groups.axis == "m":
        shape = f"{groups.count}, {next_power_of_two(groups.count + 1)}, {rows}"
        out(f"group, m_start, m_end = find_group({groups.ends}, {tile_m}, {show(region.m)}, {shape})")
        if context.cast:
            out(f"group = group{context.cast}")
        m_start = "m_start"
    elif groups:
        group = "batch" if region.batch != 1 else 0
        out(f"group_start, group_end = group_range({groups.ends}, {group}, {show(region.k)})")
    if len(region.sections) == 1:
        Tile(out, context, region.sections[0], m_start, times(tile_n, columns)).print()
        return []

    functions = []
    for i, section in enumerate(region.sections):
        body = _lines(context)
        Tile(body, context, section, m_start if m_start == 0 else "m_start", "n_start").print()
        before = _tiles_n(context, *region.sections[:i])
        place = {"m_start": m_start, "n_start": times(f"{tile_n} - {atom(before)}" if i else tile_n, columns)}
        place |= {each: each for each in ("batch", "split", "group", "m_end", "group_start", "group_end")}
        place = {each: value for each, value in place.items() if each in _names(str(body))}
        shared = _used(context.parameters(), str(body))
        functions.append(_function(f"{name}_section{i}", [*map(_declare, shared), *place], body))
        # Under if and else, Triton would give each section shared memory of its own.
        tests = [f"{atom(tile_n)} >= {show(before)}"] * (i > 0)
        tests += [f"{atom(tile_n)} < {show(_tiles_n(context, *region.sections[: i + 1]))}"] * (
            i + 1 < len(region.sections)
        )
        with out.block(f"if {' and '.join(tests)}"):
            out(f"{name}_section{i}({', '.join([*(p.name for p in shared), *map(show, place.values())])})")
    return functions


def _persistent(out: Lines, context: Context) -> None:
    """A program per SM, which takes tiles in turn. A section continues the turns of the one before."""
    region, (rows, columns, _) = context.region, context.schedule.tile
    for i, section in enumerate(region.sections):
        per_column = times(region.batch, _tiles_m(context))
        first = "tl.program_id(0)"
        if i:
            done = atom(times(per_column, _tiles_n(context, *region.sections[:i])))
            first = f"({first} + tl.num_programs(0) - {done} % tl.num_programs(0)) % tl.num_programs(0)"
        # Flattened with two accumulators, ptxas waits after every wgmma.
        promotes = promotion_interval(region.types, context.target) > context.schedule.tile[2]
        hints = ", flatten=True" if len(section.products) == 1 and not promotes else ""
        hints += ", warp_specialize=True" if context.schedule.warp_specialize else ""
        tiles = show(times(per_column, _tiles_n(context, section)))
        with out.block(f"for tile in tl.range({first}, {tiles}, tl.num_programs(0){hints})"):
            tile_m, tile_n = _locate(out, context, _tiles_n(context, section))
            starts = (("m_start", times(tile_m, rows)), ("n_start", times(tile_n, columns)))
            m_start, n_start = (start and out.assign(name, show(start)) for name, start in starts)
            Tile(out, context, section, m_start, n_start).print()


def _options(context: Context) -> dict[str, object]:
    schedule = context.schedule
    # Without contraction every operation of an epilogue rounds, as it does in eager.
    options: dict[str, object] = {
        "num_warps": schedule.warps,
        "num_stages": schedule.stages,
        "enable_fp_fusion": False,
    }
    if schedule.mfma_size:
        options["matrix_instr_nonkdim"] = schedule.mfma_size
    if schedule.kpack > 1:
        options["kpack"] = schedule.kpack
    if schedule.dependent_launch:
        options["launch_pdl"] = True
    return options


def _names(body: str) -> set[str]:
    return set(re.findall(r"(?<![\w.])[A-Za-z_]\w*", body))


def _used(parameters: list[Parameter], body: str) -> list[Parameter]:
    names = _names(body)
    return [parameter for parameter in parameters if parameter.name in names]


def _declare(parameter: Parameter) -> str:
    annotation = {"constexpr": ": tl.constexpr", "fp64": ": tl.float64"}.get(parameter.type, "")
    return parameter.name + (annotation if parameter.role in (Role.INDEX, Role.SCALAR) else "")


def _function(name: str, parameters: list[str], body: Lines) -> str:
    return f"@triton.jit\ndef {name}({', '.join(parameters)}):\n{textwrap.indent(str(body), '    ')}"
