"""Which MMA intrinsics may serve a product. A kernel's tile and warps then decide which of them Triton emits."""

from collections.abc import Iterable
from dataclasses import dataclass

from ..errors import Cause, Refusal
from ..ir import DType, Types
from ..ir.region import MICROSCALED
from ..targets import Intrinsic, Target
from .accumulator import accumulator_dtype


@dataclass(frozen=True)
class Selection:
    intrinsics: tuple[Intrinsic, ...]  # empty where only plain multiply-adds are left
    lhs: DType
    rhs: DType
    accumulator: DType
    reason: str


def select(types: Types, target: Target) -> Selection:
    """Prefers instructions with the accumulator that was asked for, then a wider float, and never a narrower one."""
    lhs = types.lhs
    rhs = types.rhs
    wanted = types.accumulator
    arch = target.arch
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


def type_refusal(types: Types, target: Target) -> Refusal | None:
    """Returns why no kernel can multiply these types, or None. One kind of fp8 is never read as another."""
    if types.scaling in MICROSCALED:
        others = [dtype for dtype in (types.lhs, types.rhs) if dtype.endswith("fnuz")]
        return Refusal(Cause.TYPES, f"MX has no format for {others[0]}") if others else None
    if types.lhs.is_fp8 and not target.arch.reachable(types.lhs, types.rhs):
        return Refusal(Cause.TARGET, f"{target.name} has no instruction that multiplies {types.lhs} by {types.rhs}")
    return None


def fitting(intrinsics: Iterable[Intrinsic], a: DType, b: DType, c: DType) -> list[Intrinsic]:
    """Returns the instructions that multiply `a` by `b`: those that accumulate in `c`, then in a wider float.

    Block-scaled instructions take two more operands, so they never fit a plain product.
    """
    matching = [i for i in intrinsics if (i.a, i.b) == (a, b) and not i.scaled]
    wider = [i for i in matching if c.is_float and i.c.is_float and i.c.bits > c.bits]
    return [i for i in matching if i.c is c] + wider
