"""A late scale: RMSNorm's `rsqrt(mean(x * x) + eps)` is a factor of each row, so it can wait for the epilogue.

    (x * scale * gain) @ w   =   scale * ((x * gain) @ w)

The K loop multiplies `x * gain`, and sums the squares beside its dots. So the norm takes no kernel of its own, and the
first weights are loaded at once.

The rows are divided by 2**16, so their sum is finite for any x while the sum of `|gain * w|` is below that. A small
`x * gain` underflows 2**16 times sooner for it, at 2**-110. That is harmless only if the scale can't make such a value
large again, so the scale must have a bound, which the epsilon gives it. f16 has too little range on both sides. It
takes part only in a GEMV, whose rows stay in f32.
"""

from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache

from ..analysis.problem import Problem
from ..analysis.work import FEW_ROWS, only_reduces
from ..codegen.steps import Step
from ..errors import Cause, Refusal
from ..families.gemm import is_matrix_vector
from ..families.gemv import Gemv
from ..ir import Builder, DType, Program, Region, Section, Statistic
from ..ir.factoring import HEADROOM, WIDE_RANGE, Factors, factor_row_scale
from ..ir.program import loads
from ..ir.values import greatest_value
from .fission import reads_statistics
from .schedule import Schedule, Search

_LARGEST_SCALE = 2.0**48  # so underflow changes no normalised element by more than 2**-62


class LateScale(Schedule):
    """Its one part is any schedule for the region whose epilogues apply the scale."""

    strategy = "late scale"
    trait = "rows scaled in the epilogue"

    @classmethod
    def refusal(cls, problem: Problem) -> Refusal | None:
        region = problem.region
        if not region.statistics or problem.work.m > FEW_ROWS or problem.batch_invariant:
            return Refusal(Cause.STRUCTURE, "it has no norm of a few rows, or must round alike at every row count")
        if only_reduces(region):
            return Refusal(Cause.STRUCTURE, "a backward pass may compute its product again, and must round alike")
        if _scaled_late(region, is_matrix_vector(problem.work)) is None:
            return Refusal(Cause.TYPES, "its statistic is no bounded factor, or the rows might not fit their type")
        return None

    @classmethod
    def offers(cls, problem: Problem, search: Search) -> Iterable[Schedule]:
        is_gemv = is_matrix_vector(problem.work)
        schedules = search.schedules(_problem(problem, is_gemv))
        return (cls(parts=(rest,)) for rest in schedules if isinstance(rest.config, Gemv) == is_gemv)

    def steps(self, problem: Problem) -> Iterable[Step]:
        return self.parts[0].steps(_problem(problem, isinstance(self.config, Gemv)))

    def is_valid(self, problem: Problem) -> bool:
        if len(self.parts) != 1 or self.kernel or not self.parts[0].kernel or self.refusal(problem):
            return False
        is_gemv = isinstance(self.config, Gemv)
        return is_gemv == is_matrix_vector(problem.work) and self.parts[0].is_valid(_problem(problem, is_gemv))


@lru_cache(maxsize=16)
def _problem(problem: Problem, is_gemv: bool) -> Problem:
    region = _scaled_late(problem.region, is_gemv)
    assert region
    return problem.on(region)


@lru_cache(maxsize=256)
def _scaled_late(region: Region, is_gemv: bool) -> Region | None:
    """Moves the rows' scale from the left operand to the epilogues. Returns None without a proof of range."""
    lhs, *others = {product.lhs for product in region.products}
    dtype = DType.F32 if is_gemv else lhs[-1].dtype
    if others or not reads_statistics(lhs):
        return None
    if dtype not in WIDE_RANGE or lhs[-1].dtype not in (DType.F16, *WIDE_RANGE):
        return None
    if region.types.accumulator is not DType.F32 or not all(_sums_squares(sums, lhs) for sums in region.statistics):
        return None
    factors = factor_row_scale(lhs, dtype)
    if factors is None or greatest_value(factors.scale) > _LARGEST_SCALE * HEADROOM:
        return None
    late = replace(region, sections=tuple(_scaling_its_sums(section, factors) for section in region.sections))
    return late if late.sums_in_main_loop else None


def _sums_squares(statistic: Statistic, lhs: Program) -> bool:
    """Says whether a statistic's terms are squares, in f32, of what the K loop loads anyway."""
    program = statistic.program
    term = program[-1]
    while term.kind == "cast" and term.dtype.is_float:
        term = program[term.args[0]]
    is_square = term.kind == "mul" and term.dtype is program[-1].dtype is DType.F32 and term.args[0] == term.args[1]
    return is_square and {memory for _, memory in loads(program)} <= {memory for _, memory in loads(lhs)}


def _scaling_its_sums(section: Section, factors: Factors) -> Section:
    builder = Builder()
    scale = builder.splice(factors.scale)[-1]
    values = builder.splice(
        section.epilogue, lambda op: builder.apply("mul", builder.add(op), scale) if op.kind == "product" else None
    )
    products = tuple(replace(product, lhs=factors.rows) for product in section.products)
    return Section(section.n, products, tuple(builder.ops), tuple(store.renumbered(values) for store in section.stores))
