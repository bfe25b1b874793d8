"""The float formats that NumPy lacks. They are written apart from the interpreter's, which they check."""

import numpy as np

_BYTES = np.arange(256)


def _e4m3(bias):
    """The value of each byte, as if none meant NaN."""
    exponent = _BYTES >> 3 & 15
    mantissa = (_BYTES & 7) / 8 + (exponent > 0)
    sign = np.where(_BYTES & 128, -1, 1)
    return (sign * mantissa * 2.0 ** (np.maximum(exponent, 1) - bias)).astype(np.float32)


with np.errstate(all="ignore"):
    VALUES = {  # of each bit pattern, as f32
        "f16": np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32),
        "bf16": (np.arange(2**16, dtype=np.uint32) << 16).view(np.float32),
        "e5m2": (_BYTES.astype(np.uint16) << 8).view(np.float16).astype(np.float32),
        "e4m3": np.where(_BYTES & 127 == 127, np.float32("nan"), _e4m3(bias=7)),
        "e4m3fnuz": np.where(_BYTES == 128, np.float32("nan"), _e4m3(bias=8)),
    }
_FINITE_MAGNITUDES = {"e4m3": 127, "e5m2": 124, "e4m3fnuz": 128}


def to_fp8(values, kind):
    """The bytes of the nearest values, ties to even. It saturates."""
    magnitudes = VALUES[kind][: _FINITE_MAGNITUDES[kind]].astype(np.float64)
    middles = (magnitudes[1:] + magnitudes[:-1]) / 2
    below = middles.searchsorted(abs(values), "left")
    above = middles.searchsorted(abs(values), "right")
    codes = np.where(below & 1, above, below) | np.signbit(values) << 7
    if kind == "e4m3fnuz":  # it has no -0, and that byte is its NaN
        return np.where(np.isnan(values), 128, np.where(codes == 128, 0, codes)).astype(np.uint8)
    return np.where(np.isnan(values), 127, codes).astype(np.uint8)


def to_bf16(values):
    """The bits of the nearest values, ties to even."""
    near = values.astype(np.float32)
    bits = near.view(np.uint32)
    if values.dtype != np.float32:  # round to odd first, so that rounding again is like rounding once
        bits = (bits - (abs(near) > abs(values))) | (near != values)
    return np.where(np.isnan(near), 0x7FFF, (bits + (0x7FFF + (bits >> 16 & 1))) >> 16).astype(np.uint16)


def to_tf32(bits, ties_away=False):
    """An f32's bits, rounded to the nearest value with 10 bits of mantissa."""
    half = np.uint32(0x1000) if ties_away else 0xFFF + (bits >> 13 & 1)
    return np.where(np.isnan(bits.view(np.float32)), bits, (bits + half) & np.uint32(0xFFFFE000))
