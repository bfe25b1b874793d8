"""What cuBLAS and hipBLASLt can do for a region."""

from dataclasses import dataclass

from ..ir.dtype import DType
from ..ir.program import Memory, Op, Program
from ..ir.region import Region, Section, plain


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
    """Whether the products are library GEMMs, whatever follows them."""
    types = region.types
    same = types.result is (DType.F32 if types.lhs is DType.TF32 else types.lhs)
    operands = [plain(operand) for each in region.products for operand in each.operands]
    stored = [store.memory for section in region.sections for store in section.stores]
    return same and not region.groups and all(map(is_strided, operands)) and not any(m.tiles for m in stored)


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
    stored = (Op("load", result, memory=memory),)
    if arithmetic == ["product"] and len(casts) <= 1:
        return LibraryCall(stored, None)
    if sorted(arithmetic) == ["add", "load", "product"]:
        bias = next(op for op in section.epilogue if op.kind == "load")
        if bias.dtype is result and is_strided(bias.memory):
            return LibraryCall(stored, (bias,))
    return None
