"""Which regions TMA can load, and which of their operands still go through pointers beside it."""

from ...analysis.addressing import as_matrix, as_stored, gathers_rows, is_too_small_for_tma, large_offsets
from ...codegen.config import Loads
from ...errors import Cause, Refusal
from ...ir import Access, DType, Program, Region
from ...ir.region import plain
from ...ir.sizes import is_static
from ...targets import Target
from .one_dot import both_weights


def tma_refusal(region: Region, target: Target, *, one_dot: bool = False) -> Refusal | None:
    """Returns why TMA can't load the region's operands, or None if it can load all but gathered rows."""
    if not target.arch.has_tma:
        return Refusal(Cause.TARGET, f"{target.name} has no TMA")
    if region.groups and region.groups.axis == "k":
        return Refusal(Cause.STRUCTURE, "a load along K would run on into the next group")
    if region.carried:
        return Refusal(Cause.STRUCTURE, "a top-k's programs sweep their own tiles")
    for section in region.sections:
        both = both_weights(section) if one_dot else None
        weights = [both.rhs] if both else [product.rhs for product in section.products]
        # TMA rounds to tf32 as it loads, and then no operand is rounded in registers.
        rows = [p.lhs for p in section.products if region.types.lhs is DType.TF32 or not gathers_rows(p.lhs)]
        for operand, axes in *((lhs, "mk") for lhs in rows), *((rhs, "kn") for rhs in weights):
            if refusal := _operand_refusal(operand, axes, region, target):
                return refusal
    if any(map(is_static, large_offsets(region, target, tma=True))):
        return Refusal(Cause.SIZES, "offsets need 64 bits")
    return None


def tma_loads(region: Region, target: Target, *, one_dot: bool = False) -> Loads | None:
    """Returns how a kernel with TMA loads the region, or None if there is no such kernel."""
    if tma_refusal(region, target, one_dot=one_dot):
        return None
    is_gathered = not all(plain(product.lhs) for product in region.products)
    return Loads.MIXED if is_gathered or region.groups or region.types.scaling else Loads.TMA


def _operand_refusal(operand: Program, axes: str, region: Region, target: Target) -> Refusal | None:
    dtype = operand[0].dtype
    if not (memory := plain(operand)) or memory.tiles:
        return Refusal(Cause.STRUCTURE, "an operand is computed or packed")
    if not (matrix := as_matrix(as_stored(memory, region.types), dtype, axes)):
        return Refusal(Cause.LAYOUT, _why_no_matrix(as_stored(memory, region.types).access, axes))
    if region.groups and matrix.axes[-1] == "m":
        return Refusal(Cause.LAYOUT, "the left operand is column-major, so a group may start off a 16-byte boundary")
    if is_too_small_for_tma(memory, dtype, target):
        return Refusal(Cause.TARGET, "an operand is small and has gaps, for which the driver makes a faulty descriptor")
    return None


def _why_no_matrix(access: Access, axes: str) -> str:
    if not access.axes >= set(axes):
        return "an operand is a single row or column, and TMA loads matrices"
    if access.contiguous_axis() not in tuple(axes):
        return "an operand is contiguous along neither its rows nor its columns"
    if any(access.stride(axis) is None for axis in access.axes):
        return "an operand's rows are not evenly spaced"
    return "an operand's rows are not contiguous and 16-byte aligned"
