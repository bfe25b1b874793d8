"""The resources and the time of an attention kernel.

No timing of one has been fitted. The resources were compared with machine code, which has the last word.
"""

from dataclasses import replace
from functools import cached_property, lru_cache
from typing import NamedTuple

from ...analysis.intrinsic import Selection, select
from ...analysis.problem import Cost, Estimate, Problem, Resources
from ...analysis.work import Operand, arithmetic, bytes_read, operand_of
from ...codegen.config import Config
from ...ir import DType, Region
from ...ir.attention import parts_of
from ...ir.program import axes_of
from ...ir.sizes import cdiv
from ...targets import Intrinsic, Opcode, Target, emitted
from ..back_to_back.layout import pieces
from ..timing import ProgramWork, matrix_rate, predict_grid
from .masks import mask_of

_BASE_REGISTERS = 40
_SOFTMAX_INSTRUCTIONS = 7  # for each score: a maximum, a difference, a product, an exponential, a sum and a conversion
_EXPOSED_SOFTMAX = 0.75  # the share of a softmax that another program's products, on the same unit, don't hide
_WARP_ROWS = 16  # with fewer rows to a warp, the warps share rows, and meet for each maximum, sum and tile of weights


class _Shape(NamedTuple):
    """What an attention region needs of any kernel."""

    head: list[int]  # the sizes of its pieces
    value: list[int]
    keys: Operand
    values: Operand
    bias_bytes: float  # read for each score
    interior_arithmetic: int  # instructions for each score
    arithmetic: int
    is_triangular: bool  # its rows end at different keys


@lru_cache(maxsize=64)
def _shape_of(region: Region, target: Target) -> _Shape:
    parts = parts_of(region)
    mask = mask_of(region)
    return _Shape(
        head=[piece.size for piece in pieces(parts.head_size, region, target)],
        value=[piece.size for piece in pieces(parts.value_size, region, target)],
        keys=operand_of(parts.keys, "kn"),
        values=operand_of(parts.values, "kn"),
        bias_bytes=bytes_read(parts.scores, "mn"),
        interior_arithmetic=arithmetic(mask.interior_scores, "mn"),
        arithmetic=arithmetic(parts.scores, "mn"),
        is_triangular=mask.seen.end is not None and "m" in axes_of(mask.seen.end)[-1],
    )


@lru_cache(maxsize=64)
def selection_for(region: Region, target: Target) -> Selection:
    """Sums are always f32. They are not yet divided by the softmax's sum, and so would overflow f16."""
    return select(replace(region.types, accumulator=DType.F32), target)


class AttentionEstimate(Estimate):
    def __init__(self, problem: Problem, config: Config, has_interior: bool) -> None:
        self.problem = problem
        self.work = problem.work
        self.config = config
        self.target = problem.target
        self.has_interior = has_interior
        self.shape = _shape_of(problem.region, problem.target)
        self.selection = selection_for(problem.region, problem.target)

    @cached_property
    def _dots(self) -> list[tuple[tuple[int, int, int], Intrinsic | None]]:
        """Lists the tile and the instruction of each dot of a round."""
        config = self.config
        rows, keys, _ = config.tile
        tiles = [*((rows, keys, size) for size in self.shape.head), *((rows, size, keys) for size in self.shape.value)]
        types = self.selection.lhs, self.selection.rhs, DType.F32
        return [(tile, emitted(self.target, *types, tile, config.warps, config.mfma_size)) for tile in tiles]

    @cached_property
    def intrinsic(self) -> Intrinsic | None:
        """This is the commonest instruction of a round, or None if any dot would be plain multiply-adds."""
        counts: dict[Intrinsic, int] = {}
        for (_, columns, depth), intrinsic in self._dots:
            if intrinsic is None:
                return None
            counts[intrinsic] = counts.get(intrinsic, 0) + columns * depth // (intrinsic.n * intrinsic.k)
        return max(counts, key=counts.__getitem__)

    @property
    def programs(self) -> int:
        sizes = self.problem.sizes
        return sizes.batch * cdiv(sizes.m, self.config.tile[0]) * self.config.split_k

    @property
    def _reads_shared(self) -> bool:
        return self.intrinsic is not None and not self.intrinsic.opcode.in_registers

    @cached_property
    def resources(self) -> Resources:
        found = Resources.of(self.target, self.config.warps, self._shared(), int(self._registers()))
        if not (self.intrinsic and self.intrinsic.opcode is Opcode.TCGEN05):
            return found
        columns = 2 * (sum(self.shape.value) + self.config.tile[1])  # with the weights, rounded up to a power of two
        return found._replace(resident=min(found.resident, self.target.arch.tensor_memory_columns // columns or 1))

    def _shared(self) -> int:
        rows, keys, _ = self.config.tile
        arch = self.target.arch
        size = self.selection.lhs.bytes
        stages = self.config.stages
        head, value = sum(self.shape.head), sum(self.shape.value)
        buffers = stages if self._reads_shared or arch.loads_into_lds else max(stages - 1, 1)
        streamed = keys * (head + value) * size * buffers
        biases = rows * keys * self.shape.bias_bytes * (max(stages - 1, 1) if arch.platform.has_cp_async else 1)
        weights = rows * keys * size if rows < _WARP_ROWS * self.config.warps or self.intrinsic is None else 0
        queries = rows * head * size
        in_loop = int(streamed + biases + weights)
        total = in_loop + queries if arch.platform.has_cp_async else max(in_loop, queries)
        return total + arch.platform.barrier_bytes

    def _registers(self) -> float:
        config = self.config
        rows, keys, _ = config.tile
        arch = self.target.arch
        size = self.selection.lhs.bytes
        lanes = config.warps * arch.warp_size
        head, value = sum(self.shape.head), sum(self.shape.value)
        sums = rows * value / lanes
        scores = rows * keys / lanes * (1 + size / 4 + self.shape.bias_bytes / 4)
        queries = 0 if self._reads_shared else max(rows / config.warps, _WARP_ROWS) * head * size / 4 / arch.warp_size
        loading = 0.0
        for operand, width in (self.shape.keys, head), (self.shape.values, value):
            lane_bytes = keys * width * operand.bytes / lanes
            load_bytes = operand.load_bytes if self.problem.aligned else size
            is_copied = (arch.platform.has_cp_async or arch.loads_into_lds) and load_bytes >= 4 and not operand.computed
            loading += lane_bytes / load_bytes * arch.platform.address_registers
            loading += 0 if is_copied and not config.tf32 else lane_bytes / min(load_bytes, 4)
        return _BASE_REGISTERS + sums + scores + queries + loading

    def predict(self, resources: Resources) -> Cost:
        config = self.config
        shape = self.shape
        sizes = self.problem.sizes
        parts = parts_of(self.problem.region)
        rows, keys, _ = config.tile
        real_rows = min(rows, sizes.m)
        seen = sizes.keys
        if shape.is_triangular:
            seen = min(seen, seen - min(sizes.m, seen) // 2 + (real_rows + keys) // 2)
        rounds = cdiv(cdiv(seen, keys), config.split_k)
        key_bytes = parts.head_size * shape.keys.bytes + parts.value_size * shape.values.bytes
        row_bytes = (parts.head_size + parts.value_size) * self.selection.lhs.bytes

        program = ProgramWork(stalls=1 + self.has_interior, stored=real_rows * row_bytes / 2)
        program.steps = rounds * (4 if rows < _WARP_ROWS * config.warps else 2)
        program.fetched = rounds * keys * (key_bytes + real_rows * shape.bias_bytes)
        per_score = _SOFTMAX_INSTRUCTIONS + (shape.interior_arithmetic if self.has_interior else shape.arithmetic)
        converting = parts.head_size * shape.keys.arithmetic + parts.value_size * shape.values.arithmetic
        program.arithmetic = rounds * (rows * (keys * per_score + sum(shape.value)) + keys * converting)
        program.arithmetic *= _EXPOSED_SOFTMAX if resources.resident > 1 else 1
        multiplying = 0.0
        for tile, intrinsic in self._dots:
            flops = rounds * 2 * tile[0] * tile[1] * tile[2]
            program.flops += flops
            multiplying += flops / matrix_rate(self.work, config.but(tile=tile), intrinsic, self.target)
        moved = sizes.batch * (sizes.keys * key_bytes + sizes.m * (row_bytes + seen * shape.bias_bytes))
        rate = program.flops / multiplying
        return predict_grid(self.work, program, self.programs, moved, rate, config, resources, self.target)
