"""The vector instructions. Each function takes a wave, the name without its "v_", the operands and the modifiers."""

import re
from functools import cache

import numpy as np

from tests.emulators.amdgcn.lane_functions import COMPARISONS, LANE_FUNCTIONS, fma
from tests.emulators.amdgcn.matrix import multiply_matrices
from tests.emulators.amdgcn.types import NUMPY, WORD
from tests.emulators.floats import VALUES


def run_vector(wave, instruction):
    if instruction.partner is None:
        _run(wave, instruction)
        return
    # Both read their sources before either writes.
    destination = wave.vgprs[instruction.operands[0].first]
    before = destination.copy()
    _run(wave, instruction)
    result = destination.copy()
    destination[:] = before
    _run(wave, instruction.partner)
    destination[:] = result


def _run(wave, instruction):
    name = instruction.name.removeprefix("v_").removeprefix("s_")  # a "v_s_" instruction writes a scalar
    _function_for(name)(wave, name, instruction.operands, instruction.modifiers)


def _sources(wave, operands, kinds, modifiers):
    pairs = zip(operands, kinds, strict=False)
    return [wave.read(operand, kind, modifiers, position) for position, (operand, kind) in enumerate(pairs)]


def _from_the_table(wave, name, operands, modifiers):
    function = LANE_FUNCTIONS[name]
    sources = _sources(wave, [*operands[1:], operands[0]], function.sources, modifiers)
    wave.write(operands[0], function.compute(*sources), function.result, modifiers)


def _select(wave, name, operands, modifiers):
    kind = name[-3:]
    if_false, if_true = _sources(wave, operands[1:3], [kind] * 2, modifiers)
    condition = wave.lane_mask(operands[3] if len(operands) > 3 else wave.vcc)
    wave.write(operands[0], np.where(condition, if_true, if_false), kind, modifiers)


def _compare(wave, name, operands, modifiers):
    form, test, kind = name.split("_")
    result = COMPARISONS[test](*_sources(wave, operands[-2:], [kind] * 2, modifiers))
    wave.set_lane_mask(wave.exec if form == "cmpx" else operands[0], result)


def _three_input_logic(wave, name, operands, modifiers):
    """Bit i of the table is the result where the inputs' bits spell i."""
    kind = name[-3:]
    a, b, c = _sources(wave, operands[1:], [kind] * 3, modifiers)
    result = np.zeros_like(a)
    for i in range(8):
        if modifiers["bitop3"] >> i & 1:
            result |= (a if i & 4 else ~a) & (b if i & 2 else ~b) & (c if i & 1 else ~c)
    wave.write(operands[0], result, kind)


def _half_of(wave, operand, kind, is_high):
    """One element of a packed source: a half word, or one of two words. A constant is the same in both words."""
    if kind.endswith("32"):
        return wave.words(operand, 0 if operand.kind == "constant" else is_high).view(NUMPY[kind])
    return (wave.words(operand, kind=kind) >> 16 * is_high).astype(np.uint16).view(NUMPY[kind])


def _move_two_words(wave, name, operands, modifiers):
    picks = zip(operands[1:], modifiers.get("op_sel", [0, 0]), strict=True)
    wave.set_rows(operands[0], np.stack([_half_of(wave, operand, "b32", is_high) for operand, is_high in picks], 1))


def _packed(wave, name, operands, modifiers):
    """`op_sel` and `op_sel_hi` say which half of each source goes into the result's low half, and into its high."""
    kind = name[-3:]
    compute = LANE_FUNCTIONS[name.removeprefix("pk_")].compute
    halves = []
    for selection, negation, usual in ("op_sel", "neg_lo", 0), ("op_sel_hi", "neg_hi", 1):
        picks = zip(operands[1:], modifiers.get(selection, [usual] * 3), modifiers.get(negation, [0] * 3), strict=False)
        sources = [(_half_of(wave, operand, kind, is_high), is_negated) for operand, is_high, is_negated in picks]
        halves.append(compute(*(-value if is_negated else value for value, is_negated in sources)).astype(NUMPY[kind]))
    wave.set_rows(operands[0], np.stack(halves, 1).view(np.uint32))


def _mixed_fma(wave, name, operands, modifiers):
    """`op_sel_hi` says which sources are f16."""
    kinds = ["f16" if is_narrow else "f32" for is_narrow in modifiers.get("op_sel_hi", [0] * 3)]
    result = fma(*_sources(wave, operands[1:], kinds, modifiers))
    kind = "f32" if name == "fma_mix_f32" else "f16"
    wave.write(operands[0], result, kind, {"op_sel": ["mixhi" in name]}, keeps_other_half=True)


def _widen_two_fp8(wave, name, operands, modifiers):
    *_, result_kind, source_kind = name.split("_")
    table = VALUES[wave.kernel.fp8 if source_kind == "fp8" else "e5m2"]
    pairs = wave.read(operands[1], "b16", modifiers)
    values = np.stack([table[pairs & 255], table[pairs >> 8]], 1)
    if "scale" in name:
        values = values * wave.read(operands[2], "f32")[:, None]
    wave.set_rows(operands[0], values.astype(NUMPY[result_kind]).view(np.uint32))


def _with_carry(wave, name, operands, modifiers):
    """An addition or a subtraction whose second operand takes the carry. A fifth brings one in."""
    a, b = (wave.words(operand).astype(np.int64) for operand in operands[2:4])
    carry = wave.lane_mask(operands[4]) if len(operands) > 4 else 0
    result = a + b + carry if name.startswith("add") else (b - a if "rev" in name else a - b) - carry
    wave.write(operands[0], result & WORD)
    wave.set_lane_mask(operands[1], result != result & WORD)


def _wide_multiply_add(wave, name, operands, modifiers):
    wide, narrow = name.split("_")[-2:]
    a, b, addend = _sources(wave, operands[2:], [narrow, narrow, wide], {})
    wave.write(operands[0], a.astype(NUMPY[wide]) * b + addend, wide)
    wave.set_scalar(operands[1], 0)


def _scale_for_division(wave, name, operands, modifiers):
    wave.write(operands[0], wave.read(operands[2], "f32"), "f32")
    wave.set_scalar(operands[1], 0)


def _read_lane(wave, name, operands, modifiers):
    lane = wave.active.argmax() if name.startswith("readfirst") else wave.scalar(operands[2])
    wave.set_scalar(operands[0], int(wave.words(operands[1])[lane]))


def _write_lane(wave, name, operands, modifiers):
    wave.vgprs[operands[0].first, wave.scalar(operands[2])] = wave.scalar(operands[1]) & WORD


def _swap_across_lanes(wave, name, operands, modifiers):
    """The first register's upper 16 or 32 lanes change places with the second's lower."""
    first, second = (wave.vgprs[operand.first] for operand in operands)
    is_upper = wave.lanes & int(re.search(r"\d+", name)[0]) > 0
    first[is_upper], second[~is_upper] = second[~is_upper], first[is_upper]


def _gather_from_the_other_row(wave, name, operands, modifiers):
    selectors = (wave.scalar(operands[2]) & WORD) | (wave.scalar(operands[3]) & WORD) << 32
    sources = [(~lane & 16) | (selectors >> 4 * (lane & 15) & 15) for lane in range(32)]
    wave.write(operands[0], wave.words(operands[1])[sources])


_BY_PATTERN = {
    r"(mfma|wmma)_.*": multiply_matrices,
    r"cndmask_b\d+": _select,
    rf"cmpx?_({'|'.join(COMPARISONS)})_\w+": _compare,
    r"bitop3_b\d+": _three_input_logic,
    r"pk_mov_b32": _move_two_words,
    rf"pk_({'|'.join(LANE_FUNCTIONS)})": _packed,
    r"fma_mix.*": _mixed_fma,
    r"cvt_(scalef32_)?pk_f(16|32)_(fp8|bf8)": _widen_two_fp8,
    r"(addc?|subb?(rev)?)_co(_ci)?_u32": _with_carry,
    r"mad_(co_)?[iu]64_[iu]32": _wide_multiply_add,
    r"div_scale_f32": _scale_for_division,
    r"read(first)?lane_b32": _read_lane,
    r"writelane_b32": _write_lane,
    r"permlane(16|32)_swap_b32": _swap_across_lanes,
    r"permlanex16_b32": _gather_from_the_other_row,
}


@cache
def _function_for(name):
    if name in LANE_FUNCTIONS:
        return _from_the_table
    for pattern, function in _BY_PATTERN.items():
        if re.fullmatch(pattern, name):
            return function
    raise NotImplementedError(f"v_{name}")
