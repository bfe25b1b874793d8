"""What Triton 3.8 makes of a `tl.dot`, predicted without compiling it: the instruction, and its operands' loads."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from torch_mma_backend.ir import DType
from torch_mma_backend.targets.architecture import Architecture
from torch_mma_backend.targets.chips import Target
from torch_mma_backend.targets.intrinsic import Intrinsic, Opcode
from torch_mma_backend.targets.ldmatrix import PREFIX

Tile = tuple[int, int, int]

WARP_GROUP = 4


def emitted(
    target: Target, a: DType, b: DType, c: DType, tile: Tile, warps: int, mfma_size: int = 0
) -> Intrinsic | None:
    """Return the instruction in the assembly for a dot of this (m, n, k) tile, in a loop over K.

    `mfma_size` is Triton's `matrix_instr_nonkdim`. The record's types are the instruction's own. They are
    wider than those asked for where Triton converts, and A and B are exchanged for mixed fp8 on AMD, where
    it computes the transposed product. None means plain multiply-adds, or a dot that doesn't compile.
    """
    arch = target.arch
    if arch.vendor == "nvidia":
        return _nvidia(arch, a, b, c, tile, warps)
    options = arch.reachable(b, a) or _widened(arch, a, b)
    if options and options[0].opcode is Opcode.MFMA:
        return _mfma(options, tile, mfma_size)
    return options[0] if options else None  # WMMA pads any tile


def emits_scaled(intrinsic: Intrinsic, tile: Tile) -> bool:
    """Whether a `tl.dot_scaled` of this tile becomes this instruction."""
    if intrinsic.opcode is Opcode.TCGEN05:
        return tile[:2] == intrinsic.shape[:2]
    return all(side % size == 0 for side, size in zip(tile, intrinsic.shape, strict=True))


def _widened(arch: Architecture, a: DType, b: DType) -> tuple[Intrinsic, ...]:
    widens = a in arch.widened_fp8 and b in arch.widened_fp8
    return arch.reachable(DType.F16, DType.F16) if widens else ()


def _deepest(options: Iterable[Intrinsic], k: int) -> Intrinsic | None:
    """Return the deepest instruction that divides `k`. Triton lays the blocks of a multi-block one along K."""
    return max((i for i in options if k % (i.k * i.blocks) == 0), key=lambda i: i.k, default=None)


def _mfma(options: tuple[Intrinsic, ...], tile: Tile, size: int) -> Intrinsic | None:
    m, n, k = tile
    short, long = sorted((m, n))
    if not size:
        size = max((i.m for i in options if i.m <= short), default=0)
        if size == 4 and long < 64:
            return None
    return _deepest((i for i in options if i.m == size), k)


def _nvidia(arch: Architecture, a: DType, b: DType, c: DType, tile: Tile, warps: int) -> Intrinsic | None:
    m, n, k = tile
    if k * a.bits < 256:
        return None
    options = [i for i in arch.reachable(a, b) if i.c is c]
    if m % 64 == 0 and n % 8 == 0 and warps % WARP_GROUP == 0:
        for intrinsic in options:
            if not intrinsic.opcode.in_registers and intrinsic.shape[:2] == _shape(intrinsic, m, n, warps):
                return intrinsic
    synchronous = [i for i in options if i.opcode is Opcode.MMA_SYNC]
    return _deepest(synchronous or (i for i in _widened(arch, a, b) if i.c is c and i.layouts), k)


def _shape(intrinsic: Intrinsic, m: int, n: int, warps: int) -> tuple[int, int] | None:
    """Return the (m, n) that Triton gives a wgmma or a tcgen05 instruction."""
    if intrinsic.opcode is Opcode.TCGEN05:
        return (min(m, 128), min(n, 256)) if warps <= 2 * WARP_GROUP else None
    # Each warp takes 16 rows. Warps that find no rows left split the columns.
    warps_n = max(warps // (m // 16), 1)
    return 64, min(max(n // warps_n, 8), 256 if intrinsic.a.is_float else 128)


@dataclass(frozen=True)
class SharedLoad:
    name: str | None  # a mnemonic or its prefix; None if the matrix instruction reads shared memory itself
    bytewise: bool = False  # the operand is read or transposed one byte at a time


def shared_load(
    target: Target, intrinsic: Intrinsic, operand: Literal["a", "b"], k_contiguous: bool, descriptor: bool
) -> SharedLoad:
    """Return what Triton 3.8 uses for an operand that came from global memory by pointers or by a descriptor.

    Only 8-bit operands that aren't K-contiguous are ever bytewise. gfx942 and RDNA transpose large tiles of
    those in registers instead, but not small ones, so they count as bytewise too.
    """
    bits = intrinsic.a.bits
    turned_bytes = bits == 8 and not k_contiguous
    if target.arch.vendor == "amd":
        name = "ds_read" if intrinsic.opcode is Opcode.MFMA else "ds_load"
        return SharedLoad(name, turned_bytes and not target.arch.transposes_bytes)
    if not intrinsic.opcode.in_registers:
        return SharedLoad(None, turned_bytes and intrinsic.opcode is Opcode.WGMMA)
    if bits == 16 or (k_contiguous and bits < 64):
        return SharedLoad(f"{PREFIX}.m8n8")
    if turned_bytes and operand == "a" and descriptor and any(f.element == "b8" for f in target.arch.ldmatrix):
        return SharedLoad(f"{PREFIX}.m16n16")
    return SharedLoad("ld.shared", turned_bytes)
