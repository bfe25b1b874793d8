"""Which lane of a subgroup holds which element of an instruction's operand."""

import itertools
import math
from dataclasses import dataclass
from typing import NamedTuple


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

    def place(self, lane: int) -> int:
        return lane // self.stride % self.thread if self.stride else 0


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
        """How many elements one lane holds."""
        return math.prod(self.outer) * math.prod(self.element)

    @property
    def replication(self) -> int:
        """How many lanes hold each element."""
        return self.lanes // math.prod(self.thread)

    def coordinates(self, lane: int) -> list[tuple[int, ...]]:
        """What `lane` holds, in row-major order of the outer indices and then the element indices."""
        return [
            tuple(
                (o * axis.thread + axis.place(lane)) * axis.element + e
                for axis, o, e in zip(self.axes, outer, element, strict=True)
            )
            for outer in itertools.product(*map(range, self.outer))
            for element in itertools.product(*map(range, self.element))
        ]

    def transposed(self) -> "LaneLayout":
        *blocks, rows, columns = self.axes
        return LaneLayout(self.lanes, (*blocks, columns, rows))


class Layouts(NamedTuple):
    a: LaneLayout  # (m, k)
    b: LaneLayout  # (k, n)
    c: LaneLayout  # (m, n)
