"""W4A16 and W8A16 at a few rows, where the arithmetic on each weight is the bound. With more rows, `Gemm` takes them.

reading.py             the conditions: reads a weight's program as codes, zero points and scales
main_loop.py           one round of the K loop
words.py               loads of codes that lie side by side along K, and along N
unpacking.py           from codes to 16-bit floats
"""

import itertools
from collections.abc import Iterator
from functools import lru_cache

from ...analysis.problem import Problem
from ...analysis.work import Loop, Operand
from ...codegen.config import Config, Context
from ...errors import Cause, Refusal
from ...ir import DType
from ...targets import Opcode
from ..gemm import Gemm
from ..gemm.estimate import GemmEstimate
from ..gemm.multipliers import Dot, Multiplier
from ..gemm.tiles import instruction_for, pipelines
from .main_loop import ScaledAfterDot
from .reading import Dequantisation, dequantisations

_MOST_ROWS = 64  # with more, multiplying is the bound, and a tile's partial sums would double its registers
_MOST_K_GROUPS = 8  # each is a dot in the unrolled round
# Instructions for each weight, counted in compiled loops
_UNPACKING, _LOOKUP, _PRESCALING, _CONVERTING = 1.4, 2.9, 0.7, 3
_SCALING = 2  # where an offset keeps the scale before the dot
_PERMUTING = 4  # for each activation


@lru_cache(maxsize=16)
def _reading(problem: Problem) -> Dequantisation:
    return dequantisations(problem.region)[0].on(problem.target)


class _DequantisingEstimate(GemmEstimate):
    def weight_instructions(self, weight: Operand) -> float:
        rows, columns, _ = self.config.tile
        reading = _reading(self.problem)
        unpacking = _CONVERTING if reading.words is None else _LOOKUP if reading.words.table else _UNPACKING
        if reading.words and reading.words.short_scale:
            unpacking += _PRESCALING
        if reading.offset or reading.wide_zero:
            unpacking += _SCALING
        return unpacking + rows / reading.k_group + _PERMUTING * rows / columns

    def is_stored_again(self, operand: Operand) -> bool:
        return False

    def loop_registers(self, loop: Loop) -> float:
        """Each product holds a round's codes, and one k_group's weights, activations and partial sums."""
        rows, columns, depth = self.config.tile
        reading = _reading(self.problem)
        bits = reading.words.fields.bits if reading.words else DType.I8.bits
        held = columns * (depth * bits / 32 + reading.k_group / 2 + 2 * rows) + rows * depth / 2
        return len(loop.rhs) * held / self.lanes


class Dequantising(Gemm):
    family = "dequantising"
    estimator = _DequantisingEstimate
    needs_alignment = True

    @classmethod
    def refusal(cls, problem: Problem) -> Refusal | None:
        work = problem.work
        if not dequantisations(problem.region):
            return Refusal(Cause.STRUCTURE, "its weights are not codes with a scale for each group")
        if work.side("m") > _MOST_ROWS:
            return Refusal(Cause.SIZES, f"it has more than {_MOST_ROWS} rows")
        if not problem.aligned or work.multiples[2] > 1 or work.multiples[0] > 16:
            return Refusal(Cause.LAYOUT, "its codes are misaligned, or its tiles must hold whole packed tiles or runs")
        return super().refusal(problem)

    @classmethod
    def configs(cls, problem: Problem) -> Iterator[Config]:
        """Each warp takes its own 16 or 32 columns of the weights."""
        work = problem.work
        target = problem.target
        reading = _reading(problem)
        rows = max(work.side("m"), 16)
        size = 16 if any(intrinsic.opcode is Opcode.MFMA for intrinsic in problem.selection.intrinsics) else 0
        for warps, columns, depth in itertools.product((2, 4, 8), (16, 32), (64, 128, 256)):
            least = reading.depth
            suits_k = least <= depth <= _MOST_K_GROUPS * reading.k_group and depth < 2 * max(work.k, least)
            suits_n = max(rows, work.multiples[1]) <= warps * columns <= max(work.side("n"), work.multiples[1], 64)
            base = cls((rows, warps * columns, depth), warps, swap=True, mfma_size=size)
            actual = instruction_for(base, problem.selection, target) if suits_k and suits_n else None
            # With other instructions, lanes share a row in other ways.
            if actual and actual.opcode in (Opcode.MMA_SYNC, Opcode.WGMMA, Opcode.MFMA):
                for config in pipelines(work, base.but(intrinsic=actual.name), actual, target, tma=None):
                    suits_stages = config.stages == 2 or target.arch.platform.has_cp_async  # words go to registers
                    if suits_stages and config._keeps_weights_in_registers(reading):
                        yield config.but(kpack=1)

    def _keeps_weights_in_registers(self, reading: Dequantisation) -> bool:
        """With 32 columns for each warp, Triton may give the weights a zero point's or a short scale's layout.

        They then go through shared memory, which doubles the loop.
        """
        _, columns, depth = self.tile
        if not reading.words or self.mfma_size or columns < 32 * self.warps:
            return True
        if reading.words.short_scale:
            return not self.uses_wgmma
        return not (reading.words.zero or reading.offset or reading.wide_zero) or depth > reading.k_group

    def is_well_formed(self, problem: Problem) -> bool:
        return False

    def multiplier(self, context: Context) -> Multiplier:
        return ScaledAfterDot(context, Dot(context))

    @property
    def traits(self) -> list[str]:
        return [*super().traits, "scaled after the dot"]
