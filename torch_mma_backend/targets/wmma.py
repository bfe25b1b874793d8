"""RDNA3's and RDNA4's WMMA instructions, all 16x16x16 in waves of 32."""

import itertools

from torch_mma_backend.ir import DType
from torch_mma_backend.targets.intrinsic import Axis, Intrinsic, LaneLayout, Layouts, Opcode

LANES = 32
SIZE = 16

_SIGNATURES = (
    (DType.F16, DType.F16, DType.F32),
    (DType.F16, DType.F16, DType.F16),
    (DType.BF16, DType.BF16, DType.F32),
    (DType.BF16, DType.BF16, DType.BF16),
    (DType.I8, DType.I8, DType.I32),
)
_FP8_SIGNATURES = tuple((a, b, DType.F32) for a, b in itertools.product((DType.E4M3, DType.E5M2), repeat=2))
_SPELLING = {DType.I8: "iu8", DType.E4M3: "fp8", DType.E5M2: "bf8"}


def layouts(rdna: int) -> Layouts:
    """`lane % 16` is the row of A and the column of B and C.

    On RDNA3 the two halves of the wave hold the same 16 values of K, and alternate rows of C. On RDNA4
    each half has 8 consecutive values of K, and 8 consecutive rows of C. That is IREE's numbering of K;
    AMD's manual has another for 16-bit inputs, which gives the same product if A and B both use it.
    """
    across = Axis(thread=SIZE, stride=1)
    if rdna == 3:
        along_k, rows = Axis(element=SIZE), Axis(outer=SIZE // 2, thread=2, stride=SIZE)
    else:
        along_k = rows = Axis(thread=2, stride=SIZE, element=SIZE // 2)
    a = LaneLayout(LANES, (across, along_k))
    return Layouts(a, a.transposed(), LaneLayout(LANES, (rows, across)))


def catalogue(rdna: int) -> tuple[Intrinsic, ...]:
    signatures = _SIGNATURES + (_FP8_SIGNATURES if rdna >= 4 else ())
    return tuple(_record(rdna, *signature) for signature in signatures)


def _record(rdna: int, a: DType, b: DType, c: DType) -> Intrinsic:
    inputs = "_".join(_SPELLING.get(dtype, dtype.short) for dtype in ((a, b) if a.is_fp8 else (a,)))
    name = f"v_wmma_{c.short}_16x16x16_{inputs}"
    reach = "tl.dot" if c.bits == 32 else "Triton gives WMMA a 32-bit accumulator, whatever out_dtype says"
    shape = SIZE, SIZE, SIZE
    return Intrinsic.of(name, Opcode.WMMA, shape, (a, b, c), layouts=layouts(rdna), reachable=c.bits == 32, reach=reach)
