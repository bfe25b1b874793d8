"""Finds, in the program of the scores, which keys a mask made from positions leaves to each row.

No form of mask is matched. An *edge* is any comparison of integers that changes just once along the keys, such as
`key <= query`. `assuming.py` then says whether the scores vanish on one side of it. For a causal window of 128:

    key    0 ......... query - 127 ......... query + 1 .........
           | excluded  | seen                | excluded
                       first                 end

Each bound is a program of the row, so it may hold digits of m, sizes, or positions that are loaded from memory.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, reduce
from typing import NamedTuple

from ...ir import Access, Builder, DType, Memory, Op, Program, Region, Size
from ...ir.attention import parts_of
from ...ir.program import axes_of, number
from ...ir.sizes import is_static
from .assuming import greatest_score, simplified

# A key whose score is below this has a probability of exactly 0, in a row whose maximum is above half of that score.
_EXCLUDING = -256.0
_MOST_EDGES = 8
_MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}
_WIDE_INTEGERS = (DType.I32, DType.I64)


class KeyRange(NamedTuple):
    """Two programs of the row, each between 0 and the number of keys. None stands for the first key, or for the end."""

    first: Program | None = None
    end: Program | None = None


class Threshold(NamedTuple):
    """A comparison of the scores' program that is true before a row's `key` and false from there on, or the reverse."""

    value: int
    before: bool
    key: Program


@dataclass(frozen=True)
class Mask:
    """What the positions say of a row's keys. Anything else, such as a padding mask, stays in the scores."""

    scores: Program
    thresholds: tuple[Threshold, ...]  # a kernel compares those with the key in 32 bits, where the program has 64
    seen: KeyRange  # no score outside it is above `ceiling`
    ceiling: float
    interior: KeyRange  # within it, the scores are `interior_scores`
    interior_scores: Program

    @property
    def may_come_back(self) -> bool:
        """Whether skipped keys may count after all, as they do in a row to which a finite mask leaves no other."""
        return self.ceiling > -math.inf


class _Edge(NamedTuple):
    value: int  # the comparison
    before: bool  # what it gives before `key`; from there on it gives the opposite
    key: int  # a value of the builder
    is_sound: int | None  # a value of the builder that is false in a row whose integers might wrap around


@lru_cache(maxsize=256)
def mask_of(region: Region) -> Mask:
    parts = parts_of(region)
    scores = _without_distances(simplified(parts.scores, {}))
    rows = _RowValues(scores, parts.key_count)
    edges = list(itertools.islice(rows.edges(), _MOST_EDGES))
    axes = axes_of(scores)
    ceiling = -math.inf
    seen: list[Program | None] = []
    interior: list[Program | None] = []
    known: dict[int, bool] = {}
    for is_end in False, True:
        found = _excluding(scores, edges, is_end, parts.keys[-1].dtype)
        ceiling = max([ceiling, *found.values()])
        widest = "maximum" if is_end else "minimum"
        narrowest = "minimum" if is_end else "maximum"
        limits = [rows.combined(widest, [rows.key_of(edge, else_end=is_end) for edge in group]) for group in found]
        seen.append(rows.program(rows.combined(narrowest, limits)) if found else None)
        held = [max(group, key=lambda edge: "m" in axes[edge.value]) for group in found]
        known |= {edge.value: edge.before == is_end for edge in held}
        limits = [rows.key_of(edge, else_end=not is_end) for edge in held]
        interior.append(rows.program(rows.combined(narrowest, limits)) if found else None)
    certain = (edge for edge in edges if edge.is_sound is None)
    thresholds = tuple(Threshold(edge.value, edge.before, rows.program(edge.key)) for edge in certain)
    return Mask(scores, thresholds, KeyRange(*seen), ceiling, KeyRange(*interior), simplified(scores, known))


def _excluding(
    scores: Program, edges: Sequence[_Edge], is_end: bool, multiplied: DType
) -> dict[tuple[_Edge, ...], float]:
    """Finds the groups of edges past all of which, or before all of which, keys are excluded, with the scores' bound.

    It takes two edges to exclude a key under `(key <= query) | (key < prefix)`.
    """
    found: dict[tuple[_Edge, ...], float] = {}
    for group in (*itertools.combinations(edges, 1), *itertools.combinations(edges, 2)):
        if not any((edge,) in found for edge in group):
            ceiling = greatest_score(scores, {edge.value: edge.before != is_end for edge in group}, multiplied)
            if ceiling <= _EXCLUDING:
                found[group] = ceiling
    return found


def _without_distances(scores: Program) -> Program:
    """Writes `abs(key - query) <= width` as two comparisons, each of which can be an edge."""
    builder = Builder()

    def in_two(op: Op) -> int | None:
        if op.kind not in _MIRRORED:
            return None
        is_on_left = builder.ops[op.args[0]].kind == "abs"
        kind, (left, width) = (op.kind, op.args) if is_on_left else (_MIRRORED[op.kind], op.args[::-1])
        distance = builder.ops[left]
        if distance.kind != "abs" or distance.dtype not in _WIDE_INTEGERS:
            return None
        (forwards,) = distance.args
        backwards = builder.apply("sub", builder.constant(0, distance.dtype), forwards)
        tests = (builder.apply(kind, side, width, dtype=DType.BOOL) for side in (forwards, backwards))
        return builder.apply("and" if kind in ("lt", "le") else "or", *tests)

    return builder.finish([builder.splice(scores, in_two)[-1]])[0]


def _slopes(scores: Program) -> list[int | None]:
    """Returns by how much each integer grows from one key to the next, or None where that is no constant."""
    slopes: list[int | None] = []
    for op, axes in zip(scores, axes_of(scores), strict=True):
        args = [slope for arg in op.args if (slope := slopes[arg]) is not None]
        if "n" not in axes:
            slopes.append(0)
        elif op.dtype not in _WIDE_INTEGERS or len(args) < len(op.args):
            slopes.append(None)
        else:
            slopes.append(_slope(op, args, [scores[arg] for arg in op.args]))
    return slopes


def _slope(op: Op, slopes: list[int], args: list[Op]) -> int | None:
    match op.kind:
        case "position" if op.memory:
            stride = op.memory.access.stride("n")
            return stride if isinstance(stride, int) else None
        case "add":
            return slopes[0] + slopes[1]
        case "sub":
            return slopes[0] - slopes[1]
        case "mul":
            factors = [int(number(arg)) for arg in args if arg.kind == "constant"]
            return factors[0] * sum(slopes) if factors else None
        case "cast" if op.dtype.bits <= args[0].dtype.bits or args[0].kind == "position":
            return slopes[0]  # any other narrow value may have wrapped around before it is widened
    return None


def _is_near_positions(scores: Program, value: int) -> bool:
    """Says whether a value is a position, or a sum of those and small constants in 64 bits. Neither wraps around."""
    op = scores[value]
    if op.kind == "constant":
        return abs(number(op)) < 2**32
    is_wide_sum = op.kind in ("add", "sub", "cast") and op.dtype is DType.I64
    return op.kind == "position" or (is_wide_sum and all(_is_near_positions(scores, arg) for arg in op.args))


class _RowValues:
    """Builds values of the row alone, from what the scores' program computes at key 0."""

    def __init__(self, scores: Program, key_count: Size) -> None:
        self.scores = scores
        self.builder = builder = Builder()
        self.key_count = self._position(Access(offset=key_count), DType.I64)

        def at_key_0(op: Op) -> int | None:
            is_position = op.kind == "position"
            return self._position(op.memory.without("n").access, op.dtype) if is_position and op.memory else None

        self.values = builder.splice(scores, at_key_0)

    def _position(self, access: Access, dtype: DType) -> int:
        if not access.terms and is_static(access.offset):
            return self.builder.constant(access.offset, dtype)
        return self.builder.add(Op("position", dtype, memory=Memory("", access)))

    def edges(self) -> Iterator[_Edge]:
        slopes = _slopes(self.scores)
        for value, op in enumerate(self.scores):
            if op.kind not in _MIRRORED:
                continue
            for kind, (moving, still) in (op.kind, op.args), (_MIRRORED[op.kind], op.args[::-1]):
                if slopes[moving] in (1, -1) and "n" not in axes_of(self.scores)[still]:
                    yield self._edge(value, kind, moving, still, rises=slopes[moving] == 1)

    def _edge(self, value: int, kind: str, moving: int, still: int, *, rises: bool) -> _Edge:
        """Solves `start + key < limit`, or `start - key < limit`, for the key. The other comparisons follow from it."""
        apply = self.builder.apply
        start = self._without_overflow(moving)
        limit = self._without_overflow(still)
        key = apply("sub", limit, start) if rises else apply("sub", start, limit)
        if (kind in ("le", "gt")) == rises:
            key = apply("add", key, self._constant(1))
        is_sound = None
        if not _is_near_positions(self.scores, moving):
            reach = apply("add", apply("abs", start), self.key_count)
            is_sound = apply("lt", reach, self._constant(2**31), dtype=DType.BOOL)
        return _Edge(value, (kind in ("lt", "le")) == rises, key, is_sound)

    def _without_overflow(self, value: int) -> int:
        """Returns a value as an int64 that is safe to subtract. Clamping it changes no sound comparison."""
        wide = self.builder.cast(self.values[value], DType.I64)
        if _is_near_positions(self.scores, value):
            return wide
        return self._clamped(wide, self._constant(-(2**60)), self._constant(2**60))

    def key_of(self, edge: _Edge, *, else_end: bool) -> int:
        """Returns the edge's key. A row in which that is not sound gets the end of the keys, or their start."""
        if edge.is_sound is None:
            return edge.key
        return self.builder.apply("where", edge.is_sound, edge.key, self.key_count if else_end else self._constant(0))

    def combined(self, kind: str, values: Sequence[int]) -> int:
        return reduce(lambda left, right: self.builder.apply(kind, left, right), values)

    def program(self, key: int) -> Program:
        """Returns the program for a key, clamped to those that there are."""
        program, _ = self.builder.finish([self._clamped(key, self._constant(0), self.key_count)])
        return simplified(program, {})

    def _clamped(self, value: int, least: int, most: int) -> int:
        return self.builder.apply("minimum", self.builder.apply("maximum", value, least), most)

    def _constant(self, value: int) -> int:
        return self.builder.constant(value, DType.I64)
