"""The scalar instructions, which compute one value for a whole wave. SCC is their condition code."""

import re
from dataclasses import replace

from tests.emulators.amdgcn.lane_functions import COMPARISONS
from tests.emulators.amdgcn.types import WORD, reversed_bits, signed
from tests.emulators.amdgcn.vector import run_vector

# By their names without "s_", and where the type makes no difference, without that.
_LEAVING_SCC = {
    "mov": lambda a: a,
    "movk": lambda a: signed(a, 16),
    "brev_b32": reversed_bits,
    "sext_i32_i16": lambda a: signed(a, 16),
    "sext_i32_i8": lambda a: signed(a, 8),
    "pack_ll_b32_b16": lambda a, b: (a & 0xFFFF) | b << 16,
    "add_u64": lambda a, b: a + b,
    "mul": lambda a, b: a * b,
    "mul_hi_u32": lambda a, b: (a & WORD) * (b & WORD) >> 32,
    "mul_hi_i32": lambda a, b: signed(a) * signed(b) >> 32,
}
_SETTING_SCC_IF_NOT_ZERO = {
    "and": lambda a, b: a & b,
    "or": lambda a, b: a | b,
    "xor": lambda a, b: a ^ b,
    "andn2": lambda a, b: a & ~b,
    "orn2": lambda a, b: a | ~b,
    "not": lambda a: ~a,
    "abs_i32": lambda a: abs(signed(a)),
    "lshl_b32": lambda a, by: a << (by & 31),
    "lshr_b32": lambda a, by: (a & WORD) >> (by & 31),
    "ashr_i32": lambda a, by: signed(a) >> (by & 31),
    "lshl_b64": lambda a, by: a << (by & 63),
    "lshr_b64": lambda a, by: a % 2**64 >> (by & 63),
    "ashr_i64": lambda a, by: signed(a, 64) >> (by & 63),
    "bfe_u32": lambda a, field: a >> (field & 31) & ((1 << (field >> 16 & 127)) - 1),
    "bfe_i32": lambda a, field: signed(a >> (field & 31), field >> 16 & 127),
}


def _run_float(wave, instruction, name):
    if form := re.fullmatch(r"cmp_(\w+)_(f\d+)", name):
        wave.scc = COMPARISONS[form[1]](*(wave.read(operand, form[2]) for operand in instruction.operands))[0]
    else:
        run_vector(wave, replace(instruction, name=name))


def run_scalar(wave, instruction):
    name = instruction.name.removeprefix("s_")
    stem, _, kind = name.rpartition("_")
    if not instruction.operands:
        raise NotImplementedError(instruction.name)
    destination = instruction.operands[0]
    first, *sources = map(wave.scalar, instruction.operands)

    def typed(value):
        return signed(value) if kind == "i32" else value % 2 ** int(kind[1:])

    if "f32" in name or "f16" in name:  # RDNA4 has the vector unit's arithmetic for scalars too
        _run_float(wave, instruction, name)
        return
    if stem in ("addk", "mulk"):  # the first operand is a source too, and the constant has 16 bits
        stem = stem.removesuffix("k")
        sources = [first, signed(sources[0], 16)]
    if compute := _LEAVING_SCC.get(name) or _LEAVING_SCC.get(stem):
        wave.set_scalar(destination, compute(*sources))
    elif compute := _SETTING_SCC_IF_NOT_ZERO.get(name) or _SETTING_SCC_IF_NOT_ZERO.get(stem):
        wave.set_scalar(destination, compute(*sources))
        wave.scc = wave.scalar(destination) != 0
    elif form := re.fullmatch(r"(?:lshl(\d)_)?(add|sub)([cb]?)", stem):
        shift, operation, takes_carry = form.groups()
        a, b = map(typed, sources)
        carry = int(bool(takes_carry and wave.scc))
        result = a - b - carry if operation == "sub" else (a << int(shift or 0)) + b + carry
        wave.set_scalar(destination, result)
        wave.scc = result != typed(result)
    elif stem in ("min", "max"):
        a, b = map(typed, sources)
        wave.scc = a < b if stem == "min" else a > b
        wave.set_scalar(destination, a if wave.scc else b)
    elif form := re.fullmatch(r"cmp(k?)_(\w+)", stem):
        other = signed(sources[0], 16) if form[1] and kind == "i32" else sources[0]
        wave.scc = COMPARISONS[form[2]](typed(first), typed(other))
    elif stem in ("bitcmp0", "bitcmp1"):
        wave.scc = first >> (sources[0] & 31) & 1 == int(stem[-1])
    elif stem in ("bitset0", "bitset1"):
        bit = sources[0] & 31
        wave.set_scalar(destination, (first & ~(1 << bit)) | int(stem[-1]) << bit)
    elif stem == "cselect":
        wave.set_scalar(destination, sources[0] if wave.scc else sources[1])
    elif stem.endswith("_saveexec"):
        before = wave.scalar(wave.exec)
        wave.set_scalar(wave.exec, _SETTING_SCC_IF_NOT_ZERO[stem.removesuffix("_saveexec")](sources[0], before))
        wave.set_scalar(destination, before)
        wave.scc = wave.scalar(wave.exec) != 0
    else:
        raise NotImplementedError(instruction.name)
