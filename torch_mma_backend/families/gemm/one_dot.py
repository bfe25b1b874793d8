"""Horizontal fusion into one dot, for two products of the same rows: gate and up, or a rotary embedding's halves.

Two narrow dots take more matrix instructions than one of twice the width, and AMD's ping-pong schedule needs a single
dot. So a tile of 128 columns holds 64 of each weight, and its sums are split after the K loop. The axis h says which
weight a column is of.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from ...analysis.problem import Problem
from ...analysis.work import SectionWork, Work, operand_of
from ...codegen.kernel_ir.nodes import Expr
from ...codegen.lowering.emitter import Emitter
from ...codegen.lowering.frame import Frame, split_columns, split_interleaved
from ...ir import Access, Program, Section, SubAxis, Term, TwoTensors
from ...ir.pairs import whole_of
from ...ir.program import map_memory
from ...ir.sizes import bounds, cdiv, normal

HALF = SubAxis("h", 1, 2)


@dataclass(frozen=True)
class BothWeights:
    """One right operand for a section's two products."""

    rhs: Program
    interleaved: bool = False  # their columns alternate in memory, and so they do in the tile


def suits_one_dot(problem: Problem) -> bool:
    region = problem.region
    if not problem.aligned or region.carried or region.types.scaling or region.packed_extent("n") > 1:
        return False
    return any(map(both_weights, region.sections))


@lru_cache(maxsize=1024)
def both_weights(section: Section) -> BothWeights | None:
    """Joins a section's two right operands, or returns None unless they do the same to one load each."""
    if len(section.products) != 2 or section.accumulators != 2 or len(section.loops()) != 1:
        return None
    program, other = (product.rhs for product in section.products)
    ours, theirs = ([op.memory for op in rhs if op.memory] for rhs in (program, other))
    if len(ours) != 1 or len(theirs) != 1 or map_memory(program, lambda _: theirs[0]) != other:
        return None
    (first,), (second,) = ours, theirs
    if not first.tensor or not first.access.axes >= {"k", "n"} or first.tiles or first.gather:
        return None
    if first.tensor != second.tensor:
        both = TwoTensors(first.tensor, first.access, second=second.tensor)
        is_alike = replace(first, tensor=second.tensor) == second
        return BothWeights(map_memory(program, lambda _: both)) if is_alike else None
    distance = normal(second.access.offset - first.access.offset)
    if replace(first, access=replace(first.access, offset=second.access.offset)) != second or bounds(distance)[0] < 1:
        return None
    whole, gap = whole_of(first, second, section.n) or (None, 0)
    if whole and gap == 1:
        return BothWeights(map_memory(program, lambda _: whole), interleaved=True)
    access = Access((*first.access.terms, Term(HALF, distance)), first.access.offset)
    return BothWeights(map_memory(program, lambda _: replace(first, access=access)))


@lru_cache(maxsize=16)
def one_dot_work(problem: Problem) -> Work:
    """Returns the problem's work, with each pair of weights counted as one of twice the width."""

    def widened(part: SectionWork, both: BothWeights | None) -> SectionWork:
        if both is None:
            return part
        return replace(
            part,
            n=2 * part.n,
            loops=(replace(part.loops[0], rhs=(operand_of(both.rhs, "kn"),)),),
            accumulators=1,
            arithmetic=cdiv(part.arithmetic, 2),
            traffic=part.traffic / 2,
            stored_bytes=part.stored_bytes // 2,
        )

    work = problem.work
    sections = tuple(map(widened, work.sections, map(both_weights, problem.region.sections)))
    m, n, k = work.multiples
    narrow = replace(problem.narrow, size=2 * problem.narrow.size) if problem.narrow.axis == "n" else problem.narrow
    # A run of columns, such as a head, must lie whole in each half.
    return replace(work, sections=sections, multiples=(m, 2 * n if n > 1 else 1, k), narrow=narrow)


def over_both(frame: Frame, both: BothWeights) -> Frame:
    """Returns the frame with twice the columns, which cover both weights."""
    out, span = frame.out, frame.spans["n"]
    if both.interleaved:
        return frame.interleaved()
    places = out.arange(2 * span.size)
    return frame.with_span("n", replace(span.at(out, places % span.size), half=out.let("half", places // span.size)))


def split_sums(out: Emitter, sums: Expr, both: BothWeights) -> Sequence[Expr]:
    """Splits the tile's sums into an accumulator for each weight."""
    return split_interleaved(out, sums) if both.interleaved else split_columns(out, sums)
