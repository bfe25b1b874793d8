"""Filters for what machine code has shown to be bad, whatever the cost model says.

They run in order, each on what the last one left. One that would remove every candidate is skipped.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property

from ..ir.plan import Kind, Removal, Schedule
from ..targets import Intrinsic, Target
from ..targets.emission import WARP_GROUP
from .candidates import Candidate, loads_bytewise
from .cost import count_programs, partial_sum_bytes
from .data_tiling import MIN_SIDE
from .resources import Resources
from .work import Work

_LONG_STREAM = 2**23  # bytes, for which every unit should be loading
_MOST_UNITS = 0.7
_PING_PONG_TILE = 256 * 128 * 64  # the least for which Triton schedules 8 warps so, with 16-bit operands


@dataclass(frozen=True)
class Setting:
    """What a filter knows beside the candidate."""

    work: Work
    target: Target
    candidates: list[Candidate]
    resources: Mapping[Schedule, Resources]
    ranged: bool  # `work.m` only stands for a range of row counts, and the last range has no end

    @cached_property
    def fewest_bytewise(self) -> int:
        return min(loads_bytewise(self.work, *each, self.target) for each in self.candidates)

    @cached_property
    def is_large(self) -> bool:
        return min(self.work.m, self.work.n) >= 512 and self.work.flops > 2**34

    @cached_property
    def is_packed(self) -> bool:
        """Whether a weight is quantised, and is unpacked in the K loop."""
        return bool(self.work.dequantisation) or any(0 < b.bytes < 1 for loop in self.work.loops for b in loop.rhs)

    @cached_property
    def has_tma(self) -> bool:
        return any(schedule.kind is Kind.PERSISTENT for schedule, _ in self.candidates)


@dataclass(frozen=True)
class Filter:
    name: str
    reason: str
    keeps: Callable[[Setting, Schedule, Intrinsic | None], bool]
    final: bool = True  # otherwise published winners speak against it, so autotuning may still try what it removes


def _fits(setting: Setting, schedule: Schedule, intrinsic: Intrinsic | None) -> bool:
    return setting.resources[schedule].resident > 0


def _is_gemv(setting: Setting, schedule: Schedule, intrinsic: Intrinsic | None) -> bool:
    return schedule.kind is Kind.GEMV


def _loads_words(setting: Setting, schedule: Schedule, intrinsic: Intrinsic | None) -> bool:
    return loads_bytewise(setting.work, schedule, intrinsic, setting.target) == setting.fewest_bytewise


def _follows_narrow_dimension(setting: Setting, schedule: Schedule, intrinsic: Intrinsic | None) -> bool:
    work = setting.work
    sides = zip("mn", schedule.tile, work.multiples, strict=False)
    return all(side <= max(work.side(axis), MIN_SIDE, least) for axis, side, least in sides)


def _suits_4x4(setting: Setting, schedule: Schedule, intrinsic: Intrinsic | None) -> bool:
    """Its programs are single waves, so it takes many of them."""
    work, target = setting.work, setting.target
    if intrinsic is None or intrinsic.blocks == 1:
        return False
    plain = work.operand_bytes == 2 and not any(o.computed for loop in work.loops for o in (loop.lhs, *loop.rhs))
    enough = schedule.split_k == 1 and count_programs(work, schedule) >= 4 * target.units
    return plain and enough and not target.arch.loads_into_lds  # those copies are 4 bytes wide in its layout


def _serves_whole_range(setting: Setting, schedule: Schedule, intrinsic: Intrinsic | None) -> bool:
    if not setting.ranged or setting.work.m <= 16:
        return True
    return schedule.tile[0] >= (128 if setting.work.m > 1024 else 32)


def _fills_lanes(setting: Setting, schedule: Schedule, intrinsic: Intrinsic | None) -> bool:
    m, n, k = schedule.tile
    return max(m, n) * k * setting.work.operand_bytes >= 16 * schedule.warps * setting.target.arch.warp_size


def _reads_whole_lines(setting: Setting, schedule: Schedule, intrinsic: Intrinsic | None) -> bool:
    work = setting.work
    codes = [rhs for loop in work.loops for rhs in loop.rhs if rhs.k_contiguous and 0 < rhs.bytes < work.operand_bytes]
    return work.m > 32 or all(rhs.bytes * schedule.tile[2] >= 128 and schedule.warps <= WARP_GROUP for rhs in codes)


def _keeps_fragments_apart(setting: Setting, schedule: Schedule, intrinsic: Intrinsic | None) -> bool:
    packed = any(rhs.swizzled for loop in setting.work.loops for rhs in loop.rhs)
    return not packed or setting.work.m > MIN_SIDE or schedule.tile[1] >= MIN_SIDE * schedule.warps


def _uses_tma_if_large(setting: Setting, schedule: Schedule, intrinsic: Intrinsic | None) -> bool:
    return not (setting.is_large and setting.has_tma) or schedule.kind is Kind.PERSISTENT or schedule.split_k > 1


def _plays_ping_pong_if_large(setting: Setting, schedule: Schedule, intrinsic: Intrinsic | None) -> bool:
    work, (m, n, k) = setting.work, schedule.tile
    if not (setting.is_large and setting.target.arch.has_ping_pong and work.operand_bytes == 2):
        return True
    weights = max(len(loop.rhs) for loop in work.loops)
    return schedule.warps == 8 and k >= 64 and m * n * k * weights >= _PING_PONG_TILE


def _writes_few_partial_sums(setting: Setting, schedule: Schedule, intrinsic: Intrinsic | None) -> bool:
    """Where tiles of 64 columns leave much of the chip idle, a split is worth any number of them."""
    work = setting.work
    if schedule.split_k == 1 or not setting.is_packed or work.n / 64 < _MOST_UNITS * setting.target.units:
        return True
    return partial_sum_bytes(work, schedule) <= work.bytes / 10


def _occupies_every_unit(setting: Setting, schedule: Schedule, intrinsic: Intrinsic | None) -> bool:
    work = setting.work
    streams = min(work.m, work.n) <= 64 and work.bytes >= _LONG_STREAM
    share = _MOST_UNITS if setting.is_packed else 0.95  # narrower tiles would repeat more of the unpacking's overhead
    return not streams or count_programs(work, schedule) >= share * setting.target.units


# fmt: off
FILTERS = (
    Filter("fits", "by estimate it needs more registers or shared memory than one SM or CU has", _fits),
    Filter("GEMV", "with one row or column, a matrix instruction is nearly all padding", _is_gemv),
    Filter("word loads", "an 8-bit operand would leave shared memory a byte at a time", _loads_words),
    Filter("4x4 MFMA", "for 4 rows or fewer, AMD's 4x4 instruction multiplies no padding", _suits_4x4),
    Filter("whole range", "its tile has too few rows for the larger calls of this size range", _serves_whole_range),
    Filter("own fragments", "two warps would need the same packed columns, which then go through shared memory",
           _keeps_fragments_apart),
    Filter("TMA", "a large product is faster as a persistent kernel that loads through TMA", _uses_tma_if_large),
    Filter("narrow dimension", "its instruction is longer than the narrow dimension, so it multiplies padding",
           _follows_narrow_dimension, final=False),
    Filter("full lanes", "its larger operand's tile has under 16 bytes for each lane to load",
           _fills_lanes, final=False),
    Filter("whole lines", "it reads quantised weights in pieces under a cache line, which Triton pipelines badly",
           _reads_whole_lines, final=False),
    Filter("few partial sums", "its split of K would add over a tenth to the bytes of a quantised weight",
           _writes_few_partial_sums, final=False),
    Filter("every unit", "a long stream of weights needs every SM or CU to be loading",
           _occupies_every_unit, final=False),
    Filter("ping-pong", "a large product needs 8 warps and a large tile for Triton's ping-pong schedule",
           _plays_ping_pong_if_large, final=False),
)
# fmt: on


@dataclass(frozen=True)
class Filtered:
    candidates: list[Candidate]  # what the final filters left
    preferred: set[Schedule]  # what all the filters left; the plan is one of these
    removals: tuple[Removal, ...]


def apply_filters(setting: Setting) -> Filtered:
    left = candidates = setting.candidates
    removals = []
    for each in FILTERS:
        kept, removed = [], []
        for schedule, intrinsic in left:
            if each.keeps(setting, schedule, intrinsic):
                kept.append((schedule, intrinsic))
            else:
                removed.append(schedule)
        if kept and removed:
            left = kept
            removals.append(Removal(each.name, each.reason, tuple(removed), each.final))
        if each.final:
            candidates = left
    return Filtered(candidates, {schedule for schedule, _ in left}, tuple(removals))
