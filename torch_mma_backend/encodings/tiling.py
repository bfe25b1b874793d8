"""Tiled layouts for a product's operands, derived from the instruction's lane layouts as in IREE 3.7."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Literal, NamedTuple

from ..ir import DType, Encoding
from ..ir.encoding import TILE_INDICES
from ..targets import Architecture, Axis, Intrinsic, Layouts, Target

NarrowSide = tuple[Literal["m", "n"], int]

MIN_SIDE = 16  # the shortest side of a tile
PLAIN_SIDE = 128
PLAIN_ROW_BYTES = 128  # the widest swizzle of shared memory


@dataclass(frozen=True)
class Tiling:
    intrinsic: Intrinsic
    intrinsics_mnk: tuple[int, int, int]  # instructions that one subgroup runs on a tile
    subgroups_mn: tuple[int, int]  # for wgmma and tcgen05, groups of four warps
    lhs: Encoding
    rhs: Encoding
    acc: Encoding

    @property
    def tile(self) -> tuple[int, int, int]:
        return (*self.acc.inner_tiles, self.lhs.inner_tiles[1])

    @property
    def warps(self) -> int:
        return math.prod(self.subgroups_mn) * (1 if self.intrinsic.opcode.in_registers else 4)


def full_tiling(target: Target, a: DType, b: DType, c: DType, narrow: NarrowSide | None) -> Tiling | None:
    """Returns the encodings of both inputs and the accumulator, or None if no instruction has exactly these types.

    `narrow` is the narrow dimension and its size, rounded up to a power of two.
    """
    intrinsic = _choose(target.arch, a, b, c)
    if intrinsic is None:
        return None
    if intrinsic.layouts is None:
        return _plain_tiling(target.arch, intrinsic, narrow)
    return swizzled_tiling(target.arch, intrinsic, narrow)


def weight_encoding(target: Target, a: DType, b: DType, c: DType, bits: int = 0) -> Encoding:
    """Returns the right operand's one layout for every number of rows.

    A tile is 16 columns by as much of K as one load of each lane brings, so a kernel of any tile size can
    read whole tiles, each as one contiguous run. A quantised weight has `bits` for each value; its tiles count
    bytes, and a lane's load is the codes of its own fragments.
    """
    bits = bits or b.bits
    in_element = max(8 // bits, 1)
    intrinsic = _choose(target.arch, a, b, c)
    if intrinsic is None or intrinsic.layouts is None:
        return _plain(MIN_SIDE, PLAIN_ROW_BYTES * 8 // bits // in_element // in_element, (1, 0))
    # The accumulator isn't tiled, so columns keep the lanes that the instruction gives them.
    along_k, along_n = _layouts(intrinsic).b.axes
    columns = [_Factor(MIN_SIDE // intrinsic.n, _Level.INTRINSIC_MN), *_factors(along_n, leads=False)]
    if along_k.element % in_element:
        return _plain(MIN_SIDE, PLAIN_ROW_BYTES // in_element, (1, 0))
    count = _intrinsics_k(target.arch, intrinsic) * b.bits // bits
    return _encode(columns, _reduced(along_k._replace(element=along_k.element // in_element), count), (1, 0))


def lane_run(target: Target, a: DType, b: DType, c: DType, role: str, stored: DType) -> tuple[int, int]:
    """Returns how many lanes take turns through a packed tile's memory, and how many elements each takes at a turn."""
    intrinsic, arch = _choose(target.arch, a, b, c), target.arch
    if intrinsic is None or intrinsic.layouts is None:
        return arch.warp_size, arch.load_bits // stored.bits
    layout = intrinsic.layouts[("lhs", "rhs", "acc").index(role)]
    run = math.prod(axis.element for axis in layout.axes)
    if role != "acc":
        run = layout.per_lane * _intrinsics_k(arch, intrinsic) * b.bits // stored.bits
    return math.prod(axis.thread for axis in layout.axes), run


def swizzled_tiling(arch: Architecture, intrinsic: Intrinsic, narrow: NarrowSide | None) -> Tiling:
    """Fill a lane's registers with a near-square block of instructions, and spread its columns over SIMDs."""
    a, b, c = _lane_bits(intrinsic)
    count_k = _intrinsics_k(arch, intrinsic)
    # An x by x block takes c * x**2 + inputs * x bits.
    inputs = count_k * (a + b)
    x = (math.sqrt(inputs**2 + 4 * c * arch.tiling_register_bits) - inputs) / (2 * c)
    columns = 1 << round(math.log2(x))
    count_m, count_n = 1 << math.floor(math.log2(x * x / columns)), max(1, columns // arch.simds)
    subgroups = 1, arch.simds
    if narrow is not None:
        dimension, size = narrow
        size = max(size, MIN_SIDE)
        if dimension == "m":
            count_m = min(count_m, size // intrinsic.m)
        else:
            count_m, count_n, subgroups = count_n, min(count_m, size // intrinsic.n), (arch.simds, 1)
    return _swizzle(intrinsic, (count_m, count_n, count_k), subgroups)


def _choose(arch: Architecture, a: DType, b: DType, c: DType) -> Intrinsic | None:
    """Chooses the deepest single-block instruction, the last on ties, or wgmma or tcgen05 if they take the types."""
    options = [i for i in reversed(arch.reachable(a, b)) if i.c is c and i.blocks == 1]
    return max(options, key=lambda i: (not i.opcode.in_registers, i.k), default=None)


def _layouts(intrinsic: Intrinsic) -> Layouts:
    if intrinsic.layouts is None or intrinsic.blocks > 1:
        raise ValueError(f"{intrinsic.name} is not a single-block instruction with operands in registers")
    return intrinsic.layouts


def _lane_bits(intrinsic: Intrinsic) -> list[int]:
    pairs = zip(_layouts(intrinsic), intrinsic.types, strict=True)
    return [layout.per_lane * dtype.bits for layout, dtype in pairs]


def _intrinsics_k(arch: Architecture, intrinsic: Intrinsic) -> int:
    return max(1, arch.load_bits // min(_lane_bits(intrinsic)[:2]))


class _Level(IntEnum):
    """What a factor of a tile's axis counts, slowest in memory first."""

    SUBGROUP = 0
    INTRINSIC_MN = 1
    OUTER = 2
    THREAD = 3
    INTRINSIC_K = 4  # inside the lanes, which makes one lane's load contiguous
    ELEMENT = 5


class _Factor(NamedTuple):
    size: int
    level: _Level
    stride: int = 0  # in lanes
    leads: bool = False  # moves to the front of its axis in the expansion


def _swizzle(intrinsic: Intrinsic, counts: tuple[int, int, int], subgroups: tuple[int, int]) -> Tiling:
    """For f32 on gfx942, with counts (8, 2, 4) and subgroups (1, 4), the accumulator's axes are

        M: thread 4, intrinsic 8, element 4      N: subgroup 4, thread 16, intrinsic 2

    which expands to 4x8x4x4x16x2, and lies in memory as subgroup, the intrinsics, the threads, element.
    """
    a, b, c = _layouts(intrinsic)
    (a_m, a_k), (b_k, b_n), (c_m, c_n) = a.axes, b.axes, c.axes

    def parallel(side: int, factors: list[_Factor]) -> list[_Factor]:
        spread = _Factor(subgroups[side], _Level.SUBGROUP, leads=True)
        return [spread, _Factor(counts[side], _Level.INTRINSIC_MN), *factors]

    return Tiling(
        intrinsic,
        counts,
        subgroups,
        lhs=_encode(parallel(0, _cut(a_m, c_m)), _reduced(a_k, counts[2]), (0, 1)),
        rhs=_encode(parallel(1, _cut(b_n, c_n)), _reduced(b_k, counts[2]), (1, 0)),
        acc=_encode(parallel(0, _factors(c_m, leads=True)), parallel(1, _factors(c_n, leads=True)), (0, 1)),
    )


def _factors(axis: Axis, leads: bool) -> list[_Factor]:
    return [
        _Factor(axis.outer, _Level.OUTER),
        _Factor(axis.thread, _Level.THREAD, axis.stride, leads),
        _Factor(axis.element, _Level.ELEMENT),
    ]


def _reduced(axis: Axis, count: int) -> list[_Factor]:
    """Returns the factors of the K axis. mma.sync gives a lane two separate runs of it, which are interleaved too."""
    return [
        _Factor(count, _Level.INTRINSIC_K),
        _Factor(axis.outer, _Level.INTRINSIC_K),
        _Factor(axis.thread, _Level.THREAD, axis.stride),
        _Factor(axis.element, _Level.ELEMENT),
    ]


def _cut(axis: Axis, accumulator: Axis) -> list[_Factor]:
    """Cuts the lanes of an input's M or N axis like the accumulator's, so that both reorder rows alike."""
    inner = accumulator.thread * accumulator.element
    return [
        _Factor(axis.outer, _Level.OUTER),
        _Factor(axis.thread // inner, _Level.THREAD, axis.stride * inner),
        _Factor(accumulator.thread, _Level.THREAD, axis.stride * accumulator.element, leads=True),
        _Factor(accumulator.element, _Level.THREAD, axis.stride),
    ]


def _encode(first: Sequence[_Factor], second: Sequence[_Factor], dims: tuple[int, int]) -> Encoding:
    expanded = [f for axis in (first, second) for f in sorted(axis, key=lambda f: not f.leads) if f.size > 1]
    memory = sorted(range(len(expanded)), key=lambda i: (expanded[i].level, -expanded[i].stride))
    return Encoding(
        inner_tiles=(math.prod(f.size for f in first), math.prod(f.size for f in second)),
        inner_dims=dims,
        expanded=tuple(f.size for f in expanded),
        permutation=(*TILE_INDICES, *(i + 2 for i in memory)),
    )


def _plain(rows: int, columns: int, dims: tuple[int, int]) -> Encoding:
    return Encoding((rows, columns), dims, (rows, columns), (*TILE_INDICES, 2, 3))


def _plain_tiling(arch: Architecture, like: Intrinsic, narrow: NarrowSide | None) -> Tiling:
    """Chooses K-contiguous tiles. One of under 64 rows goes to mma.sync, or keeps 64 for fp8, which that lacks."""
    options = [i for i in arch.reachable(like.a, like.b) if i.c is like.c]
    sides = {"m": PLAIN_SIDE, "n": PLAIN_SIDE}
    if narrow is not None:
        sides[narrow[0]] = min(max(narrow[1], MIN_SIDE), PLAIN_SIDE)
    m, n, k = max(sides["m"], min(i.m for i in options)), sides["n"], PLAIN_ROW_BYTES // like.a.bytes
    intrinsic = max((i for i in options if i.m <= m and i.n <= n), key=lambda i: i.m * i.n)
    counts = m // intrinsic.m, n // intrinsic.n, k // intrinsic.k
    return Tiling(intrinsic, counts, (1, 1), _plain(m, k, (0, 1)), _plain(n, k, (1, 0)), _plain(m, n, (0, 1)))
