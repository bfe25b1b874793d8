"""What one kernel is built for. It never changes, so every stage sees the same facts."""

from dataclasses import dataclass
from functools import cached_property

from ..ir.plan import Kind, Schedule
from ..ir.region import Region, Section
from ..ir.sizes import Size, is_static
from ..planning.addressing import large_offsets
from ..planning.one_dot import BothWeights, both_weights
from ..targets import Target


@dataclass(frozen=True)
class Context:
    region: Region
    schedule: Schedule
    target: Target

    @property
    def persistent(self) -> bool:
        return self.schedule.kind is Kind.PERSISTENT

    @property
    def loads_tf32(self) -> bool:
        """Whether TMA rounds f32 operands to tf32 as it loads them, which Triton can ask of it from 3.8."""
        return self.schedule.tf32 and self.persistent and self.target.triton >= (3, 8)

    def one_dot(self, section: Section) -> BothWeights | None:
        return both_weights(section) if self.schedule.one_dot else None

    def columns(self, section: Section) -> int:
        """How many of the section's columns a tile takes."""
        return self.schedule.tile[1] // (2 if self.one_dot(section) else 1)

    @cached_property
    def large_offsets(self) -> list[Size]:
        return large_offsets(self.region, self.target)

    @property
    def always_wide(self) -> bool:
        """Whether offsets have 64 bits at every launch. A persistent kernel leaves such launches to its fallback."""
        return not self.persistent and any(map(is_static, self.large_offsets))
