"""How one kernel runs. Each kernel family is a subclass of `Config`, in `families/`."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Self

from ..analysis.addressing import large_offsets
from ..analysis.problem import Cost, Estimate, Problem
from ..errors import Refusal
from ..ir import DType, Region, Section, Size, guesses
from ..ir.sizes import is_static
from ..targets import Target
from .kernel_ir.nodes import Expr, Index

if TYPE_CHECKING:
    from .lowering.emitter import Emitter
    from .lowering.frame import Frame
    from .lowering.k_loop import KRange


class Scheduler(StrEnum):
    """How a kernel's programs find their tiles."""

    TILE_PER_PROGRAM = "tile per program"
    PERSISTENT = "persistent"  # one program for each SM, which takes tiles in turn
    SWEEP = "sweep"  # a program goes along the axis of a reduction, and carries its state from tile to tile


class Loads(StrEnum):
    """How a kernel loads what its K loop needs."""

    POINTERS = "pointers"
    TMA = "tma"
    MIXED = "tma and pointers"  # pointers for what TMA can't take: gathered rows, the groups' ends, scales along K


@dataclass(frozen=True)
class Config:
    """A kernel is right at every size under any valid config; only its speed varies.

    The tile scheduler, the loads and the family's main loop are independent choices.
    """

    family: ClassVar[str]  # as tuning files and reports name it
    many_rows: ClassVar[int] = guesses.LARGE  # what the last range of a dynamic M is planned for

    tile: tuple[int, int, int]  # along m, n and k, whether or not the operands are swapped
    warps: int = 4
    stages: int = 1
    intrinsic: str | None = None
    accumulator: DType = DType.F32
    tf32: bool = False
    scheduler: Scheduler = Scheduler.TILE_PER_PROGRAM
    loads: Loads = Loads.POINTERS
    split_k: int = 1  # the grid has so many programs for each tile, each with a share of K
    swap: bool = False  # compute the transposed product, with the right operand on the left
    mfma_size: int = 0  # AMD: Triton's `matrix_instr_nonkdim`; 0 leaves it unset
    kpack: int = 1  # AMD: how many instructions' worth of K a lane reads from LDS at once
    streams_weights: bool = False  # the right operand is read once, so its loads bypass L1 (`.cg`)
    # The refinements, which only a timing can judge
    dependent_launch: bool = False  # NVIDIA's programmatic dependent launch, PDL
    warp_specialize: bool = False
    waves_per_eu: int = 0  # AMD: the occupancy that the register allocator aims for; 0 leaves it free

    def but(self, **changes: Any) -> Self:
        """Returns a changed copy, five times as fast as `dataclasses.replace`, since a search makes thousands."""
        changed = object.__new__(type(self))
        vars(changed).update(vars(self), **changes)
        return changed

    @property
    def persistent(self) -> bool:
        return self.scheduler is Scheduler.PERSISTENT

    @property
    def uses_tma(self) -> bool:
        return self.loads is not Loads.POINTERS

    # What the search asks

    @classmethod
    def refusal(cls, problem: Problem) -> Refusal | None:
        """Returns why the family has no kernel for the problem, or None if it has one."""
        return None

    @classmethod
    def configs(cls, problem: Problem) -> Iterable[Config]:
        """Yields the configs that are worth ranking, for a problem that the family doesn't refuse."""
        raise NotImplementedError

    def estimate(self, problem: Problem) -> Estimate:
        raise NotImplementedError

    def refinements(self, target: Target) -> Iterable[Config]:
        """Yields the variations that autotuning times, since the cost model can't judge them."""
        return ()

    def is_valid(self, problem: Problem) -> bool:
        """Says whether a config from a tuning file is right for the problem."""
        plain = self.but(dependent_launch=False, warp_specialize=False, waves_per_eu=0)
        if self.refusal(problem) or self not in (plain, *plain.refinements(problem.target)):
            return False
        return plain.is_well_formed(problem) or plain in self.configs(problem)

    def is_well_formed(self, problem: Problem) -> bool:
        """Says whether the config is right even if `configs` doesn't offer it, as an older release's winner may be."""
        return False

    @property
    def shape(self) -> Hashable:
        """Of the configs that have this in common, only the best is kept as an alternative to the plan."""
        return self.tile

    @property
    def needs_alignment(self) -> bool:
        """A call that is misaligned for such a config must run its range's `unaligned` schedule instead."""
        return self.uses_tma

    # What code generation asks

    def grid(self, context: Context) -> Index:
        """Returns the number of programs, as an expression that the host evaluates."""
        raise NotImplementedError

    def emit(self, out: Emitter, first_program: Index) -> None:
        """Emits the kernel's body. A grid that is too large is launched in parts, each from its `first_program`."""
        raise NotImplementedError

    def main_loop(self, section: Section, frame: Frame, k_range: KRange | None, when: Expr | None) -> dict[int, Expr]:
        """Emits a tile's K loops, and returns each accumulator as an M x N tile: zeros, unless `when` holds."""
        return {}

    def rows_of_a_dot(self, context: Context) -> dict[str, int]:
        """Returns the sides along m and k of the left operand that one dot takes, in the order of its dimensions."""
        raise NotImplementedError

    @property
    def squares_by_dot(self) -> bool:
        """Says whether the K loop takes a sum of squares as the diagonal of `x @ x.T`, where the rows allow that."""
        return False

    def weights_per_dot(self, section: Section) -> int:
        """Returns how many of the section's weights share the columns of a tile."""
        return 1

    @property
    def subtiles(self) -> int:
        """The epilogue runs in this many subtiles, which lie side by side along N."""
        return 1

    @property
    def weight_cache_hint(self) -> str | None:
        return ".cg" if self.streams_weights else None

    @property
    def uses_wgmma(self) -> bool:
        return (self.intrinsic or "").startswith("wgmma")

    # What reports say

    @classmethod
    def decisions(cls, problem: Problem) -> dict[str, str]:
        """Returns the lines that the family adds to the reasons of a region's plan."""
        return {}

    def why(self, problem: Problem, cost: Cost, rivals: int) -> str:
        """Says, for the report, why this config is the best of `rivals` candidates."""
        units = problem.target.units
        return f"{cost.programs} tiles for {units} units, {cost.padding:.0%} padding, bound by {cost.bound}"

    @property
    def kind(self) -> str:
        return "persistent" if self.persistent else "tiled"

    @property
    def traits(self) -> list[str]:
        """These are the phrases that the family adds to the config's description."""
        return []

    def describe(self, *more: str) -> str:
        phrases = {
            f"{self.kind} {'x'.join(map(str, self.tile))}, {self.warps} warps, {self.stages} stages": True,
            **dict.fromkeys(more, True),
            f"K split {self.split_k} ways": self.split_k > 1,
            **dict.fromkeys(self.traits, True),
            f"loads: {self.loads}": self.persistent != self.uses_tma,
            "dependent launch": self.dependent_launch,
            "warps specialised": self.warp_specialize,
            f"{self.waves_per_eu} waves per EU": self.waves_per_eu > 0,
            "weights streamed past L1": self.streams_weights,
        }
        return ", ".join(phrase for phrase, applies in phrases.items() if applies)

    def __str__(self) -> str:
        return self.describe()


@dataclass(frozen=True)
class Context:
    """A kernel is built for one region, config and target. They never change, so every stage sees the same facts."""

    region: Region
    config: Config
    target: Target

    @property
    def loads_tf32(self) -> bool:
        """From Triton 3.8, TMA can round f32 operands to tf32 as it loads them."""
        return self.config.tf32 and self.config.uses_tma and self.target.triton >= (3, 8)

    def columns(self, section: Section) -> int:
        """Returns how many of the section's columns a tile takes."""
        return self.config.tile[1] // self.config.weights_per_dot(section)

    @cached_property
    def large_offsets(self) -> list[Size]:
        return large_offsets(self.region, self.target, tma=self.config.uses_tma)

    @property
    def always_wide(self) -> bool:
        """Says whether offsets have 64 bits at every launch. TMA's have 32, so large launches run its fallback."""
        return not self.config.uses_tma and any(map(is_static, self.large_offsets))
