"""Which tiles a program takes: its tile of rows, and the tiles of keys that those rows see.

Tiles of keys are counted from key 0. Under a causal window, they fall into five runs:

    0          first      interior_first   interior_end     end        count
    | skipped  | masked   | interior       | masked         | skipped  |
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from ...codegen.kernel_ir import ops
from ...codegen.kernel_ir.nodes import INT, Expr, Index, Type, binary
from ...codegen.lowering.emitter import Emitter
from ...codegen.lowering.frame import Frame, make_span
from ...codegen.lowering.programs import Expansion
from ...codegen.lowering.schedulers import locate_program, program_number
from ...ir import Builder, DType, Program
from ...ir.sizes import divides
from .masks import KeyRange, mask_of

_LAST_SEEN = 2  # tiles, since the last keys of a few queries may lie on both sides of a tile's edge


class Tiles(NamedTuple):
    """The tiles from `first` to `end`, but for those from `gap_first` to `gap_end`."""

    first: Index
    end: Index
    gap_first: Index = 0
    gap_end: Index = 0


@dataclass(frozen=True)
class Walk:
    """The tiles of keys that one program takes, in each of its loops."""

    interior: Tiles  # they are whole, and no position masks any of their keys
    masked: Tiles
    skipped: Tiles  # they are taken only if some row has found no key that outweighs theirs
    last_seen: Tiles  # the last of all splits' tiles, where a row is the likeliest to find such a key


def locate_rows(out: Emitter, first_program: Index) -> Frame:
    """Returns the frame of the program's rows. Under a causal mask the last rows see most keys, so they go first."""
    region = out.region
    rows = out.config.tile[0]
    splits = out.config.split_k
    tiles_m = ops.count_tiles(ops.size(region.m), rows)
    if mask_of(region).seen.end is None or tiles_m == 1:
        place, _ = locate_program(out, first_program, 1)
        start, scalars = place.m_start, dict(place.scalars)
    else:
        # A few heads at a time go through their rows together, so that their keys stay in L2.
        tiles_m = out.name("tiles_m", tiles_m)
        lines = ops.size(region.batch) * splits
        together = out.target.arch.platform.tile_rows_in_flight
        order = ops.call("grouped_order", program_number(out, first_program), lines, tiles_m, together)
        line, turn = out.unpack(order, line=INT, turn=INT)
        start = out.name("m_start", (tiles_m - 1 - turn) * rows)
        scalars = {"b": out.name("batch", line // splits), "s": out.let("split", line % splits)}
    span = make_span(out, "m", start, rows, ops.size(region.m), whole=divides(rows, region.m))
    return Frame(out, {"m": span}, scalars)


def plan_walk(rows: Frame, seen: KeyRange, interior: KeyRange | None) -> Walk:
    """Emits the bounds of the program's loops. Splits share out the tiles that are seen, so that each has as many."""
    out = rows.out
    size = out.config.tile[1]
    keys = ops.size(out.region.keys)
    count = out.name("key_tiles", ops.count_tiles(keys, size))
    key_of = _row_keys(rows, [*seen, *(interior or ())])
    first = _tile_of(rows, key_of(seen.first), "tl.min", "first_seen") if seen.first else 0
    end = _tile_of(rows, key_of(seen.end), "tl.max", "end_seen") if seen.end else count
    end = out.name("end_seen", _greater(end, first)) if seen.first else end
    skipped = _skipped(rows, first, end, count)
    last_seen = Tiles(_greater(end, first + _LAST_SEEN) - _LAST_SEEN, end)
    first, end = _share(rows, first, end)
    if interior is None:
        return Walk(Tiles(0, 0), Tiles(first, end), skipped, last_seen)
    inner_first = first
    if interior.first:
        unmasked = _tile_of(rows, key_of(interior.first), "tl.max", "first_unmasked")
        inner_first = out.name("interior_first", _lesser(_greater(unmasked, first), end))
    if interior.end or not divides(size, out.region.keys):
        whole = _tile_of(rows, key_of(interior.end), "tl.min", "end_unmasked") if interior.end else keys // size
        inner_end = out.name("interior_end", _lesser(_greater(whole, inner_first), end))
    else:
        inner_end = end
    masked = Tiles(first, end, inner_first, inner_end) if interior.first else Tiles(inner_end, end)
    return Walk(Tiles(inner_first, inner_end), masked, skipped, last_seen)


def _skipped(rows: Frame, first: Index, end: Index, count: Index) -> Tiles:
    """Returns the program's share of the tiles that lie before `first` or from `end` on."""
    if first == 0:
        return Tiles(*_share(rows, end, count))
    if rows.out.config.split_k == 1:
        return Tiles(0, count, first, end)
    start, stop = _share(rows, 0, count)
    gap = (rows.out.name("gap", _lesser(_greater(tile, start), stop)) for tile in (first, end))
    return Tiles(start, stop, *gap)


def _share(rows: Frame, first: Index, end: Index) -> tuple[Index, Index]:
    """Returns the part of a run of tiles that falls to the program's split."""
    out = rows.out
    splits = out.config.split_k
    if splits == 1 or first == end:
        return first, end
    split = rows.scalars["s"]
    length = out.name("length", end - first)
    start = out.name("share_first", first + length * split // splits)
    return start, out.name("share_end", first + length * (split + 1) // splits)


def _row_keys(rows: Frame, programs: Iterable[Program | None]) -> Callable[[Program], Expr]:
    """Returns a function that computes any of these programs for the rows. What they share is computed once."""
    builder = Builder()
    values = {program: builder.splice(program)[-1] for program in programs if program}
    expansion = Expansion(tuple(builder.ops), rows)
    return lambda program: expansion.value(values[program])


def _tile_of(rows: Frame, key: Expr, extreme: str, name: str) -> Expr:
    """Returns the least or the greatest of the rows' keys, as a tile. The least rounds down, and the greatest up."""
    out = rows.out
    size = out.config.tile[1]
    is_least = extreme == "tl.min"
    tiles = ops.cast(key // size if is_least else (key + (size - 1)) // size, DType.I32)
    if not tiles.shape:
        return out.let(name, tiles)
    if mask := rows.spans["m"].mask:
        tiles = ops.where(mask, tiles, 2**31 - 1 if is_least else 0)
    return out.let(name, ops.call(extreme, tiles, 0, gives=INT))


def any_row(rows: Frame, holds: Expr) -> Expr:
    """Says whether something holds for any of the rows that exist."""
    flags = ops.both([holds, rows.spans["m"].mask])
    assert flags
    return binary("!=", ops.call("tl.max", ops.cast(flags, DType.I32), 0, gives=Type(DType.I32)), 0)


def _lesser(left: Index, right: Index) -> Index:
    if isinstance(left, int) and isinstance(right, int):
        return min(left, right)
    return ops.call("tl.minimum", left, right, gives=INT)


def _greater(left: Index, right: Index) -> Index:
    """Returns the greater of two tiles, which are never negative."""
    if isinstance(left, int) and isinstance(right, int):
        return max(left, right)
    return left if right == 0 else ops.call("tl.maximum", left, right, gives=INT)
