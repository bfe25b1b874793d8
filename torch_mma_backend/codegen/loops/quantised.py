"""A round of the K loop for quantised weights and few rows, where arithmetic on each weight is the bound.

    weights on the left   only that operand goes from registers straight into the instruction, and 16 rows fit the right
    scale after the dot   one multiply-add for each row and group, in f32, in place of a multiply for each weight;
                          but a weight that has an offset is computed whole, before the dot
    word loads            where the codes lie side by side: see `words` for along K, and `columns` for along N
    no conversion         each code's bits become a float's where they are: see `unpacking`

`planning/dequantisation.py` has the conditions. A round is cut into slabs along K, each with one scale and one dot.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from ...ir.dtype import DType
from ...ir.factoring import shrunk
from ...ir.program import Program
from ...ir.region import Product
from ...planning.dequantisation import Dequantisation, dequantisation
from ...planning.quantised import k_width
from ...targets import Target
from ..kernel_ir import ops
from ..kernel_ir.nodes import Expr, Var, binary
from ..lowering.frame import Frame, split_columns
from ..lowering.programs import Expansion
from .columns import in_column_order, in_row_order, load_pairs
from .loads import PointerLoads
from .multipliers import Dot
from .unpacking import Table, in_dot_order, load_table, look_up_in_registers, unpack
from .words import is_split_for_wgmma, load_words


@dataclass(frozen=True)
class _Slab:
    """What is loaded for one dot. The group's values are columns."""

    frame: Frame
    table: Table | None
    words: Expr | None
    zero: Expr | None
    scale: Expr | None
    offset: Expr | None
    wide_zero: Expr | None
    short_scale: Expr | None  # a column for each short group


def quantised_round(products: list[Product], frame: Frame, accumulators: Mapping[int, Var]) -> None:
    out = frame.out
    readings = [each.on(out.context.target) for product in products if (each := dequantisation(product.rhs))]
    frames = frame.cut("k", readings[0].slab)
    loaded = [_load(reading, frame, frames) for reading in readings]
    for i, slab in enumerate(frames):
        activations = PointerLoads().operand(products[0].lhs, slab.pick("mk"))
        for product, reading, slabs in zip(products, readings, loaded, strict=True):
            _multiply(accumulators[product.accumulator], activations, reading, slabs[i])


def quantised_sums(accumulator: Expr, product: Product, target: Target) -> Expr:
    """After the last round, at their true size and with a row for each column of the weights, in order."""
    found = dequantisation(product.rhs)
    assert found
    reading = found.on(target)
    sums = accumulator if reading.headroom == 1 else binary("*", accumulator, reading.headroom)
    return in_column_order(sums, reading.along_n) if reading.along_n else sums


def _load(reading: Dequantisation, frame: Frame, frames: list[Frame]) -> list[_Slab]:
    packing, nothing, table = reading.words, [None] * len(frames), None
    programs = packing and packing.zero, reading.scale, reading.offset, reading.wide_zero
    groups = [_group_values(program, frame, frames, reading) if program else nothing for program in programs]
    load = load_pairs if reading.along_n else load_words
    words = load(packing, frame.pick("nk"), reading.slab) if packing else nothing
    short = packing and packing.short_scale
    if packing and short and is_split_for_wgmma(packing, frame.out.context.schedule):
        groups.append(_group_values(short, frame, frames, reading))
    else:
        groups.append([_columns(short, each, 1, reading) for each in frames] if short else nothing)
    if packing and packing.table and (memory := packing.table.memory):
        table = load_table(frame.out, memory, reading.unscaled[-1].dtype, reading.headroom, prescaled=bool(short))
    return [_Slab(each.pick("nk"), table, *values) for each, *values in zip(frames, words, *groups, strict=True)]


def _multiply(accumulator: Var, activations: Expr, reading: Dequantisation, slab: _Slab) -> None:
    out, dot = slab.frame.out, Dot(slab.frame.out.context).dot
    weights, activations, factor = _operands(activations, reading, slab)
    scale = slab.scale
    if slab.offset or slab.wide_zero:
        weights, scale = _whole_weights(weights, factor, slab), None
    elif factor:
        scale = factor if scale is None else binary("*", scale, factor)
    weights, activations = out.name("weights", weights), out.name("activations", activations)
    if scale is None:
        out.update(accumulator, dot(weights, activations, accumulator))
    else:
        out.update(accumulator, _fma(out.let("partial", dot(weights, activations, None)), scale, accumulator))


def _operands(activations: Expr, reading: Dequantisation, slab: _Slab) -> tuple[Expr, Expr, Expr | None]:
    """The weights as [n, k] with no scale, the activations as [k, m], and a power of two that the weights lack."""
    out, packing, dtype = slab.frame.out, reading.words, activations.dtype
    if not (packing and slab.words):
        program = reading.unscaled if reading.headroom == 1 else shrunk(reading.unscaled, reading.headroom)
        return PointerLoads().operand(program, slab.frame), ops.transpose(activations), None
    if slab.table:
        unpacked = look_up_in_registers(out, slab.words, slab.table, slab.short_scale, dtype)
    else:
        unpacked = unpack(out, slab.words, packing, slab.zero, dtype, reading.headroom)
    if reading.along_n:
        lowest = unpacked.pairs[min(unpacked.pairs)]
        return ops.reshape(lowest, slab.frame.shape), ops.transpose(activations), unpacked.factor
    run = k_width(reading, out.context.schedule, out.context.target)
    return *in_dot_order(unpacked, activations, packing.fields.order, run), unpacked.factor


def _whole_weights(codes: Expr, factor: Expr | None, slab: _Slab) -> Expr:
    """`(codes * factor - wide_zero) * scale + offset`, rounded once."""
    out, dtype = slab.frame.out, codes.dtype
    has_arithmetic = dtype is DType.F16 or out.context.target.arch.has_packed_bf16
    if slab.scale and slab.offset and slab.scale.dtype is dtype and has_arithmetic and not slab.table:
        codes = binary("*", codes, ops.cast(factor, dtype)) if factor else codes
        return ops.call("tl.fma", codes, slab.scale, slab.offset, gives=codes.type)
    weights = ops.cast(codes, DType.F32)
    if slab.wide_zero:
        weights = ops.call("tl.fma", weights, factor or 1.0, binary("*", slab.wide_zero, -1.0), gives=weights.type)
    elif factor:
        weights = binary("*", weights, factor)
    if slab.scale:
        offset = ops.cast(slab.offset, DType.F32) if slab.offset else 0.0
        weights = ops.call("tl.fma", weights, ops.cast(slab.scale, DType.F32), offset, gives=weights.type)
    return ops.cast(weights, dtype)


def _fma(a: Expr, b: Expr, c: Expr) -> Expr:
    return ops.call("tl.fma", a, b, c, gives=c.type)


def _group_values(program: Program, frame: Frame, slabs: list[Frame], reading: Dequantisation) -> list[Expr]:
    """A zero point, scale or offset, for each slab."""
    if not frame.out.context.target.arch.platform.has_cp_async:
        return [_columns(program, slab, 1, reading) for slab in slabs]
    # One load for the round, since cp.async takes 4 bytes or more.
    values = _columns(program, frame, len(slabs), reading)
    if not values.shape or values.shape[1] == 1:
        return [values] * len(slabs)
    pieces = [ops.repeat_to(values, (values.shape[0], len(slabs)))]
    while len(pieces) < len(slabs):
        pieces = [half for each in pieces for half in split_columns(frame.out, each)]
    return pieces


def _columns(program: Program, frame: Frame, least: int, reading: Dequantisation) -> Expr:
    frame = frame.pick("nk")
    values = Expansion(program, frame, compact=True).value(len(program) - 1)
    if reading.along_n:
        values = in_row_order(values, reading.along_n)
    mask = frame.coarse("k", frame.shape[1] // max((least, *values.shape[1:]))).mask("k")
    # Past the end of K the activations are zeros, which an infinite scale would turn into NaN.
    return frame.out.name("group", ops.where(mask, ops.repeat_to(values, mask.shape), 0.0) if mask else values)
