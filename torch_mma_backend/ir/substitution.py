"""Two ways to combine values: a choice among several by position, and a table that is computed where it is read."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce

from .dtype import DType
from .index_expressions import divided, is_never_negative, lies_within
from .indexing import Access, SubAxis, Term
from .program import Builder, IndexedDim, Memory, Op, needed, number
from .sizes import is_static


class NoSubstitution(Exception):
    """An index can't be moved into a table's loads, for the reason given."""


def position_of(builder: Builder, index: Access, dtype: DType) -> int:
    if index.terms or not is_static(index.offset):
        return builder.add(Op("position", dtype, memory=Memory("", index)))
    return builder.constant(index.offset, dtype)


def expression_of(op: Op) -> Access | None:
    """Returns the op's value as an index expression, if it is known at compile time."""
    if op.kind == "position" and op.memory:
        return op.memory.access
    is_integer = not op.dtype.is_float and op.dtype is not DType.BOOL
    return Access(offset=number(op)) if op.kind == "constant" and is_integer else None


def select(builder: Builder, which: Access, pieces: Sequence[int]) -> int:
    """Builds `pieces[which]`, and chooses as early as it can, so that what the pieces share is done once.

    Eight pieces `table[word >> 4 * i & 15]` become `table[word >> 4 * which & 15]`.
    """
    ops = [builder.ops[piece] for piece in pieces]
    first = ops[0]
    if len(set(pieces)) == 1:
        return pieces[0]
    if all(op.kind == "constant" and expression_of(op) for op in ops):
        start, step = number(first), number(ops[1]) - number(first)
        if all(number(op) == start + i * step for i, op in enumerate(ops)):
            return position_of(builder, Access(offset=start).plus(which, step), first.dtype)
    if len({replace(op, args=()) for op in ops}) == 1:
        columns = list(zip(*(op.args for op in ops), strict=True))
        alike = all(len({builder.dtype(arg) for arg in column}) == 1 for column in columns)
        variables = ({arg for arg in column if builder.ops[arg].literal is None} for column in columns)
        if alike and sum(len(distinct) > 1 for distinct in variables) <= 1:
            return builder.add(replace(first, args=tuple(select(builder, which, column) for column in columns)))
    result, position = pieces[0], position_of(builder, which, DType.I32)
    for i, piece in enumerate(pieces[1:], 1):
        chosen = builder.apply("eq", position, builder.constant(i, DType.I32), dtype=DType.BOOL)
        result = builder.apply("where", chosen, piece, result)
    return result


def substitute(builder: Builder, table: int, axis: str, index: int, dim: IndexedDim) -> int:
    """Builds `table[index]` for a `table` that varies along a stand-in `axis`, by moving the index into its loads.

    So `unpack(zeros)[g_idx]` becomes `unpack(zeros[g_idx])`, and the unpacked table is never written.
    """
    known = expression_of(builder.ops[index])
    if known and not (lies_within(known, 0, dim.size - 1) and is_never_negative(known)):
        known = None
    values: dict[int, int] = {}
    substitution = _Substitution(builder, axis, index, known, dim)
    for i in needed(builder.ops, [table]):
        op = replace(builder.ops[i], args=tuple(values[arg] for arg in builder.ops[i].args))
        values[i] = substitution.into(op, op.memory) if op.memory and op.memory.access.along(axis) else builder.add(op)
    if values[table] == table and not known:
        raise NoSubstitution("its indices pick among equal values, and would go unchecked")
    return values[table]


@dataclass(frozen=True)
class _Substitution:
    builder: Builder
    axis: str
    index: int
    known: Access | None  # the index as an expression, if that is provably in range
    dim: IndexedDim

    def into(self, op: Op, memory: Memory) -> int:
        builder, access, computed = self.builder, memory.without(self.axis).access, []
        for term in memory.access.along(self.axis):
            if part := self._as_expression(term.subaxis):
                access = access.plus(part, term.stride)
            else:
                computed.append(term)
        if op.kind == "position":
            result = position_of(builder, access, op.dtype)
            for term in computed:
                part_value = builder.cast(self._as_value(term.subaxis), op.dtype)
                stride = position_of(builder, Access(offset=term.stride), op.dtype)
                result = builder.apply("add", result, builder.apply("mul", part_value, stride))
            return result
        if not computed:
            return builder.add(replace(op, memory=replace(memory, access=access)))
        if memory.tiles:
            raise NoSubstitution("a packed tensor would need a computed index")
        picks = [(op.args[0], memory.gather)] if memory.gather else []
        picks += map(self._pick, computed)
        index, dim = picks[0] if len(picks) == 1 else _as_one_index(builder, picks)
        return builder.add(replace(op, args=(index,), memory=replace(memory, access=access, gather=dim)))

    def _pick(self, term: Term) -> tuple[int, IndexedDim]:
        if term.is_linear:
            return self.index, replace(self.dim, stride=term.stride)
        return self._as_value(term.subaxis), IndexedDim(term.subaxis.extent, term.stride)

    def _as_expression(self, subaxis: SubAxis) -> Access | None:
        above = divided(self.known, subaxis.step) if self.known else None
        if above is None or subaxis.leading:
            return above[0] if above else None
        within = divided(above[0], subaxis.extent)
        return within[1] if within else None

    def _as_value(self, subaxis: SubAxis) -> int:
        builder, step = self.builder, subaxis.step
        if not is_static(step) or not (subaxis.leading or is_static(subaxis.extent)):
            raise NoSubstitution("an index would be divided by a dynamic size")
        dtype = builder.dtype(self.index)
        if self.known:
            # Divide out what can be, so that the value changes no more often along k than it has to.
            for factor in (size for size in range(min(step, 1024), 0, -1) if step % size == 0):
                if coarse := divided(self.known, factor):
                    value, step = position_of(builder, coarse[0], dtype), step // factor
                    break
        else:
            value = builder.add(Op("checked", dtype, (self.index,), Memory("", Access(), gather=self.dim)))
        value = floor_divide(builder, value, step)
        return value if subaxis.leading else remainder(builder, value, subaxis.extent)


def _as_one_index(builder: Builder, picks: Sequence[tuple[int, IndexedDim]]) -> tuple[int, IndexedDim]:
    """A load has one computed index, so `scales[expert, group]` becomes an offset, once each of the two is checked."""
    if not all(is_static(dim.size) and is_static(dim.stride) for _, dim in picks):
        raise NoSubstitution("one load would need two computed indices, into dynamic sizes")
    unit = math.gcd(*(dim.stride for _, dim in picks)) or 1
    size = 1 + sum((dim.size - 1) * dim.stride // unit for _, dim in picks)
    dtype = DType.I32 if size < 2**31 else DType.I64
    offsets = []
    for index, dim in picks:
        checked = builder.add(Op("checked", builder.dtype(index), (index,), Memory("", Access(), gather=dim)))
        stride = builder.constant(dim.stride // unit, dtype)
        offsets.append(builder.apply("mul", builder.cast(checked, dtype), stride))
    return reduce(partial(builder.apply, "add"), offsets), IndexedDim(size, unit)


def floor_divide(builder: Builder, value: int, by: int) -> int:
    """Builds `value // by`. Unless `by` is a power of two, the value must not be negative."""
    if by == 1:
        return value
    kind, amount = ("shr", by.bit_length() - 1) if by.bit_count() == 1 else ("quotient", by)
    return builder.apply(kind, value, builder.constant(amount, builder.dtype(value)))


def remainder(builder: Builder, value: int, by: int) -> int:
    """Builds `value % by`. Unless `by` is a power of two, the value must not be negative."""
    dtype = builder.dtype(value)
    if by.bit_count() == 1:
        return builder.apply("and", value, builder.constant(by - 1, dtype))
    whole = builder.apply("mul", floor_divide(builder, value, by), builder.constant(by, dtype))
    return builder.apply("sub", value, whole)
