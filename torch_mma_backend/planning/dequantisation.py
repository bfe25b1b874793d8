"""Reads a right operand's program as a dequantisation: `weight = (code - zero) * scale + offset`.

The code may also go through a table of 16 values. Zero point, scale and offset are the same over groups along k. Only
roundings to the operand's own type, or to a wider one, are looked through.
"""

import math
from dataclasses import dataclass, replace
from functools import lru_cache

from ..ir.bits import WORD_BITS, Fields, fields_of
from ..ir.dtype import DType
from ..ir.indexing import Access, Term
from ..ir.program import Builder, Memory, Op, Program, axes_of, loads
from ..ir.region import Region
from ..ir.sizes import divides, divisor, quotient
from ..ir.values import EXACT, whole_range
from ..targets import Target

SLAB = 128  # the most of K that one dot takes
LANES = 4  # that share a row of a matrix instruction's left operand
_LEAST_WORDS = 4 * LANES  # of one column, in a round: 16 bytes for each lane
_LEAST_GROUP = 16  # the K of one matrix instruction


@dataclass(frozen=True)
class Words:
    """Codes that can be loaded 32 bits at a time. `memory` counts in words."""

    memory: Memory
    fields: Fields
    zero: Program | None  # exact in the operand's type; for signed codes, a whole number
    table: Op | None  # the load that gathers from it


@dataclass(frozen=True)
class Dequantisation:
    unscaled: Program  # `code - zero`, or the table's value, in the operand's type
    scale: Program | None  # in f32
    offset: Program | None  # in f32
    slab: int  # so much of K has one zero point, scale and offset
    words: Words | None

    def on(self, target: Target) -> "Dequantisation":
        """What a chip can do of it. A byte doesn't fit bf16's mantissa, so there it takes packed arithmetic."""
        if self.words is None:
            return self
        if self.words.fields.bits == 8 and self.unscaled[-1].dtype is DType.BF16 and not target.arch.has_packed_bf16:
            return replace(self, words=None)
        return replace(self, slab=min(self.slab, self.depth))

    @property
    def depth(self) -> int:
        """The least K of a tile."""
        return _LEAST_WORDS * len(self.words.fields.order) if self.words else self.slab


def dequantisations(region: Region) -> list[Dequantisation]:
    """One for each product, or none unless all of them have one with the same slab and the same kind of codes."""
    if region.types.scaling or (region.groups and region.groups.axis == "k"):
        return []
    found = [each for product in region.products if (each := dequantisation(product.rhs))]
    kinds = {(each.slab, each.words and each.words.fields.bits) for each in found}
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
        self.values, self.grains = self.builder.splice(program), _grains(program)
        self.slab = SLAB

    def read(self) -> Dequantisation | None:
        builder, value = self.builder, self._unrounded(len(self.program) - 1)
        offset = scale = None
        if (step := self._with_group_value(value, "add", "sub")) and self._with_group_value(step[0], "mul", "div"):
            offset = self._f32(step[1], negated=self.program[value].kind == "sub")
            value = step[0]
        while step := self._with_group_value(value, "mul", "div"):
            scale = builder.apply(self.program[value].kind, self._or_one(scale), self._f32(step[1]))
            value = step[0]
        code, zero = value, None
        if step := self._with_group_value(value, "add", "sub"):
            code, zero = step[0], self._f32(step[1], negated=self.program[value].kind == "add")
            if not self._is_exact(step[1]) and self.program[value].dtype.is_float:
                # Rounding such a zero point would shift a whole group one way, so it joins the offset.
                shift = builder.apply("mul", zero, self._or_one(scale))
                offset = builder.apply("sub", builder.constant(0, DType.F32) if offset is None else offset, shift)
                value, zero = code, None
        words = self._words(value, code, zero)
        if not (words or self._is_exact(value) or self._is_rounded(value)) or not self._reads_codes(value):
            return None
        unscaled = builder.finish([builder.cast(self.values[value], self.dtype)])[0]
        return Dequantisation(unscaled, self._program(scale), self._program(offset), self.slab, words)

    def _with_group_value(self, value: int, *kinds: str) -> tuple[int, int] | None:
        """For `x * s` or the like, where only s is the same over a group: x before its roundings, and s."""
        op = self.program[value]
        if op.kind not in kinds or op.dtype is DType.F64 or (op.kind == "mul" and not op.dtype.is_float):
            return None
        for varying, side in (op.args, op.args[::-1]) if op.kind in ("add", "mul") else (op.args,):
            if self.grains[side] >= _LEAST_GROUP > self.grains[varying]:
                self.slab = min(self.slab, self.grains[side])
                return self._unrounded(varying), side
        return None

    def _unrounded(self, value: int) -> int:
        while (op := self.program[value]).kind == "cast" and op.dtype in (self.dtype, DType.F32):
            value = op.args[0]
        return value

    def _is_exact(self, value: int) -> bool:
        """Whether the operand's type holds the value."""
        op, whole = self.program[value], whole_range(self.program, value)
        if op.dtype is self.dtype or op.dtype.is_fp8 or (whole and max(map(abs, whole)) <= EXACT[self.dtype]):
            return True
        return op.kind == "cast" and op.dtype is DType.F32 and self._is_exact(op.args[0])

    def _is_rounded(self, value: int) -> bool:
        """Whether the program itself rounds the value to the operand's type."""
        return any(op.kind == "cast" and op.dtype is self.dtype and op.args == (value,) for op in self.program)

    def _reads_codes(self, value: int) -> bool:
        part = self.builder.finish([self.values[value]])[0]
        found = (op for op, axes in zip(part, axes_of(part), strict=True) if op.kind == "load" and axes >= {"k", "n"})
        return any(not op.dtype.is_float or op.dtype.is_fp8 for op in found)

    def _words(self, value: int, code: int, zero: int | None) -> Words | None:
        op, table = self.program[code], None
        if op.memory and op.memory.gather and not op.memory.access.terms and zero is None:
            if op.memory.gather.size != 16 or not op.dtype.is_float or op.dtype is DType.F64:
                return None
            code, table = op.args[0], op
        fields = fields_of(self.program, code)
        if fields is None or (memory := _as_words(fields)) is None or self.slab < LANES * len(fields.order):
            return None
        if not _pairs_evenly(fields.order, 2 if table else len(fields.order) // 2):
            return None
        if table:
            return Words(memory, fields, None, table) if fields.bits == 4 and not fields.signed else None
        if zero is None:
            return Words(memory, fields, None, None)
        rounded = self.builder.finish([self.builder.cast(zero, self.dtype)])[0]
        exact = self.builder.finish([zero])[0]
        whole = whole_range(exact, len(exact) - 1)
        is_small = (
            whole is not None and max(map(abs, whole)) + 2 ** (fields.bits - 1) * fields.signed <= EXACT[self.dtype]
        )
        if not self.program[value].dtype.is_float and not (is_small and self._never_wraps(value, fields, whole)):
            return None
        return Words(memory, fields, rounded, None) if is_small or not fields.signed else None

    def _never_wraps(self, value: int, fields: Fields, zero: tuple[int, int] | None) -> bool:
        """Whether an integer `code - zero` is what it would be in a wider type."""
        assert zero
        least = -(2 ** (fields.bits - 1)) if fields.signed else 0
        low, high = least - zero[1], least + 2**fields.bits - 1 - zero[0]
        dtype = self.program[value].dtype
        first = 0 if dtype is DType.U8 else -(2 ** (dtype.bits - 1))
        return first <= low and high < first + 2**dtype.bits

    def _f32(self, value: int, *, negated: bool = False) -> int:
        wide = self.builder.cast(self.values[value], DType.F32)
        return self.builder.apply("sub", self.builder.constant(0, DType.F32), wide) if negated else wide

    def _or_one(self, scale: int | None) -> int:
        return self.builder.constant(1, DType.F32) if scale is None else scale

    def _program(self, value: int | None) -> Program | None:
        return None if value is None else self.builder.finish([value])[0]


def _grains(program: Program) -> list[int]:
    """For each value, the length of the runs of k over which it stays the same: a power of two, up to a slab."""
    grains: list[int] = []
    for op in program:
        steps = [divisor(term.subaxis.step) for term in op.memory.access.along("k")] if op.memory else []
        grains.append(math.gcd(SLAB, *steps, *(grains[arg] for arg in op.args)))
    return grains


def _pairs_evenly(order: tuple[int, ...], apart: int) -> bool:
    """Whether fields that are so far `apart` in a word, and so share a register, are all equally far apart along k."""
    lows = [field for field in range(len(order)) if not field & apart]
    gaps = {order.index(field + apart) - order.index(field) for field in lows}
    return len(gaps) == 1 and (gap := gaps.pop()) in (1, 2, 4) and not any(order.index(field) & gap for field in lows)


def _as_words(fields: Fields) -> Memory | None:
    """Narrower elements must be contiguous along k, in rows of whole words."""
    in_word, access = WORD_BITS // fields.dtype.bits, fields.memory.access
    if in_word == 1:
        return fields.memory
    (along_k,) = access.along("k")
    others = [term for term in access.terms if term is not along_k]
    sizes = access.offset, along_k.subaxis.extent, *(term.stride for term in others)
    if along_k.stride != 1 or not all(isinstance(size, int) and divides(in_word, size) for size in sizes):
        return None
    words = replace(along_k.subaxis, step=len(fields.order), extent=along_k.subaxis.extent // in_word)
    terms = (Term(words, 1), *(Term(term.subaxis, quotient(term.stride, in_word)) for term in others))
    return replace(fields.memory, access=Access(terms, access.offset // in_word))
