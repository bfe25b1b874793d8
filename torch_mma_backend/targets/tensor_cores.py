"""NVIDIA's mma.sync, wgmma and tcgen05 instructions."""

import itertools
from dataclasses import replace

from torch_mma_backend.ir import DType
from torch_mma_backend.targets.intrinsic import Axis, Intrinsic, LaneLayout, Layouts, Opcode

Signature = tuple[DType, DType, DType]

LANES = 32
K_BITS = 256  # every instruction here consumes 32 bytes of K
WIDTHS = (8, 16, 32, 64, 128, 256)

_SIGNATURES: tuple[Signature, ...] = (
    (DType.F16, DType.F16, DType.F32),
    (DType.F16, DType.F16, DType.F16),
    (DType.BF16, DType.BF16, DType.F32),
    (DType.TF32, DType.TF32, DType.F32),
    (DType.I8, DType.I8, DType.I32),
)
_FP8_SIGNATURES: tuple[Signature, ...] = tuple(
    (a, b, c) for c in (DType.F32, DType.F16) for a, b in itertools.product((DType.E4M3, DType.E5M2), repeat=2)
)
_KINDS = {DType.F16: "f16", DType.BF16: "f16", DType.TF32: "tf32", DType.I8: "i8"}
_SCALED = "tl.dot_scaled"
# For each type and length of a scale's run, the instruction's kind.
_SCALED_SYNC = {
    (DType.E4M3, 32): "mxf8f6f4.block_scale.scale_vec::1X",
    (DType.E2M1, 32): "mxf4nvf4.block_scale.scale_vec::2X",
    (DType.E2M1, 16): "mxf4nvf4.block_scale.scale_vec::4X",
}
_SCALED_TCGEN05 = {
    (DType.E4M3, 32): "mxf8f6f4.block_scale",
    (DType.E2M1, 32): "mxf4.block_scale",
    (DType.E2M1, 16): "mxf4nvf4.block_scale",
}


def _ptx(*dtypes: DType) -> str:
    return ".".join(dtype.short if dtype.is_float else f"s{dtype.bits}" for dtype in dtypes)


def layouts(m: int, n: int, k: int, a: DType) -> Layouts:
    """Operands are made of pieces of 8 rows, and four neighbouring lanes share a row.

    In a piece of A or B a lane has one register's worth of K, and in a piece of C two columns. For f16,
    lane 5 holds rows 1 and 9 of A at k = 2, 3, 10 and 11.
    """

    def rows(size: int) -> Axis:
        return Axis(outer=size // 8, thread=8, stride=4)

    def shared(size: int, run: int) -> Axis:
        return Axis(outer=size // (4 * run), thread=4, stride=1, element=run)

    along_k = shared(k, max(1, 32 // a.bits))
    axes = (rows(m), along_k), (along_k, rows(n)), (rows(m), shared(n, 2))
    return Layouts(*(LaneLayout(LANES, pair) for pair in axes))


def mma_sync(capability: int) -> tuple[Intrinsic, ...]:
    signatures = (*_SIGNATURES, (DType.F64,) * 3, *(_FP8_SIGNATURES if capability >= 89 else ()))
    plain = tuple(_mma_sync(capability, *signature) for signature in signatures)
    return plain + tuple(
        _scaled_mma_sync(*scaling, kind) for scaling, kind in _SCALED_SYNC.items() if capability >= 120
    )


def _scaled_mma_sync(a: DType, block: int, kind: str) -> Intrinsic:
    plain = _mma_sync(120, a, a, DType.F32)
    name = f"mma.sync.aligned.m16n8k{plain.k}.row.col.kind::{kind}"
    return replace(plain, name=name, scaled=True, scale_block=block, reach=_SCALED)


def _mma_sync(capability: int, a: DType, b: DType, c: DType) -> Intrinsic:
    m = 8 if a is DType.F64 else 16
    n = 8
    k = K_BITS // a.bits
    saturation = "" if a.is_float else ".satfinite"
    reachable, reach = True, _how(a, c)
    if capability in (90, 100) and a.is_fp8:
        reachable, reach = False, "Triton widens fp8 to f16 for mma.sync on this architecture"
    elif a is DType.F64 and capability not in (80, 90, 100):
        reachable, reach = False, "Triton uses multiply-adds for f64 on chips without fast f64 tensor cores"
    elif capability in (90, 100) and a is not DType.F64:
        reach += f", on a tile that doesn't suit {Opcode.WGMMA if capability == 90 else Opcode.TCGEN05}"
    name = f"mma.sync.aligned.m{m}n{n}k{k}.row.col{saturation}.{_ptx(c, a, b, c)}"
    lanes = layouts(m, n, k, a)
    return Intrinsic.of(name, Opcode.MMA_SYNC, (m, n, k), (a, b, c), layouts=lanes, reachable=reachable, reach=reach)


def wgmma() -> tuple[Intrinsic, ...]:
    return tuple(_wgmma(n, *signature) for signature in _SIGNATURES + _FP8_SIGNATURES for n in WIDTHS)


def _wgmma(n: int, a: DType, b: DType, c: DType) -> Intrinsic:
    k = K_BITS // a.bits
    name = f"wgmma.mma_async.sync.aligned.m64n{n}k{k}.{_ptx(c, a, b)}"
    reach = f"{_how(a, c)}, with 64 or more rows and 4 or more warps"
    if not (reachable := a.is_float or n < 256):
        reach = "Triton covers 256 columns of int8 with two n128 instructions"
    return Intrinsic.of(name, Opcode.WGMMA, (64, n, k), (a, b, c), reachable=reachable, reach=reach)


def tcgen05(int8: bool = True) -> tuple[Intrinsic, ...]:
    """Return Blackwell's instructions. Sizes and exact types are in a descriptor, so many records share a mnemonic."""
    plain = tuple(
        Intrinsic.of(
            f"tcgen05.mma.cta_group::1.kind::{_KINDS.get(a, 'f8f6f4')}",
            Opcode.TCGEN05,
            (m, n, K_BITS // a.bits),
            (a, b, c),
            reach=f"{_how(a, c)}, with 64 or more rows and 4 or 8 warps",
        )
        for a, b, c in _SIGNATURES + _FP8_SIGNATURES
        if int8 or a.is_float
        for m in (64, 128)
        for n in WIDTHS
    )
    return plain + tuple(
        replace(
            like, name=f"tcgen05.mma.cta_group::1.kind::{kind}", a=a, b=a, k=K_BITS // a.bits, scaled=True,
            scale_block=block, reach=f"{_SCALED}, with 128 rows",
        )
        for (a, block), kind in _SCALED_TCGEN05.items()
        for like in plain
        if like.types == (DType.E4M3, DType.E4M3, DType.F32) and like.m == 128 and like.n >= 32
    )  # fmt: skip


def _how(a: DType, c: DType) -> str:
    if a is DType.TF32:
        return 'tl.dot(input_precision="tf32")'
    return "tl.dot(out_dtype=tl.float16)" if c is DType.F16 else "tl.dot"
