"""What one kernel is built for. It never changes, so every stage sees the same facts."""

from dataclasses import dataclass
from functools import cached_property

from ..analysis.addressing import large_offsets
from ..ir.region import Region, Section
from ..ir.sizes import Size, is_static
from ..targets import Target
from .config import Config, Loads, Scheduler


@dataclass(frozen=True)
class Context:
    region: Region
    config: Config
    target: Target

    @property
    def persistent(self) -> bool:
        return self.config.scheduler is Scheduler.PERSISTENT

    @property
    def uses_tma(self) -> bool:
        return self.config.loads is Loads.TMA

    @property
    def loads_tf32(self) -> bool:
        """Whether TMA rounds f32 operands to tf32 as it loads them, which Triton can ask of it from 3.8."""
        return self.config.tf32 and self.uses_tma and self.target.triton >= (3, 8)

    def columns(self, section: Section) -> int:
        """How many of the section's columns a tile takes."""
        return self.config.tile[1] // self.config.weights_per_dot(section)

    @cached_property
    def large_offsets(self) -> list[Size]:
        return large_offsets(self.region, self.target)

    @property
    def always_wide(self) -> bool:
        """Whether offsets have 64 bits at every launch. TMA's have 32, so it leaves such launches to its fallback."""
        return not self.uses_tma and any(map(is_static, self.large_offsets))
