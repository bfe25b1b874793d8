"""The types that an opcode's suffix names, and the bit arithmetic that instructions share."""

import numpy as np

WORD = 0xFFFFFFFF
NUMPY = {
    "b16": np.uint16, "u16": np.uint16, "i16": np.int16, "f16": np.float16,
    "b32": np.uint32, "u32": np.uint32, "i32": np.int32, "f32": np.float32,
    "b64": np.uint64, "u64": np.uint64, "i64": np.int64,
}  # fmt: skip


def signed(value, bits=32):
    """A Python integer's low bits, as two's complement."""
    return (value & ((1 << bits) - 1)) - ((value >> (bits - 1) & 1) << bits)


def reversed_bits(value):
    return int(f"{int(value) & WORD:032b}"[::-1], 2)


def to_whole(values, kind):
    """Floats cut toward zero and saturated to an integer type's range. NaN gives 0."""
    limits = np.iinfo(NUMPY[kind])
    return np.nan_to_num(np.trunc(values.astype(np.float64))).clip(limits.min, limits.max)
