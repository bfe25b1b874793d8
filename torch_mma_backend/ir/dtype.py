"""Element types, under the names that torch, Triton and kernel names give them."""

from enum import StrEnum

import torch


class DType(StrEnum):
    """An element type. Its value is torch's name for it, but for tf32, which only instructions have."""

    bits: int
    triton: str  # the attribute of `triton.language`
    signature: str  # as in a Triton kernel's signature

    def __new__(cls, value: str, bits: int = 0, triton: str = "", signature: str = "") -> "DType":
        member = str.__new__(cls, value)
        member._value_ = value
        member.bits, member.triton, member.signature = bits, triton, signature
        return member

    BOOL = "bool", 8, "int1", "u1"
    U8 = "uint8", 8, "uint8", "u8"
    I8 = "int8", 8, "int8", "i8"
    I16 = "int16", 16, "int16", "i16"
    I32 = "int32", 32, "int32", "i32"
    I64 = "int64", 64, "int64", "i64"
    E2M1 = "float4_e2m1fn_x2", 4, "uint8", "u8"  # two to a byte; kernels load the bytes
    E4M3 = "float8_e4m3fn", 8, "float8e4nv", "fp8e4nv"
    E5M2 = "float8_e5m2", 8, "float8e5", "fp8e5"
    E4M3FNUZ = "float8_e4m3fnuz", 8, "float8e4b8", "fp8e4b8"
    E5M2FNUZ = "float8_e5m2fnuz", 8, "float8e5b16", "fp8e5b16"
    F16 = "float16", 16, "float16", "fp16"
    BF16 = "bfloat16", 16, "bfloat16", "bf16"
    TF32 = "tfloat32", 32, "float32", "fp32"
    F32 = "float32", 32, "float32", "fp32"
    F64 = "float64", 64, "float64", "fp64"

    @classmethod
    def of(cls, dtype: torch.dtype) -> "DType | None":
        """Returns None for the types that kernels don't handle, such as complex numbers."""
        return _BY_TORCH.get(dtype)

    @property
    def torch(self) -> torch.dtype:
        return getattr(torch, DType.F32 if self is DType.TF32 else self)

    @property
    def bytes(self) -> int:
        return max(self.bits // 8, 1)

    @property
    def short(self) -> str:
        return self.name.lower()

    @property
    def is_float(self) -> bool:
        return "float" in self.value

    @property
    def is_fp8(self) -> bool:
        return self.is_float and self.bits == 8


_BY_TORCH = {dtype.torch: dtype for dtype in DType if dtype not in (DType.TF32, DType.E2M1)}
