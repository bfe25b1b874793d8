"""The record of one matrix instruction, and which lane of a subgroup holds which element of its operands."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple, Self

from torch_mma_backend.ir import DType


class Axis(NamedTuple):
    """One axis of an operand, split slowest first into outer x thread x element.

    A lane's place on it is q = lane // stride % thread. The lane holds the coordinates
    (o * thread + q) * element + e, for every o < outer and e < element.
    """

    outer: int = 1
    thread: int = 1
    stride: int = 0
    element: int = 1

    @property
    def size(self) -> int:
        return self.outer * self.thread * self.element


@dataclass(frozen=True)
class LaneLayout:
    """An operand's (row, column) axes, after a block axis if the instruction has several blocks.

    A of the 16x16x16 MFMA has rows Axis(thread=16, stride=1) and columns Axis(thread=4, stride=16,
    element=4). Lane 17 is at place 1 on both, so it holds (1, 4), (1, 5), (1, 6) and (1, 7).

    RDNA3's A has rows Axis(thread=16, stride=1) and columns Axis(element=16) on 32 lanes. No axis tells
    lane 1 from lane 17, so both hold all of row 1: its `replication` is 2.
    """

    lanes: int
    axes: tuple[Axis, ...]

    def __post_init__(self) -> None:
        spanned = 1
        for axis in sorted((axis for axis in self.axes if axis.thread > 1), key=lambda axis: axis.stride):
            if axis.stride < spanned or axis.stride % spanned:
                raise ValueError(f"Lane strides overlap, so some elements have no lane: {self.axes}")
            spanned = axis.stride * axis.thread
        if self.lanes % spanned:
            raise ValueError(f"{self.axes} does not fit {self.lanes} lanes")

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(axis.size for axis in self.axes)

    @property
    def outer(self) -> tuple[int, ...]:
        return tuple(axis.outer for axis in self.axes)

    @property
    def thread(self) -> tuple[int, ...]:
        return tuple(axis.thread for axis in self.axes)

    @property
    def strides(self) -> tuple[int, ...]:
        return tuple(axis.stride for axis in self.axes)

    @property
    def element(self) -> tuple[int, ...]:
        return tuple(axis.element for axis in self.axes)

    @property
    def per_lane(self) -> int:
        """Return how many elements one lane holds."""
        return math.prod(self.outer) * math.prod(self.element)

    @property
    def replication(self) -> int:
        """Return how many lanes hold each element."""
        return self.lanes // math.prod(self.thread)

    def transposed(self) -> "LaneLayout":
        *blocks, rows, columns = self.axes
        return LaneLayout(self.lanes, (*blocks, columns, rows))


class Layouts(NamedTuple):
    a: LaneLayout  # (m, k)
    b: LaneLayout  # (k, n)
    c: LaneLayout  # (m, n)


class Opcode(StrEnum):
    """A matrix instruction, whatever its sizes and types."""

    MFMA = "mfma"
    WMMA = "wmma"
    MMA_SYNC = "mma.sync"
    WGMMA = "wgmma"
    TCGEN05 = "tcgen05"

    @property
    def in_registers(self) -> bool:
        """Whether A and B come from registers. The other instructions read shared memory themselves."""
        return self not in (Opcode.WGMMA, Opcode.TCGEN05)


@dataclass(frozen=True, kw_only=True)
class Intrinsic:
    """D = A @ B + C, for `blocks` independent (m, k) by (k, n) products, as one architecture spells it."""

    name: str  # the mnemonic in the assembly; it need not say every type or size
    opcode: Opcode
    m: int
    n: int
    k: int
    a: DType
    b: DType
    c: DType
    result: DType
    blocks: int = 1
    scaled: bool = False  # takes a scale for each run of K
    scale_block: int = field(default=32, repr=False)  # the length of that run
    layouts: Layouts | None = field(default=None, repr=False, hash=False)
    reachable: bool = field(default=True, repr=False, hash=False)
    reach: str = field(repr=False, hash=False)  # how Triton gets to it, or why it can't
    operation: str = field(default="", repr=False, hash=False)  # an MFMA's LLVM name, alike on all chips

    def __post_init__(self) -> None:
        if problem := self._signature_problem() or self._layout_problem():
            raise ValueError(f"{self.name}: {problem}")

    @classmethod
    def of(cls, name: str, opcode: Opcode, shape: Sequence[int], types: Sequence[DType], **rest: Any) -> Self:
        """Make the record of an (m, n, k) instruction from the types of A, B and C. Its result has the type of C."""
        m, n, k = shape
        a, b, c = types
        return cls(name=name, opcode=opcode, m=m, n=n, k=k, a=a, b=b, c=c, result=c, **rest)

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.m, self.n, self.k

    @property
    def types(self) -> tuple[DType, DType, DType]:
        return self.a, self.b, self.c

    def _signature_problem(self) -> str | None:
        if min(*self.shape, self.blocks) < 1:
            return f"sizes must be positive, not {self.blocks} of {self.shape}"
        if self.result is not self.c:
            return f"the result is {self.result}, but the accumulator is {self.c}"
        if self.a is not self.b and not (self.a.is_fp8 and self.b.is_fp8):
            return f"A and B need one carrier type, which {self.a} and {self.b} don't have"
        if self.a.is_float != self.c.is_float or self.c.bits < self.a.bits:
            return f"{self.c} can't accumulate products of {self.a}"
        if not self.reach:
            return "it must say how Triton reaches it, or why it can't"
        return None

    def _layout_problem(self) -> str | None:
        if (self.layouts is not None) != self.opcode.in_registers:
            return "lane layouts are for instructions with operands in registers, and all of those need them"
        if self.layouts is None:
            return None
        blocks = (self.blocks,) if self.blocks > 1 else ()
        shapes = (self.m, self.k), (self.k, self.n), (self.m, self.n)
        for operand, layout, shape in zip("ABC", self.layouts, shapes, strict=True):
            if layout.shape != blocks + shape:
                return f"the layout of {operand} covers {layout.shape}, not {blocks + shape}"
        if len({layout.lanes for layout in self.layouts}) > 1:
            return "the layouts of A, B and C are for different numbers of lanes"
        return None
