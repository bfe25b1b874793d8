"""Architectures: what all the chips of one generation share."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from torch_mma_backend.ir import DType
from torch_mma_backend.targets import ldmatrix, mfma, tensor_cores, wmma
from torch_mma_backend.targets.intrinsic import Intrinsic
from torch_mma_backend.targets.ldmatrix import Ldmatrix
from torch_mma_backend.targets.platform import CUDA, ROCM, Platform

KIB = 1024


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """One generation of GPUs. A unit is an SM or a CU, and registers have 32 bits."""

    name: str
    vendor: Literal["amd", "nvidia"]
    warp_size: int
    intrinsics: tuple[Intrinsic, ...] = field(repr=False)
    shared_bytes: int  # the most that one block may use
    shared_per_unit: int
    registers_per_lane: int  # the most that one lane may use, AGPRs included
    registers_per_unit: int
    max_warps_per_unit: int
    l2_bytes_per_clock: int  # that one unit reads while all do: its port's 64 from Hopper on, and fitted elsewhere
    has_tma: bool = False
    has_pdl: bool = False
    tensor_memory_columns: int = 0
    max_kpack: int = 1
    has_ping_pong: bool = False  # AMD: Triton can make the two waves of a SIMD take turns to load and to multiply
    transposes_bytes: bool = False  # AMD: has an LDS read that transposes 8-bit values
    loads_into_lds: bool = False  # AMD: copies from global memory without passing through registers
    has_packed_bf16: bool = True  # a multiply-add on two bf16 values in one register
    rounds_bf16: bool = True  # in one instruction; elsewhere it takes about seven
    flushes_f16: bool = False  # the matrix instructions read a subnormal f16 as 0
    truncates_fp8_sums: bool = False  # the fp8 instruction's accumulator keeps about 14 bits, not f32's 24
    has_grouped_gemm: bool = False  # torch has one for bf16 that needs no sizes on the host
    has_fp8_grouped_gemm: bool = False  # torch has one with scales for rows and columns
    has_block_scaled_gemm: bool = False  # cuBLAS takes an f32 scale for each 128 of K
    ldmatrix: tuple[Ldmatrix, ...] = field(default=(), repr=False)
    widened_fp8: tuple[DType, ...] = (DType.E4M3, DType.E5M2)  # run as f16 where no instruction takes them
    # Data tiling: one lane's widest load, the SIMDs in a unit, and the register bits for a lane's tiles.
    load_bits: int = 128
    simds: int = 4
    tiling_register_bits: int = 8192

    def __post_init__(self) -> None:
        for intrinsic in self.intrinsics:
            if intrinsic.layouts and intrinsic.layouts.c.lanes != self.warp_size:
                raise ValueError(f"{intrinsic.name} is not laid out for {self.name}'s {self.warp_size} lanes")

    def __hash__(self) -> int:
        return hash(self.name)

    @cached_property
    def platform(self) -> Platform:
        return {"amd": ROCM, "nvidia": CUDA}[self.vendor]

    def reachable(self, a: DType, b: DType) -> tuple[Intrinsic, ...]:
        """Return the instructions that `tl.dot` can become for these inputs, without converting them."""
        return self._reachable.get((a, b), ())

    def block_scaled(self, a: DType, block: int = 32) -> tuple[Intrinsic, ...]:
        """Return the instructions that `tl.dot_scaled` can become. Those for e4m3 take e5m2 too."""
        wanted = DType.E4M3 if a.is_fp8 else a, block
        return tuple(i for i in self.intrinsics if i.scaled and (i.a, i.scale_block) == wanted)

    def converts(self, fp8: DType) -> bool:
        """Whether Triton can widen this kind of fp8."""
        return fp8 in self.widened_fp8 or bool(self.reachable(fp8, fp8))

    def reads(self, fp8: DType) -> bool:
        """Whether a kernel can load this fp8. Where Triton doesn't know E4M3, it takes bytes and widens their bits."""
        return fp8 is DType.E4M3 or self.converts(fp8)

    @cached_property
    def _reachable(self) -> dict[tuple[DType, DType], tuple[Intrinsic, ...]]:
        plain = [i for i in self.intrinsics if i.reachable and not i.scaled]
        return {pair: tuple(i for i in plain if (i.a, i.b) == pair) for pair in {(i.a, i.b) for i in plain}}


def _cdna(
    generation: int,
    isa: str,
    *,
    shared_kib: int = 64,
    waves: int = 32,
    max_kpack: int = 2,
    tiling_register_bits: int = 16384,
    widened_fp8: tuple[DType, ...] = (DType.E4M3, DType.E5M2),
) -> Architecture:
    return Architecture(
        name=f"CDNA{generation}",
        vendor="amd",
        has_packed_bf16=False,
        warp_size=mfma.LANES,
        intrinsics=mfma.catalogue(isa),
        shared_bytes=shared_kib * KIB,
        shared_per_unit=shared_kib * KIB,
        registers_per_lane=512,
        registers_per_unit=4 * 512 * mfma.LANES,
        max_warps_per_unit=waves,
        l2_bytes_per_clock=30 if generation >= 4 else 19,
        max_kpack=max_kpack,
        has_ping_pong=generation >= 3,
        transposes_bytes=generation >= 4,
        loads_into_lds=generation >= 4,
        rounds_bf16=generation >= 4,
        flushes_f16=generation == 2,
        widened_fp8=widened_fp8,
        tiling_register_bits=tiling_register_bits,
    )


def _rdna(generation: int, name: str, simd_registers: int = 1536) -> Architecture:
    return Architecture(
        name=name,
        vendor="amd",
        has_packed_bf16=False,
        warp_size=wmma.LANES,
        intrinsics=wmma.catalogue(generation),
        shared_bytes=64 * KIB,
        shared_per_unit=64 * KIB,
        registers_per_lane=256,
        registers_per_unit=2 * simd_registers * wmma.LANES,
        max_warps_per_unit=32,
        l2_bytes_per_clock=19,
        rounds_bf16=False,
        widened_fp8=tuple(dtype for dtype in DType if dtype.is_fp8),
    )


def _nvidia(
    name: str,
    capability: int,
    *,
    shared_kib: int,
    warps: int,
    asynchronous: tuple[Intrinsic, ...] = (),
    tensor_memory_columns: int = 0,
) -> Architecture:
    return Architecture(
        name=name,
        vendor="nvidia",
        warp_size=tensor_cores.LANES,
        intrinsics=asynchronous + tensor_cores.mma_sync(capability),
        shared_bytes=shared_kib * KIB,
        shared_per_unit=(shared_kib + 1) * KIB,  # the driver keeps 1 KiB for each block
        registers_per_lane=255,
        registers_per_unit=64 * KIB,
        max_warps_per_unit=warps,
        l2_bytes_per_clock=64 if capability >= 90 else 39,
        has_tma=capability >= 90,
        has_pdl=capability >= 90,
        tensor_memory_columns=tensor_memory_columns,
        has_grouped_gemm=capability in (90, 100),
        has_fp8_grouped_gemm=capability == 90,
        has_block_scaled_gemm=capability == 90,
        truncates_fp8_sums=capability in (89, 90),
        ldmatrix=ldmatrix.forms(capability),
        widened_fp8=(DType.E4M3, DType.E5M2) if capability >= 89 else (DType.E5M2,),
    )


CDNA1 = _cdna(1, "gfx908", waves=40, tiling_register_bits=8192)
CDNA2 = _cdna(2, "gfx90a", tiling_register_bits=8192)
CDNA3 = _cdna(3, "gfx942")
CDNA4 = _cdna(4, "gfx950", shared_kib=160, max_kpack=1, widened_fp8=(DType.E4M3FNUZ, DType.E5M2FNUZ))
RDNA3 = _rdna(3, "RDNA3")
RDNA3_SMALL = _rdna(3, "RDNA3, small register file", simd_registers=1024)
RDNA4 = _rdna(4, "RDNA4")
AMPERE = _nvidia("Ampere", 80, shared_kib=163, warps=64)
AMPERE_RTX = _nvidia("Ampere RTX", 86, shared_kib=99, warps=48)
ADA = _nvidia("Ada", 89, shared_kib=99, warps=48)
HOPPER = _nvidia("Hopper", 90, shared_kib=227, warps=64, asynchronous=tensor_cores.wgmma())
BLACKWELL = _nvidia(
    "Blackwell", 100, shared_kib=227, warps=64, asynchronous=tensor_cores.tcgen05(), tensor_memory_columns=512
)
BLACKWELL_ULTRA = _nvidia(
    "Blackwell Ultra",
    100,
    shared_kib=227,
    warps=64,
    asynchronous=tensor_cores.tcgen05(int8=False),
    tensor_memory_columns=512,
)
BLACKWELL_RTX = _nvidia("Blackwell RTX", 120, shared_kib=99, warps=48)
