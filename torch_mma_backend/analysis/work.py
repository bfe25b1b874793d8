"""A region reduced to the numbers that the cost and resource models need."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

from ..ir import Memory, Op, Program, Region, Scaling, Section, Size, guesses
from ..ir.operators import cost_of
from ..ir.pairs import interleaved_gathers
from ..ir.program import axes_of, loads
from ..ir.region import plain
from ..ir.sizes import cdiv, is_static, next_power_of_two, typical
from ..ir.values import packed_operations, squares_a_bf16_matrix
from .activations import find_activations
from .narrow_dimension import Narrow
from .ranges import Sizes

FEW_ROWS = 32  # up to which each tile may compute a norm for itself
_ROUNDING = 3  # instructions for each element


@dataclass(frozen=True)
class Operand:
    bytes: float  # read from memory for each element
    load_bytes: int  # bytes that one load can take
    k_contiguous: bool
    arithmetic: int  # instructions for each element, in a prologue
    computed: bool  # it has a prologue, other than a plain gather
    swizzled: bool
    shared: bool = False  # by all of a batch
    gathered: bool = False  # so it goes through pointers, even beside TMA
    packed: int = 0  # the prologue's operations, if it is of few rows and each takes two bf16 values at a time


@dataclass(frozen=True)
class Loop:
    k: int
    lhs: Operand
    rhs: tuple[Operand, ...]


@dataclass(frozen=True)
class RowSum:
    """A statistic that the K loop sums beside its dots."""

    arithmetic: int  # instructions for each element of the rows
    suits_a_dot: bool  # it is the diagonal of `x @ x.T`


@dataclass(frozen=True)
class SectionWork:
    """One section of the region: its K loops, and the epilogue that follows them."""

    n: int
    loops: tuple[Loop, ...]
    accumulators: int
    arithmetic: int  # instructions for each element of the epilogue
    traffic: float  # the epilogue's bytes for each element
    tiles: int  # whole tiles that the epilogue loads and stores
    load_bytes: int  # the fewest bytes that one of those loads or stores can take
    stored_bytes: int
    reductions: int = 0  # over runs of the tile's rows or columns


@dataclass(frozen=True)
class Work:
    batch: int
    m: int
    sections: tuple[SectionWork, ...]
    operand_bytes: int  # of an element, as the instruction takes it
    groups: int  # of rows, each with its own right operand
    multiples: tuple[int, int, int]  # of a tile's m, n and k: whole packed tiles, reduced runs and blocks of scales
    scaling: Scaling | None = None
    promotes: bool = False  # fp8 partial sums must be added up in f32
    narrow: Narrow | None = None  # of the size range that is being planned
    statistics: tuple[Loop, ...] = ()  # each tile runs these over its rows first; they have no right operand
    row_sums: tuple[RowSum, ...] = ()  # or else its K loop sums them

    @cached_property
    def rounded_in_registers(self) -> "Work":
        """In this copy, each operand is rounded to the instruction's type between its load and its dot."""
        return self._with_operands(lambda old: replace(old, computed=True, arithmetic=old.arithmetic + _ROUNDING))

    def side(self, axis: str) -> int:
        """Returns the longest side that a tile needs along M or N, which is short along the narrow dimension."""
        return self._sides[axis]

    @cached_property
    def _sides(self) -> dict[str, int]:
        sides = {"m": next_power_of_two(cdiv(self.m, self.groups)), "n": next_power_of_two(self.n)}
        if self.narrow and self.narrow.axis:
            # One group of many, or one section, may be narrower still.
            sides[self.narrow.axis] = min(self.narrow.size, sides[self.narrow.axis])
        return sides

    def misaligned(self) -> "Work":
        """Returns the same work for a call in which no load can take more than one element."""
        return self._with_operands(lambda operand: replace(operand, load_bytes=self.operand_bytes))

    def _with_operands(self, change: Callable[[Operand], Operand]) -> "Work":
        def loops(part: SectionWork) -> tuple[Loop, ...]:
            return tuple(Loop(loop.k, change(loop.lhs), tuple(map(change, loop.rhs))) for loop in part.loops)

        return replace(self, sections=tuple(replace(part, loops=loops(part)) for part in self.sections))

    @cached_property
    def n(self) -> int:
        return max(part.n for part in self.sections)

    @cached_property
    def loops(self) -> list[Loop]:
        return [loop for part in self.sections for loop in part.loops]

    @cached_property
    def k(self) -> int:
        return max(loop.k for loop in self.loops)

    @cached_property
    def flops(self) -> int:
        return 2 * self.batch * self.m * sum(p.n * loop.k * len(loop.rhs) for p in self.sections for loop in p.loops)

    @cached_property
    def bytes(self) -> float:
        """At least this many bytes must cross the memory bus."""
        rows = max(sum(self.m * loop.k * loop.lhs.bytes for loop in part.loops) for part in self.sections)
        weights = ((p.n * loop.k, rhs) for p in self.sections for loop in p.loops for rhs in loop.rhs)
        columns = sum(size * rhs.bytes * (1 if rhs.shared else self.batch) for size, rhs in weights)
        results = sum(self.m * part.n * part.traffic for part in self.sections)
        return self.batch * (rows + results) + columns * min(self.groups, self.m)

    @property
    def row_bytes(self) -> float:
        """All the sections together read and write this many bytes for one row."""
        return sum(
            part.n * part.traffic + sum(loop.k * loop.lhs.bytes for loop in part.loops) for part in self.sections
        )


def arithmetic(program: Program, axes: str) -> int:
    """Counts the instructions for each element of a tile over `axes`. Values along one axis cost next to nothing."""
    activations = find_activations(program)
    varies = axes_of(program)
    live = set(range(len(program))).difference(*(op.args for op in program))
    total = 0
    for value, op in reversed(list(enumerate(program))):
        if value in live:
            activation = activations.get(value)
            live.update([activation.x] if activation else op.args)
            if varies[value] >= set(axes):
                total += activation.cost if activation else cost_of(op.kind)
    return total


def share(memory: Memory, axes: str) -> float:
    """Returns how many elements are read for each element of a tile: less than one if broadcast or repeated."""
    if memory.tiles or memory.gather:
        return 1
    steps = [[typical(term.subaxis.step, 1) for term in memory.access.along(axis)] for axis in axes]
    return math.prod(1 / min(along_axis) if along_axis else 0 for along_axis in steps)


def only_reduces(region: Region) -> bool:
    """Says whether some product of the region reaches memory only as the results of reductions."""
    return bool(region.carried or region.softmax) or any(
        any(op.reduction for op in section.epilogue) and all(share(store.memory, "mn") < 1 for store in section.stores)
        for section in region.sections
    )


def traffic(program: Program, axes: str) -> list[tuple[Op, Memory, float]]:
    """Lists each load, with the bytes that it reads for each element of a tile.

    A gather reads no more than its table: 32 scales for each column, if `g_idx` picks them along a K of 4,096.
    """
    own, found = axes_of(program), []
    for op, memory in loads(program):
        part = share(memory, axes)
        if memory.gather and "m" not in own[op.args[0]]:
            picked = [axis for axis in axes if axis in own[op.args[0]]]
            positions = math.prod(_extent(program, axis) for axis in picked)
            part = share(replace(memory, gather=None), "".join(axis for axis in axes if axis not in picked))
            part *= _table_share(memory.gather.size, positions, program) if memory.access.terms else 0
        found.append((op, memory, op.dtype.bytes * part))
    return found


def _table_share(size: Size, positions: int, program: Program) -> float:
    """Returns a table's entries per position. A dynamic table is taken to be for groups, unless it is an axis long."""
    terms = (term for op in program if op.memory for term in op.memory.access.terms)
    is_an_axis = any(term.subaxis.step * term.subaxis.extent == size for term in terms)
    return min(typical(size, positions if is_an_axis else max(positions // guesses.GROUP, 1)) / positions, 1)


def bytes_read(program: Program, axes: str) -> float:
    return sum(size for _, _, size in traffic(program, axes))


def _extent(program: Program, axis: str) -> int:
    terms = (term for op in program if op.memory for term in op.memory.access.along(axis))
    return max(typical(term.subaxis.step * term.subaxis.extent, guesses.LARGE) for term in terms)


def _load_bytes(memory: Memory, element_bytes: int) -> int:
    return 16 if memory.tiles else memory.access.vector_width(16 // element_bytes) * element_bytes


def operand_of(program: Program, axes: str) -> Operand:
    """Summarises an operand's program by the load that brings most of its bytes."""
    found = traffic(program, axes)
    if not found:
        return Operand(0, 16, True, arithmetic(program, axes), True, False)
    op, memory, _ = max(found, key=lambda load: load[2])
    access = memory.access
    if terms := access.along("k"):
        access = access.coarse("k", min(typical(term.subaxis.step, 1) for term in terms))
    return Operand(
        bytes_read(program, axes),
        16 if memory.tiles else access.vector_width(16 // op.dtype.bytes) * op.dtype.bytes,
        bool(memory.tiles) or access.contiguous_axis() == "k",
        arithmetic(program, axes),
        plain(program) is None and not (program[-1].memory and memory.gather),
        bool(memory.tiles and memory.tiles.swizzled),
        "b" not in memory.access.axes and not memory.gather,
        bool(memory.gather),
    )


def _rows(lhs: Program, m: int) -> Operand:
    return replace(operand_of(lhs, "mk"), packed=packed_operations(lhs) if m <= FEW_ROWS else 0)


def _section(section: Section, m: int, n: int, k: int) -> SectionWork:
    loops = tuple(
        Loop(_concrete(products[0].k, k), _rows(products[0].lhs, m), tuple(operand_of(p.rhs, "kn") for p in products))
        for products in section.loops()
    )
    stored = [(section.epilogue[store.value], store.memory) for store in section.stores]
    reductions = sum(op.kind == "reduce" for op in section.epilogue)
    # What is written once for each run is a little traffic, and no tile.
    partials = [(op, memory) for op, memory in stored if reductions and share(memory, "mn") < 1]
    stored = [store for store in stored if store not in partials]
    if any(op.reduction and op.reduction.extent is None for op in section.epilogue):
        stored = []  # a carried state is written once, after many tiles
        reductions = 2  # it takes a maximum, and then a second pass over the tile
    whole = stored + [(op, memory) for op, memory in loads(section.epilogue) if share(memory, "mn") > 0]
    both = {
        section.epilogue[value].memory: memory
        for *values, memory in interleaved_gathers(section.epilogue, section.n)
        for value in values
    }
    return SectionWork(
        _concrete(section.n, n),
        loops,
        section.accumulators,
        arithmetic(section.epilogue, "mn"),
        sum(op.dtype.bytes for op, _ in whole) + sum(op.dtype.bytes * share(memory, "mn") for op, memory in partials),
        len(whole),
        min((_load_bytes(both.get(memory, memory), op.dtype.bytes) for op, memory in whole), default=16),
        sum(op.dtype.bytes for op, _ in stored),
        reductions,
    )


def _concrete(size: Size, guess: int) -> int:
    return size if is_static(size) else guess


def _attention(region: Region, sizes: Sizes) -> tuple[SectionWork, SectionWork]:
    """Summarises attention's sections, whose only dynamic sides are the keys. The probabilities move no bytes."""
    scoring, weighing = (_section(section, sizes.m, sizes.keys, sizes.keys) for section in region.sections)
    (loop,) = weighing.loops
    return scoring, replace(weighing, loops=(replace(loop, lhs=replace(loop.lhs, bytes=0)),))


def summarise(region: Region, sizes: Sizes, narrow: Narrow | None = None) -> Work:
    m, n, k = map(region.tile_multiple, "mnk")
    groups = region.groups
    types = region.types
    depth = max(sizes.k // groups.count, 1) if groups and groups.axis == "k" else sizes.k
    sections = (_section(section, sizes.m, sizes.n, depth) for section in region.sections)
    work = Work(
        sizes.batch,
        sizes.m,
        _attention(region, sizes) if region.softmax else tuple(sections),
        types.lhs.bytes,
        groups=groups.count if groups and groups.axis == "m" else 1,
        multiples=(m, n, max(k, 128) if types.scaling else k),
        scaling=types.scaling,
        promotes=types.lhs.is_fp8 and not types.fast_accumulation,
        narrow=narrow,
        statistics=tuple(
            Loop(_concrete(statistic.reduction.extent, depth), operand_of(statistic.program, "mk"), ())
            for statistic in region.statistics
            if not region.sums_in_main_loop
        ),
        row_sums=tuple(
            RowSum(arithmetic(statistic.program, "k"), squares_a_bf16_matrix(statistic.program))
            for statistic in region.statistics
            if region.sums_in_main_loop
        ),
    )
    return work.rounded_in_registers if types.as_bf16 else work
