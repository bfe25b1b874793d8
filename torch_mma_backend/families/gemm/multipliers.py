"""A GEMM's main loop, and the ways in which one round of it multiplies its operands into an accumulator."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

from ...codegen.config import Context
from ...codegen.kernel_ir import ops
from ...codegen.kernel_ir.nodes import Expr, Var, binary
from ...codegen.lowering.frame import Frame
from ...codegen.lowering.k_loop import KRange, k_loop, load_operand, load_scales
from ...codegen.lowering.peepholes import e4m3_to_f32
from ...ir import DType, Product, Program, Scaling, Section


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

    @property
    def rows_of_a_dot(self) -> dict[str, int]:
        """The sides of the left operand's tile in one dot, in the order of its dimensions."""
        return {axis: self.context.config.tile["mnk".index(axis)] for axis in self.orders.lhs}

    @property
    def loop_hints(self) -> dict[str, int]:
        """The options of the K loop's `tl.range`."""
        return {}

    def loops(self, section: Section, frame: Frame, k_range: KRange | None, when: Expr | None) -> dict[int, Expr]:
        """Emits the section's K loops, and returns their sums in the type that epilogues compute in."""
        out = frame.out
        sides = dict(zip("mnk", self.context.config.tile, strict=True))
        zeros = ops.zeros(tuple(sides[axis] for axis in self.orders.accumulator), self.context.config.accumulator)
        indices = dict.fromkeys(product.accumulator for product in section.products)
        accumulators = {index: out.let("acc", zeros) for index in indices}
        with out.when(when):
            for products in self._sharing_a_loop(section):
                with k_loop(frame, products[0].k, k_range, **self.loop_hints) as inside:
                    self.round(products, inside, accumulators)
        return {index: widened_sums(self.finish(sums)) for index, sums in accumulators.items()}

    def round(self, products: list[Product], frame: Frame, accumulators: Mapping[int, Var]) -> None:
        """Emits one round for products that share their left operand."""
        types = self.context.region.types
        left = load_operand(products[0].lhs, frame.pick(self.orders.lhs))
        rights = [load_operand(product.rhs, frame.pick(self.orders.rhs)) for product in products]
        loaded: dict[Program, Expr] = {}
        for product, right in zip(products, rights, strict=True):
            for program, order in zip(product.scales, self.scale_orders, strict=False):
                if types.scaling and program not in loaded:
                    loaded[program] = load_scales(program, frame.pick(order), types.scaling)
            scales = [loaded[program] for program in product.scales]
            operands = OperandTile(left, types.lhs, *scales[:1]), OperandTile(right, types.rhs, *scales[1:])
            accumulator = accumulators[product.accumulator]
            frame.out.update(accumulator, self.step(accumulator, *operands))

    def step(self, accumulator: Expr, lhs: OperandTile, rhs: OperandTile) -> Expr:
        """Returns the accumulator after this round."""
        raise NotImplementedError

    def finish(self, accumulator: Expr) -> Expr:
        """Returns the accumulator after the last round as an M x N tile."""
        return accumulator

    def _sharing_a_loop(self, section: Section) -> Iterator[list[Product]]:
        """Triton miscompiles two dots into one accumulator in tensor memory, if they share a loop."""
        for products in section.loops():
            shared = len({product.accumulator for product in products}) < len(products)
            if shared and self.context.target.arch.tensor_memory_columns:
                yield from ([product] for product in products)
            else:
                yield products


def widened_sums(sums: Expr) -> Expr:
    """An epilogue computes in f32, also where the instruction sums in f16."""
    return ops.cast(sums, DType.F32) if sums.dtype is DType.F16 else sums


class Dot(Multiplier):
    def step(self, accumulator: Expr, lhs: OperandTile, rhs: OperandTile) -> Expr:
        return self.dot(lhs.tile, rhs.tile, accumulator)

    def dot(self, left: Expr, right: Expr, accumulator: Expr | None) -> Expr:
        config = self.context.config
        precision = "tf32" if config.tf32 else "ieee"
        operands = self._rounded(left), self._rounded(right)
        return ops.dot(*operands, accumulator, config.accumulator, input_precision=precision)

    def _rounded(self, tile: Expr) -> Expr:
        """Rounds an operand to the type that the instruction multiplies."""
        if self.context.config.tf32 and not self.context.loads_tf32:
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
    """Scales an operand into bf16 tiles: one for fp8, and for e2m1 one of the low nibbles and one of the high."""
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
    return [ops.cast(binary("*", value, scales), DType.BF16, fp_downcast_rounding="rtz") for value in values]


def _e2m1(codes: Expr) -> Expr:
    """Converts the low nibble to f32. Its sign, exponent and mantissa, placed in an f32's, give value / 2**126."""
    sign, magnitude = binary("<<", binary("&", codes, 8), 28), binary("<<", binary("&", codes, 7), 22)
    return binary("*", ops.bitcast(binary("|", sign, magnitude), DType.F32), 2.0**126)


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


def dot_for(context: Context) -> Multiplier:
    kinds = {None: Dot, Scaling.BLOCK: BlockScaledDot, Scaling.MX: MxDot, Scaling.NVFP4: MxDot}
    types = context.region.types
    arch = context.target.arch
    if context.target.triton < arch.platform.widens_mx_since and not arch.block_scaled(types.lhs):
        kinds[Scaling.MX] = WidenedMxDot
    multiplier = kinds[types.scaling](context)
    return Swapped(context, multiplier) if context.config.swap else multiplier
