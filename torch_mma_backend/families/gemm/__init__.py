"""GEMM: each tile of the result is summed over K on the matrix cores, and then goes through the epilogue.

tiles.py, distribution.py   the configs that are worth ranking
estimate.py                 their resources and cost
multipliers.py              the main loop
one_dot.py                  two weights in one dot
tma.py                      where TMA applies
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

from ...analysis.problem import Cost, Problem
from ...analysis.work import FEW_ROWS, Operand, Work
from ...codegen.config import Config, Context, Loads, Scheduler
from ...codegen.kernel_ir.nodes import Expr
from ...codegen.lowering.frame import Frame
from ...codegen.lowering.k_loop import KRange
from ...codegen.lowering.schedulers import count_programs, emit_tiles
from ...encodings.tiling import MIN_SIDE
from ...errors import Cause, Refusal
from ...ir import DType, Section
from ...ir.sizes import cdiv, next_power_of_two
from ...targets import Opcode, Target, emitted
from .estimate import GemmEstimate
from .multipliers import Multiplier, dot_for
from .one_dot import both_weights, one_dot_work, over_both, split_sums, suits_one_dot
from .tiles import CROWDED, MAX_SIDE, budgets_for, holds_whole_tiles, instruction_for, lane_sums, tiled
from .tma import tma_loads, tma_refusal

_MOST_STAGES = 8
_MOST_ELEMENTS = 2**18  # of both operands' tiles; Triton may never finish with more


@dataclass(frozen=True)
class Gemm(Config):
    family = "gemm"
    estimator: ClassVar[type[GemmEstimate]] = GemmEstimate

    one_dot: bool = False  # where a section has two weights, half of the tile's columns are of each

    @classmethod
    def refusal(cls, problem: Problem) -> Refusal | None:
        return Refusal(Cause.STRUCTURE, "its products depend on each other") if problem.region.is_chain else None

    @classmethod
    def configs(cls, problem: Problem) -> Iterator[Config]:
        for one_dot in (True, False) if suits_one_dot(problem) and not is_matrix_vector(problem.work) else (False,):
            tma = tma_loads(problem.region, problem.target, one_dot=one_dot) if problem.aligned else None
            work = one_dot_work(problem) if one_dot else problem.work
            yield from tiled(partial(cls, one_dot=one_dot), work, problem, tma=tma)

    @classmethod
    def batch_invariant(cls, problem: Problem) -> "Gemm":
        """Returns the one config that serves every row count.

        Layouts and fusions may differ between row counts, so the types alone choose the instruction and the depth of
        a tile, which together fix the order of summation.
        """
        selection = problem.selection
        depth = min(128 // problem.work.operand_bytes, 64) if selection.intrinsics else 16
        m, n, k = map(max, (64, 64, depth), problem.work.multiples)
        size = 16 if any(intrinsic.opcode is Opcode.MFMA for intrinsic in selection.intrinsics) else 0
        intrinsic = emitted(problem.target, selection.lhs, selection.rhs, selection.accumulator, (m, n, k), 4, size)
        return cls(
            (m, n, k), 4, problem.target.arch.platform.default_stages, intrinsic.name if intrinsic else None,
            selection.accumulator, tf32=selection.lhs is DType.TF32, mfma_size=size,
        )  # fmt: skip

    def estimate(self, problem: Problem) -> GemmEstimate:
        return self.estimator(problem, self.work(problem), self)

    def work(self, problem: Problem) -> Work:
        return one_dot_work(problem) if self.one_dot else problem.work

    def refinements(self, target: Target) -> Iterator[Config]:
        # Triton 3.6 can't partition the search for a group, and misses a wait beside an operand that comes through
        # pointers (its pull request 9111).
        if self.persistent and self.loads is Loads.TMA and target.arch.tensor_memory_columns:
            yield self.but(warp_specialize=True)
        if target.arch.has_pdl:
            yield self.but(dependent_launch=True)
        if self.mfma_size and lane_sums(self, target) < CROWDED:
            # LLVM then keeps within half of a SIMD's registers, and stops trading speed for more occupancy than that.
            yield self.but(waves_per_eu=2)

    def is_well_formed(self, problem: Problem) -> bool:
        m, n, k = self.tile
        selection = problem.selection
        if not self.has_possible_sizes(problem.work) or (self.swap and problem.work.multiples[0] > 1):
            return False
        if max(m, n, k if self.uses_tma else 0) > MAX_SIDE or (m + n) * k > _MOST_ELEMENTS:
            return False
        sizes = {0, *(intrinsic.m for intrinsic in selection.intrinsics if intrinsic.opcode is Opcode.MFMA)}
        if self.mfma_size not in sizes or not 1 <= self.kpack <= problem.target.arch.max_kpack:
            return False
        intrinsic = instruction_for(self, selection, problem.target)
        if k < max(cdiv(32, selection.lhs.bytes), MIN_SIDE) or (intrinsic is None and min(m, n) < MIN_SIDE):
            return False
        if self.uses_tma and (intrinsic is None or self.loads is not tma_loads(problem.region, problem.target)):
            return False
        return self == Gemm(
            self.tile, self.warps, self.stages, intrinsic.name if intrinsic else None, selection.accumulator,
            selection.lhs is DType.TF32, Scheduler.PERSISTENT if self.uses_tma else Scheduler.TILE_PER_PROGRAM,
            self.loads, swap=self.swap, mfma_size=self.mfma_size, kpack=self.kpack,
        )  # fmt: skip

    def has_possible_sizes(self, work: Work) -> bool:
        are_powers_of_two = all(size == next_power_of_two(size) for size in (*self.tile, self.warps))
        is_small = self.warps <= 8 and 1 <= self.stages <= _MOST_STAGES
        return are_powers_of_two and is_small and holds_whole_tiles(work, self.tile)

    @property
    def needs_alignment(self) -> bool:
        return self.one_dot or super().needs_alignment

    grid = staticmethod(count_programs)
    emit = staticmethod(emit_tiles)

    def multiplier(self, context: Context) -> Multiplier:
        return dot_for(context)

    def main_loop(self, section: Section, frame: Frame, k_range: KRange | None, when: Expr | None) -> dict[int, Expr]:
        multiplier = self.multiplier(frame.out.context)
        if not (self.one_dot and (both := both_weights(section))):
            return multiplier.loops(section, frame, k_range, when)
        wide = replace(section, products=(replace(section.products[0], rhs=both.rhs),))
        (sums,) = multiplier.loops(wide, over_both(frame, both), k_range, when).values()
        indices = (product.accumulator for product in section.products)
        return dict(zip(indices, split_sums(frame.out, sums, both), strict=True))

    def rows_of_a_dot(self, context: Context) -> dict[str, int]:
        return self.multiplier(context).rows_of_a_dot

    @property
    def squares_by_dot(self) -> bool:
        """With mma.sync the rows are in fragments already, and a second dot needs far fewer registers than lanes do."""
        return (self.intrinsic or "").startswith("mma.sync") and not self.swap and self.tile[0] <= FEW_ROWS

    def weights_per_dot(self, section: Section) -> int:
        return 2 if self.one_dot and both_weights(section) else 1

    @property
    def subtiles(self) -> int:
        """Under TMA, halves leave shared memory for a stage.

        Quarters leave registers: beside TMA for the pointers that a persistent loop carries, and on AMD for a GELU.
        """
        m, n, _ = self.tile
        if self.loads is Loads.MIXED and not self.swap and n >= 256 and m >= 128:
            return 4
        if self.uses_tma:
            return 2 if not self.swap and n >= 128 and m * n >= 128 * 128 else 1
        return 4 if self.mfma_size and self.split_k == 1 and not self.swap and m * n >= 256 * 256 else 1

    @classmethod
    def decisions(cls, problem: Problem) -> dict[str, str]:
        region = problem.region
        target = problem.target
        as_one_dot = suits_one_dot(problem) and tma_loads(region, target, one_dot=True)
        refusal = target.arch.has_tma and not as_one_dot and tma_refusal(region, target)
        return {"loads": f"through pointers, not TMA: {refusal}"} if refusal else {}

    def why(self, problem: Problem, cost: Cost, rivals: int) -> str:
        budgets = budgets_for(problem.work, problem.selection, problem.target)
        return f"the best of {rivals} candidates under the {budgets.name} budgets: {super().why(problem, cost, rivals)}"

    @property
    def traits(self) -> list[str]:
        return ["one dot for two weights"] * self.one_dot + ["operands swapped"] * self.swap


def is_matrix_vector(work: Work) -> bool:
    """Says whether a matrix instruction would be nearly all padding, and multiply-adds can keep up with the loads."""
    # Below a byte for each weight, converting to f32 and multiplying would take longer than loading.
    is_plain = work.multiples == (1, 1, 1) and work.groups == 1
    return 1 in (work.m, work.n) and is_plain and not 0 < streamed_operand(work).bytes < 1


def streamed_operand(work: Work) -> Operand:
    """Returns the matrix of a matrix-vector product."""
    return work.loops[0].rhs[0] if work.m == 1 else work.loops[0].lhs
