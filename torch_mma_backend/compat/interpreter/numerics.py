"""Number formats, arithmetic and instructions that numpy lacks. bf16 and fp8 arrays hold bits, as in Triton."""

from collections.abc import Callable
from functools import cache, partial

import numpy as np
import torch

_FP8 = {
    "fp8e4nv": torch.float8_e4m3fn,
    "fp8e5": torch.float8_e5m2,
    "fp8e4b8": torch.float8_e4m3fnuz,
    "fp8e5b16": torch.float8_e5m2fnuz,
}
AS_BITS = frozenset({"bf16", *_FP8})
STORAGE: dict[str, np.dtype] = {
    "int1": np.dtype(bool),
    "bf16": np.dtype(np.uint16),
    **{name: np.dtype(np.uint8) for name in _FP8},
    **{f"fp{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"{kind}{bits}": np.dtype(f"{kind}{bits}") for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
}
_E2M1 = np.array([sign * value for sign in (1.0, -1.0) for value in (0.0, 0.5, 1, 1.5, 2, 3, 4, 6)])
_E8M0 = np.append(np.ldexp(1.0, np.arange(255) - 127), np.nan)


@cache
def _table(name: str) -> np.ndarray:
    """Return the value of every bit pattern of fp16 or an fp8 type."""
    if name == "fp16":
        return np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)
    return torch.from_numpy(np.arange(256, dtype=np.uint8)).view(_FP8[name]).float().numpy()


def decode(data: np.ndarray, name: str) -> np.ndarray:
    """Return the values of an array, in a type that numpy computes with."""
    if name == "bf16":
        return np.left_shift(data, 16, dtype=np.uint32).view(np.float32)
    return _table(name).take(data) if name in _FP8 else data


def to_float64(data: np.ndarray, name: str) -> np.ndarray:
    values = _table(name).take(data.view(np.uint16)) if name == "fp16" else decode(data, name)
    return values.astype(np.float64, copy=False)


def encode(values: np.ndarray, name: str) -> np.ndarray:
    """Convert to a Triton type. Floats round to nearest even; fp8 overflows as torch's does."""
    if name == "bf16":
        single = _round_to_odd(values)
        bits = single.view(np.uint32)
        rounded = (bits + (0x7FFF + ((bits >> 16) & 1))) >> 16
        rounded[np.isnan(single)] = 0x7FC0
        return rounded.astype(np.uint16)
    if name in _FP8:
        return torch.from_numpy(values.astype(np.float32)).to(_FP8[name]).view(torch.uint8).numpy()
    return values.astype(STORAGE[name], copy=False)


def encode_toward_zero(values: np.ndarray, name: str) -> np.ndarray:
    nearest = encode(values, name)
    too_far = np.abs(decode(nearest, name)) > np.abs(values)
    return (nearest.view(f"u{nearest.itemsize}") - too_far).view(nearest.dtype)


def _round_to_odd(values: np.ndarray) -> np.ndarray:
    """Round to a float32 whose last bit records what was lost, so that rounding it again is like rounding once."""
    single = values.astype(np.float32, copy=False)
    if values.dtype == np.float32 or values.itemsize < 4:
        return single
    exact = values.astype(np.float64, copy=False)
    truncated = single.view(np.uint32) - (np.abs(single) > np.abs(exact))
    return (truncated | (single != exact)).view(np.float32)


def to_tf32(values: np.ndarray) -> np.ndarray:
    return (values.view(np.uint32) & np.uint32(0xFFFFE000)).view(np.float32)


def nearest_tf32(values: np.ndarray) -> np.ndarray:
    """Round as TMA does, with ties to even. A matrix instruction truncates."""
    bits = values.view(np.uint32)
    return np.where(np.isnan(values), values, to_tf32(bits + 0xFFF + (bits >> 13 & 1)))


def unpack_e2m1(data: np.ndarray, axis: int) -> np.ndarray:
    """Return two values from each byte along a negative axis, the low half first."""
    shape = list(data.shape)
    shape[axis] *= 2
    return _E2M1.take(np.stack([data & 15, data >> 4], axis=axis).reshape(shape))


def decode_e8m0(data: np.ndarray) -> np.ndarray:
    return _E8M0.take(data.view(np.uint8))


def fma64(x: np.ndarray, y: np.ndarray, z: np.ndarray) -> np.ndarray:
    """Return x * y + z in float64, with the rounding errors of the product and of the sum added back."""
    (x_high, x_low), (y_high, y_low) = _halves(x), _halves(y)
    product = x * y
    product_error = x_high * y_high - product + x_high * y_low + x_low * y_high + x_low * y_low
    total = product + z
    part = total - product
    error = (product - (total - part)) + (z - part) + product_error
    return np.where(np.isfinite(error) & (error != 0), total + error, total)


def _halves(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    scaled = x * (2.0**27 + 1)
    high = scaled - (scaled - x)
    return high, x - high


def _from_torch(function: Callable[[torch.Tensor], torch.Tensor]) -> Callable[[np.ndarray], np.ndarray]:
    return lambda values: function(torch.from_numpy(values.astype(np.float64))).numpy()


erf = _from_torch(torch.erf)

_IN_NUMPY = "tanh exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh rint trunc floor ceil fmod sqrt"
LIBDEVICE: dict[str, Callable[..., np.ndarray]] = {
    **{name: _from_torch(getattr(torch.special, name)) for name in ("erfcx", "erfinv")},
    "lgamma": _from_torch(torch.lgamma),
    **{name: getattr(np, name) for name in _IN_NUMPY.split()},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    "atan2": np.arctan2,
    "pow": np.power,
    "fast_dividef": np.divide,
    "erf": erf,
    "erfc": _from_torch(torch.erfc),
    "rsqrt": lambda values: 1 / np.sqrt(values),
}


def _packed_fma(kind: str, *registers: np.ndarray) -> np.ndarray:
    a, b, c = (to_float64(register.view(STORAGE[kind]), kind) for register in registers)
    return encode(a * b + c, kind).view(np.uint32)


def _into_high_half(kind: str, register: np.ndarray) -> np.ndarray:
    return encode(register.view(np.float32), kind).view(np.uint16).astype(np.uint32) << 16


def _permute(bits: int, low: np.ndarray, high: np.ndarray, selector: np.ndarray) -> np.ndarray:
    """Pick one of eight bytes for each `bits` of the selector. Higher values mean other things, which we don't use."""
    both, result = high.astype(np.uint64) << np.uint64(32) | low, np.zeros_like(low)
    for i in range(4):
        source = selector >> i * bits & (1 << bits) - 1
        if source.max() > 7:
            raise NotImplementedError("The interpreter can't run a byte permute with a selector above 7.")
        result |= (both >> (8 * source).astype(np.uint64) & np.uint64(255)).astype(np.uint32) << 8 * i
    return result


_INSTRUCTIONS: dict[str, Callable[..., np.ndarray]] = {
    "": lambda value: value,
    "fma.rn.f16x2 $0, $1, $2, $3;": partial(_packed_fma, "fp16"),
    "fma.rn.bf16x2 $0, $1, $2, $3;": partial(_packed_fma, "bf16"),
    "cvt.rn.f16x2.f32 $0, $1, 0f00000000;": partial(_into_high_half, "fp16"),
    "cvt.rn.bf16x2.f32 $0, $1, 0f00000000;": partial(_into_high_half, "bf16"),
    "redux.sync.max.s32 $0, $1, -1;": lambda scalar: scalar,
    "lop3.b32 $0, $1, $2, $3, 0xea;": lambda a, b, c: a & b | c,
    "prmt.b32 $0, $1, $2, $3;": partial(_permute, 4),
    "llvm.amdgcn.perm": lambda high, low, selector: _permute(8, low, high, selector),
}


def execute(instruction: str, operands: list[np.ndarray]) -> np.ndarray:
    """Run one instruction that our kernels name, in PTX or as an LLVM intrinsic, on 32-bit registers."""
    if instruction not in _INSTRUCTIONS:
        raise NotImplementedError(f"The interpreter can't run the instruction {instruction!r}.")
    registers = (np.ascontiguousarray(operand).view(np.uint32) for operand in operands)
    return _INSTRUCTIONS[instruction](*registers).view(np.int32)
