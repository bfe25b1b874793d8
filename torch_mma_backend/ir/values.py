"""What is known of a program's values before it runs: their ranges, and which bits of a loaded word they are.

That holds however the program spells its shifts, masks and selections.
For `where(k % 2 == 1, byte >> 4, byte & 15)` the answer is "bits 0 to 3 at even k, and bits 4 to 7 at odd k". It comes
from running the program once for each k within a word, on bits that are names instead of values. Along n it is alike.
"""

import math
import operator
import struct
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import torch

from .dtype import DType
from .program import Builder, Memory, Op, Program, axes_of, loads, needed, number
from .sizes import bounds, is_static

Range = tuple[int, int]

# Every whole number up to this size is exact. f32 may be multiplied as tf32, which has the bits of f16.
EXACT = {DType.BF16: 2**8, DType.F16: 2**11, DType.F32: 2**11, DType.F64: 2**53}
WORD_BITS = 32

# A value is a known integer, or its bits from the lowest. A bit is 0, 1, or ("bit", its position in the word).
_Bit = int | tuple[str, int]
_Value = int | tuple[_Bit, ...] | None
_ON_INTEGERS: dict[str, Callable[..., int]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "xor", "eq", "ne", "lt", "le", "gt", "ge")},
    "and": operator.and_,
    "or": operator.or_,
    "maximum": max,
    "minimum": min,
}


def whole_range(program: Program, value: int) -> Range | None:
    """Returns the least and the greatest that a value can be, if it is always whole, as quantised codes are."""
    return _whole_ranges(program)[value]


def holds_exactly(dtype: DType, program: Program, value: int) -> bool:
    """Returns whether a value is a code that the type holds: an fp8 number, or a small whole one."""
    op = program[value]
    if op.kind == "cast" and op.dtype.is_float and program[op.args[0]].dtype.is_float:
        return op.dtype.bits >= 16 and holds_exactly(dtype, program, op.args[0])
    codes = whole_range(program, value)
    return op.dtype.is_fp8 or (codes is not None and max(map(abs, codes)) <= EXACT[dtype])


def is_power_of_two(program: Program, value: int) -> bool:
    """Returns whether a value is an f32 with no bit of its mantissa set, or a conversion of one to bf16 and back."""
    while (op := program[value]).kind == "cast" and op.dtype in (DType.BF16, DType.F32):
        value = op.args[0]
    return op.dtype is DType.F32 and trailing_zeros(program, value) >= 23


def packed_operations(operand: Program) -> int:
    """Counts the arithmetic along k of a bf16 operand, if all of it takes two elements at a time, as `x * gain` does.

    That is an addition or a multiplication of bf16 values, whose result is rounded to bf16. Any other op makes it 0.
    """

    def is_bf16(value: int) -> bool:
        op = operand[value]
        if op.kind == "constant":
            return trailing_zeros(operand, value) >= 16
        return op.kind == "cast" and operand[op.args[0]].dtype is DType.BF16

    along_k = [op for op, axes in zip(operand, axes_of(operand), strict=True) if "k" in axes]
    if operand[-1].dtype is not DType.BF16 or any(op.memory and op.dtype is not DType.BF16 for op in along_k):
        return 0
    arithmetic = [op for op in along_k if op.kind not in ("load", "cast")]
    is_packed = all(op.kind in ("add", "sub", "mul") and all(map(is_bf16, op.args)) for op in arithmetic)
    return len(arithmetic) if is_packed else 0


def squares_a_bf16_matrix(program: Program) -> bool:
    """Returns whether a statistic's terms are the exact squares of a bf16 tensor's elements, as a dot gives them."""
    if [(op.kind, op.dtype) for op in program] != [("load", DType.BF16), ("cast", DType.F32), ("mul", DType.F32)]:
        return False
    return program[-1].args == (1, 1) and axes_of(program)[0] >= {"m", "k"}


def greatest_value(program: Program) -> float:
    """Bounds a program of statistics that are never negative, such as a norm's scale. Infinity means no bound.

    `rsqrt(s / 4096 + 1e-6)` is at most 1,000. With no epsilon, or with a tensor in it, it has no bound.
    """
    spans: list[tuple[float, float]] = []
    for op in program:
        low, high = _span(op, *(spans[arg] for arg in op.args))
        if not (op.dtype.is_float or op.kind == "size") or not 0 <= low <= high:
            return math.inf
        spans.append((rounded(low, op.dtype), rounded(high, op.dtype)))
    return spans[-1][1]


def _span(op: Op, *args: tuple[float, float]) -> tuple[float, float]:
    """Returns the least and the greatest of an op whose arguments are never negative. They are NaN if unknown."""
    lows = [low for low, _ in args]
    highs = [high for _, high in args]
    match op.kind:
        case "statistic":
            return 0, math.inf
        case "constant":
            return number(op), number(op)
        case "size":
            return bounds(op.size)
        case "cast" | "add":
            return sum(lows), sum(highs)
        case "mul":
            return math.prod(lows), math.prod(highs)
        case "div":
            return lows[0] * _inverse(highs[1]), highs[0] * _inverse(lows[1])
        case "sqrt":
            return math.sqrt(lows[0]), math.sqrt(highs[0])
        case "rsqrt":
            return _inverse(math.sqrt(highs[0])), _inverse(math.sqrt(lows[0]))
        case "maximum":
            return max(lows), max(highs)
    return math.nan, math.nan


def rounded(value: float, dtype: DType) -> float:
    """Returns the nearest number that a float type holds. An integer type leaves the value as it is."""
    builder = Builder()
    return number(builder.ops[builder.constant(float(value), dtype)]) if dtype.is_float else value


def _inverse(value: float) -> float:
    return 1 / value if value else math.inf


def trailing_zeros(program: Program, value: int) -> int:
    """Counts the lowest bits of a 32-bit value that are always 0. An f32 with 16 of them is a bf16."""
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
    """Returns the range that the op would have if its type were wide enough."""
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


@dataclass(frozen=True)
class Fields:
    """Codes that lie side by side in 32-bit words."""

    axis: str  # along which they do: k, or n
    memory: Memory
    dtype: DType  # of the tensor's elements, of which a word may hold several
    bits: int  # of a code
    order: tuple[int, ...]  # for each position within a word, which field it is, counted from the lowest bits
    signed: bool


def fields_of(program: Program, value: int, axis: str = "k") -> Fields | None:
    """Finds the fields of 4 or 8 bits that a value unpacks, if each position of the axis has a whole one of its own."""
    live = needed(program, [value])
    found = loads(tuple(program[i] for i in live))
    if len(found) != 1:
        return None
    ((op, memory),) = found
    if op.dtype not in (DType.U8, DType.I8, DType.I16, DType.I32) or memory.gather or memory.tiles:
        return None
    steps = [term.subaxis.step for term in memory.access.along(axis)]
    in_element = next((count for count in (op.dtype.bits // 8, op.dtype.bits // 4) if count in steps), None)
    if in_element is None:
        return None
    bits = op.dtype.bits // in_element
    steps.remove(in_element)
    if not all(isinstance(step, int) and step % (WORD_BITS // bits) == 0 for step in steps):
        return None
    fields = []
    for at in range(WORD_BITS // bits):
        values: dict[int, _Value] = {}
        for i in live:
            args = [values[arg] for arg in program[i].args]
            first_bit = at // in_element * op.dtype.bits
            values[i] = _step(program[i], args, axis, at, WORD_BITS // bits, first_bit)
        fields.append(_field(values[value], bits))
    order = tuple(field[0] for field in fields if field)
    signs = {field[1] for field in fields if field}
    is_whole = len(set(order)) == len(fields) and len(signs) == 1
    return Fields(axis, memory, op.dtype, bits, order, signs.pop()) if is_whole else None


def _field(value: _Value, bits: int) -> tuple[int, bool] | None:
    """Returns which field of the word a value is, and whether it is sign-extended."""
    if not isinstance(value, tuple) or isinstance(lowest := value[0], int) or lowest[1] % bits:
        return None
    if value[:bits] != tuple(("bit", lowest[1] + i) for i in range(bits)):
        return None
    above = set(value[bits:])
    return (lowest[1] // bits, above != {0}) if above in ({0}, {value[bits - 1]}) else None


def _step(op: Op, args: list[_Value], axis: str, at: int, period: int, first_bit: int) -> _Value:
    """Runs one op on named bits, at position `at` of the axis. The result is extended to 64 bits, as its type says."""
    if op.dtype.is_float or None in args:
        return None
    if op.kind == "constant":
        return int(number(op))
    if op.kind == "load":
        return _wrapped(tuple(("bit", first_bit + i) for i in range(64)), op.dtype)
    if op.kind == "position" and op.memory:
        access = op.memory.access
        repeats = access.axes <= {axis} and access.advance(axis, period) == 0 and all(map(is_static, access.sizes))
        return _wrapped(_bits(access.at({axis: at})), op.dtype) if repeats else None
    if op.kind == "where":
        return args[1 if args[0] else 2] if isinstance(args[0], int) else None
    if op.kind == "cast":
        return _wrapped(_bits(args[0]), op.dtype) if op.dtype is not DType.BOOL else None
    if op.kind in _ON_INTEGERS and all(isinstance(arg, int) for arg in args):
        return _wrapped(_bits(int(_ON_INTEGERS[op.kind](*args))), op.dtype)
    if op.kind in ("shl", "shr") and isinstance(by := args[1], int) and 0 <= by < op.dtype.bits:
        bits = _bits(args[0])
        return _wrapped(((0,) * by + bits)[:64] if op.kind == "shl" else bits[by:] + bits[-1:] * by, op.dtype)
    if op.kind == "and" and any(isinstance(arg, int) for arg in args):
        mask, other = args if isinstance(args[0], int) else args[::-1]
        masked = (bit if keep else 0 for keep, bit in zip(_bits(mask), _bits(other), strict=True))
        return _wrapped(tuple(masked), op.dtype)
    return None


def _bits(value: _Value) -> tuple[_Bit, ...]:
    assert value is not None
    return tuple(value >> i & 1 for i in range(64)) if isinstance(value, int) else value


def _wrapped(bits: tuple[_Bit, ...], dtype: DType) -> _Value:
    kept = bits[: dtype.bits]
    extended = kept + (0 if dtype in (DType.U8, DType.BOOL) else kept[-1],) * (64 - dtype.bits)
    known = [bit for bit in extended if isinstance(bit, int)]
    return sum(bit << i for i, bit in enumerate(known)) - (known[-1] << 64) if len(known) == 64 else extended
