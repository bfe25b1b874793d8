"""One dot for two products of the same rows, such as gate and up, or the halves of a rotary embedding.

Two narrow dots take more matrix instructions than one of twice the width, and AMD's ping-pong schedule needs a single
dot. So a tile of 128 columns holds 64 of each weight, and its sums are split after the K loop. The axis h says which
weight a column is of.
"""

from dataclasses import dataclass, replace
from functools import lru_cache

from ..ir.indexing import Access, SubAxis, Term
from ..ir.pairs import whole_of
from ..ir.program import Memory, Program, map_memory
from ..ir.region import Region, Section
from ..ir.sizes import bounds, normal

HALF = SubAxis("h", 1, 2)


@dataclass(frozen=True)
class TwoTensors(Memory):
    """The same elements of `tensor` and of `second`."""

    second: str = ""


@dataclass(frozen=True)
class BothWeights:
    """One right operand for a section's two products."""

    rhs: Program
    interleaved: bool = False  # their columns alternate in memory, and so they do in the tile


def suits_one_dot(region: Region) -> bool:
    if region.is_chain or region.ranking or region.types.scaling or region.packed_extent("n") > 1:
        return False
    return any(map(both_weights, region.sections))


@lru_cache(maxsize=1024)
def both_weights(section: Section) -> BothWeights | None:
    """None unless the section has two right operands, which do the same to one load each."""
    if len(section.products) != 2 or section.accumulators != 2 or len(section.loops()) != 1:
        return None
    program, other = (each.rhs for each in section.products)
    ours, theirs = ([op.memory for op in each if op.memory] for each in (program, other))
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
