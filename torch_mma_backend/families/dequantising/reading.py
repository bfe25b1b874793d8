"""Reads a right operand's program as a dequantisation: `weight = (code - zero) * scale + offset`.

The code may also go through a table of 16 values. Zero point, scale and offset are the same over groups along k. Only
roundings to the operand's own type, or to a wider one, are looked through.

The scale may wait until after the dot, but nothing that is added may. A sum of `x * code` less one of `x * zero` loses
the small activations beside a large one, and makes NaN of an infinite one.

Where a table's groups are as short as NVFP4's or MXFP4's, a dot for each costs more than a multiply on each pair of
weights. Such a weight is also read as `(table[code] * short_scale) * scale`, if the type holds the short scale exactly.
"""

import math
from dataclasses import dataclass, replace
from functools import lru_cache

from ...ir import Access, Builder, DType, Fields, Memory, Op, Program, Region, Term
from ...ir.factoring import HEADROOM
from ...ir.program import axes_of, loads
from ...ir.sizes import bounds, divisor
from ...ir.values import EXACT, WORD_BITS, fields_of, trailing_zeros, whole_range
from ...targets import Target

MAX_K_GROUP = 128  # the most of K that one dot takes
LANES = 4  # that share a row of a matrix instruction's left operand
_LEAST_WORDS = 4 * LANES  # of one column, in a round: 16 bytes for each lane
_LEAST_GROUP = 16  # the K of one matrix instruction
_SHORT_GROUP = 32

_Factor = tuple[str, int]  # "mul" or "div", and by which value


@dataclass(frozen=True)
class Words:
    """Codes that can be loaded 32 bits at a time. `memory` counts in words, or in their halves if they lie along n."""

    memory: Memory
    fields: Fields
    zero: Program | None  # exact in the operand's type; for signed codes, a whole number
    table: Op | None  # the load that gathers from it
    short_scale: Program | None = None  # in the operand's type; it multiplies the table's value before the dot


@dataclass(frozen=True)
class Dequantisation:
    unscaled: Program  # `code - zero`, or the table's value, in the operand's type
    scale: Program | None  # in f32; or in the operand's type, if that holds both it and an offset
    offset: Program | None  # in the type of the scale
    k_group: int  # so much of K has one zero point, scale and offset
    words: Words | None
    prescaled: "Dequantisation | None" = None  # the same weight, with a short scale
    wide_zero: Program | None = None  # in f32: a zero point that the operand's type can't hold, still to be subtracted

    @property
    def scales_after_dot(self) -> bool:
        return self.scale is not None and self.offset is None and self.wide_zero is None

    @property
    def headroom(self) -> float:
        """The loop divides the weights by this, so that a sum with no scale yet overflows no sooner than eager's."""
        return HEADROOM if self.scales_after_dot and self.unscaled[-1].dtype is DType.BF16 else 1

    def on(self, target: Target) -> "Dequantisation":
        """Returns the form of this dequantisation that suits a chip. A short scale needs packed arithmetic."""
        has_packed = self.unscaled[-1].dtype is DType.F16 or target.arch.has_packed_bf16
        if self.prescaled and (has_packed or self.words is None):
            return self.prescaled
        if self.words is None:
            return self
        return replace(self, k_group=min(self.k_group, self.depth))

    @property
    def kind(self) -> tuple[object, ...]:
        """The products of one region must have this in common."""
        codes = self.words and self.words.fields.bits, self.along_n and self.along_n.order
        return self.k_group, codes, self.headroom, self.prescaled and self.prescaled.headroom

    @property
    def along_n(self) -> Fields | None:
        """These are the codes if they lie side by side along n, and else None."""
        return self.words.fields if self.words and self.words.fields.axis == "n" else None

    @property
    def depth(self) -> int:
        """A tile takes at least this much of K. With a short scale that is two k_groups, which wgmma needs."""
        if self.words and self.words.short_scale:
            return 2 * self.k_group
        return _LEAST_WORDS * len(self.words.fields.order) if self.words and not self.along_n else self.k_group


def dequantisations(region: Region) -> list[Dequantisation]:
    """Reads every product's weight. The list is empty unless all have the same k_group and the same kind of codes."""
    if region.types.scaling or (region.groups and region.groups.axis == "k"):
        return []
    found = [reading for product in region.products if (reading := dequantisation(product.rhs))]
    kinds = {reading.kind for reading in found}
    return found if len(found) == len(region.products) and len(kinds) == 1 else []


@lru_cache(maxsize=1024)
def dequantisation(program: Program) -> Dequantisation | None:
    dtype = program[-1].dtype
    if dtype not in (DType.F16, DType.BF16) or any(memory.tiles for _, memory in loads(program)):
        return None
    return _Reader(program).read()


class _Reader:
    """Walks from the weight back to the code, and builds the group's values beside the program."""

    def __init__(self, program: Program) -> None:
        self.program, self.dtype, self.builder = program, program[-1].dtype, Builder()
        self.values = self.builder.splice(program)
        self.grains = _grains(program)
        self.k_group = MAX_K_GROUP

    def read(self) -> Dequantisation | None:
        builder, value = self.builder, self._unrounded(len(self.program) - 1)
        offset = None
        factors = list[_Factor]()
        is_narrow = False
        if (step := self._with_group_value(value, "add", "sub")) and self._with_group_value(step[0], "mul", "div"):
            offset = self._f32(step[1], negated=self.program[value].kind == "sub")
            value, is_narrow = step[0], self._is_exact(step[1])
        while step := self._with_group_value(value, "mul", "div"):
            factors.append((self.program[value].kind, step[1]))
            value = step[0]
        scale = self._product(factors)
        code = value
        zero = None
        wide_zero = None
        if step := self._with_group_value(value, "add", "sub"):
            code, zero = step[0], self._f32(step[1], negated=self.program[value].kind == "add")
            if not self._is_exact(step[1]) and self.program[value].dtype.is_float:
                # Rounding such a zero point would shift a whole group one way.
                value, zero, wide_zero = code, None, zero
        words = self._words(value, code, zero, self.k_group)
        unscaled = builder.finish([builder.cast(self.values[value], self.dtype)])[0]
        prescaled = self._prescaled(unscaled, value, factors) if offset is zero is wide_zero is None else None
        if not (words or prescaled or self._is_exact(value) or self._is_rounded(value)) or not self._reads_codes(value):
            return None
        is_narrow = is_narrow and wide_zero is None and len(factors) == 1 and factors[0][0] == "mul"
        if is_narrow and offset is not None and self._is_exact(factors[0][1]):
            scale, offset = (builder.cast(part, self.dtype) for part in (self.values[factors[0][1]], offset))
        scale_program, offset_program, zero_program = map(self._program, (scale, offset, wide_zero))
        return Dequantisation(unscaled, scale_program, offset_program, self.k_group, words, prescaled, zero_program)

    def _prescaled(self, unscaled: Program, value: int, factors: list[_Factor]) -> Dequantisation | None:
        """Of `table[code] * (e4m3 / outer)`, only the e4m3 changes within a k_group. The rest stays after the dot."""
        factors = [part for factor in factors for part in self._taken_apart(*factor)]
        short = [factor for factor in factors if self.grains[factor[1]] < MAX_K_GROUP]
        if self.k_group > _SHORT_GROUP or len(short) != 1:
            return None
        kind, short_scale = short[0]
        if kind != "mul" or not self._may_prescale(short_scale):
            return None
        words = self._words(value, value, None, MAX_K_GROUP)
        if words is None or words.table is None:
            return None
        words = replace(words, short_scale=self._program(self.builder.cast(self.values[short_scale], self.dtype)))
        scale = self._product([factor for factor in factors if factor not in short])
        return Dequantisation(unscaled, self._program(scale), None, MAX_K_GROUP, words)

    def _taken_apart(self, kind: str, value: int) -> list[_Factor]:
        op = self.program[value := self._unrounded(value)]
        is_f32_product = op.kind in ("mul", "div") and op.dtype is DType.F32
        if kind != "mul" or not is_f32_product or self.grains[value] == MAX_K_GROUP:
            return [(kind, value)]
        return self._taken_apart("mul", op.args[0]) + self._taken_apart(op.kind, op.args[1])

    def _may_prescale(self, scale: int) -> bool:
        """The product is then rounded once. f16 has the range for an e4m3 times a table that is scaled to below 2."""
        if self.dtype is DType.F16:
            return self.program[scale].dtype in (DType.E4M3, DType.E4M3FNUZ)
        is_f32 = self.program[scale].dtype is DType.F32
        return self._is_exact(scale) or (is_f32 and trailing_zeros(self.program, scale) >= 16)

    def _product(self, factors: list[_Factor]) -> int | None:
        scale = None
        for kind, value in factors:
            scale = self.builder.constant(1, DType.F32) if scale is None else scale
            scale = self.builder.apply(kind, scale, self._f32(value))
        return scale

    def _with_group_value(self, value: int, *kinds: str) -> tuple[int, int] | None:
        """Matches `x * s` or the like, where only s is constant in a group. Returns x before its roundings, and s."""
        op = self.program[value]
        if op.kind not in kinds or op.dtype is DType.F64 or (op.kind == "mul" and not op.dtype.is_float):
            return None
        for varying, side in (op.args, op.args[::-1]) if op.kind in ("add", "mul") else (op.args,):
            if self.grains[side] >= _LEAST_GROUP > self.grains[varying]:
                self.k_group = min(self.k_group, self.grains[side])
                return self._unrounded(varying), side
        return None

    def _unrounded(self, value: int) -> int:
        while (op := self.program[value]).kind == "cast" and op.dtype in (self.dtype, DType.F32):
            value = op.args[0]
        return value

    def _is_exact(self, value: int) -> bool:
        """Says whether the operand's type holds the value exactly."""
        op, whole = self.program[value], whole_range(self.program, value)
        if op.dtype is self.dtype or op.dtype.is_fp8 or (whole and max(map(abs, whole)) <= EXACT[self.dtype]):
            return True
        return op.kind == "cast" and op.dtype is DType.F32 and self._is_exact(op.args[0])

    def _is_rounded(self, value: int) -> bool:
        """Says whether the program itself rounds the value to the operand's type."""
        return any(op.kind == "cast" and op.dtype is self.dtype and op.args == (value,) for op in self.program)

    def _reads_codes(self, value: int) -> bool:
        part = self.builder.finish([self.values[value]])[0]
        found = (op for op, axes in zip(part, axes_of(part), strict=True) if op.kind == "load" and axes >= {"k", "n"})
        return any(not op.dtype.is_float or op.dtype.is_fp8 for op in found)

    def _words(self, value: int, code: int, zero: int | None, k_group: int) -> Words | None:
        op, table = self.program[code], None
        if op.memory and op.memory.gather and not op.memory.access.terms and zero is None:
            if op.memory.gather.size != 16 or not op.dtype.is_float or op.dtype is DType.F64:
                return None
            code, table = op.args[0], op
        if (fields := fields_of(self.program, code)) and (memory := _as_words(fields)):
            if k_group < LANES * len(fields.order):
                return None
        elif table or not (fields := fields_of(self.program, code, "n")) or not (memory := _as_halves(fields)):
            return None
        if not pair_gap(fields.order, 2 if table else len(fields.order) // 2):
            return None
        if table:
            return Words(memory, fields, None, table) if fields.bits == 4 and not fields.signed else None
        if zero is None:
            return Words(memory, fields, None, None)
        rounded = self.builder.finish([self.builder.cast(zero, self.dtype)])[0]
        exact = self.builder.finish([zero])[0]
        whole = whole_range(exact, len(exact) - 1)
        half_range = 2 ** (fields.bits - 1) if fields.signed else 0
        is_small = whole is not None and max(map(abs, whole)) + half_range <= EXACT[self.dtype]
        if not self.program[value].dtype.is_float and not (is_small and self._never_wraps(value, fields, whole)):
            return None
        return Words(memory, fields, rounded, None) if is_small or not fields.signed else None

    def _never_wraps(self, value: int, fields: Fields, zero: tuple[int, int] | None) -> bool:
        """Says whether an integer `code - zero` is what it would be in a wider type."""
        assert zero
        least = -(2 ** (fields.bits - 1)) if fields.signed else 0
        low, high = least - zero[1], least + 2**fields.bits - 1 - zero[0]
        dtype = self.program[value].dtype
        first = 0 if dtype is DType.U8 else -(2 ** (dtype.bits - 1))
        return first <= low and high < first + 2**dtype.bits

    def _f32(self, value: int, *, negated: bool = False) -> int:
        wide = self.builder.cast(self.values[value], DType.F32)
        return self.builder.apply("sub", self.builder.constant(0, DType.F32), wide) if negated else wide

    def _program(self, value: int | None) -> Program | None:
        return None if value is None else self.builder.finish([value])[0]


def _grains(program: Program) -> list[int]:
    """Returns for each value the length of the runs of k over which it is constant: a power of two, up to a k_group."""
    grains: list[int] = []
    for op in program:
        steps = [divisor(term.subaxis.step) for term in op.memory.access.along("k")] if op.memory else []
        grains.append(math.gcd(MAX_K_GROUP, *steps, *(grains[arg] for arg in op.args)))
    return grains


def pair_gap(order: tuple[int, ...], apart: int) -> int | None:
    """Returns how far apart along their axis the two fields of a register are, or None if that is uneven."""
    lows = [field for field in range(len(order)) if not field & apart]
    gap, *others = {order.index(field + apart) - order.index(field) for field in lows}
    return None if others or gap not in (1, 2, 4) or any(order.index(field) & gap for field in lows) else gap


def _as_words(fields: Fields) -> Memory | None:
    along_k, *others = fields.memory.access.along("k")
    if others or not along_k.subaxis.leading:
        return None
    return fields.memory if fields.dtype is DType.I32 else _in_units(fields, WORD_BITS)


def _as_halves(fields: Fields) -> Memory | None:
    """Addresses the codes in 16-bit halves of words along n, or returns None if offsets would outgrow 32 bits."""
    memory = _in_units(fields, WORD_BITS // 2)
    if memory is None or (fields.dtype is DType.I32 and bounds(memory.access.span)[1] >= 2**31):
        return None
    return replace(memory, access=memory.access.coarse("n", len(fields.order) // 2))


def _in_units(fields: Fields, bits: int) -> Memory | None:
    """Addresses the tensor in elements of so many bits, if it is contiguous along the codes' axis, in whole words."""
    access, own = fields.memory.access, fields.dtype.bits
    inner = min(access.along(fields.axis), key=lambda term: term.subaxis.step)
    others = [term for term in access.terms if term is not inner]
    sizes = access.offset, inner.subaxis.extent, *(term.stride for term in others)
    if inner.stride != 1 or not all(isinstance(size, int) and size * own % WORD_BITS == 0 for size in sizes):
        return None
    units = replace(inner.subaxis, step=bits // fields.bits, extent=inner.subaxis.extent * own // bits)
    terms = (Term(units, 1), *(Term(term.subaxis, term.stride * own // bits) for term in others))
    return replace(fields.memory, access=Access(terms, access.offset * own // bits))
