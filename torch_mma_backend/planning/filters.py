"""Filters for what machine code has shown to be bad, whatever the cost model says.

They run in order, each on what the last one left. One that would remove every candidate is skipped.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from ..analysis.problem import Problem
from ..analysis.work import Work
from ..codegen.config import Loads
from ..encodings.tiling import MIN_SIDE
from ..families.dequantising.reading import dequantisations
from ..families.gemm.estimate import GemmEstimate
from ..families.gemm.tiles import loads_bytewise
from ..families.gemv import Gemv
from ..ir.sizes import is_static
from ..strategies.schedule import Candidate
from ..strategies.split_k import partial_sum_bytes
from ..targets import Target
from ..targets.emission import WARP_GROUP
from .plan import Removal

_LONG_STREAM = 2**23  # bytes, for which every unit should be loading
_MOST_UNITS = 0.7
_PING_PONG_TILE = 256 * 128 * 64  # the least for which Triton schedules 8 warps so, with 16-bit operands


@dataclass(frozen=True)
class Setting:
    """What a filter knows beside the kernel that it judges."""

    problem: Problem
    work: Work
    target: Target
    kernels: list[GemmEstimate]

    @cached_property
    def fewest_bytewise(self) -> int:
        return min(loads_bytewise(self.work, kernel.config, kernel.intrinsic, self.target) for kernel in self.kernels)

    @cached_property
    def longest_sides(self) -> list[int]:
        """The most that a tile needs along m and n."""
        return [max(self.work.side(axis), MIN_SIDE, self.work.multiples[i]) for i, axis in enumerate("mn")]

    @cached_property
    def is_large(self) -> bool:
        return min(self.work.m, self.work.n) >= 512 and self.work.flops > 2**34

    @cached_property
    def is_packed(self) -> bool:
        """Whether a weight is quantised, and is unpacked in the K loop."""
        is_sub_byte = any(0 < rhs.bytes < 1 for loop in self.work.loops for rhs in loop.rhs)
        return is_sub_byte or (self.problem.aligned and bool(dequantisations(self.problem.region)))

    @cached_property
    def loads(self) -> set[Loads]:
        return {kernel.config.loads for kernel in self.kernels}


@dataclass(frozen=True)
class Filter:
    name: str
    reason: str
    keeps: Callable[[Setting, GemmEstimate], bool]
    final: bool = True  # otherwise published winners speak against it, so autotuning may still try what it removes


def _fits(setting: Setting, kernel: GemmEstimate) -> bool:
    return kernel.resources.resident > 0


def _is_gemv(setting: Setting, kernel: GemmEstimate) -> bool:
    return isinstance(kernel.config, Gemv)


def _loads_words(setting: Setting, kernel: GemmEstimate) -> bool:
    return loads_bytewise(setting.work, kernel.config, kernel.intrinsic, setting.target) == setting.fewest_bytewise


def _follows_narrow_dimension(setting: Setting, kernel: GemmEstimate) -> bool:
    return all(map(operator.le, kernel.config.tile, setting.longest_sides))


def _suits_4x4(setting: Setting, kernel: GemmEstimate) -> bool:
    """Its programs are single waves, so it takes many of them."""
    work, target = setting.work, setting.target
    if kernel.intrinsic is None or kernel.intrinsic.blocks == 1:
        return False
    plain = work.operand_bytes == 2 and not any(o.computed for loop in work.loops for o in (loop.lhs, *loop.rhs))
    enough = kernel.config.split_k == 1 and kernel.programs >= 4 * target.units
    return plain and enough and not target.arch.loads_into_lds  # those copies are 4 bytes wide in its layout


def _serves_whole_range(setting: Setting, kernel: GemmEstimate) -> bool:
    """`work.m` only stands for a range of row counts, and the last range has no end."""
    region = setting.problem.region
    if is_static(region.m) or region.groups or setting.work.m <= 16:
        return True
    return kernel.config.tile[0] >= (128 if setting.work.m > 1024 else 32)


def _fills_lanes(setting: Setting, kernel: GemmEstimate) -> bool:
    m, n, k = kernel.config.tile
    return max(m, n) * k * setting.work.operand_bytes >= 16 * kernel.config.warps * setting.target.arch.warp_size


def _reads_whole_lines(setting: Setting, kernel: GemmEstimate) -> bool:
    work = setting.work
    codes = [rhs for loop in work.loops for rhs in loop.rhs if rhs.k_contiguous and 0 < rhs.bytes < work.operand_bytes]
    has_few_warps = kernel.config.warps <= WARP_GROUP
    return work.m > 32 or all(rhs.bytes * kernel.config.tile[2] >= 128 and has_few_warps for rhs in codes)


def _keeps_fragments_apart(setting: Setting, kernel: GemmEstimate) -> bool:
    packed = any(rhs.swizzled for loop in setting.work.loops for rhs in loop.rhs)
    return not packed or setting.work.m > MIN_SIDE or kernel.config.tile[1] >= MIN_SIDE * kernel.config.warps


def _uses_tma_if_large(setting: Setting, kernel: GemmEstimate) -> bool:
    return not (setting.is_large and Loads.TMA in setting.loads) or kernel.config.uses_tma


def _uses_tma_beside_pointers(setting: Setting, kernel: GemmEstimate) -> bool:
    """Experts are offered TMA only at prefill, where their many short tiles gain most from a persistent loop."""
    is_worth_it = setting.is_large or setting.work.groups > 1
    return not (is_worth_it and Loads.MIXED in setting.loads) or kernel.config.uses_tma


def _plays_ping_pong_if_large(setting: Setting, kernel: GemmEstimate) -> bool:
    work, (m, n, k) = setting.work, kernel.config.tile
    if not (setting.is_large and setting.target.arch.has_ping_pong and work.operand_bytes == 2):
        return True
    weights = max(len(loop.rhs) for loop in work.loops)
    return kernel.config.warps == 8 and k >= 64 and m * n * k * weights >= _PING_PONG_TILE


def _writes_few_partial_sums(setting: Setting, kernel: GemmEstimate) -> bool:
    """Where tiles of 64 columns leave much of the chip idle, a split is worth any number of them."""
    work = setting.work
    if kernel.config.split_k == 1 or not setting.is_packed or work.n / 64 < _MOST_UNITS * setting.target.units:
        return True
    return partial_sum_bytes(work, kernel.config.split_k) <= work.bytes / 10


def _occupies_every_unit(setting: Setting, kernel: GemmEstimate) -> bool:
    work = setting.work
    streams = min(work.m, work.n) <= 64 and work.bytes >= _LONG_STREAM
    share = _MOST_UNITS if setting.is_packed else 0.95  # narrower tiles would repeat more of the unpacking's overhead
    return not streams or kernel.programs >= share * setting.target.units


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
    Filter("TMA beside pointers", "a large product's weights should go through TMA even with groups, gathers or scales",
           _uses_tma_beside_pointers, final=False),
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


def apply_filters(group: list[Candidate]) -> tuple[list[Candidate], list[Candidate], list[Removal]]:
    """Judges candidates for the same work. Returns what the final filters leave, what all leave, and the removals."""
    kernels = [estimate for candidate in group if isinstance(estimate := candidate.estimate, GemmEstimate)]
    if not kernels:
        return group, group, []  # the filters know only kernels that tile one product
    setting = Setting(kernels[0].problem, kernels[0].work, kernels[0].target, kernels)
    candidates = dict(zip(kernels, group, strict=True))
    left = kernels
    removals = []
    for rule in FILTERS:
        kept = {kernel: None for kernel in kernels if rule.keeps(setting, kernel)}
        if 0 < len(kept) < len(kernels):
            removed = tuple(candidates[kernel].schedule for kernel in kernels if kernel not in kept)
            removals.append(Removal(rule.name, rule.reason, removed, rule.final))
            kernels = list(kept)
        if rule.final:
            left = kernels
    return [candidates[kernel] for kernel in left], [candidates[kernel] for kernel in kernels], removals
