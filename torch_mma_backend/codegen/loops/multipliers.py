"""How one round of a K loop multiplies its operands into an accumulator."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

from ...ir.dtype import DType
from ...ir.plan import Kind
from ...ir.region import Scaling
from ..context import Context
from ..kernel_ir import ops
from ..kernel_ir.nodes import Expr, Type, binary
from ..lowering.peepholes import e4m3_to_f32


class Orders(NamedTuple):
    """The axes of each tile, as the kernel holds them."""

    lhs: str
    rhs: str
    accumulator: str


class OperandTile(NamedTuple):
    tile: Expr
    dtype: DType  # of its elements, two of which may share a byte of the tile
    scales: Expr | None = None


@dataclass(frozen=True)
class Multiplier:
    context: Context

    @property
    def orders(self) -> Orders:
        return Orders("mk", "kn", "mn")

    @property
    def scale_orders(self) -> Sequence[str]:
        return self.orders[:2]

    def step(self, accumulator: Expr, lhs: OperandTile, rhs: OperandTile) -> Expr:
        """The accumulator after this round."""
        raise NotImplementedError

    def finish(self, accumulator: Expr) -> Expr:
        """The accumulator after the last round, as an M x N tile."""
        return accumulator


class Dot(Multiplier):
    def step(self, accumulator: Expr, lhs: OperandTile, rhs: OperandTile) -> Expr:
        return self.dot(lhs.tile, rhs.tile, accumulator)

    def dot(self, left: Expr, right: Expr, accumulator: Expr | None) -> Expr:
        schedule = self.context.schedule
        precision = "tf32" if schedule.tf32 else "ieee"
        return ops.dot(
            self._rounded(left), self._rounded(right), accumulator, schedule.accumulator, input_precision=precision
        )

    def _rounded(self, tile: Expr) -> Expr:
        """An operand, rounded to the type that the instruction multiplies."""
        if self.context.schedule.tf32 and not self.context.loads_tf32:
            return ops.call("round_to_tf32", tile, gives=tile.type)
        if self.context.region.types.as_bf16:
            return ops.cast(ops.cast(tile, DType.F32), DType.BF16)
        return tile


class BlockScaledDot(Dot):
    """A round is one block of K, whose sum is scaled in f32."""

    def step(self, accumulator: Expr, lhs: OperandTile, rhs: OperandTile) -> Expr:
        scale = reduce(lambda a, b: binary("*", a, b), filter(None, (lhs.scales, rhs.scales)))
        return accumulator + binary("*", self.dot(lhs.tile, rhs.tile, None), scale)


class MxDot(Multiplier):
    """The instruction takes the scales, or Triton applies them in registers where the chip has no such instruction."""

    @property
    def scale_orders(self) -> Sequence[str]:
        return "mk", "nk"

    def step(self, accumulator: Expr, lhs: OperandTile, rhs: OperandTile) -> Expr:
        sides = (argument for side in (lhs, rhs) for argument in (side.tile, side.scales, side.dtype.short))
        return ops.call("tl.dot_scaled", *sides, accumulator, gives=accumulator.type)


class WidenedMxDot(Dot):
    """Scales both operands in registers and multiplies them as bf16, which holds each scaled element exactly."""

    def step(self, accumulator: Expr, lhs: OperandTile, rhs: OperandTile) -> Expr:
        for left, right in zip(_widened(lhs), _widened(rhs), strict=True):
            accumulator = self.dot(left, right, accumulator)
        return accumulator


def _widened(operand: OperandTile) -> list[Expr]:
    """Scaled bf16 tiles: one for fp8, and for e2m1 one of the low nibbles and one of the high."""
    assert operand.scales
    # An e8m0 scale is an f32's exponent. Its ends are 2**-127 and NaN, which both set the top bit of the mantissa.
    exponent = ops.cast(operand.scales, DType.I32)
    at_an_end = binary("==", exponent % 255, 0)
    bits = binary("|", binary("<<", exponent, 23), ops.cast(at_an_end, DType.I32) * ops.Bits(0x400000))
    scales = ops.fill(ops.bitcast(bits, DType.F32), operand.tile.shape)
    if operand.dtype is DType.E2M1:
        pairs = ops.cast(operand.tile, DType.I32)
        values = [_e2m1(pairs), _e2m1(binary(">>", pairs, 4))]
    elif operand.dtype is DType.E4M3:
        values = [e4m3_to_f32(operand.tile)]
    else:
        values = [ops.cast(operand.tile, DType.F32)]
    return [ops.cast(binary("*", each, scales), DType.BF16, fp_downcast_rounding="rtz") for each in values]


def _e2m1(codes: Expr) -> Expr:
    """The low nibble as f32. Its sign, exponent and mantissa, placed in an f32's, give the value over 2**126."""
    sign, magnitude = binary("<<", binary("&", codes, 8), 28), binary("<<", binary("&", codes, 7), 22)
    return binary("*", ops.bitcast(binary("|", sign, magnitude), DType.F32), 2.0**126)


class Gemv(Multiplier):
    """For one row or one column: each lane multiplies and adds its own share of K, and the lanes meet at the end."""

    @property
    def orders(self) -> Orders:
        return Orders("km", "kn", "kn") if self.context.schedule.tile[0] == 1 else Orders("mk", "nk", "mk")

    def step(self, accumulator: Expr, lhs: OperandTile, rhs: OperandTile) -> Expr:
        dtype = accumulator.dtype
        left, right = (each if each.dtype is dtype else ops.cast(each, dtype) for each in (lhs.tile, rhs.tile))
        if dtype.is_float:
            return ops.call("tl.fma", left, right, accumulator, gives=accumulator.type)
        return accumulator + binary("*", left, right)

    def finish(self, accumulator: Expr) -> Expr:
        dim = self.orders.accumulator.index("k")
        shape = tuple(1 if each == dim else side for each, side in enumerate(accumulator.shape))
        return ops.call("tl.sum", accumulator, dim, gives=Type(accumulator.dtype, shape), keep_dims=True)


@dataclass(frozen=True)
class Swapped(Multiplier):
    """Computes `(B^T A^T)^T`. wgmma's right operand may be narrow, and only its left may come from registers."""

    inner: Multiplier

    @property
    def orders(self) -> Orders:
        return Orders("km", "nk", "nm")

    @property
    def scale_orders(self) -> Sequence[str]:
        return self.inner.scale_orders if isinstance(self.inner, MxDot) else super().scale_orders

    def step(self, accumulator: Expr, lhs: OperandTile, rhs: OperandTile) -> Expr:
        return self.inner.step(accumulator, rhs, lhs)

    def finish(self, accumulator: Expr) -> Expr:
        return ops.transpose(accumulator)


def multiplier_for(context: Context) -> Multiplier:
    if context.schedule.kind is Kind.GEMV:
        return Gemv(context)
    kinds = {None: Dot, Scaling.BLOCK: BlockScaledDot, Scaling.MX: MxDot, Scaling.NVFP4: MxDot}
    types, arch = context.region.types, context.target.arch
    if context.target.triton < arch.platform.widens_mx_since and not arch.block_scaled(types.lhs):
        kinds[Scaling.MX] = WidenedMxDot
    multiplier = kinds[types.scaling](context)
    return Swapped(context, multiplier) if context.schedule.swap else multiplier
