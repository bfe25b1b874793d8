"""The known ways in which Triton, ptxas or a driver make a right kernel go wrong.

Code generation steers clear of each, as its `cure` says. `runtime/hazards.py` then reads the machine code for those
that show there, whatever the version, so that a cure which stops working costs a candidate and not a result.
"""

from dataclasses import dataclass

from torch_mma_backend.targets.chips import Target

_TRITON = "https://github.com/triton-lang/triton"
_BLACKWELL = ("sm_100", "sm_103", "sm_120", "sm_121")


@dataclass(frozen=True, kw_only=True)
class Hazard:
    harm: str  # what the kernel would do, to follow "it"
    targets: tuple[str, ...]
    versions: str  # where it is known to occur
    fixed_in: tuple[int, int] | None = None  # the first Triton that is known to be free of it
    cure: str
    sources: tuple[str, ...]

    def affects(self, target: Target) -> bool:
        return target.name in self.targets and (self.fixed_in is None or target.triton < self.fixed_in)


WGMMA_OPERAND = Hazard(
    harm="overwrites a wgmma's operand registers while it is in flight",
    targets=("sm_90",),
    versions="Triton 3.6 and 3.8, whose ptxas for Hopper is older than 13.3",
    fixed_in=(3, 9),
    cure="Each round of a loop whose wgmma reads registers first waits for the round before.",
    sources=(f"{_TRITON}/issues/9433", f"{_TRITON}/pull/9514"),
)
WGMMA_ACCUMULATOR = Hazard(
    harm="reads a wgmma's accumulator while it is in flight",
    targets=("sm_90",),
    versions="Triton 3.8, whose ptxas pairs conversions to 16 bits after a loop over K, and lifts them above the wait",
    cure="Sums that are rounded, computed with and stored through pointers take a conversion that can't be paired.",
    sources=(),
)
PING_PONG_READS = Hazard(
    harm="passes a barrier of the ping-pong schedule with LDS reads in flight",
    targets=("gfx942", "gfx950"),
    versions="Triton 3.6 and 3.8",
    fixed_in=(3, 9),
    cure="The tiles that get its form of two clusters, such as 256x128x64 with 8 warps, are pipelined without it.",
    sources=(f"{_TRITON}/issues/11696", f"{_TRITON}/pull/11765"),
)
PING_PONG_MASK = Hazard(
    harm="has the ping-pong schedule in a loop whose loads are masked along K",
    targets=("gfx942", "gfx950"),
    versions="Triton 3.6",
    fixed_in=(3, 8),
    cure="Such a loop is pipelined without that schedule, as Triton 3.8 does itself.",
    sources=(f"{_TRITON}/pull/10585",),
)
PACKED_ADD = Hazard(
    harm="has lost the constant of a packed 16-bit addition",
    targets=("sm_90", *_BLACKWELL),
    versions="ptxas 12.8 and 12.9, where the two halves of the sum are used apart",
    cure="LLVM chooses that instruction, and no source can forbid it. Another candidate steps in.",
    sources=(f"{_TRITON}/issues/11581",),
)
SMALL_TMA_TENSOR = Hazard(
    harm="faults at random on a TMA descriptor of a tensor under 128 KiB that is not dense",
    targets=_BLACKWELL,
    versions="NVIDIA's driver, for which Triton 3.6 has no workaround, and later ones have one only up to CUDA 13.1",
    cure="Such a tensor goes through pointers. Where its size is dynamic, each launch checks it.",
    sources=(f"{_TRITON}/issues/10442", f"{_TRITON}/pull/9235", f"{_TRITON}/pull/11011"),
)

HAZARDS = (WGMMA_OPERAND, WGMMA_ACCUMULATOR, PING_PONG_READS, PING_PONG_MASK, PACKED_ADD, SMALL_TMA_TENSOR)
