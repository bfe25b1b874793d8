"""What is known of a program's values before it runs."""

import struct
from functools import lru_cache

import torch

from .dtype import DType
from .program import Op, Program, number

Range = tuple[int, int]

# Every whole number up to this size is exact. f32 may be multiplied as tf32, which has the bits of f16.
EXACT = {DType.BF16: 2**8, DType.F16: 2**11, DType.F32: 2**11, DType.F64: 2**53}


def whole_range(program: Program, value: int) -> Range | None:
    """The least and the greatest that a value can be, if it is always a whole number, as quantised codes are."""
    return _whole_ranges(program)[value]


def holds_exactly(dtype: DType, program: Program, value: int) -> bool:
    """Whether a value is a code that the type holds: an fp8 number, or a small whole one."""
    op = program[value]
    if op.kind == "cast" and op.dtype.is_float and program[op.args[0]].dtype.is_float:
        return op.dtype.bits >= 16 and holds_exactly(dtype, program, op.args[0])
    codes = whole_range(program, value)
    return op.dtype.is_fp8 or (codes is not None and max(map(abs, codes)) <= EXACT[dtype])


def is_power_of_two(program: Program, value: int) -> bool:
    """Whether a value is an f32 with no bit of its mantissa set, or a conversion of one to bf16 and back."""
    while (op := program[value]).kind == "cast" and op.dtype in (DType.BF16, DType.F32):
        value = op.args[0]
    return op.dtype is DType.F32 and trailing_zeros(program, value) >= 23


def trailing_zeros(program: Program, value: int) -> int:
    """How many of a 32-bit value's lowest bits are always 0. An f32 with 16 of them is a bf16."""
    op = program[value]
    if op.dtype not in (DType.I32, DType.F32):
        return 0
    if op.kind == "constant":
        bits = int.from_bytes(struct.pack(">f", number(op))) if op.dtype.is_float else int(number(op))
        return (bits & -bits).bit_length() - 1 if bits else 32
    if op.kind == "shl" and (by := program[op.args[1]]).kind == "constant":
        return int(number(by))
    if op.kind == "and":
        return max(trailing_zeros(program, arg) for arg in op.args)
    if op.kind in ("bitcast", "maximum", "minimum", "where"):
        return min(trailing_zeros(program, arg) for arg in op.args[-2:])
    return 0


@lru_cache(maxsize=256)
def _whole_ranges(program: Program) -> list[Range | None]:
    ranges: list[Range | None] = []
    for op in program:
        ranges.append(_within_type(op.dtype, _unwrapped(op, [ranges[arg] for arg in op.args])))
    return ranges


def _within_type(dtype: DType, found: Range | None) -> Range | None:
    if dtype.is_float:
        return found if found and max(map(abs, found)) <= EXACT.get(dtype, 0) else None
    limits = (0, 1) if dtype is DType.BOOL else (torch.iinfo(dtype.torch).min, torch.iinfo(dtype.torch).max)
    return found if found and limits[0] <= found[0] and found[1] <= limits[1] else limits


def _unwrapped(op: Op, arguments: list[Range | None]) -> Range | None:
    """The range if the type were wide enough."""
    if op.kind == "constant":
        return (int(number(op)),) * 2 if float(number(op)).is_integer() else None
    if op.kind == "checked" and op.memory and op.memory.gather and isinstance(op.memory.gather.size, int):
        return 0, op.memory.gather.size - 1
    if op.kind not in ("cast", "add", "sub", "and", "shr", "where"):
        return None
    if op.kind == "cast":
        return arguments[0]
    left, right = arguments[-2:]
    if left is None or right is None:
        return None
    match op.kind:
        case "add":
            return left[0] + right[0], left[1] + right[1]
        case "sub":
            return left[0] - right[1], left[1] - right[0]
        case "where":
            return min(left[0], right[0]), max(left[1], right[1])
        case "shr":
            return (left[0] >> right[0], left[1] >> right[0]) if right[0] == right[1] >= 0 else None
    masks = [high for low, high in (left, right) if low >= 0]
    return (0, min(masks)) if masks else None
