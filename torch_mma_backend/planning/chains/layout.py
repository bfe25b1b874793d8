"""How a chained kernel goes through each section's columns. Only the chain's widths decide it, never a schedule.

Swin's MLP, 96 -> 384 -> 96, has a hidden layer that is too wide to hold. So it is made in slabs, and each is used up
at once. The input and the result are held, each as pieces of 64 and 32 columns, since tiles are powers of two.

    for each slab of 64 hidden columns:
        hidden = gelu(x[:, :64] @ w0[:64, slab] + x[:, 64:] @ w0[64:, slab])
        out[:, :64] += hidden @ w1[slab, :64]
        out[:, 64:] += hidden @ w1[slab, 64:]
"""

from enum import StrEnum
from functools import lru_cache
from typing import NamedTuple

from ...ir.chains import loaded, stored
from ...ir.dtype import DType
from ...ir.operators import OPERATORS
from ...ir.program import loads
from ...ir.region import Region
from ...ir.sizes import bounds, is_static, next_power_of_two
from ...targets import Target
from ..data_tiling import MIN_SIDE
from ..selection import select

MAX_HELD = 256  # columns. With 16 rows to a warp, their sums take half of a lane's registers.
MAX_SECTIONS = 12
_PIECE_BYTES = 256  # of one row of a piece. A weight passes through registers in squares of this side.
_ALWAYS_HELD = 128
_ELEMENTWISE = {"cast", "constant", "load", "position", "product", "scalar", "size", "statistic"}
_TYPES = (DType.BF16, DType.F16, DType.TF32, DType.F32)


class Walk(StrEnum):
    HELD = "held"  # all its columns at once
    SLABS = "in slabs"  # a slab at a time, each multiplied at once into the sums of the next section, which is held
    SWEPT = "swept"  # a slab at a time, and only stored


class RowPiece(NamedTuple):
    first: int
    size: int


def pieces(width: int, region: Region, target: Target) -> list[RowPiece]:
    """Powers of two that cover a held row: 64 and 32 for 96, and 128 for 100.

    With sums in tensor memory there is one, since Triton miscompiles a loop with two dots into one accumulator there.
    """
    whole = max(next_power_of_two(width), MIN_SIDE)
    if target.arch.tensor_memory_columns:
        return [RowPiece(0, whole)]
    largest = min(_PIECE_BYTES // region.types.lhs.bytes, whole)
    found = [RowPiece(first, largest) for first in range(0, width - largest + 1, largest)]
    first, rest = len(found) * largest, width % largest
    size = max(next_power_of_two(rest), MIN_SIDE)
    tail = max(next_power_of_two(rest - size // 2), MIN_SIDE)
    if rest and size // 2 + tail < size:
        return [*found, RowPiece(first, size // 2), RowPiece(first + size // 2, tail)]
    return [*found, RowPiece(first, size)] if rest else found


@lru_cache(maxsize=256)
def walks(chain: Region) -> tuple[Walk, ...]:
    """One for each section. A section that nothing else suits is held, however wide: `refusal` finds that."""
    sections, found = chain.sections, list[Walk]()
    for i, section in enumerate(sections):
        results, after = set(stored(section)), sections[i + 1 :]
        readers = [each for each in after if results & set(loaded(*each.programs))]
        adds_a_held_row = set(loaded(section.epilogue)) & set(stored(*sections[:i]))
        if section.n <= _ALWAYS_HELD or adds_a_held_row or found[-1:] == [Walk.SLABS]:
            found.append(Walk.HELD)
        elif not readers:
            found.append(Walk.SWEPT)
        elif readers == [after[0]] and after[0].n < min(section.n, MAX_HELD + 1) and _takes_slabs(chain, i):
            found.append(Walk.SLABS)
        else:
            found.append(Walk.HELD)
    return tuple(found)


def _takes_slabs(chain: Region, i: int) -> bool:
    """Whether the next section reads this one only in operands, which read no other section."""
    results, earlier = set(stored(chain.sections[i])), set(stored(*chain.sections[:i]))
    reader = chain.sections[i + 1]
    operands = [set(loaded(each.lhs)) for each in reader.products]
    return not results & set(loaded(reader.epilogue)) and not any(
        each & results and each & earlier for each in operands
    )


def link_refusal(region: Region, target: Target) -> str | None:
    """Why a region can be no part of a chain."""
    widths = [*(section.n for section in region.sections), *(each.k for each in region.products)]
    if not all(is_static(width) and width > 0 for width in widths) or 0 in (
        bounds(region.m)[1],
        bounds(region.batch)[1],
    ):
        return "a width is dynamic, or a dimension is empty"
    if not all(section.products for section in region.sections):
        return "a section has no product"
    if region.types.lhs not in _TYPES or not select(region.types, target).intrinsics:
        return f"{target.name} has no matrix instruction that keeps {region.types.lhs} rows on chip"
    if region.groups or any(memory.tiles for memory in region.memories()):
        return "it has groups or packed tiles"
    if any(op.dtype.bits < 16 for each in region.products for op, _ in loads(each.rhs)):
        return "its weights are quantised"
    if others := {op.kind for op in region.ops()} - OPERATORS.keys() - _ELEMENTWISE:
        return f"it has a {min(others)}, which is not elementwise"
    if any(each.mutated for each in region.outputs) or any(s.memory.gather for x in region.sections for s in x.stores):
        return "it writes in place"
    return None


def refusal(chain: Region) -> str | None:
    """Why no kernel can run these sections as one chain."""
    if len(chain.sections) > MAX_SECTIONS:
        return f"a chain has at most {MAX_SECTIONS} layers"
    for section, walk in zip(chain.sections, walks(chain), strict=True):
        if walk is Walk.HELD and section.n > MAX_HELD:
            return f"a row of {section.n} columns doesn't fit on chip"
    return None
