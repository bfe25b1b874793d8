"""What cuBLAS and hipBLASLt can do for a region."""

from dataclasses import dataclass

from ..ir.dtype import DType
from ..ir.program import Memory, Op, Program
from ..ir.region import Region, Section
from ..ir.sizes import bounds, divides
from .selection import stored


@dataclass(frozen=True)
class LibraryCall:
    """A section that is one `mm` or `addmm`. Both fields are written as operands: one load each."""

    result: Program
    bias: Program | None


def is_strided(memory: Memory | None) -> bool:
    if memory is None or memory.tiles or memory.gather:
        return False
    return all(memory.access.stride(axis) is not None for axis in memory.access.axes)


def vendor_can_run(region: Region) -> bool:
    """Whether the products can be library GEMMs, with kernels of ours for whatever comes before and after."""
    types = region.types
    if types.lhs is DType.I8:
        sizes = [*(section.n for section in region.sections), *(each.k for each in region.products)]
        alone = all(len(section.products) == section.accumulators for section in region.sections)
        return alone and bounds(region.m)[0] > 16 and all(divides(8, size) for size in sizes)  # cuBLAS's limits
    return types.result is stored(types.lhs) and not region.groups


def library_call(region: Region, section: Section) -> LibraryCall | None:
    """The one call that does all of a section's work, if there is one."""
    if len(section.products) > 1 or len(section.stores) > 1:
        return None
    memory, result = section.stores[0].memory, region.types.result
    arithmetic = [op.kind for op in section.epilogue if op.kind != "cast"]
    casts = [op.dtype for op in section.epilogue if op.kind == "cast"]
    rounds_once = casts.count(result) <= 1 and section.epilogue[-1].dtype is result and len(casts) <= 2
    if not rounds_once or not is_strided(memory):
        return None
    written = (Op("load", result, memory=memory),)
    if arithmetic == ["product"] and len(casts) <= 1:
        return LibraryCall(written, None)
    if sorted(arithmetic) == ["add", "load", "product"]:
        bias = next(op for op in section.epilogue if op.kind == "load")
        if result.is_float and bias.dtype is result and is_strided(bias.memory):
            return LibraryCall(written, (bias,))
    return None
