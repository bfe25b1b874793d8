"""Which operands are packed, and in what encoding.

A request is target-neutral: it says what a tensor is to its product. `materialise` turns it into a layout.
"""

from dataclasses import dataclass

from ..analysis.intrinsic import select
from ..analysis.narrow_dimension import narrow_dimension
from ..ir import DType, Encoding, Size, Types
from ..ir.sizes import divides
from ..targets import Target
from .tiling import full_tiling, weight_encoding


@dataclass(frozen=True)
class Request:
    role: str  # "lhs", "rhs" or "acc" under full tiling; "weight" for the one layout that serves every M
    types: Types
    sizes: tuple[Size, Size, Size]  # M, N and K, dynamic ones too
    bits: int = 0  # of a quantised weight's codes, which are what is packed


def materialise(request: Request, target: Target) -> Encoding | None:
    """Returns the request's encoding, or None for full tiling where the target has no instruction for the types."""
    selection = select(request.types, target)
    types = selection.lhs, selection.rhs, selection.accumulator
    if request.role == "weight":
        return weight_encoding(target, *types, request.bits)
    tiling = full_tiling(target, *types, narrow_dimension(*request.sizes[:2]).pair)
    return getattr(tiling, request.role) if tiling else None


def packing_pays(dtype: DType, n: Size, k: Size, target: Target) -> str | None:
    """Returns why `auto` packs a frozen weight of this type and size, or None if it doesn't."""
    if target.arch.platform.packed_weights_coalesce:
        return "on AMD each wave then loads one contiguous run"
    if dtype.bits <= 8:
        return "8-bit weights need K contiguous"
    if not divides(16 // dtype.bytes, n) or not divides(16 // dtype.bytes, k):
        return "padding aligns its odd size"
    return None
