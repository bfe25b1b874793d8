"""An NVFP4 operand as a prologue, for chips with no instruction for it. bf16 holds each code times its scale."""

from ...ir.dtype import DType
from ...ir.indexing import SubAxis
from ...ir.program import Builder, Memory, Op, Program
from .translate import position


def widened(codes: Memory, scales: Memory) -> Program:
    """A code's bits become the sign, the low exponent bits and the top mantissa bit of an f16: its value / 2**14."""
    builder = Builder()

    def bits(kind: str, value: int, other: int) -> int:
        return builder.apply(kind, value, builder.constant(other, DType.I32))

    byte = builder.cast(builder.add(Op("load", DType.U8, memory=codes)), DType.I32)
    half = position(builder, ((SubAxis("k", 1, 2, leading=False),),), DType.I32)
    code = builder.apply("shr", byte, bits("shl", half, 2))
    placed = builder.apply("or", bits("shl", bits("and", code, 7), 9), bits("shl", bits("and", code, 8), 12))
    small = builder.apply("bitcast", builder.cast(placed, DType.I16), dtype=DType.F16)
    scale = builder.cast(builder.add(Op("load", DType.E4M3, memory=scales)), DType.F32)
    factor = builder.apply("mul", scale, builder.constant(2**14, DType.F32))
    value = builder.apply("mul", builder.cast(small, DType.F32), factor)
    return builder.finish([builder.cast(value, DType.BF16)])[0]
