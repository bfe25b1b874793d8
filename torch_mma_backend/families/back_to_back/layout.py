"""How a back-to-back GEMM goes through each section's columns. Only the chain's widths decide it, never a config.

Swin's MLP, 96 -> 384 -> 96, has a hidden layer that is too wide to hold. So it is made in n_chunks, and each is used up
at once. The input and the result are held, each as pieces of 64 and 32 columns, since tiles are powers of two.

    for each n_chunk of 64 hidden columns:
        hidden = gelu(x[:, :64] @ w0[:64, n_chunk] + x[:, 64:] @ w0[64:, n_chunk])
        out[:, :64] += hidden @ w1[n_chunk, :64]
        out[:, 64:] += hidden @ w1[n_chunk, 64:]
"""

from enum import StrEnum
from functools import lru_cache
from typing import NamedTuple

from ...analysis.intrinsic import select
from ...encodings.tiling import MIN_SIDE
from ...errors import Cause, Refusal
from ...ir import DType, Region
from ...ir.chains import loaded, stored
from ...ir.operators import OPERATORS
from ...ir.program import loads
from ...ir.sizes import bounds, is_static, next_power_of_two
from ...targets import Target

MAX_HELD = 256  # columns. With 16 rows to a warp, their sums take half of a lane's registers.
MAX_SECTIONS = 12
_PIECE_BYTES = 256  # of one row of a piece. A weight passes through registers in squares of this side.
_ALWAYS_HELD = 128
_ELEMENTWISE = {"cast", "constant", "load", "position", "product", "scalar", "size", "statistic"}
_TYPES = (DType.BF16, DType.F16, DType.TF32, DType.F32)


class Walk(StrEnum):
    HELD = "held"  # all its columns at once
    CHUNKS = "in chunks"  # an n_chunk at a time, multiplied at once into the next section's sums, which are held
    SWEPT = "swept"  # an n_chunk at a time, and only stored


class RowPiece(NamedTuple):
    first: int
    size: int


def pieces(width: int, region: Region, target: Target) -> list[RowPiece]:
    """Covers a held row with powers of two: 64 and 32 for 96, and 128 for 100.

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
    """Chooses each section's walk. One that no other walk suits is held, however wide: `chain_refusal` finds that."""
    sections, found = chain.sections, list[Walk]()
    for i, section in enumerate(sections):
        results, after = set(stored(section)), sections[i + 1 :]
        readers = [later for later in after if results & set(loaded(*later.programs))]
        adds_a_held_row = set(loaded(section.epilogue)) & set(stored(*sections[:i]))
        if section.n <= _ALWAYS_HELD or adds_a_held_row or found[-1:] == [Walk.CHUNKS]:
            found.append(Walk.HELD)
        elif not readers:
            found.append(Walk.SWEPT)
        elif readers == [after[0]] and after[0].n < min(section.n, MAX_HELD + 1) and _takes_chunks(chain, i):
            found.append(Walk.CHUNKS)
        else:
            found.append(Walk.HELD)
    return tuple(found)


def _takes_chunks(chain: Region, i: int) -> bool:
    """Says whether the next section reads this one only in operands, which read no other section."""
    results, earlier = set(stored(chain.sections[i])), set(stored(*chain.sections[:i]))
    reader = chain.sections[i + 1]
    operands = [set(loaded(product.lhs)) for product in reader.products]
    mixes_sections = any(read & results and read & earlier for read in operands)
    return not results & set(loaded(reader.epilogue)) and not mixes_sections


def link_refusal(region: Region, target: Target) -> Refusal | None:
    """Returns why a region can be no layer of a back-to-back GEMM, or None if it can."""
    widths = [*(section.n for section in region.sections), *(product.k for product in region.products)]
    is_empty = any(bounds(size)[1] == 0 for size in (region.m, region.batch))
    stores = [store for section in region.sections for store in section.stores]
    if is_empty or not all(is_static(width) and width > 0 for width in widths):
        return Refusal(Cause.SIZES, "a width is dynamic, or a dimension is empty")
    if not all(section.products for section in region.sections):
        return Refusal(Cause.STRUCTURE, "a section has no product")
    if region.types.lhs not in _TYPES or not select(region.types, target).intrinsics:
        reason = f"{target.name} has no matrix instruction that keeps {region.types.lhs} rows on chip"
        return Refusal(Cause.TYPES, reason)
    if region.groups or any(memory.tiles for memory in region.memories()):
        return Refusal(Cause.LAYOUT, "it has groups or packed tiles")
    if any(op.dtype.bits < 16 for product in region.products for op, _ in loads(product.rhs)):
        return Refusal(Cause.TYPES, "its weights are quantised")
    if others := {op.kind for op in region.ops()} - OPERATORS.keys() - _ELEMENTWISE:
        return Refusal(Cause.STRUCTURE, f"it has a {min(others)}, which is not elementwise")
    if any(buffer.mutated for buffer in region.outputs) or any(store.memory.gather for store in stores):
        return Refusal(Cause.STRUCTURE, "it writes in place")
    return None


def chain_refusal(chain: Region) -> Refusal | None:
    """Returns why no kernel can run these sections back to back, or None if one can."""
    if len(chain.sections) > MAX_SECTIONS:
        return Refusal(Cause.SIZES, f"a chain has at most {MAX_SECTIONS} layers")
    for section, walk in zip(chain.sections, walks(chain), strict=True):
        if walk is Walk.HELD and section.n > MAX_HELD:
            return Refusal(Cause.SIZES, f"a row of {section.n} columns doesn't fit on chip")
    return None
