"""Which bits of a loaded word a value is, however the program spells its shifts, masks and selections.

For `where(k % 2 == 1, byte >> 4, byte & 15)` the answer is "bits 0 to 3 at even k, and bits 4 to 7 at odd k". It comes
from running the program once for each k within a word, on bits that are names instead of values. Along n it is alike.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass

from .dtype import DType
from .program import Memory, Op, Program, loads, needed, number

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
    """None unless the value is, all along the axis, one whole field of 4 or 8 bits, and no two share one."""
    live = needed(program, [value])
    found = loads(tuple(program[i] for i in live))
    if len(found) != 1:
        return None
    ((op, memory),) = found
    if op.dtype not in (DType.U8, DType.I8, DType.I16, DType.I32) or memory.gather or memory.tiles:
        return None
    steps = [term.subaxis.step for term in memory.access.along(axis)]
    in_element = next((each for each in (op.dtype.bits // 8, op.dtype.bits // 4) if each in steps), None)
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
    return (
        Fields(axis, memory, op.dtype, bits, order, signs.pop())
        if len(set(order)) == len(fields) and len(signs) == 1
        else None
    )


def _field(value: _Value, bits: int) -> tuple[int, bool] | None:
    """Its position in the word, and whether it is sign-extended."""
    if not isinstance(value, tuple) or isinstance(lowest := value[0], int) or lowest[1] % bits:
        return None
    if value[:bits] != tuple(("bit", lowest[1] + i) for i in range(bits)):
        return None
    above = set(value[bits:])
    return (lowest[1] // bits, above != {0}) if above in ({0}, {value[bits - 1]}) else None


def _step(op: Op, args: list[_Value], axis: str, at: int, period: int, first_bit: int) -> _Value:
    """Every value is extended to 64 bits, as its type says."""
    if op.dtype.is_float or None in args:
        return None
    if op.kind == "constant":
        return int(number(op))
    if op.kind == "load":
        return _wrapped(tuple(("bit", first_bit + i) for i in range(64)), op.dtype)
    if op.kind == "position" and op.memory:
        access = op.memory.access
        repeats = (
            access.axes <= {axis}
            and access.advance(axis, period) == 0
            and all(isinstance(s, int) for s in access.sizes)
        )
        return _wrapped(_bits(access.at({axis: at})), op.dtype) if repeats else None
    if op.kind == "where":
        return args[1 if args[0] else 2] if isinstance(args[0], int) else None
    if op.kind == "cast":
        return _wrapped(_bits(args[0]), op.dtype) if op.dtype is not DType.BOOL else None
    if op.kind in _ON_INTEGERS and all(isinstance(each, int) for each in args):
        return _wrapped(_bits(int(_ON_INTEGERS[op.kind](*args))), op.dtype)
    if op.kind in ("shl", "shr") and isinstance(by := args[1], int) and 0 <= by < op.dtype.bits:
        bits = _bits(args[0])
        return _wrapped(((0,) * by + bits)[:64] if op.kind == "shl" else bits[by:] + bits[-1:] * by, op.dtype)
    if op.kind == "and" and any(isinstance(each, int) for each in args):
        mask, other = args if isinstance(args[0], int) else args[::-1]
        return _wrapped(
            tuple(bit if keep else 0 for keep, bit in zip(_bits(mask), _bits(other), strict=True)), op.dtype
        )
    return None


def _bits(value: _Value) -> tuple[_Bit, ...]:
    assert value is not None
    return tuple(value >> i & 1 for i in range(64)) if isinstance(value, int) else value


def _wrapped(bits: tuple[_Bit, ...], dtype: DType) -> _Value:
    kept = bits[: dtype.bits]
    extended = kept + (0 if dtype in (DType.U8, DType.BOOL) else kept[-1],) * (64 - dtype.bits)
    known = [bit for bit in extended if isinstance(bit, int)]
    return sum(bit << i for i, bit in enumerate(known)) - (known[-1] << 64) if len(known) == 64 else extended
