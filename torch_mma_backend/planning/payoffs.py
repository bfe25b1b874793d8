"""Whether a fusion pays: a prologue, the parts of a `cat`, a shared norm, a back-to-back GEMM, a reduction."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from ..analysis.addressing import waste
from ..analysis.problem import LAUNCH, Problem
from ..analysis.ranges import Sizes, sizes_near
from ..analysis.work import FEW_ROWS, arithmetic, bytes_read, share, summarise
from ..errors import Cause, Refusal
from ..families import configs_for
from ..ir import DType, Memory, Product, Program, Region, Size, SubAxis, guesses
from ..ir.program import loads
from ..ir.region import plain
from ..ir.sizes import bounds, is_static, next_power_of_two, typical
from ..strategies import STRATEGIES
from ..strategies.schedule import Fused
from ..strategies.vendor.bands import BAND_MULTIPLE
from ..targets import Target
from .search import LEAST_GAIN, planned

HANDOFF_RUNS = (128, 64)  # columns that make one partial sum of a shared norm. A tile of the writer holds whole runs.
_TILE = 128
_L2_SPEEDUP = 3
# Of a compute-bound product's time: what it loses once an operand has to pass through registers.
_PIPELINE_LOSS = 0.15
_LEAST_BYTES = 2**23  # Below this the rows stay in L2 anyway, and what is left to save a CUDA graph saves too.
# A tile holds whole runs. Longer ones would leave the planner only the largest tiles, and shorter ones more to write.
RUN = {"m": 64, "n": 128}
_SHORTEST_RUN = 16
# Logits are worth a fourth product, which adds a third to the head's time, from this share of the GPU's memory. Less is
# within the room that a run leaves for the allocator's fragments, so saving it would seldom let a larger batch fit.
_REAL_SHARE = 1 / 32
_NARROW_BANDS_FROM = 2**30  # bytes of a product
_PASSES_SAVED = 3  # by bands, over a product that is computed again whole: it is written, and read twice


def has_few_rows(m: Size) -> bool:
    """Whether some call has so few that a norm may be cheaper in each tile's prologue than as a kernel of its own."""
    return bounds(m)[0] <= FEW_ROWS


def prologue_refusal(
    program: Program, axes: str, extents: tuple[Size, Size, Size], target: Target, grouped: bool = False
) -> Refusal | None:
    """Why an operand's program should not be fused into its K loop.

    `extents` are the operand's two sizes, and the other operand's, along which it is recomputed.
    """
    dtype = program[-1].dtype
    from_16_bits = any(op.dtype.bits <= 16 for op, _ in loads(program))
    if dtype is DType.F64 and from_16_bits and not target.arch.platform.widens_16_bits_to_f64:
        return Refusal(Cause.TARGET, "on NVIDIA, Triton can't compile an f64 operand that comes from 16 bits or fewer")
    if any(op.kind == "statistic" for op in program):
        return None  # each range of rows is planned both with it and with a first kernel that computes it
    if grouped and program[-1].memory and program[-1].memory.gather:
        return None  # each expert's tile reads its rows anyway, and its weights still go through TMA
    first, second, other = (typical(size, guesses.MODERATE) for size in extents)
    elements, repeats = first * second, -(-other // _TILE)

    def loaded(memory: Memory, size: int) -> float:
        """Bytes for each element. A gather can't bring in more than its table, such as the groups' scales."""
        wanted = size * share(memory, axes) * waste(memory, size, axes)
        has_table = memory.gather and is_static(memory.span)
        return min(wanted, size * memory.span / max(elements, 1)) if has_table else wanted

    read = sum(loaded(memory, op.dtype.bytes) for op, memory in loads(program))
    useful = min(bytes_read(program, axes), read)
    if read < dtype.bytes:
        return None  # the operand is narrower in memory than in the product
    saved = LAUNCH + 2 * elements * dtype.bytes / target.bandwidth
    reloading = (read - dtype.bytes) / (_L2_SPEEDUP * target.bandwidth)
    per_element = 2 * arithmetic(program, axes) / target.vector_peak + reloading
    added = elements * ((repeats - 1) * per_element + _PIPELINE_LOSS * 2 * other / target.peak(dtype))
    if elements * (read - useful) / target.bandwidth > saved:
        return Refusal(Cause.COST, f"its strided loads would move {read / useful:.0f} times the bytes that they want")
    if added + elements * (read - useful) / target.bandwidth <= saved:
        return None  # it saves writing the operand
    reason = f"it would be recomputed for each of {repeats} tiles, which costs more than writing it once"
    return Refusal(Cause.COST, reason)


def parts_pay(parts: Sequence[Product], side: int, batch: Size, m: Size, n: Size, target: Target) -> bool:
    """Whether to read the operand on this side from the parts of a `cat`, each in a K loop of its own."""
    dtype, k = parts[0].operands[side][-1].dtype, sum(part.k for part in parts)
    lines, other = (typical(size, guesses.MODERATE) for size in ((m, n) if side == 0 else (n, m)))
    saved = LAUNCH + 2 * typical(batch, 1) * lines * k * dtype.bytes / target.bandwidth
    # Loads of single elements take several times as long.
    misaligns = k * dtype.bytes % 16 == 0 and any(part.k * dtype.bytes % 16 for part in parts)
    loss = 2 if misaligns else _PIPELINE_LOSS if any(plain(part.operands[side]) is None for part in parts) else 0.05
    return loss * 2 * typical(batch, 1) * lines * k * other / target.peak(dtype) <= saved


def handoff_pays(before: tuple[Region, Region], after: tuple[Region, Region], target: Target) -> bool:
    """Whether a writer and a reader gain by sharing the norm between them, as `passes/fuse/handoff.py` has them do.

    Before, a kernel of Inductor's reads the rows and writes the operand.
    """

    def seconds(regions: tuple[Region, Region]) -> float:
        return sum(_seconds(region, sizes_near(region, guesses.LARGE), target) for region in regions)

    reader = before[1]
    norm = LAUNCH + 2 * reader.m * reader.k * reader.products[0].lhs[-1].dtype.bytes / target.bandwidth
    return seconds(after) <= norm + seconds(before)


def chain_pays(chain: Region, writer: Region, reader: Region, sizes: Sizes, target: Target) -> bool:
    """Whether one kernel for `chain` beats its two halves, each run as best it can be. The first may be a chain."""
    if _stays_in_l2(chain, sizes):
        return False
    apart = _seconds(writer, sizes, target) + _seconds(reader, sizes, target)
    return _seconds(chain, sizes, target) * LEAST_GAIN <= apart


def partners_pay(both: Region, flat: Region, batched: Region, sizes: Sizes, target: Target) -> bool:
    """Whether one batched region beats a product over all rows and a batched one. Short sequences pad their tiles."""
    if _stays_in_l2(both, sizes):
        return False
    apart = _seconds(flat, replace(sizes, batch=1, m=sizes.batch * sizes.m), target) + _seconds(batched, sizes, target)
    return _seconds(both, sizes, target) * LEAST_GAIN <= apart


def _stays_in_l2(region: Region, sizes: Sizes) -> bool:
    return sizes.batch * sizes.m * summarise(region, sizes).row_bytes < _LEAST_BYTES


@lru_cache(maxsize=256)
def _seconds(region: Region, sizes: Sizes, target: Target) -> float:
    """The time of the region as it is fused. A rival would undo the fusion in question, so that doesn't count."""
    problem = Problem(region, target, replace(sizes_near(region, sizes.m), batch=sizes.batch, m=sizes.m))
    if not any(strategy.is_rival and not strategy.refusal(problem) for strategy in STRATEGIES):
        return planned(problem).candidate(problem).seconds
    return min((Fused(config).candidate(problem).seconds for config in configs_for(problem)), default=math.inf)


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


def crowds_memory(scores: Scores, target: Target) -> bool:
    """Whether the product takes so much of the GPU's memory that it is worth computing again, and not saving."""
    return scores.bytes >= _REAL_SHARE * target.memory_bytes


def bands_halve_peak(scores: Scores, *, trains_head: bool) -> bool:
    """Whether a backward pass in bands holds at most half of what it would with the product saved.

    Both hold the operands' gradients. At 1,024 tokens, that of a head 2,048 wide is already twice the logits.
    """
    gradient_bytes = (scores.rows + (scores.n if trains_head else 0)) * scores.k * scores.operand.bytes
    in_bands = gradient_bytes + 2 * _row_gradient_bytes(scores) + scores.bytes / band_count(scores)
    return 2 * in_bands <= gradient_bytes + scores.bytes


def bands_cost_no_time(scores: Scores, target: Target) -> bool:
    """Whether, for a product that is computed again anyway, the traffic that bands save pays for their launches."""
    added = band_count(scores) * (3 * LAUNCH + 2 * _row_gradient_bytes(scores) / target.bandwidth)
    return added <= _PASSES_SAVED * scores.bytes / target.bandwidth


def _row_gradient_bytes(scores: Scores) -> int:
    """Return the size of the rows' gradient in f32, which every band reads and writes."""
    return scores.rows * scores.k * DType.F32.bytes


def band_count(scores: Scores) -> int:
    """In how many bands of columns, at least, a backward pass computes the product again."""
    return 16 if scores.bytes >= _NARROW_BANDS_FROM else 8


def band_width(n: int, count: int) -> int:
    """Rounded down, so that a band is never more than its share: an eighth of 50,257 columns is 6,272."""
    return max(n // count // BAND_MULTIPLE, 1) * BAND_MULTIPLE
