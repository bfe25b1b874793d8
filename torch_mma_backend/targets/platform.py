"""What differs between CUDA and ROCm, whatever the chip: in the hardware, in Triton's backend and in the library."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Platform:
    # Launches
    max_programs: int
    tile_rows_in_flight: int  # tiles are walked in bands of so many rows, to share operands in L2
    trap: str  # the instruction that stops a kernel
    # ptxas schedules inline PTX like its own. LLVM doesn't see into AMD's assembly, and would leave out the wait
    # states that a matrix instruction needs after it.
    allows_inline_assembly: bool
    selector_bits: int  # of a byte permute, for each byte that it picks
    # Loads
    has_cp_async: bool  # pointer loads of 4 bytes or more reach shared memory without passing through registers
    address_registers: float  # that one load in flight takes
    offsets_in_bytes: bool  # buffer instructions count bytes, so 32-bit offsets end at 2 GB, not at 2**31 elements
    packed_weights_coalesce: bool  # packing makes each wave's load one contiguous run, which it otherwise is not
    load_latency: float  # seconds that a program waits for its first load; ROCm's is fitted
    second_launch: float  # seconds that the kernel which sums a split K adds, beside its traffic; ROCm's is fitted
    # Shared memory
    reserved_shared_bytes: int  # that the driver keeps for each block
    barrier_bytes: int
    # Triton
    default_stages: int
    widens_16_bits_to_f64: bool  # a dot compiles whose f64 operand comes from 16 bits or fewer
    widens_mx_since: tuple[int, int]  # the version from which `tl.dot_scaled` compiles for a chip that lacks it
    # The vendor's library, as torch reaches it
    swizzles_mx_scales: bool
    has_mxfp4_gemm: bool


CUDA = Platform(
    max_programs=2**31 - 1,
    tile_rows_in_flight=8,
    trap="trap;",
    allows_inline_assembly=True,
    selector_bits=4,
    has_cp_async=True,
    address_registers=2,
    offsets_in_bytes=False,
    packed_weights_coalesce=False,
    load_latency=0.7e-6,
    second_launch=2e-6,
    reserved_shared_bytes=1024,
    barrier_bytes=128,
    default_stages=3,
    widens_16_bits_to_f64=False,
    widens_mx_since=(3, 6),
    swizzles_mx_scales=True,
    has_mxfp4_gemm=False,
)
ROCM = Platform(
    max_programs=2**23 - 1,  # HIP counts a grid in threads, fewer than 2**32, and a program has up to 512
    tile_rows_in_flight=4,
    trap="s_trap 2",
    allows_inline_assembly=False,
    selector_bits=8,
    has_cp_async=False,
    address_registers=1.5,
    offsets_in_bytes=True,
    packed_weights_coalesce=True,
    load_latency=0.33e-6,
    second_launch=4.4e-6,
    reserved_shared_bytes=0,
    barrier_bytes=0,
    default_stages=2,
    widens_16_bits_to_f64=True,
    widens_mx_since=(3, 8),
    swizzles_mx_scales=False,
    has_mxfp4_gemm=True,
)
