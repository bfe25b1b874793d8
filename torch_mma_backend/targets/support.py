"""The table of which instruction each target multiplies each type with, for `torch-mma targets` and the manual."""

from torch_mma_backend.ir import DType
from torch_mma_backend.targets.architecture import KIB, Architecture
from torch_mma_backend.targets.chips import SIBLINGS, TARGETS, Target

_COLUMNS = {
    "f16": (DType.F16,),
    "bf16": (DType.BF16,),
    "tf32": (DType.TF32,),
    "f32": (DType.F32,),
    "f64": (DType.F64,),
    "int8": (DType.I8,),
    "fp8": tuple(dtype for dtype in DType if dtype.is_fp8),
}


def support_rows() -> list[dict[str, str]]:
    """Return a row for each main target, from heading to text. "-" means no instruction that Triton reaches."""
    return [_row(target) for target in TARGETS.values()]


def _row(target: Target) -> dict[str, str]:
    arch = target.arch
    # An architecture's variants, such as "Blackwell Ultra", belong to the longest name that they begin with.
    names = [main.arch.name for main in TARGETS.values()]
    siblings = [
        name
        for name, sibling in SIBLINGS.items()
        if max(filter(sibling.arch.name.startswith, names), key=len, default=None) == arch.name
    ]
    return {
        "Target": target.name,
        "Architecture": arch.name,
        "Chip": target.chip,
        "Shared KiB": str(arch.shared_bytes // KIB),
        **{heading: _opcode(arch, dtypes) for heading, dtypes in _COLUMNS.items()},
        "MX": "native" if arch.block_scaled(DType.E4M3) else "widened",
        "f16 accumulator": "yes" if any(i.c is DType.F16 for i in arch.reachable(DType.F16, DType.F16)) else "upcast",
        "Siblings": " ".join(siblings) or "-",
    }


def _opcode(arch: Architecture, dtypes: tuple[DType, ...]) -> str:
    """Return the best opcode for these types, which the catalogue lists first."""
    for dtype in dtypes:
        for intrinsic in arch.reachable(dtype, dtype):
            return f"{intrinsic.opcode} (fnuz)" if dtype.endswith("fnuz") else str(intrinsic.opcode)
    return "-"
