"""Which instructions may serve a product, and in what type they accumulate."""

from dataclasses import dataclass

from ..ir.dtype import DType
from ..ir.region import MICROSCALED, Types
from ..targets import Intrinsic, Target
from .distribution import fitting


@dataclass(frozen=True)
class Selection:
    intrinsics: tuple[Intrinsic, ...]  # empty where only plain multiply-adds are left
    lhs: DType
    rhs: DType
    accumulator: DType
    reason: str


def storage_dtype(dtype: DType) -> DType:
    return DType.F32 if dtype is DType.TF32 else dtype


def accumulator_dtype(dtype: DType) -> DType:
    """The type in which eager sums products of `dtype`."""
    return DType.F64 if dtype is DType.F64 else DType.F32 if dtype.is_float else DType.I32


def select(types: Types, target: Target) -> Selection:
    """An exact accumulator first, then a wider float, and never a narrower one."""
    lhs, rhs, wanted, arch = types.lhs, types.rhs, types.accumulator, target.arch
    note = ""
    if types.scaling in MICROSCALED:
        if native := arch.block_scaled(lhs, types.scaling.block_size):
            return Selection(native, lhs, rhs, wanted, f"{target.name} multiplies block-scaled {lhs} natively")
        note = f"widening: {target.name} has no block-scaled instruction, so {lhs} is widened in registers; "
        lhs = rhs = DType.BF16
    if types.as_bf16:
        lhs = rhs = DType.BF16
        note = f"{target.name} reads subnormal f16 as 0, so a backward pass multiplies in bf16, as torch's does; "
    if lhs is DType.TF32 and not arch.reachable(lhs, rhs):
        lhs = rhs = DType.F32
        note = f"tf32 is allowed, but {target.name} has no instruction for it; "
    if options := fitting(arch.reachable(lhs, rhs), lhs, rhs, wanted):
        accumulator = options[0].c
        why = f"{target.name} multiplies {lhs} into {accumulator}"
        if accumulator is not wanted:
            why += f"; Triton reaches no instruction there that accumulates in {wanted}"
        return Selection(tuple(i for i in options if i.c is accumulator), lhs, rhs, accumulator, note + why)
    why = f"Triton reaches no matrix instruction for {lhs} with a {wanted} accumulator on {target.name}"
    return Selection((), lhs, rhs, accumulator_dtype(lhs), f"{note}{why}, so the kernel uses plain multiply-adds")


def unsupported(types: Types, target: Target) -> str | None:
    """Why no kernel can multiply these types. One kind of fp8 is never read as another."""
    if types.scaling in MICROSCALED:
        other = [each for each in (types.lhs, types.rhs) if each.endswith("fnuz")]
        return f"MX has no format for {other[0]}" if other else None
    if types.lhs.is_fp8 and not target.arch.reachable(types.lhs, types.rhs):
        return f"{target.name} has no instruction that multiplies {types.lhs} by {types.rhs}"
    return None


def promotion_interval(types: Types, target: Target) -> int:
    """After how much of K an fp8 partial sum is added to an f32 one, where the instruction truncates; else 0.

    cuBLAS promotes every 128. Twice that lets one wgmma overlap the next, and its error is lost in bf16's rounding.
    """
    if not (types.lhs.is_fp8 and target.arch.truncates_fp8_sums) or types.fast_accumulation or types.scaling:
        return 0
    return 256 if types.result is DType.BF16 else 128


def accumulator_cast(accumulator: DType, result: DType) -> str:
    return "upcast" if accumulator.bits > result.bits else "none"
