"""Columns in pairs, so that one tile holds both of two columns that meet in an epilogue.

A rotary embedding over heads of 128 pairs column j of a head with column 64 + j. That is a gap of 64. The N columns
become two products of N / 2, and position n of half p is column

    n // 64 * 128 + p * 64 + n % 64

Neighbours have a gap of 1, and the two halves of one weight for gate and up have a gap of N / 2.
"""

import itertools
from dataclasses import dataclass, replace

from .indexing import Access, Dimension, IndexMap, SubAxis, Term
from .program import Memory, Program, axes_of, needed
from .sizes import Size, is_static, normal

PAIR = SubAxis("p", 1, 2)  # which half. It is only in the passes' index maps: every access is to one half.


@dataclass(frozen=True)
class TwoTensors(Memory):
    """The same elements of `tensor` and of `second`, for a tile whose columns are half of each."""

    second: str = ""


def paired(index_map: IndexMap, gap: int) -> IndexMap | None:
    """Returns the index map where n counts through one half, or None if a subaxis of n straddles the gap unevenly."""
    result = []
    for dimension in index_map:
        parts = [_paired(subaxis, gap) if subaxis.axis == "n" else (subaxis,) for subaxis in dimension]
        if not all(parts):
            return None
        result.append(tuple(subaxis for part in parts for subaxis in part))
    return tuple(result)


def _paired(columns: SubAxis, gap: int) -> Dimension:
    step, extent = columns.step, columns.extent
    if not is_static(step) or not is_static(extent):
        return ()
    if step % (2 * gap) == 0:
        return (replace(columns, step=step // 2),)
    if gap % (step * extent) == 0:
        return (columns,)
    if gap % step or step * extent % (2 * gap):
        return ()
    runs, within = step * extent // (2 * gap), gap // step
    parts = SubAxis("n", gap, runs, columns.leading), PAIR, SubAxis("n", step, within, columns.leading and runs == 1)
    return tuple(part for part in parts if part.extent > 1)


def has_pair(index_map: IndexMap) -> bool:
    return any(PAIR in dimension for dimension in index_map)


def halves(index_map: IndexMap) -> list[IndexMap]:
    """Returns the index map of each half, or only the map itself if it has no pair."""
    if not has_pair(index_map):
        return [index_map]
    fixed = (SubAxis(str(half), 1, 2, leading=False) for half in range(2))
    return [tuple(tuple(own if subaxis == PAIR else subaxis for subaxis in dim) for dim in index_map) for own in fixed]


def half_of(memory: Memory, gap: int, half: int) -> Memory | None:
    """Returns the part that one half takes of an access to all columns."""
    terms = memory.access.terms
    index_map = paired(tuple((term.subaxis,) for term in terms), gap)
    if index_map is None or (memory.tiles and gap % memory.tiles.extent("n")):
        return None
    own = halves(index_map)[half if has_pair(index_map) else 0]
    return replace(memory, access=Access.of(own, [term.stride for term in terms], memory.access.offset))


def whole_of(first: Memory, second: Memory, n: int) -> tuple[Memory, int] | None:
    """Undoes `half_of` for halves of `n` columns each, and returns evenly strided columns and the gap."""
    columns = first.access.along("n")
    if not columns or first.tiles or first.gather:
        return None
    gap = next((term.subaxis.step for term in columns if term.subaxis.leading), 1)
    stride = normal(second.access.offset - first.access.offset)
    if not all(map(is_static, (gap, stride, n))) or stride <= 0 or stride % gap:
        return None
    others = (term for term in first.access.terms if term not in columns)
    whole = replace(first, access=Access((*others, Term(SubAxis("n", 1, 2 * n), stride // gap)), first.access.offset))
    return (whole, gap) if [half_of(whole, gap, half) for half in range(2)] == [first, second] else None


def interleaved_gathers(program: Program, n: Size) -> list[tuple[int, int, Memory]]:
    """Finds the loads of a gathered row's even and odd columns, as of an expert's bias for interleaved gates.

    Each entry has the even load, the odd one, and the memory of one load that brings both. No load is in two entries,
    though `row[1::2]` is both the odd half of `row` and the even half of `row[1:]`.
    """
    axes = axes_of(program)
    gathers = [(i, op, op.memory) for i, op in enumerate(program) if op.kind == "load" and op.memory and op.args]
    paired_up: set[int] = set()
    found = []
    for (even, first, ours), (odd, second, theirs) in itertools.permutations(gathers, 2):
        if first.args != second.args or ours.gather != theirs.gather or paired_up & {even, odd}:
            continue
        if any("n" in axes[value] for value in needed(program, first.args)):
            continue
        whole, gap = whole_of(replace(ours, gather=None), replace(theirs, gather=None), n) or (None, 0)
        if whole and gap == 1 and whole.access.stride("n") == 1:
            found.append((even, odd, replace(whole, gather=ours.gather)))
            paired_up |= {even, odd}
    return found
