"""The matrix instructions, MFMA and WMMA. They sum in float64, and round once."""

import re

import numpy as np

from tests.emulators.amdgcn.types import NUMPY
from tests.emulators.floats import VALUES
from tests.emulators.global_memory import Fault


def multiply_matrices(wave, name, operands, modifiers):
    form = re.fullmatch(r"\w+?_(\w32)_(16|32)x\d+x(\d+)_?(b?f16|x?f32|iu?8|fp8(?=_fp8)|f8f6f4)(_fp8)?", name)
    if not form:
        raise NotImplementedError(f"v_{name}")
    result_kind, side, depth, kind, _ = form.groups()
    side = int(side)
    destination, *factors, addend = operands
    are_signed = modifiers.get("neg_lo", [0, 0])  # which is how WMMA says it of integers
    a, b = (
        _matrix(wave, _elements(wave, factor, kind, is_signed), side, int(depth))
        for factor, is_signed in zip(factors, are_signed, strict=False)
    )
    sums = (a @ b.T)[_result_rows(wave, side, destination.count), (wave.lanes % side)[:, None]]
    sums = sums + wave.rows(addend).view(NUMPY[result_kind])
    # It writes every lane, active or not.
    wave.vgprs[destination.first : destination.first + destination.count] = (
        sums.astype(NUMPY[result_kind]).view(np.uint32).T
    )


def _elements(wave, operand, kind, is_signed):
    """An operand's values, with a row for each lane."""
    words = wave.rows(operand)
    if kind == "bf16":
        return VALUES["bf16"][words.view(np.uint16)]
    if kind in ("fp8", "f8f6f4"):
        return VALUES[wave.kernel.fp8][words.view(np.uint8)]
    if kind == "xf32":  # AMD's tf32
        return (words & np.uint32(0xFFFFE000)).view(np.float32)
    if kind in ("i8", "iu8"):
        return words.view(np.int8 if kind == "i8" or is_signed else np.uint8)
    return words.view(NUMPY[kind])


def _matrix(wave, elements, side, depth):
    """[side, depth]. Lane i has a part of row i % side, and later lanes have later parts."""
    parts = elements.reshape(wave.size // side, side, -1).astype(np.float64)
    if wave.size == 32 and parts.shape[2] == depth:  # on RDNA3, each half of the wave holds the whole operand
        if not np.array_equal(parts[0], parts[1], equal_nan=True):
            raise Fault("the halves of a wave give WMMA different operands")
        return parts[0]
    return parts.transpose(1, 0, 2).reshape(side, depth)


def _result_rows(wave, side, registers):
    """[lanes, registers]: the row of the result that each holds. Lane i has column i % side."""
    register = np.arange(registers)[None]
    part = (wave.lanes // side)[:, None]
    if wave.kernel.target.startswith("gfx11"):
        return 2 * register + part
    if wave.size == 32:
        return register + 8 * part
    return register // 4 * (256 // side) + part * 4 + register % 4
