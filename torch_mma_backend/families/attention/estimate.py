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
from ...ir.program import axes_of, loads
from ...ir.sizes import cdiv, divides
from ...targets import Intrinsic, Opcode, Target, emitted
from ..back_to_back.layout import pieces
from ..timing import ProgramWork, matrix_rate, predict_grid
from .masks import mask_of

_BASE_REGISTERS = 40
_ROW_REGISTERS = 12  # the maxima, the sums and the masks' limits, for each 16 rows of a warp
_EXTRA_REGISTERS = 12  # for a ragged end and a head in unequal pieces, and twice for a vector along the keys
_FRAGMENTS_AHEAD = 0.7  # AMD: the share of a tile's fragments that LLVM reads before it multiplies any
_TENSOR_MEMORY_REGISTERS = 44  # the sums pass through registers in another layout, to be scaled
_VECTOR_REGISTERS = 256  # AMD: beyond these, a lane has only registers for sums
_SOFTMAX_INSTRUCTIONS = 7  # for each score: a maximum, a difference, a product, an exponential, a sum and a conversion
_EXPOSED_SOFTMAX = 0.75  # the share of a softmax that another program's products, on the same unit, don't hide
_LARGEST_TILE = 128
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
    rounds_scores: bool  # to 16 bits, between the steps of their program
    complications: int  # each of which takes `_EXTRA_REGISTERS`
    is_triangular: bool  # its rows end at different keys


@lru_cache(maxsize=64)
def _shape_of(region: Region, target: Target) -> _Shape:
    parts = parts_of(region)
    mask = mask_of(region)
    head = [piece.size for piece in pieces(parts.head_size, region, target)]
    has_key_vector = any(memory.access.axes - {"b"} == {"n"} for _, memory in loads(parts.scores))
    return _Shape(
        head=head,
        value=[piece.size for piece in pieces(parts.value_size, region, target)],
        keys=operand_of(parts.keys, "kn"),
        values=operand_of(parts.values, "kn"),
        bias_bytes=bytes_read(parts.scores, "mn"),
        interior_arithmetic=arithmetic(mask.interior_scores, "mn"),
        arithmetic=arithmetic(mask.scores, "mn"),
        rounds_scores=any(op.kind == "cast" and op.dtype.bits == 16 for op in mask.scores),
        complications=sum([not divides(_LARGEST_TILE, region.keys), 2 * has_key_vector, len(set(head)) > 1]),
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
        depth = config.tile[2]
        self.holds_queries = depth >= problem.region.k
        self.depths = self.shape.head if self.holds_queries else [depth] * cdiv(problem.region.k, depth)

    @classmethod
    def fits_whatever_the_mask(cls, problem: Problem, config: Config) -> bool:
        """Says whether a config fits by what only the heads' sizes and the type decide, with room for any mask."""
        estimate = cls(problem, config, has_interior=False)
        size = estimate.selection.lhs.bytes
        plain = Operand(size, load_bytes=16, k_contiguous=True, arithmetic=0, computed=False, swizzled=False)
        estimate.shape = estimate.shape._replace(keys=plain, values=plain, bias_bytes=size, complications=2)
        return estimate.resources.resident > 0

    @cached_property
    def _dots(self) -> list[tuple[tuple[int, int, int], Intrinsic | None]]:
        """Lists the tile and the instruction of each dot of a round."""
        config = self.config
        rows, keys, _ = config.tile
        tiles = [*((rows, keys, size) for size in self.depths), *((rows, size, keys) for size in self.shape.value)]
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
        if found.registers > _VECTOR_REGISTERS + self._sums:
            return found._replace(resident=0)
        if not (self.intrinsic and self.intrinsic.opcode is Opcode.TCGEN05):
            return found
        columns = 2 * (sum(self.shape.value) + self.config.tile[1])  # with the weights, rounded up to a power of two
        return found._replace(resident=min(found.resident, self.target.arch.tensor_memory_columns // columns or 1))

    @property
    def _sums(self) -> float:
        """Counts a lane's registers for the second product's sums."""
        return self.config.tile[0] * sum(self.shape.value) / (self.config.warps * self.target.arch.warp_size)

    @property
    def _widths(self) -> tuple[int, int]:
        """Returns how much of a key, and how much of a value, is loaded at once."""
        return sum(self.depths) if self.holds_queries else self.depths[0], sum(self.shape.value)

    def _shared(self) -> int:
        rows, keys, _ = self.config.tile
        arch = self.target.arch
        size = self.selection.lhs.bytes
        stages = self.config.stages
        head, value = self._widths
        queries = rows * head * size
        if stages == 1:  # each tile only passes through, on its way to registers
            return max(queries, keys * max(head, value) * size)
        buffers = stages if self._reads_shared or arch.loads_into_lds else stages - 1
        streamed = keys * ((head + value) * size * buffers + rows * self.shape.bias_bytes * (stages - 1))
        weights = rows * keys * size if rows < _WARP_ROWS * self.config.warps or self.intrinsic is None else 0
        if not self.holds_queries:
            return int(streamed + weights + queries * buffers)
        if arch.platform.has_cp_async:
            return int(streamed + weights + queries) + arch.platform.barrier_bytes
        return int(max(streamed + weights, queries))

    def _registers(self) -> float:
        config = self.config
        rows, keys, _ = config.tile
        arch = self.target.arch
        size = self.selection.lhs.bytes
        lanes = config.warps * arch.warp_size
        sums = self._sums
        scores = rows * keys / lanes * (1 + size / 4 + self.shape.bias_bytes / 4)
        scores *= 1.25 if self.shape.rounds_scores else 1
        loading = 0.0
        for operand, width in zip((self.shape.keys, self.shape.values), self._widths, strict=True):
            lane_bytes = keys * width * operand.bytes / lanes
            load_bytes = operand.load_bytes if self.problem.aligned else size
            is_copied = arch.platform.has_cp_async and load_bytes >= 4 and not (operand.computed or config.tf32)
            loading += lane_bytes / load_bytes * (1.5 if arch.platform.has_cp_async else 1)
            loading += 0 if is_copied else lane_bytes / min(load_bytes, 4)
        extra = _EXTRA_REGISTERS * self.shape.complications + _ROW_REGISTERS * cdiv(rows, _WARP_ROWS * config.warps)
        return _BASE_REGISTERS + extra + sums + scores + loading + self._operand_registers(sums + scores)

    def _operand_registers(self, results: float) -> float:
        """Counts the registers from which the instructions read, where `results` are those that they write."""
        intrinsic = self.intrinsic
        rows, keys, _ = self.config.tile
        head, value = self._widths
        if intrinsic is None:
            arch = self.target.arch
            whole_lines = 0 if arch.platform.has_cp_async else 2 * (head + keys)  # LLVM reads these first
            return max(3 * results, 4 * rows * head / (self.config.warps * arch.warp_size)) + whole_lines
        if not intrinsic.opcode.in_registers:
            return _TENSOR_MEMORY_REGISTERS if intrinsic.opcode is Opcode.TCGEN05 else 0
        copies = intrinsic.layouts.a.replication if intrinsic.layouts else 1
        per_element = intrinsic.a.bytes / 4 * copies / self.target.arch.warp_size
        warp_rows = max(rows / self.config.warps, _WARP_ROWS)
        if intrinsic.opcode is Opcode.MMA_SYNC:  # with up to 32 rows, each warp may hold them all
            return (rows if rows <= 2 * _WARP_ROWS else warp_rows) * head * per_element
        sharing = max(_WARP_ROWS * self.config.warps // rows, 1)
        return (warp_rows * head + _FRAGMENTS_AHEAD * keys * max(head, value // sharing)) * per_element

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
        program.steps = rounds * (7 if rows < _WARP_ROWS * config.warps else 2) / 2  # a K loop's step has two barriers
        program.fetched = rounds * keys * (key_bytes + real_rows * shape.bias_bytes)
        if not self.holds_queries:
            program.steps += rounds * len(self.depths)
            program.stalls += rounds
            program.fetched += rounds * real_rows * parts.head_size * self.selection.lhs.bytes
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
