"""What planning decides for a region."""

from dataclasses import dataclass, field
from enum import StrEnum

from .dtype import DType


class Kind(StrEnum):
    TILED = "tiled"  # one program per tile, loading through pointers
    PERSISTENT = "persistent"  # one program per SM, loading through TMA
    GEMV = "vector"  # multiply and sum, for one row or one column
    VENDOR = "vendor"  # cuBLAS or hipBLASLt, then our epilogue
    CHAINED = "chained"  # one program takes its rows through every product of a chain
    UNCHAINED = "unchained"  # a chain's products in kernels of their own


@dataclass(frozen=True)
class Schedule:
    """One way to run a region. Every schedule is right at every size; only its speed varies."""

    kind: Kind
    tile: tuple[int, int, int]  # along m, n and k, whether or not the operands are swapped
    warps: int = 4
    stages: int = 1
    intrinsic: str | None = None
    accumulator: DType = DType.F32
    tf32: bool = False
    split_k: int = 1
    swap: bool = False  # compute the transposed product, with the right operand on the left
    mfma_size: int = 0  # AMD: Triton's `matrix_instr_nonkdim`; 0 leaves it unset
    kpack: int = 1  # AMD: how many instructions' worth of K a lane reads from LDS at once
    dependent_launch: bool = False  # NVIDIA's programmatic dependent launch, PDL
    warp_specialize: bool = False
    dequantises: bool = False  # the loop for quantised weights: word loads, and each group's scale after its dot
    waves_per_eu: int = 0  # AMD: the occupancy that the register allocator aims for; 0 leaves it free
    streams_weights: bool = False  # the right operand is read once, so its loads bypass L1 (`.cg`)
    parts: "tuple[Schedule, ...]" = ()  # of an unchained chain, one for each of `chains.unchained`
    unfused: bool = False  # a first kernel takes the rows' statistics, and writes the operand that follows from them
    one_dot: bool = False  # where a section has two weights, half of the tile's columns are of each

    @property
    def subtiles(self) -> int:
        """A large tile runs its epilogue on a half or a quarter of the columns at a time.

        In a persistent kernel that leaves shared memory for a stage, and on AMD it leaves registers for a GELU.
        """
        m, n, _ = self.tile
        if self.kind is Kind.PERSISTENT:
            return 2 if not self.swap and n >= 128 and m * n >= 128 * 128 else 1
        return 4 if self.mfma_size and self.split_k == 1 and not self.swap and m * n >= 256 * 256 else 1

    @property
    def uses_wgmma(self) -> bool:
        return (self.intrinsic or "").startswith("wgmma")

    @property
    def needs_alignment(self) -> bool:
        """Whether a call may turn out unfit for it, and must then run its variant's `unaligned` schedule."""
        return self.kind is Kind.PERSISTENT or self.dequantises or self.one_dot

    def __str__(self) -> str:
        if self.kind is Kind.VENDOR:
            return "the vendor's GEMM"
        if self.kind is Kind.UNCHAINED:
            return f"unchained ({' then '.join(map(str, self.parts))})"
        traits = {
            "after a kernel that normalises the rows": self.unfused,
            f"K split {self.split_k} ways": self.split_k > 1,
            "one dot for two weights": self.one_dot,
            "operands swapped": self.swap,
            "scaled after the dot": self.dequantises,
            "dependent launch": self.dependent_launch,
            "warps specialised": self.warp_specialize,
            f"{self.waves_per_eu} waves per EU": self.waves_per_eu > 0,
            "weights streamed past L1": self.streams_weights,
        }
        shape = f"{self.kind} {'x'.join(map(str, self.tile))}, {self.warps} warps, {self.stages} stages"
        return ", ".join([shape, *(trait for trait, present in traits.items() if present)])


VENDOR = Schedule(Kind.VENDOR, (0, 0, 0))


@dataclass(frozen=True)
class Sizes:
    """Concrete sizes that stand for a range of them. `n` and `k` replace only dynamic ones."""

    batch: int
    m: int
    n: int
    k: int


@dataclass(frozen=True)
class Removal:
    """The candidates that one of the planner's filters removed."""

    name: str
    reason: str
    schedules: tuple[Schedule, ...]
    final: bool  # otherwise they only can't be the plan, and autotuning may still try them


@dataclass(frozen=True)
class Variant:
    """The schedule for calls whose sizes are within `limits`. A launch takes the first that fits."""

    limits: tuple[tuple[str, int], ...]  # such as (("m", 16),) for m <= 16
    sizes: Sizes
    schedule: Schedule
    # Next best, in order. They step in if the machine code spills, and autotuning times the first few.
    alternatives: tuple[Schedule, ...] = ()
    # What runs when a call's pointers or strides are unfit for TMA or for word loads.
    unaligned: Schedule | None = None
    reason: str = ""
    narrow_dim: str | None = None  # within these limits, where it may differ from the whole region's
    removals: tuple[Removal, ...] = field(default=(), compare=False, repr=False)

    def covers(self, limits: tuple[tuple[str, int], ...]) -> bool:
        """Whether every call within `limits` is within this variant's too."""
        return all(axis in dict(limits) and dict(limits)[axis] <= limit for axis, limit in self.limits)

    @property
    def condition(self) -> str:
        return " and ".join(f"{axis} <= {limit}" for axis, limit in self.limits)


@dataclass(frozen=True)
class Plan:
    narrow_dim: str | None
    accumulator: DType
    variants: tuple[Variant, ...]
    reasons: tuple[tuple[str, str], ...]  # (decision, why)
