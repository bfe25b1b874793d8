"""CDNA's dense MFMA instructions: 47 operations, spelled for each architecture that has them."""

import itertools
from typing import NamedTuple

from torch_mma_backend.ir import DType
from torch_mma_backend.targets.intrinsic import Axis, Intrinsic, LaneLayout, Layouts, Opcode

LANES = 64
GENERATIONS = ("gfx908", "gfx90a", "gfx942", "gfx950")

_INPUTS = {
    "f16": DType.F16,
    "bf16": DType.BF16,
    "bf16.1k": DType.BF16,
    "xf32": DType.TF32,
    "f32": DType.F32,
    "f64": DType.F64,
    "i8": DType.I8,
}
_ACCUMULATORS = {"i8": "i32", "f64": "f64"}
_FP8_PAIRS = tuple(itertools.product(("fp8", "bf8"), repeat=2))


class _Operation(NamedTuple):
    inputs: str
    size: int  # m and n
    k: int
    blocks: int
    first: str
    last: str


def _group(inputs: str, first: str, last: str, *shapes: tuple[int, int, int]) -> list[_Operation]:
    return [_Operation(inputs, *shape, first, last) for shape in shapes]


# Shapes are (m and n, k, blocks).
_SINGLE_X4 = (16, 16, 1), (32, 8, 1)
_BLOCKED_X4 = (4, 4, 16), (16, 4, 4), (32, 4, 2)
_OPERATIONS = (
    *_group("f16", "gfx950", "gfx950", (16, 32, 1), (32, 16, 1)),
    *_group("f16", "gfx908", "gfx950", *_SINGLE_X4, *_BLOCKED_X4),
    *_group("bf16", "gfx950", "gfx950", (16, 32, 1), (32, 16, 1)),
    *_group("bf16.1k", "gfx90a", "gfx950", *_SINGLE_X4, *_BLOCKED_X4),
    *_group("bf16", "gfx908", "gfx90a", (16, 8, 1), (32, 4, 1), (4, 2, 16), (16, 2, 4), (32, 2, 2)),
    *_group("xf32", "gfx942", "gfx942", (16, 8, 1), (32, 4, 1)),
    *_group("f32", "gfx908", "gfx950", (16, 4, 1), (32, 2, 1), (4, 1, 16), (16, 1, 4), (32, 1, 2)),
    *_group("f64", "gfx90a", "gfx950", (16, 4, 1), (4, 4, 4)),
    *_group("i8", "gfx950", "gfx950", (16, 64, 1), (32, 32, 1)),
    *_group("i8", "gfx942", "gfx950", (16, 32, 1), (32, 16, 1)),
    *_group("i8", "gfx908", "gfx90a", *_SINGLE_X4),
    *_group("i8", "gfx908", "gfx950", *_BLOCKED_X4),
    *_group("f8f6f4", "gfx950", "gfx950", (16, 128, 1), (32, 64, 1)),
    *(op for a, b in _FP8_PAIRS for op in _group(f"{a}.{b}", "gfx942", "gfx950", (16, 32, 1), (32, 16, 1))),
)


def layouts(size: int, k: int, blocks: int, c: DType) -> Layouts:
    """Neighbouring lanes take neighbouring rows of A and columns of B and C.

    The lanes that remain go to the blocks and then to K. In C they go down the rows, four rows to a lane
    (one for f64), and only then to the blocks.
    """
    across = Axis(thread=size, stride=1)
    groups = LANES // size
    k_lanes = groups // blocks
    along_k = Axis(thread=k_lanes, stride=size * blocks if k_lanes > 1 else 0, element=k // k_lanes)
    run = 1 if c is DType.F64 else 4
    row_lanes = min(groups, size // run)
    block_lanes = groups // row_lanes
    rows = Axis(size // (row_lanes * run), row_lanes, size * block_lanes if row_lanes > 1 else 0, run)
    a_blocks = [Axis(thread=blocks, stride=size)] if blocks > 1 else []
    c_blocks = [Axis(blocks // block_lanes, block_lanes, size if block_lanes > 1 else 0)] if blocks > 1 else []
    a = LaneLayout(LANES, (*a_blocks, across, along_k))
    return Layouts(a, a.transposed(), LaneLayout(LANES, (*c_blocks, rows, across)))


def catalogue(arch: str) -> tuple[Intrinsic, ...]:
    age = GENERATIONS.index
    present = [op for op in _OPERATIONS if age(op.first) <= age(arch) <= age(op.last)]
    return tuple(record for op in present for record in _records(op, present, arch))


def _records(op: _Operation, present: list[_Operation], arch: str) -> list[Intrinsic]:
    """Return an operation's record. f8f6f4 takes its types as modifiers, so it has one per pair, and scaled ones."""
    accumulator = _ACCUMULATORS.get(op.inputs, "f32")
    c = DType[accumulator.upper()]
    shape = f"{op.size}x{op.size}x{op.k}"
    if arch in ("gfx908", "gfx90a"):
        name = f"{accumulator}_{shape}{op.inputs.replace('.', '_')}"
    else:
        blocks = f"_{op.blocks}b" if op.blocks > 1 else ""
        name = f"{accumulator}_{shape}{blocks}_{op.inputs.removesuffix('.1k').replace('.', '_')}"
    prefix = "llvm.amdgcn.mfma.scale" if op.inputs == "f8f6f4" else "llvm.amdgcn.mfma"
    separator = "" if op.first in ("gfx908", "gfx90a") else "."

    def record(name: str, a: DType, b: DType, reachable: bool, reach: str, scaled: bool = False) -> Intrinsic:
        return Intrinsic.of(
            name,
            Opcode.MFMA,
            (op.size, op.size, op.k),
            (a, b, c),
            blocks=op.blocks,
            scaled=scaled,
            layouts=layouts(op.size, op.k, op.blocks, c),
            reachable=reachable,
            reach=reach,
            operation=f"{prefix}.{accumulator}.{shape}{separator}{op.inputs}",
        )

    records = [record(f"v_mfma_{name}", a, b, *_reach(op, present, arch)) for a, b in _types(op, arch)]
    if op.inputs == "f8f6f4":
        records += [record(f"v_mfma_scale_{name}", a, a, True, "tl.dot_scaled", True) for a in (DType.E4M3, DType.E2M1)]
    return records


def _types(op: _Operation, arch: str) -> list[tuple[DType, DType]]:
    if op.inputs in _INPUTS:
        return [(_INPUTS[op.inputs],) * 2]
    kinds = (DType.E4M3FNUZ, DType.E5M2FNUZ) if arch == "gfx942" else (DType.E4M3, DType.E5M2)
    fp8 = dict(zip(("fp8", "bf8"), kinds, strict=True))
    return [(fp8[a], fp8[b]) for a, b in _FP8_PAIRS if op.inputs in ("f8f6f4", f"{a}.{b}")]


def _reach(op: _Operation, present: list[_Operation], arch: str) -> tuple[bool, str]:
    if op.blocks not in (1, 16):
        return False, "Triton uses no multi-block MFMA but the 16-block 4x4 ones"
    if op.size == 4:
        how = "tl.dot on a tile with 4 or 8 rows and 64 or more columns, or the reverse"
    else:
        how = f"tl.dot with matrix_instr_nonkdim={op.size}"
    if op.inputs == "xf32":
        how += ' and input_precision="tf32"'
    types = set(_types(op, arch))
    deeper = [
        other.k
        for other in present
        if (other.size, other.blocks) == (op.size, op.blocks) and other.k > op.k and types <= set(_types(other, arch))
    ]
    if deeper and op.size == 4:
        return False, "Triton uses only the deepest 4x4 instruction of a type"
    return True, f"{how}, where the K tile is under {min(deeper)}" if deeper else how
