"""When a product that is only reduced should stay out of memory, and in what pieces it is then computed."""

from dataclasses import dataclass

from ..analysis.problem import LAUNCH
from ..ir.dtype import DType
from ..ir.indexing import SubAxis
from ..ir.sizes import is_static, next_power_of_two
from ..strategies.vendor.bands import BAND_MULTIPLE
from ..targets import Target

# A tile holds whole runs. Longer ones would leave the planner only the largest tiles, and shorter ones more to write.
RUN = {"m": 64, "n": 128}
_SHORTEST_RUN = 16
_LARGE = 2**27  # bytes of a product, from which its memory is worth more than the time to compute it again
_PASSES_SAVED = 3  # with recomputation: the forward pass's write and read, and the backward pass's read


@dataclass(frozen=True)
class Scores:
    """A product's sizes, with typical values for the dynamic ones."""

    rows: int  # of all batches
    n: int
    k: int
    operand: DType
    result: DType

    @property
    def bytes(self) -> int:
        return self.rows * self.n * self.result.bytes


def run_length(subaxis: SubAxis) -> int | None:
    """How many positions of a reduced dimension give one partial result. None if runs would straddle its ends.

    A whole axis may end in a part of a run. In `scores.view(m, documents, 96).amax(-1)` the runs must divide 96: 32.
    """
    if subaxis.axis not in RUN or subaxis.step != 1:
        return None
    run, extent = RUN[subaxis.axis], subaxis.extent
    if not is_static(extent):
        return run if subaxis.leading else None
    run = min(run, next_power_of_two(extent) if subaxis.leading else extent & -extent)
    return run if run >= _SHORTEST_RUN else None


def reducing_pays(scores: Scores, target: Target) -> bool:
    """Whole runs narrow the choice of tiles, so writing the product and reading it back must cost a launch or more."""
    return 2 * scores.bytes / target.bandwidth >= LAUNCH


def recomputing_pays(scores: Scores, target: Target) -> bool:
    """Whether a backward pass should compute the product again, in bands, so that the forward pass need not save it."""
    summed = scores.rows * scores.k * DType.F32.bytes  # the rows' gradient, which every band reads and writes
    if 2 * summed > scores.bytes:
        return False
    added = 2 * scores.rows * scores.n * scores.k / target.peak(scores.operand)
    added += band_count(scores) * (3 * LAUNCH + 2 * summed / target.bandwidth)
    return scores.bytes >= _LARGE or added <= _PASSES_SAVED * scores.bytes / target.bandwidth


def band_count(scores: Scores) -> int:
    """In how many bands of columns, at least, a backward pass computes the product again."""
    return 16 if scores.bytes >= 8 * _LARGE else 8


def band_width(n: int, count: int) -> int:
    """Rounded down, so that a band is never more than its share: an eighth of 50,257 columns is 6,272."""
    return max(n // count // BAND_MULTIPLE, 1) * BAND_MULTIPLE
