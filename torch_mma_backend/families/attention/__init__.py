"""Flash attention: a program takes a tile of rows through the keys, and keeps the scores on chip.

masks.py      which keys a mask made from positions leaves to each row
assuming.py   what becomes of the scores on either side of such a mask
walk.py       which tiles of rows and of keys a program takes
softmax.py    the arithmetic of a softmax that is taken in parts
code.py       the kernel's body
merge.py      the kernel that merges the softmaxes of split keys
estimate.py   the resources and the time
"""

import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

from ...analysis.problem import Problem
from ...codegen.config import Config, Context
from ...codegen.kernel_ir import ops
from ...codegen.kernel_ir.nodes import Index
from ...codegen.lowering.emitter import Emitter
from ...encodings.tiling import MIN_SIDE
from ...errors import Cause, Refusal
from ...ir import DType, Region
from ...ir.attention import parts_of
from ...ir.sizes import bounds, is_static, next_power_of_two
from ...targets import Opcode, Target
from .code import emit_attention
from .estimate import AttentionEstimate, selection_for
from .masks import mask_of

MAX_HEAD = 256
_TYPES = (DType.BF16, DType.F16, DType.TF32, DType.F32)
_SHAPES = ((16, 4), (32, 4), (64, 4), (64, 8), (128, 4), (128, 8))  # rows and warps
_KEYS = (16, 32, 64, 128)
_LOOP_DEPTH = 32
_MANY_ROWS = 64  # with fewer, the time goes into loading keys and values, and a second loop would gain nothing


def attention_refusal(region: Region, target: Target) -> Refusal | None:
    """Returns why no kernel can run an attention region, or None if one can."""
    parts = parts_of(region)
    if not all(is_static(size) and 0 < size <= MAX_HEAD for size in (parts.head_size, parts.value_size)):
        return Refusal(Cause.SIZES, f"a head must have a static size of at most {MAX_HEAD}")
    if bounds(parts.key_count)[0] <= 0 or any(bounds(size)[1] == 0 for size in (region.batch, region.m)):
        return Refusal(Cause.SIZES, "it has no queries, or may have no keys")
    if region.types.lhs not in _TYPES or region.types.rhs is not region.types.lhs:
        return Refusal(Cause.TYPES, "attention is fused in f16, bf16 and f32")
    if any(memory.tiles for memory in region.memories()):
        return Refusal(Cause.LAYOUT, "it has packed tiles")
    if any(buffer.mutated for buffer in region.outputs):
        return Refusal(Cause.STRUCTURE, "it writes in place")
    return None


@dataclass(frozen=True)
class FlashAttention(Config):
    """The tile is a program's rows, the keys of a round, and the size of a head, or else a K loop's depth."""

    family = "attention"
    kind = "attention"

    has_interior: bool = False  # tiles that need no mask have a loop of their own
    is_invariant: bool = False  # a row's result has the same bits whatever the other rows are

    @classmethod
    def refusal(cls, problem: Problem) -> Refusal | None:
        if not problem.region.softmax:
            return Refusal(Cause.STRUCTURE, "it has no softmax between two products")
        return attention_refusal(problem.region, problem.target)

    @classmethod
    def configs(cls, problem: Problem) -> Sequence[Config]:
        """Those that fit the chip by estimate are offered. Queries are held if any such config can hold them."""
        sizes = problem.sizes
        intrinsics = selection_for(problem.region, problem.target).intrinsics
        fewest_rows = min((i.m for i in intrinsics if not i.opcode.in_registers), default=MIN_SIDE)
        shapes = [shape for shape in _SHAPES if shape[0] <= max(next_power_of_two(sizes.m), fewest_rows)]
        keys = [count for count in _KEYS if count <= max(next_power_of_two(sizes.keys), MIN_SIDE)]
        stages = (2, 3, 4) if problem.target.arch.platform.has_cp_async else (1, 2)
        head_size = problem.region.k
        for depth in head_size, min(head_size, _LOOP_DEPTH):
            choices = itertools.product(shapes, keys, stages)
            every = [cls._of(problem, (rows, n, depth), warps, count) for (rows, warps), n, count in choices]
            if fitting := [config for config in every if config.estimate(problem).resources.resident]:
                return fitting
        return every[:1]

    @classmethod
    def batch_invariant(cls, problem: Problem) -> Config:
        """Takes the first config that fits, of a list that serves few rows and many."""
        head_size = problem.region.k
        for depth, rows, keys in itertools.product((head_size, min(head_size, _LOOP_DEPTH)), (64, 16), (64, 32, 16)):
            config = cls._of(problem, (rows, keys, depth), warps=4, stages=2)
            if AttentionEstimate.fits_whatever_the_mask(problem, config):
                break
        return config.but(has_interior=False, is_invariant=True)

    @classmethod
    def _of(cls, problem: Problem, tile: tuple[int, int, int], warps: int, stages: int) -> "FlashAttention":
        selection = selection_for(problem.region, problem.target)
        mfma_size = 0
        if selection.intrinsics and selection.intrinsics[0].opcode is Opcode.MFMA:
            sides = tile[0] // warps, tile[1], math.gcd(problem.region.n, 32)
            mfma_size = 32 if min(sides) >= 32 else 16
        config = cls(tile, warps, stages, tf32=selection.lhs is DType.TF32, mfma_size=mfma_size)
        config = config.but(has_interior=problem.sizes.m >= _MANY_ROWS)
        intrinsic = config.estimate(problem).intrinsic
        return config.but(intrinsic=intrinsic and intrinsic.name)

    def estimate(self, problem: Problem) -> AttentionEstimate:
        return _estimate(problem, self.but(intrinsic=None), self.has_interior)

    def refinements(self, target: Target) -> Iterator[Config]:
        if target.arch.has_pdl:
            yield self.but(dependent_launch=True)
        if self.mfma_size and self.has_interior and self.warps == target.arch.simds:
            yield self.but(waves_per_eu=2)  # so that one wave's softmax overlaps another's products

    @property
    def shape(self) -> Hashable:
        return self.tile, self.warps, self.split_k

    def grid(self, context: Context) -> Index:
        region = context.region
        return ops.size(region.batch) * self.split_k * ops.count_tiles(ops.size(region.m), self.tile[0])

    def emit(self, out: Emitter, first_program: Index) -> None:
        emit_attention(out, first_program, has_interior=self.has_interior, is_invariant=self.is_invariant)

    @classmethod
    def decisions(cls, problem: Problem) -> dict[str, str]:
        seen = mask_of(problem.region).seen
        sides = " and ".join(side for side, bound in zip(("before", "after"), seen, strict=True) if bound)
        skipping = f"tiles {sides} those that the rows see are skipped" if sides else "no position bounds the keys"
        return {
            "accumulator": "float32, divided by the softmax's sum once, after the loop",
            "intrinsic": selection_for(problem.region, problem.target).reason,
            "attention": f"the scores stay on chip; {skipping}",
        }


_estimate = lru_cache(maxsize=512)(AttentionEstimate)  # the search asks again for those that `configs` has tried
