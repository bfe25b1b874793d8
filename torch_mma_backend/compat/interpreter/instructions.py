"""The single instructions that our kernels name, in PTX or as LLVM intrinsics. Each works on 32-bit registers."""

from collections.abc import Callable
from functools import partial

import numpy as np

from torch_mma_backend.compat.interpreter.numerics import STORAGE, encode, to_float64


def _packed_fma(kind: str, *registers: np.ndarray) -> np.ndarray:
    a, b, c = (to_float64(each.view(STORAGE[kind]), kind) for each in registers)
    return encode(a * b + c, kind).view(np.uint32)


def _permute(bits: int, low: np.ndarray, high: np.ndarray, selector: np.ndarray) -> np.ndarray:
    """Each `bits` of the selector pick one of eight bytes. Higher values mean other things, which we don't use."""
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
    "lop3.b32 $0, $1, $2, $3, 0xea;": lambda a, b, c: a & b | c,
    "prmt.b32 $0, $1, $2, $3;": partial(_permute, 4),
    "llvm.amdgcn.perm": lambda high, low, selector: _permute(8, low, high, selector),
}


def execute(instruction: str, operands: list[np.ndarray]) -> np.ndarray:
    if instruction not in _INSTRUCTIONS:
        raise NotImplementedError(f"The interpreter can't run the instruction {instruction!r}.")
    return _INSTRUCTIONS[instruction](*(np.ascontiguousarray(each).view(np.uint32) for each in operands)).view(np.int32)
