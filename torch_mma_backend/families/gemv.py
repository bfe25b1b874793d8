"""GEMV: for one row or one column, each lane multiplies and adds its own share of K, and the lanes meet at the end."""

import itertools
import math
from collections.abc import Iterator

from ..analysis.accumulator import accumulator_dtype
from ..analysis.problem import Cost, Problem
from ..analysis.work import Loop, SectionWork
from ..codegen.config import Config, Context
from ..codegen.kernel_ir import ops
from ..codegen.kernel_ir.nodes import Expr, Type, binary
from ..errors import Cause, Refusal
from ..ir import DType
from ..ir.sizes import next_power_of_two
from ..targets.emission import WARP_GROUP
from .gemm import Gemm, is_matrix_vector, streamed_operand
from .gemm.estimate import GemmEstimate
from .gemm.multipliers import Multiplier, OperandTile, Orders

_MOST_ELEMENTS = 2**14  # of a tile


class _MultiplyAdd(Multiplier):
    @property
    def orders(self) -> Orders:
        return Orders("km", "kn", "kn") if self.context.config.tile[0] == 1 else Orders("mk", "nk", "mk")

    def step(self, accumulator: Expr, lhs: OperandTile, rhs: OperandTile) -> Expr:
        dtype = accumulator.dtype
        left, right = (tile if tile.dtype is dtype else ops.cast(tile, dtype) for tile in (lhs.tile, rhs.tile))
        if dtype.is_float:
            return ops.call("tl.fma", left, right, accumulator, gives=accumulator.type)
        return accumulator + binary("*", left, right)

    def finish(self, accumulator: Expr) -> Expr:
        dim = self.orders.accumulator.index("k")
        shape = tuple(1 if i == dim else side for i, side in enumerate(accumulator.shape))
        return ops.call("tl.sum", accumulator, dim, gives=Type(accumulator.dtype, shape), keep_dims=True)


class _GemvEstimate(GemmEstimate):
    def rate(self) -> float:
        # Each product needs its operands converted first.
        return self.target.peak(DType.F64) if self.work.operand_bytes == 8 else self.target.vector_peak / 2

    def shared_bytes(self, part: SectionWork) -> int:
        return 1024

    def registers(self, part: SectionWork) -> float:
        """A lane has a sum for each of its elements of the tile, along K too."""
        tile = math.prod(self.config.tile) / self.lanes
        accumulators = part.accumulators * tile * max(self.config.accumulator.bytes / 4, 0.5)
        sums = tile * self.sums_rounds_apart + self.row_sum_registers + accumulators
        return max(map(self.loop_registers, part.loops)) + sums

    def loop_registers(self, loop: Loop) -> float:
        """Every load goes straight to registers."""
        addresses = self.target.arch.platform.address_registers
        total = 0.0
        for operand, elements in self.tiles(loop):
            for_each_byte = addresses / operand.load_bytes + 1 / min(operand.load_bytes, 4)
            total += elements / self.lanes * (operand.bytes * for_each_byte + operand.computed)
        return total


class Gemv(Gemm):
    family = "gemv"
    kind = "vector"
    estimator = _GemvEstimate

    @classmethod
    def refusal(cls, problem: Problem) -> Refusal | None:
        if not is_matrix_vector(problem.work):
            return Refusal(Cause.SIZES, "it has more than one row and column, or weights of under a byte")
        return super().refusal(problem)

    @classmethod
    def configs(cls, problem: Problem) -> Iterator[Config]:
        work = problem.work
        warp_size = problem.target.arch.warp_size
        k_contiguous = streamed_operand(work).k_contiguous
        widths = (1, 2, 4, 8, 16, 32) if k_contiguous else (16, 32, 64, 128, 256)
        length = min(next_power_of_two(work.k), 4096)
        most = 64 // next_power_of_two(max(part.accumulators for part in work.sections))
        for width, lane_elements in itertools.product(widths, (most // 8, most // 4, most // 2, most)):
            elements = lane_elements * WARP_GROUP * warp_size
            # A short K leaves lanes idle unless the tile is wider: at K=8, 1,024 elements are 128 rows.
            width = min(max(width, elements // length), work.side("n" if work.m == 1 else "m"))
            depth = max(min(elements // width, length), 1)
            warps = WARP_GROUP
            if k_contiguous and depth < length:
                # Unless the lanes all lie along K, the vector goes through shared memory in every round.
                warps = min(depth * work.operand_bytes // (16 * warp_size), WARP_GROUP)
            if warps * most * warp_size >= width * depth:
                tile = (1, width, depth) if work.m == 1 else (width, 1, depth)
                yield cls(tile, warps, accumulator=accumulator_dtype(problem.selection.lhs))

    def is_well_formed(self, problem: Problem) -> bool:
        plain = Gemv(self.tile, self.warps, accumulator=accumulator_dtype(problem.selection.lhs))
        is_vector = self.tile[problem.work.m != 1] == 1 and math.prod(self.tile) <= _MOST_ELEMENTS
        return self == plain and is_vector and self.has_possible_sizes(problem.work)

    def multiplier(self, context: Context) -> Multiplier:
        return _MultiplyAdd(context)

    def why(self, problem: Problem, cost: Cost, rivals: int) -> str:
        line = "row" if problem.sizes.m == 1 else "column"
        return f"one {line} needs no matrix instruction; {super().why(problem, cost, rivals)}"
