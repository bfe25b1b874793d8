"""The type in which a product is summed, and how that sum gets to the result's type."""

from ..ir import DType, Types
from ..targets import Target


def storage_dtype(dtype: DType) -> DType:
    """Returns the type in which an operand lies in memory."""
    return DType.F32 if dtype is DType.TF32 else dtype


def accumulator_dtype(dtype: DType) -> DType:
    """Returns the type in which eager sums products of `dtype`."""
    return DType.F64 if dtype is DType.F64 else DType.F32 if dtype.is_float else DType.I32


def promotion_interval(types: Types, target: Target) -> int:
    """Returns after how much of K an fp8 partial sum is added to an f32 one, or 0 if the instruction doesn't truncate.

    cuBLAS promotes every 128. Twice that lets one wgmma overlap the next, and its error is lost in bf16's rounding.
    """
    if not (types.lhs.is_fp8 and target.arch.truncates_fp8_sums) or types.fast_accumulation or types.scaling:
        return 0
    return 256 if types.result is DType.BF16 else 128


def accumulator_cast(accumulator: DType, result: DType) -> str:
    """Returns "upcast" for the report if the sum is wider than the result, and so is narrowed after the K loop."""
    return "upcast" if accumulator.bits > result.bits else "none"
