"""Whether two regions gain by sharing the norm between them. See `passes/fuse/handoff`."""

from ..ir.region import Region
from ..targets import Target
from .cost import LAUNCH
from .planner import plan_region, predicted

RUNS = (128, 64)  # columns that make one partial sum. A tile of the writer holds whole runs.


def handoff_pays(before: tuple[Region, Region], after: tuple[Region, Region], target: Target) -> bool:
    """Each pair is a writer and a reader. Before, a kernel of Inductor's reads the rows and writes the operand."""
    reader = before[1]
    norm = LAUNCH + 2 * reader.m * reader.k * reader.products[0].lhs[-1].dtype.bytes / target.bandwidth
    return sum(_seconds(each, target) for each in after) <= norm + sum(_seconds(each, target) for each in before)


def _seconds(region: Region, target: Target) -> float:
    variant = plan_region(region, target, False).variants[-1]
    return predicted(region, variant.sizes, target, variant.schedule).cost.seconds
