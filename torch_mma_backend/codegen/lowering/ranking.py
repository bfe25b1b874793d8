"""The two kernels of a top-k, which `planning/ranking.py` explains."""

from collections.abc import Mapping
from dataclasses import replace

from ...ir.dtype import DType
from ...ir.program import Ranking
from ...ir.region import Section, Store
from ...ir.sizes import divides
from ...planning.ranking import extents
from ..context import Context
from ..kernel_ir import ops
from ..kernel_ir.nodes import INT, Effect, Expr, Index, Type, binary
from .emitter import Emitter
from .frame import Frame, make_span
from .pointers import Pointers
from .programs import Expansion
from .tile import TilePlace, emit_tile

_NO_SCORE = -(2**31)  # below every value of `ordered_bits`


def count_programs(context: Context) -> Index:
    return ops.size(context.region.batch) * _sweeps(context) * _kept_tiles(context)


def emit_ranking(out: Emitter, first_program: Index) -> None:
    """Neighbouring programs have other rows of the same sweep, so they share the ranked operand in L2."""
    context, region, ranking = out.context, out.context.region, _ranking(out.context)
    (section,), (other, kept, _) = region.sections, extents(region, ranking)
    side, tiles, sweeps = _side(context, other), out.name("tiles", _kept_tiles(context)), _sweeps(context)
    program = out.let("program", out.widen(ops.call("tl.program_id", 0, gives=INT)) + first_program)
    scalars = {"b": out.name("batch", program // (tiles * sweeps)), "s": out.name("sweep", program // tiles % sweeps)}
    start = out.name(f"{other}_start", program % tiles * side)
    if section.products:
        results = [_sweep(out, section, start, scalars)]
    else:
        results = _merge(out, section, TilePlace(start, 0, scalars))
    spans = {
        other: make_span(out, other, start, side, ops.size(kept), whole=divides(side, kept)),
        ranking.axis: make_span(out, "rank", 0, ranking.width, ranking.count, whole=_fills(section, ranking)),
    }
    for store, value in zip(section.stores, results, strict=True):
        out.add(Effect(Pointers.of(store.memory, Frame(out, spans, scalars), whole=True).store(value)))


def _fills(section: Section, ranking: Ranking) -> bool:
    """Keys are written to every place, and results to the first `count`."""
    return bool(section.products) or ranking.count == ranking.width


def _sweep(out: Emitter, section: Section, start: Index, scalars: Mapping[str, Index]) -> Expr:
    """The keys of the best that this program's tiles hold."""
    context, ranking = out.context, _ranking(out.context)
    (other, _, ranked), step = extents(context.region, ranking), _side(context, ranking.axis)
    holds = Type(DType.I64, (_side(context, other), ranking.width))
    best = out.let("best", ops.call("no_keys", *holds.shape, gives=holds))
    first = out.var(f"{ranking.axis}_start", INT)

    def keep(section: Section, frame: Frame, accumulators: Mapping[int, Expr]) -> None:
        (scores,) = section.epilogue[section.stores[0].value].args
        given = {value: accumulators[index] for index, value in section.accumulator_values.items()}
        value = ops.fill(Expansion(section.epilogue, frame, [scores], given).value(scores), frame.shape)
        bits = ops.call("ordered_bits", value, ranking.largest, gives=Type(DType.I32, frame.shape))
        if mask := frame.mask("mn"):
            bits = ops.where(mask, bits, ops.full(_NO_SCORE, DType.I32))
        bits = out.let("bits", bits if ranking.axis == "n" else ops.transpose(bits))
        out.update(best, ops.call("keep_best", best, bits, first, ranking.count, gives=holds))

    with out.loop("tiles", first, (scalars["s"] * step, ops.size(ranked), _sweeps(context) * step)):
        place = TilePlace(start, first, scalars) if other == "m" else TilePlace(first, start, scalars)
        emit_tile(out, section, place, keep)
    return best


def _merge(out: Emitter, section: Section, place: TilePlace) -> list[Expr]:
    """What each store writes."""
    ranking, results = _ranking(out.context), list[Expr]()

    def unpack(keys: Expr, store: Store) -> Expr:
        dtype = section.epilogue[store.value].dtype
        if not dtype.is_float:
            return binary("&", ops.call("~", keys, gives=keys.type), ops.Bits(0xFFFFFFFF))
        return ops.cast(ops.call("key_value", keys, ranking.largest, gives=Type(DType.F32, keys.shape)), dtype)

    def sort(section: Section, frame: Frame, accumulators: Mapping[int, Expr]) -> None:
        keys = ops.fill(Expansion(section.epilogue, frame).value(0), frame.shape)
        holds = replace(keys.type, shape=(frame.shape[0], ranking.width))
        best = out.let("best", ops.call("sort_best", keys, ranking.count, ranking.width, gives=holds))
        results.extend(unpack(best, store) for store in section.stores)

    emit_tile(out, section, place, sort)
    return results


def _ranking(context: Context) -> Ranking:
    assert context.region.ranking
    return context.region.ranking


def _side(context: Context, axis: str) -> int:
    return context.schedule.tile["mn".index(axis)]


def _kept_tiles(context: Context) -> Index:
    other, kept, _ = extents(context.region, _ranking(context))
    return ops.count_tiles(ops.size(kept), _side(context, other))


def _sweeps(context: Context) -> int:
    terms = context.region.sections[0].stores[0].memory.access.along("s")
    return terms[0].subaxis.extent if terms else 1
