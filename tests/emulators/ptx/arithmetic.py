"""Instructions in which each thread computes with its own registers."""

import operator
from functools import reduce

import numpy as np

from tests.emulators.floats import to_tf32
from tests.emulators.ptx.types import NARROW_FLOATS, NUMPY, element_of, encode, flush_subnormals, size_of

ON_FLOATS = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "abs": np.abs, "neg": np.negative,
    "fma": lambda a, b, c: a.astype(np.float64) * b + c, "copysign": lambda a, b: np.copysign(b, a), "sqrt": np.sqrt,
    "rcp": np.reciprocal, "rsqrt": lambda a: 1 / np.sqrt(a), "ex2": np.exp2, "lg2": np.log2, "tanh": np.tanh,
    "sin": np.sin, "cos": np.cos,
}  # fmt: skip
ON_INTEGERS = {
    "add": np.add, "sub": np.subtract, "abs": np.abs, "neg": np.negative, "min": np.minimum, "max": np.maximum,
    "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert, "rem": np.fmod,
    "div": lambda a, b: (a - np.fmod(a, b)) // b,
}  # fmt: skip
_TO_WHOLE = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}
_UNSIGNED_TESTS = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}


def arithmetic(instruction):
    (kind,) = instruction.types
    if "f" in kind:
        return _on_floats(instruction, kind)
    if instruction.name in ("mul", "mad"):
        return _multiply_integers(instruction, kind)
    return instruction.computing(ON_INTEGERS[instruction.name], kind, kind)


def _on_floats(instruction, kind):
    element = element_of(kind)
    rounding = instruction.take("r[nzmp]") or "rn"
    flushes = instruction.take("ftz")
    saturates = instruction.take("sat")
    keeps_nan = bool(instruction.take("NaN"))
    if flushes and element == "f16":
        return None
    function = ON_FLOATS.get(instruction.name) or (lambda a, b: _extreme(a, b, instruction.name == "max", keeps_nan))
    must_widen = rounding != "rn" or element in NARROW_FLOATS  # or NumPy's own rounding would come first

    def compute(*values):
        first, *others = map(flush_subnormals, values) if flushes else values
        result = function(first.astype(np.float64) if must_widen else first, *others)
        result = np.nan_to_num(result).clip(0, 1) if saturates else result
        return encode(flush_subnormals(result) if flushes else result, element, rounding)

    return instruction.computing(compute, kind, kind, kind)


def _extreme(a, b, is_max, keeps_nan):
    """The minimum or maximum, for which +0 is greater than -0."""
    result = ((np.fmin, np.fmax), (np.minimum, np.maximum))[keeps_nan][is_max](a, b)
    return np.where((a == 0) & (b == 0), np.where(np.signbit(a) == is_max, b, a), result)


def _multiply_integers(instruction, kind):
    part = instruction.take("lo|hi|wide")
    bits = 8 * size_of(kind)
    wide_kind = f"{kind[0]}{2 * bits}"
    wide = NUMPY.get(wide_kind, object)
    if part == "lo":
        return instruction.computing(lambda a, b, c=0: a * b + c, kind, kind, kind)
    if part == "wide":
        return instruction.computing(lambda a, b, c=0: a.astype(wide) * b + c, kind, kind, wide_kind)

    def high_half(a, b, c=0):
        return (a.astype(wide) * b.astype(wide) >> bits).astype(a.dtype) + c

    return instruction.computing(high_half, kind, kind, kind)


def shift(instruction):
    """NumPy too gives zeros, or the sign, for a shift by the width or more."""
    function = np.left_shift if instruction.name == "shl" else np.right_shift
    (kind,) = instruction.types
    return instruction.computing(lambda a, by: function(a, np.minimum(by, 64).astype(a.dtype)), kind, "u32")


def funnel_shift(instruction):
    is_left = instruction.take("l|r") == "l"
    wraps = instruction.take("wrap|clamp") == "wrap"

    def compute(low, high, by):
        both = high.astype(np.uint64) << 32 | low
        by = by & 31 if wraps else np.minimum(by, 32)
        return (both << by >> 32 if is_left else both >> by).astype(np.uint32)

    return instruction.computing(compute, "b32", "b32", "b32")


def extract_field(instruction):
    (kind,) = instruction.types
    bits = 8 * size_of(kind)

    def compute(a, first, length):
        first = np.minimum(first & 255, bits - (kind[0] == "s")).astype(a.dtype)
        length = np.minimum((length & 255).astype(a.dtype), bits - first)
        return np.where(length == 0, 0, a << (bits - first - length) >> (bits - length)).astype(a.dtype)

    return instruction.computing(compute, kind, "u32", "u32")


def insert_field(instruction):
    (kind,) = instruction.types

    def compute(a, b, first, length):
        first = (first & 255).astype(a.dtype)
        field = ((np.ones_like(a) << (length & 255).astype(a.dtype)) - 1) << first
        return (b & ~field) | (a << first & field)

    return instruction.computing(compute, kind, kind, "u32", "u32")


def count_bits(instruction):
    (kind,) = instruction.types
    count = int.bit_count if instruction.name == "popc" else lambda value: 8 * size_of(kind) - value.bit_length()
    return instruction.computing(lambda a: np.array(list(map(count, a.tolist())), np.uint32), kind)


def three_input_logic(instruction):
    """Bit i of the table is the result where the inputs' bits spell i."""
    table = int(instruction.operands[4], 0)

    def compute(a, b, c):
        terms = ((a if i & 4 else ~a) & (b if i & 2 else ~b) & (c if i & 1 else ~c) for i in range(8) if table >> i & 1)
        return reduce(operator.or_, terms, np.zeros_like(a))

    return instruction.computing(compute, "b32", "b32", "b32")


def permute_bytes(instruction):
    """A nibble's low three bits pick a byte, and its top bit spreads that byte's sign."""
    nibbles = np.arange(0, 16, 4, dtype=np.uint32)

    def compute(low, high, selector):
        picks = selector[:, None] >> nibbles
        picked = ((high.astype(np.uint64) << 32 | low)[:, None] >> (picks & 7) * 8).astype(np.uint8)
        return np.where(picks & 8, (picked >> 7) * 255, picked).view(np.uint32)[:, 0]

    return instruction.computing(compute, "b32", "b32", "b32")


def compare(instruction):
    test = instruction.take("(eq|ne|lt|le|gt|ge)u?|lo|ls|hi|hs|num|nan")
    test = _UNSIGNED_TESTS.get(test, test)
    joined_by = instruction.take("and|or|xor")
    flushes = instruction.take("ftz")
    kind = instruction.types[0]
    puts = [instruction.setter(name) for name in instruction.operands[0].split("|")]
    sides = [instruction.value(operand, kind) for operand in instruction.operands[1:3]]
    joined_to = joined_by and instruction.bits(instruction.operands[3], "pred")

    def step(block, active):
        a, b = (flush_subnormals(side(block.registers)) if flushes else side(block.registers) for side in sides)
        if "f" not in kind:
            result = getattr(operator, test)(a, b)
        elif test in ("num", "nan"):
            result = (np.isnan(a) | np.isnan(b)) == (test == "nan")
        else:
            result = np.where(np.isnan(a) | np.isnan(b), test.endswith("u"), getattr(operator, test[:2])(a, b))
        results = (result[::2], result[1::2]) if kind.endswith("x2") else (result, ~result)
        if joined_by:
            results = [ON_INTEGERS[joined_by](result, joined_to(block.registers)) for result in results]
        for put, result in zip(puts, results, strict=False):
            put(block.registers, result, active)

    return step


def select(instruction):
    kind = instruction.types[0]
    return instruction.computing(lambda a, b, takes_a: np.where(takes_a, a, b), kind, kind, "pred", as_bits=True)


def move(instruction):
    """It also packs a vector of registers into one, or unpacks it."""
    (kind,) = instruction.types
    destination, source = instruction.operands
    if instruction.name == "cvta":
        instruction.take("to")
        if not instruction.take("global|param"):
            return None
    if isinstance(source, list):
        put = instruction.setter(destination)
        parts = [instruction.bits(part, f"b{8 * size_of(kind) // len(source)}") for part in source]

        def pack(block, active):
            put(block.registers, np.stack([part(block.registers) for part in parts], 1).ravel(), active)

        return pack
    if not isinstance(destination, list):
        return instruction.computing(lambda a: a, kind, as_bits=True)
    puts = [instruction.setter(name) for name in destination]
    whole = instruction.bits(source, kind)

    def unpack(block, active):
        parts = whole(block.registers).view(f"u{size_of(kind) // len(puts)}").reshape(-1, len(puts)).T.copy()
        for put, part in zip(puts, parts, strict=True):
            put(block.registers, part, active)

    return unpack


def convert(instruction):
    """With two sources, the first goes to the high half of a packed result."""
    result_kind, kind = instruction.types
    to_whole = _TO_WHOLE.get(instruction.take("r[nzmp]i"))
    rounding = instruction.take("r[nzmp]|rna") or "rn"
    flushes = instruction.take("ftz")
    saturates = instruction.take("sat")
    if element_of(result_kind) in ("e4m3", "e5m2"):
        instruction.take("satfinite")

    def compute(values, low=None):
        values = values if low is None else np.stack([low, values], 1).ravel()
        values = flush_subnormals(values) if flushes else values
        values = to_whole(values) if to_whole else values
        if result_kind[0] in "us":
            limits = np.iinfo(NUMPY[result_kind])
            if to_whole or saturates:
                values = np.nan_to_num(values.astype(np.float64)).clip(limits.min, limits.max)
            return values.astype(NUMPY[result_kind])
        if result_kind == "tf32":
            return to_tf32(values.view(np.uint32), ties_away=rounding == "rna")
        values = values.astype(np.float64) if kind[0] in "us" else values
        return encode(np.nan_to_num(values).clip(0, 1) if saturates else values, element_of(result_kind), rounding)

    return instruction.computing(compute, kind, kind)


DECODERS = {
    **dict.fromkeys([*ON_FLOATS, *ON_INTEGERS, "mad"], arithmetic),
    "shl": shift,
    "shr": shift,
    "shf": funnel_shift,
    "bfe": extract_field,
    "bfi": insert_field,
    "popc": count_bits,
    "clz": count_bits,
    "lop3": three_input_logic,
    "prmt": permute_bytes,
    "setp": compare,
    "selp": select,
    "mov": move,
    "cvta": move,
    "cvt": convert,
}
