"""A round of the W4A16 and W8A16 K loop at few rows, where arithmetic on each weight is the bound.

    weights on the left   only that operand goes from registers straight into the instruction, and 16 rows fit the right
    scale after the dot   one multiply-add for each row and group, in f32, in place of a multiply for each weight;
                          but a weight that has an offset is computed whole, before the dot
    word loads            where the codes lie side by side: see `words`
    no conversion         each code's bits become a float's where they are: see `unpacking`

A round is cut along K into k_groups, each with one scale and one dot.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from ...codegen.config import Config
from ...codegen.kernel_ir import ops
from ...codegen.kernel_ir.nodes import Expr, Var, binary
from ...codegen.lowering.frame import Frame, split_columns
from ...codegen.lowering.k_loop import load_operand
from ...codegen.lowering.programs import Expansion
from ...ir import DType, Product, Program
from ...ir.factoring import shrunk
from ...ir.program import loads
from ...targets import Opcode, Target
from ..gemm.multipliers import Dot, Swapped
from .reading import LANES, Dequantisation, dequantisation
from .unpacking import Table, in_dot_order, load_table, look_up_in_registers, unpack
from .words import in_column_order, in_row_order, is_split_for_wgmma, load_pairs, load_words


@dataclass(frozen=True)
class _KGroup:
    """What is loaded for one dot. The group's values are columns."""

    frame: Frame
    table: Table | None
    words: Expr | None
    zero: Expr | None
    scale: Expr | None
    offset: Expr | None
    wide_zero: Expr | None
    short_scale: Expr | None  # a column for each short group


class ScaledAfterDot(Swapped):
    @property
    def loop_hints(self) -> dict[str, int]:
        """With this hint, Triton also fetches ahead what no dot takes directly: the groups' scales."""
        return {"num_stages": self.context.config.stages}

    @property
    def rows_of_a_dot(self) -> dict[str, int]:
        return {"m": self.context.config.tile[0], "k": self._reading(self.context.region.products[0]).k_group}

    def round(self, products: list[Product], frame: Frame, accumulators: Mapping[int, Var]) -> None:
        readings = [self._reading(product) for product in products]
        frames = frame.cut("k", readings[0].k_group)
        loaded = [_load(reading, frame, frames) for reading in readings]
        for i, k_group in enumerate(frames):
            activations = load_operand(products[0].lhs, k_group.pick("mk"))
            for product, reading, k_groups in zip(products, readings, loaded, strict=True):
                _multiply(accumulators[product.accumulator], activations, reading, k_groups[i])

    def finish(self, accumulator: Expr) -> Expr:
        """Also brings the sums to their true size, and puts the weights' columns back in order."""
        reading = self._reading(self.context.region.products[0])  # all the region's products agree on both
        sums = accumulator if reading.headroom == 1 else binary("*", accumulator, reading.headroom)
        return super().finish(in_column_order(sums, reading.along_n) if reading.along_n else sums)

    def _reading(self, product: Product) -> Dequantisation:
        found = dequantisation(product.rhs)
        assert found
        return found.on(self.context.target)


def _load(reading: Dequantisation, frame: Frame, frames: list[Frame]) -> list[_KGroup]:
    packing = reading.words
    nothing = [None] * len(frames)
    table = None
    programs = packing and packing.zero, reading.scale, reading.offset, reading.wide_zero
    groups = [_group_values(program, frame, frames, reading) if program else nothing for program in programs]
    load = load_pairs if reading.along_n else load_words
    words = load(packing, frame.pick("nk"), reading.k_group) if packing else nothing
    short = packing and packing.short_scale
    if packing and short and is_split_for_wgmma(packing, frame.out.config):
        groups.append(_group_values(short, frame, frames, reading))
    else:
        groups.append([_columns(short, part, 1, reading) for part in frames] if short else nothing)
    if packing and packing.table and (memory := packing.table.memory):
        table = load_table(frame.out, memory, reading.unscaled[-1].dtype, reading.headroom, prescaled=bool(short))
    return [_KGroup(part.pick("nk"), table, *values) for part, *values in zip(frames, words, *groups, strict=True)]


def _multiply(accumulator: Var, activations: Expr, reading: Dequantisation, k_group: _KGroup) -> None:
    out, dot = k_group.frame.out, Dot(k_group.frame.out.context).dot
    weights, activations, factor = _operands(activations, reading, k_group)
    scale = k_group.scale
    if k_group.offset or k_group.wide_zero:
        weights, scale = _whole_weights(weights, factor, k_group), None
    elif factor:
        scale = factor if scale is None else binary("*", scale, factor)
    weights, activations = out.name("weights", weights), out.name("activations", activations)
    if scale is None:
        out.update(accumulator, dot(weights, activations, accumulator))
    else:
        partial = out.let("partial", dot(weights, activations, None))
        out.update(accumulator, ops.call("tl.fma", partial, scale, accumulator, gives=accumulator.type))


def _operands(activations: Expr, reading: Dequantisation, k_group: _KGroup) -> tuple[Expr, Expr, Expr | None]:
    """Returns the unscaled weights as [n, k], the activations as [k, m], and a power of two that the weights lack."""
    out, packing, dtype = k_group.frame.out, reading.words, activations.dtype
    if not (packing and k_group.words):
        program = reading.unscaled if reading.headroom == 1 else shrunk(reading.unscaled, reading.headroom)
        return load_operand(program, k_group.frame), ops.transpose(activations), None
    if k_group.table:
        unpacked = look_up_in_registers(out, k_group.words, k_group.table, k_group.short_scale, dtype)
    else:
        unpacked = unpack(out, k_group.words, packing, k_group.zero, dtype, reading.headroom)
    if reading.along_n:
        lowest = unpacked.pairs[min(unpacked.pairs)]
        return ops.reshape(lowest, k_group.frame.shape), ops.transpose(activations), unpacked.factor
    run = _k_width(reading, out.config, out.target)
    return *in_dot_order(unpacked, activations, packing.fields.order, run), unpacked.factor


def _k_width(reading: Dequantisation, config: Config, target: Target) -> int:
    """Returns how many neighbours along K Triton gives a lane, of weights that were unpacked from words."""
    assert reading.words
    intrinsic = next(intrinsic for intrinsic in target.arch.intrinsics if intrinsic.name == config.intrinsic)
    width = intrinsic.k // LANES if intrinsic.opcode is Opcode.MFMA else 2
    if intrinsic.opcode is Opcode.MMA_SYNC:
        # It takes a joined operand for one that was packed two to an element of the narrowest tensor behind it.
        # From 3.8 it does so only if that is of bytes.
        has_bytes = any(op.dtype.bits == 8 for op, _ in loads(reading.words.zero or reading.words.short_scale or ()))
        width = 8 if has_bytes else 4 if target.triton < (3, 8) else 2
    return min(width, reading.k_group // LANES)


def _whole_weights(codes: Expr, factor: Expr | None, k_group: _KGroup) -> Expr:
    """Computes `(codes * factor - wide_zero) * scale + offset`, rounded once."""
    out, dtype = k_group.frame.out, codes.dtype
    has_arithmetic = dtype is DType.F16 or out.target.arch.has_packed_bf16
    if k_group.scale and k_group.offset and k_group.scale.dtype is dtype and has_arithmetic and not k_group.table:
        codes = binary("*", codes, ops.cast(factor, dtype)) if factor else codes
        return ops.call("tl.fma", codes, k_group.scale, k_group.offset, gives=codes.type)
    weights = ops.cast(codes, DType.F32)
    if k_group.wide_zero:
        weights = ops.call("tl.fma", weights, factor or 1.0, binary("*", k_group.wide_zero, -1.0), gives=weights.type)
    elif factor:
        weights = binary("*", weights, factor)
    if k_group.scale:
        offset = ops.cast(k_group.offset, DType.F32) if k_group.offset else 0.0
        weights = ops.call("tl.fma", weights, ops.cast(k_group.scale, DType.F32), offset, gives=weights.type)
    return ops.cast(weights, dtype)


def _group_values(program: Program, frame: Frame, k_groups: list[Frame], reading: Dequantisation) -> list[Expr]:
    """Loads a zero point, a scale or an offset for each k_group."""
    if not frame.out.target.arch.platform.has_cp_async:
        return [_columns(program, k_group, 1, reading) for k_group in k_groups]
    # One load for the round, since cp.async takes 4 bytes or more.
    values = _columns(program, frame, len(k_groups), reading)
    if not values.shape or values.shape[1] == 1:
        return [values] * len(k_groups)
    return split_columns(frame.out, ops.repeat_to(values, (values.shape[0], len(k_groups))), len(k_groups))


def _columns(program: Program, frame: Frame, least: int, reading: Dequantisation) -> Expr:
    frame = frame.pick("nk")
    values = Expansion(program, frame, compact=True).value(len(program) - 1)
    if reading.along_n:
        values = in_row_order(values, reading.along_n)
    mask = frame.coarse("k", frame.shape[1] // max((least, *values.shape[1:]))).mask("k")
    # Past the end of K the activations are zeros, which an infinite scale would turn into NaN.
    return frame.out.name("group", ops.where(mask, ops.repeat_to(values, mask.shape), 0.0) if mask else values)
