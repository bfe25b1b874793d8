"""How an operand gets from shared memory to a matrix instruction."""

from dataclasses import dataclass
from typing import Literal

from torch_mma_backend.targets.chips import Target
from torch_mma_backend.targets.intrinsic import Intrinsic, Opcode
from torch_mma_backend.targets.ldmatrix import PREFIX


@dataclass(frozen=True)
class SharedLoad:
    name: str | None  # a mnemonic or its prefix; None if the matrix instruction reads shared memory itself
    bytewise: bool = False  # the operand is read or transposed one byte at a time


def shared_load(
    target: Target, intrinsic: Intrinsic, operand: Literal["a", "b"], k_contiguous: bool, descriptor: bool
) -> SharedLoad:
    """What Triton 3.8 uses for an operand that came from global memory by pointers or by a descriptor.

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
