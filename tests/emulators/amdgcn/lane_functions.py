"""The vector instructions that compute one value in each lane from that lane's sources, as a table."""

import operator
from typing import NamedTuple

import numpy as np

from tests.emulators.amdgcn.types import reversed_bits, to_whole
from tests.emulators.floats import VALUES, to_bf16

_U24 = 0xFFFFFF


class LaneFunction(NamedTuple):
    result: str
    sources: list[str]
    compute: object


def fma(a, b, c):
    return a.astype(np.float64) * b + c


def _same(a):
    return a


def _i24(a):
    return a << 8 >> 8


def _pack(low, high):
    return low.view(np.uint16) | high.view(np.uint16).astype(np.uint32) << 16


def _f16_toward_zero(values):
    nearest = values.astype(np.float16)
    return nearest.view(np.uint16) - (abs(nearest.astype(np.float32)) > abs(values))


def _permute_bytes(high, low, selector):
    """A selector's byte picks one of the eight bytes, or from 8 on a half word's sign, then 0, and from 13 on 255."""
    choices = np.zeros((len(high), 256), np.uint8)
    choices[:, :8] = np.stack([low, high], 1).view(np.uint8)
    choices[:, 8:12] = (choices[:, 1:8:2] >> 7) * 255
    choices[:, 13:] = 255
    return np.take_along_axis(choices, selector.copy().view(np.uint8).reshape(-1, 4), 1).copy().view(np.uint32)[:, 0]


def _extract_field(value, first, length):
    """It extends the sign if `value` is signed."""
    first = first & 31
    length = np.minimum(length & 31, 32 - first)
    at_the_top = value << ((32 - first - length) & 31).view(value.dtype)
    return np.where(length, at_the_top >> ((32 - length) & 31).view(value.dtype), 0)


def _dot2_bf16(a, b, addend):
    values = VALUES["bf16"].astype(np.float64)
    return to_bf16(values[a & 0xFFFF] * values[b & 0xFFFF] + values[a >> 16] * values[b >> 16] + values[addend])


# The names, without "v_"; the types of the result and of each source; and the function.
_ROWS = [
    ("mov_b32 accvgpr_read_b32 accvgpr_write_b32 accvgpr_mov_b32", "b32 b32", _same),
    ("mov_b16", "b16 b16", _same),
    ("mov_b64", "b64 b64", _same),
    # Bits
    ("not_b32", "b32 b32", np.invert),
    ("bfrev_b32", "b32 b32", lambda a: np.array([reversed_bits(value) for value in a])),
    ("or3_b32", "b32 b32 b32 b32", lambda a, b, c: a | b | c),
    ("xor3_b32", "b32 b32 b32 b32", lambda a, b, c: a ^ b ^ c),
    ("and_or_b32", "b32 b32 b32 b32", lambda a, b, c: (a & b) | c),
    ("bfe_u32", "u32 u32 u32 u32", _extract_field),
    ("bfe_i32", "i32 i32 u32 u32", _extract_field),
    ("bfi_b32", "b32 b32 b32 b32", lambda mask, a, b: (mask & a) | (~mask & b)),
    ("perm_b32", "b32 b32 b32 b32", _permute_bytes),
    ("alignbit_b32", "b32 b32 b32 b32", lambda high, low, by: (high.astype(np.uint64) << 32 | low) >> (by & 31)),
    ("pack_b32_f16", "b32 f16 f16", _pack),
    # Shifts
    ("lshlrev_b16", "b16 b16 b16", lambda by, a: a << (by & 15)),
    ("lshrrev_b16", "b16 b16 b16", lambda by, a: a >> (by & 15)),
    ("ashrrev_i16", "i16 i16 i16", lambda by, a: a >> (by & 15)),
    ("lshlrev_b32", "b32 b32 b32", lambda by, a: a << (by & 31)),
    ("lshrrev_b32", "b32 b32 b32", lambda by, a: a >> (by & 31)),
    ("ashrrev_i32", "i32 i32 i32", lambda by, a: a >> (by & 31)),
    ("lshlrev_b64", "b64 b32 b64", lambda by, a: a << (by & 63)),
    ("lshrrev_b64", "b64 b32 b64", lambda by, a: a >> (by & 63)),
    ("ashrrev_i64", "i64 b32 i64", lambda by, a: a >> (by & 63)),
    ("lshl_or_b32", "b32 b32 b32 b32", lambda a, by, c: a << (by & 31) | c),
    ("lshl_add_u32", "u32 u32 u32 u32", lambda a, by, c: (a << (by & 31)) + c),
    ("lshl_add_u64", "u64 u64 u32 u64", lambda a, by, c: (a << (by & 7)) + c),
    ("add_lshl_u32", "u32 u32 u32 u32", lambda a, b, by: (a + b) << (by & 31)),
    # Integers
    ("add3_u32", "u32 u32 u32 u32", lambda a, b, c: a + b + c),
    ("xad_u32", "u32 u32 u32 u32", lambda a, b, c: (a ^ b) + c),
    ("mul_lo_u16", "u16 u16 u16", np.multiply),
    ("mad_legacy_u16 mad_u16", "u16 u16 u16 u16", lambda a, b, c: a * b + c),
    ("mul_lo_u32", "u32 u32 u32", np.multiply),
    ("mul_hi_u32", "u32 u32 u32", lambda a, b: a.astype(np.uint64) * b >> 32),
    ("mul_hi_i32", "i32 i32 i32", lambda a, b: a.astype(np.int64) * b >> 32),
    ("mul_u32_u24", "u32 u32 u32", lambda a, b: (a & _U24) * (b & _U24)),
    ("mad_u32_u24", "u32 u32 u32 u32", lambda a, b, c: (a & _U24) * (b & _U24) + c),
    ("mul_i32_i24", "i32 i32 i32", lambda a, b: _i24(a) * _i24(b)),
    ("mad_i32_i24", "i32 i32 i32 i32", lambda a, b, c: _i24(a) * _i24(b) + c),
    # Conversions. Writing a result converts it to the result's type.
    ("cvt_f16_f32", "f16 f32", _same),
    ("cvt_f32_f16", "f32 f16", _same),
    ("cvt_f32_i32", "f32 i32", _same),
    ("cvt_f32_u32", "f32 u32", _same),
    ("cvt_f16_i16", "f16 i16", _same),
    ("cvt_f16_u16", "f16 u16", _same),
    ("cvt_i32_f32", "i32 f32", lambda a: to_whole(a, "i32")),
    ("cvt_u32_f32", "u32 f32", lambda a: to_whole(a, "u32")),
    *((f"cvt_f32_ubyte{i}", "f32 u32", lambda a, i=i: a >> 8 * i & 255) for i in range(4)),
    ("cvt_pk_f16_f32", "b32 f32 f32", lambda a, b: _pack(a.astype(np.float16), b.astype(np.float16))),
    ("cvt_pk_bf16_f32", "b32 f32 f32", lambda a, b: _pack(to_bf16(a), to_bf16(b))),
    ("cvt_pkrtz_f16_f32 cvt_pk_rtz_f16_f32", "b32 f32 f32", lambda a, b: _pack(*map(_f16_toward_zero, (a, b)))),
    # Floats. The third source of an fmac is its destination.
    ("fma_f32 fmac_f32 fmaak_f32 fmamk_f32 div_fmas_f32", "f32 f32 f32 f32", fma),
    ("fma_f16 fmac_f16 fmaak_f16 fmamk_f16", "f16 f16 f16 f16", fma),
    ("dot2_bf16_bf16", "b16 b32 b32 b16", _dot2_bf16),
    ("exp_f32", "f32 f32", np.exp2),
    ("log_f32", "f32 f32", np.log2),
    ("rcp_f32 rcp_iflag_f32", "f32 f32", np.reciprocal),
    ("sqrt_f32", "f32 f32", np.sqrt),
    ("rsq_f32", "f32 f32", lambda a: 1 / np.sqrt(a)),
    ("rndne_f32", "f32 f32", np.rint),
    ("trunc_f32", "f32 f32", np.trunc),
    ("floor_f32", "f32 f32", np.floor),
    ("ldexp_f32", "f32 f32 i32", np.ldexp),
    # The last step of a division. The scaling of the steps before it is not modelled.
    ("div_fixup_f32", "f32 f32 f32 f32", lambda estimate, divisor, dividend: dividend / divisor),
]
_EXTREMES = {"max": np.fmax, "min": np.fmin, "maximum": np.maximum, "minimum": np.minimum}
_OF_TWO = {
    "add": np.add, "sub": np.subtract, "subrev": lambda a, b: b - a, "mul": np.multiply,
    "and": operator.and_, "or": operator.or_, "xor": operator.xor, **_EXTREMES,
}  # fmt: skip
_OF_THREE = {
    **{f"{name}3": lambda a, b, c, pick=pick: pick(pick(a, b), c) for name, pick in _EXTREMES.items()},
    "med3": lambda a, b, c: np.fmax(np.fmin(a, b), np.fmin(np.fmax(a, b), c)),
}

LANE_FUNCTIONS = {
    **{
        f"{name}_{kind}": LaneFunction(kind, [kind] * sources, compute)
        for kind in ("b16", "u16", "i16", "f16", "b32", "u32", "i32", "f32")
        for sources, functions in ((2, _OF_TWO), (3, _OF_THREE))
        for name, compute in functions.items()
    },
    **{
        name: LaneFunction(kinds.split()[0], kinds.split()[1:], compute)
        for names, kinds, compute in _ROWS
        for name in names.split()
    },
}

_ORDERED = {
    "eq": operator.eq, "lt": operator.lt, "gt": operator.gt, "le": operator.le, "ge": operator.ge,
    "lg": lambda a, b: (a < b) | (a > b),
}  # fmt: skip
COMPARISONS = {
    **_ORDERED,
    **{f"n{name}": lambda a, b, test=test: ~test(a, b) for name, test in _ORDERED.items()},
    "ne": operator.ne,
    "o": lambda a, b: ~(np.isnan(a) | np.isnan(b)),
    "u": lambda a, b: np.isnan(a) | np.isnan(b),
}
