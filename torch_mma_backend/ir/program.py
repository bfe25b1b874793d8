"""Pointwise programs: what a kernel computes before and after its products.

A program is a list of operations, each naming its arguments by position. Every conversion is
explicit, so an operation's arguments already have the type that it computes in. A "value" is such a position, an int.

A program in a grid, as in `tl.program_id`, is another thing. Planning and the tile schedulers count those.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import lru_cache

import torch

from .dtype import DType
from .encoding import Encoding
from .indexing import Access, IndexMap, SubAxis, Term
from .sizes import Size, next_power_of_two, normal


@dataclass(frozen=True)
class Tiles:
    """Marks an access to a packed tensor. The access finds the tile, and the encoding the element."""

    encoding: Encoding
    axes: tuple[str, str]  # along `encoding.inner_tiles`
    grain: int = 1  # the positions of k that one element holds

    @property
    def swizzled(self) -> bool:
        return self.encoding.order != tuple(sorted(self.encoding.order))

    def extent(self, axis: str) -> int:
        elements = self.encoding.inner_tiles[self.axes.index(axis)] if axis in self.axes else 1
        return elements * (self.grain if axis == self.axes[1] else 1)


@dataclass(frozen=True)
class IndexedDim:
    """A dimension whose position is a value of the program, as in `table[rows]` or `cache[:, positions] = keys`."""

    size: Size
    stride: Size
    wraps: bool = False  # -1 is the last position; any other index out of range is an error


@dataclass(frozen=True)
class Memory:
    """The elements of one tensor that a load or store touches."""

    tensor: str
    access: Access
    tiles: Tiles | None = None
    gather: IndexedDim | None = None  # the index is a load's argument, or a store's `index`

    @staticmethod
    def tiled(
        tensor: str,
        encoding: Encoding,
        axes: str,
        shape: Sequence[Size],
        strides: Sequence[Size],
        batch: IndexMap = (),
        grain: int = 1,
    ) -> "Memory":
        """Returns the memory of a packed tensor of this shape, whose matrix runs along `axes`."""
        first, second = (axes[dim] for dim in encoding.inner_dims)
        tiles = Tiles(encoding, (first, second), grain)
        grid = zip(tiles.axes, shape[len(batch) :], strides[len(batch) :], strict=False)
        terms = tuple(Term(SubAxis(axis, tiles.extent(axis), count), stride) for axis, count, stride in grid)
        return Memory(tensor, Access(Access.of(batch, strides[: len(batch)]).terms + terms), tiles)

    def without(self, axis: str) -> "Memory":
        """Returns the elements at position 0 of `axis`."""
        terms = tuple(term for term in self.access.terms if term.subaxis.axis != axis)
        return replace(self, access=Access(terms, self.access.offset))

    def renamed(self, axes: Mapping[str, str]) -> "Memory":
        terms = (
            Term(replace(t.subaxis, axis=axes.get(t.subaxis.axis, t.subaxis.axis)), t.stride) for t in self.access.terms
        )
        tiles = self.tiles and replace(self.tiles, axes=(axes[self.tiles.axes[0]], axes[self.tiles.axes[1]]))
        return replace(self, access=Access(tuple(terms), self.access.offset), tiles=tiles)

    @property
    def sizes(self) -> list[Size]:
        return [*self.access.sizes, *((self.gather.size, self.gather.stride) if self.gather else ())]

    @property
    def span(self) -> Size:
        farthest = (self.gather.size - 1) * self.gather.stride if self.gather else 0
        tile = self.tiles.encoding.inner_tiles if self.tiles else (1, 1)
        return normal(self.access.span + farthest + tile[0] * tile[1] - 1)


class Combine(StrEnum):
    """How a reduction combines values. The maximum or minimum of anything with a NaN is NaN."""

    SUM = "sum"
    MAX = "max"
    MIN = "min"
    # A top-k, best first, as `torch.topk` gives it. NaN is the largest, and of equal values the first wins.
    LARGEST = "largest"
    SMALLEST = "smallest"
    # A softmax carries a maximum and a sum. See `attention.py`.
    SOFTMAX = "softmax"
    SAFE_SOFTMAX = "safe_softmax"


@dataclass(frozen=True)
class Reduction:
    """Combines each run of `extent` positions along an axis into `count` values. Positions past its end don't count.

        Reduction(SUM, "n", 128)             over each head of 128 columns, within a tile
        Reduction(SUM, "k", 4096)            a norm's sum of squares, in a loop before the K loops
        Reduction(SUM, "s", 4)               the partial sums of a K that is split 4 ways
        Reduction(LARGEST, "n", count=10)    a top-10 of the whole axis, with the j-th best at position j
        Reduction(SOFTMAX, "n")              attention's softmax, over all the keys

    Along m or n, an extent is a power of two that a tile holds whole, and every position gets its run's result. With no
    extent, the run is the whole axis: a program then sweeps many tiles, and carries a state from one to the next.
    """

    combine: Combine
    axis: str
    extent: Size = None
    count: int = 1

    @property
    def width(self) -> int:
        """The places that a kernel keeps for each run's results."""
        return next_power_of_two(self.count)


@dataclass(frozen=True)
class Op:
    """One value. `kind` names a row of `operators.OPERATORS`, or of `operators.STRUCTURAL`, which use these fields."""

    kind: str
    dtype: DType
    args: tuple[int, ...] = ()
    memory: Memory | None = None
    literal: str | None = None  # a constant's `repr`, so that NaN equals itself
    size: Size | None = None
    index: int | None = None  # which accumulator, or which statistic
    reduction: Reduction | None = None
    exact: bool = False  # this function must give the bits that Inductor's does, so no activation approximates it
    moved_from: int | None = None  # on a "mul" by a scale that the program applies to an operand: 0 is the left one


Program = tuple[Op, ...]

_OWN_AXES = {"product": "bmn", "statistic": "bm", "softmax_state": "bm"}


def loads(program: Program) -> list[tuple[Op, Memory]]:
    return [(op, op.memory) for op in program if op.memory and op.kind in ("load", "partials")]


def axes_of(program: Program) -> list[frozenset[str]]:
    """Returns the axes along which each value varies."""
    axes: list[frozenset[str]] = []
    for op in program:
        own = op.memory.access.axes if op.memory else frozenset(_OWN_AXES.get(op.kind, ""))
        axes.append(own.union(*(axes[arg] for arg in op.args)))
    return axes


def map_memory(program: Program, change: Callable[[Memory], Memory]) -> Program:
    return tuple(replace(op, memory=change(op.memory)) if op.memory else op for op in program)


def windowed(program: Program, axis: str, start: int, size: int) -> Program | None:
    """Returns the program for `size` positions of `axis` from `start`, or None if an access can't be cut there."""
    windows = {
        op.memory: None if op.memory.tiles else op.memory.access.window(axis, start, size)
        for op in program
        if op.memory
    }
    if not all(windows.values()):
        return None
    return map_memory(program, lambda memory: replace(memory, access=windows[memory] or memory.access))


def number(op: Op) -> bool | int | float:
    assert op.literal is not None
    if op.dtype is DType.BOOL:
        return op.literal == "True"
    return float(op.literal) if op.dtype.is_float else int(op.literal)


def _is_wider_float(wide: DType, narrow: DType) -> bool:
    return wide.is_float and narrow.is_float and wide.bits > narrow.bits


def _intermediate_type(source: DType, dtype: DType) -> DType | None:
    """Returns the type through which eager converts, where that can show in the result."""
    if dtype.is_float and dtype.bits == 16 and (source is DType.F64 or (not source.is_float and source.bits > 8)):
        return DType.F32
    if source.is_float and dtype in (DType.U8, DType.I8, DType.I16):
        return DType.I32
    return DType.F32 if source.is_fp8 and dtype not in (DType.F16, DType.BF16, DType.F32) else None


class Builder:
    """Appends operations, and shares the equal ones."""

    def __init__(self) -> None:
        self.ops: list[Op] = []
        self._known: dict[Op, int] = {}

    def add(self, op: Op) -> int:
        if op not in self._known:
            self._known[op] = len(self.ops)
            self.ops.append(op)
        return self._known[op]

    def dtype(self, value: int) -> DType:
        return self.ops[value].dtype

    def apply(self, kind: str, *args: int, dtype: DType | None = None) -> int:
        return self.add(Op(kind, dtype or self.dtype(args[-1]), args))

    def constant(self, value: bool | int | float, dtype: DType) -> int:
        rounded = value if dtype is DType.F64 else _round(value, repr(value), dtype)
        return self.add(Op("constant", dtype, literal=repr(float(rounded) if dtype.is_float else rounded)))

    def cast(self, value: int, dtype: DType) -> int:
        op = self.ops[value]
        if op.dtype is dtype:
            return value
        if op.kind == "constant":
            return self.constant(number(op), dtype)
        if op.kind == "cast" and _is_wider_float(op.dtype, self.dtype(op.args[0])):
            return self.cast(op.args[0], dtype)
        if (step := _intermediate_type(op.dtype, dtype)) is not None:
            value = self.cast(value, step)
        return self.apply("cast", value, dtype=dtype)

    def splice(self, program: Program, replace_op: Callable[[Op], int | None] = lambda op: None) -> list[int]:
        """Copies a program in, and returns its values. `replace_op` may stand in for any of them."""
        values: list[int] = []
        for op in program:
            op = replace(op, args=tuple(values[arg] for arg in op.args))
            other = replace_op(op)
            values.append(self.add(op) if other is None else other)
        return values

    def finish(self, results: Sequence[int]) -> tuple[Program, list[int]]:
        """Returns the program that computes just `results`, and their places in it."""
        live = needed(self.ops, results)
        place = {old: new for new, old in enumerate(live)}
        program = tuple(replace(self.ops[i], args=tuple(place[a] for a in self.ops[i].args)) for i in live)
        return program, [place[result] for result in results]


def needed(ops: Sequence[Op], results: Iterable[int]) -> list[int]:
    live: set[int] = set()
    pending = list(results)
    while pending:
        if (value := pending.pop()) not in live:
            live.add(value)
            pending += ops[value].args
    return sorted(live)


@lru_cache(maxsize=4096)
def _round(value: bool | int | float, spelling: str, dtype: DType) -> bool | int | float:
    """Rounds a constant to a type, once, as that takes a millisecond. `spelling` tells -0.0 from 0.0 in the cache."""
    exact = torch.float64 if isinstance(value, float) else torch.int64
    return torch.tensor(value, dtype=exact, device="cpu").to(dtype.torch).item()
