"""Kernels with no product, which serve one that has: a separate norm, a sum, a copy, or a library call's epilogue."""

from typing import Self

from ..analysis.problem import Cost, Estimate
from ..codegen.config import Config
from ..codegen.lowering.schedulers import count_programs, emit_tiles
from ..ir import Region, guesses
from ..ir.sizes import next_power_of_two, typical
from ..targets import Target

_ROW_ELEMENTS = 2048, 8192  # the least and the most in a tile of whole rows
_MOST_WARPS = 16


class Pointwise(Config):
    """A strategy asks for one by its shape, so these are never searched for or stored."""

    family = "pointwise"
    grid = staticmethod(count_programs)
    emit = staticmethod(emit_tiles)

    @classmethod
    def of_elements(cls, elements: int, region: Region, rows: int, dependent_launch: bool = False) -> Self:
        """Chooses tiles of about so many elements. Small ones suit a kernel that is all traffic."""
        if (run := region.tile_multiple("n")) > elements:  # the whole row of a norm
            tile = region.tile_multiple("m"), run, 1
            return cls(tile, warps=min(4 * run // elements, _MOST_WARPS), dependent_launch=dependent_launch)
        columns = max(min(_widest(region), elements // 4), run if run > elements // 4 else 1)
        rows = min(next_power_of_two(rows), elements // columns)
        tile = max(rows, region.tile_multiple("m")), max(columns, region.tile_multiple("n")), 1
        return cls(tile, dependent_launch=dependent_launch)

    @classmethod
    def of_whole_rows(cls, region: Region, rows: int, dependent_launch: bool) -> Self:
        """Chooses tiles of whole rows for a norm, so that each row's statistics are taken once."""
        least, most = _ROW_ELEMENTS
        columns = min(_widest(region), most)
        tile = min(next_power_of_two(rows), max(least // columns, 1)), columns, 1
        return cls(tile, warps=8 if columns == most else 4, dependent_launch=dependent_launch)


def _widest(region: Region) -> int:
    return next_power_of_two(max(typical(section.n, guesses.LARGE) for section in region.sections))


class Streaming(Estimate):
    """The time of a kernel that only moves so many bytes, after it has waited for so many loads in turn."""

    def __init__(self, target: Target, moved: float, waits: int = 0) -> None:
        platform = target.arch.platform
        self.cost = Cost(platform.second_launch + waits * platform.load_latency + moved / target.bandwidth)
