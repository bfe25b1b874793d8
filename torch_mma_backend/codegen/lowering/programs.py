"""Expands a pointwise program over a tile.

A value is only as large as it needs to be. A bias is one row, and a group's scale has one element for each run of k,
until it meets a finer value and is repeated.
"""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace

from ...analysis.activations import find_activations
from ...ir import DType, IndexedDim, Memory, Op, Program
from ...ir.operators import OPERATORS
from ...ir.program import axes_of, needed, number
from ...ir.sizes import is_static
from ...ir.values import whole_range
from ..kernel_ir import ops
from ..kernel_ir.nodes import Call, Expr, Global, Trap, Type, Var, binary, broadcast
from ..parameters import scalar_var
from . import peepholes
from .activations import approximate
from .frame import Frame
from .pointers import Pointers, grain_along
from .reductions import reduce_runs

_F32_NORMAL = (2.0**-126, 3.4e38)


class Expansion:
    """The values of one program over one frame, each emitted at most once. `given` has those from elsewhere.

    A frame with k lies in a loop: its masked lanes read as zeros, and its pointers move. `cache` is a hint for the
    loads that bring the bulk of an operand. With `compact`, a program that is just a load stays as small as its tensor
    allows, as a zero point does. Otherwise it is an operand, and fills the tile by itself. `packed` says that it is
    a left operand whose arithmetic takes two elements at a time.
    """

    def __init__(
        self,
        program: Program,
        frame: Frame,
        results: Collection[int] = (),
        given: Mapping[int, Expr] | None = None,
        cache: str | None = None,
        *,
        compact: bool = False,
        packed: bool = False,
    ) -> None:
        self.program, self.frame, self.out = program, frame, frame.out
        self.axes = axes_of(program)
        self._in_loop = "k" in frame.spans
        self._given = given or {}
        self._cache = cache
        self._is_packed = packed
        self._fills_tile = self._in_loop and len(program) == 1 and not compact
        self._uses = Counter([*(arg for op in program for arg in op.args), *results])
        self._activations = find_activations(program, frozenset(results))
        self.values: dict[int, Expr] = {}

    def value(self, wanted: int) -> Expr:
        for i in needed(self.program, [wanted]):
            if i not in self.values:
                self.values[i] = self._named(i, self._given.get(i) or self._compute(i))
        return self.values[wanted]

    def indexed(self, pointers: Pointers, index: int) -> tuple[Pointers, Expr | None]:
        """Moves the pointers to a value's positions along their indexed dimension, and marks those out of range."""
        dim, positions = pointers.memory.gather, self.value(index)
        assert dim
        if pointers.varies & self.axes[index]:
            positions = ops.repeat_to(positions, pointers.frame.shape)
        elif "k" in self.axes[index]:
            pointers = replace(pointers, frame=self._at_grain_of(positions))
        positions, outside = self._checked(index, positions, dim)
        offsets = ops.call(".to", positions, self.out.index_type or DType.I32, gives=Type(DType.I32, positions.shape))
        # Positions that are known to be in range need no mask, and may be fewer than the tile's.
        return pointers.indexed_by(offsets, self.axes[index] if outside else frozenset()), outside

    def _checked(self, index: int, positions: Expr, dim: IndexedDim) -> tuple[Expr, Expr | None]:
        known = whole_range(self.program, index)
        if known and isinstance(dim.size, int) and known[0] >= 0 and known[1] < dim.size:
            return positions, None
        checked = ops.call("checked_index", positions, ops.size(dim.size), dim.wraps)
        row, outside = self.out.unpack(checked, row=positions.type, outside=Type(DType.BOOL, positions.shape))
        # Past the tile's end a load gives 0, which is in range. A computed index may be anything there.
        mask = None if self.program[index].kind == "load" else self._at_grain_of(row).mask(self.axes[index])
        self.out.add(Trap(self.out.let("wrong", binary("&", outside, mask)) if mask else outside))
        return row, outside

    def _at_grain_of(self, value: Expr) -> Frame:
        """Returns the frame with one position for each of the value's runs along k."""
        if not self._in_loop or not value.shape:
            return self.frame
        return self.frame.coarse("k", self.frame.spans["k"].size // value.shape[list(self.frame.spans).index("k")])

    def _named(self, i: int, value: Expr) -> Expr:
        op = self.program[i]
        is_short_cast = isinstance(value, Call) and value.function == ".to" and isinstance(value.args[0], Var)
        if op.kind == "constant" or isinstance(value, Var) or (is_short_cast and self._uses[i] <= 1):
            return value
        stem = f"{op.memory.tensor}_tile" if op.kind == "load" and op.memory else op.kind
        return self.out.let("activation" if i in self._activations else stem, value)

    def _compute(self, i: int) -> Expr:
        op = self.program[i]
        if activation := self._activations.get(i):  # the steps that it replaces are removed as dead code
            return approximate(self.out, activation, self.out.name("x", self.values[activation.x]))
        if self._activations and (rounded := peepholes.round_in_place(i, self.program, self.values, self.frame)):
            return rounded
        may_look_through = self._in_loop and self._activations.keys().isdisjoint(op.args)
        if may_look_through and (cheaper := peepholes.cheaper(i, self.program, self.values, self.frame)):
            return cheaper
        args = [self.values[arg] for arg in op.args]
        if op.memory:
            return self._read(i, op, op.memory)
        if op.reduction:
            return reduce_runs(args[0], op.reduction, self.frame)
        match op.kind:
            case "constant":
                return ops.full(number(op), op.dtype)
            case "size":
                return ops.full(scalar_var(self.out.region, op.size), op.dtype)
            case "statistic":
                return self.frame.orient("m", self.frame.statistics[op.index or 0])
            case "bitcast":
                return ops.bitcast(args[0], op.dtype)
            case "cast":
                if args[0].dtype is DType.E4M3 and not self.out.target.arch.converts(DType.E4M3):
                    args[0] = peepholes.e4m3_to_f32(args[0])
                return binary("!=", args[0], 0) if op.dtype is DType.BOOL else ops.cast(args[0], op.dtype)
        return self._arithmetic(op, peepholes.at_one_grain(args))

    def _read(self, i: int, op: Op, memory: Memory) -> Expr:
        if op.kind == "scalar":
            return ops.full(self.out.tensor(memory.tensor), op.dtype)
        if op.kind == "checked" and memory.gather:
            return self._checked(op.args[0], self.values[op.args[0]], memory.gather)[0]
        if op.kind == "position":
            frame, access = self.frame, memory.access
            if access.along("k") and frame.spans["k"].aligned:
                grain = grain_along(access, "k", frame)
                frame, access = frame.coarse("k", grain), access.coarse("k", grain)
            scalars, vectors = frame.offsets(access, moving=True)
            offset = ops.total([*vectors, *scalars])
            shape = offset.shape if isinstance(offset, Expr) else ()
            return ops.call("tl.cast", offset, op.dtype, gives=Type(op.dtype, shape))
        if op.reduction:
            pointers = Pointers.of(memory.without(op.reduction.axis), self.frame, whole=True)
            splits = ops.size(memory.access.stride(op.reduction.axis)), op.reduction.extent
            gives = Type(op.dtype, self.frame.shape)
            return ops.call("sum_partials", pointers.addresses(), pointers.mask, *splits, gives=gives)
        return self._load(i, op, memory)

    def _load(self, i: int, op: Op, memory: Memory) -> Expr:
        is_gathered_along_k = any("k" in self.axes[arg] for arg in op.args)
        pointers = Pointers.of(memory, self.frame, whole=self._fills_tile, by_runs=not is_gathered_along_k)
        if self._is_packed and pointers.varies == {"k"} and not memory.gather:
            pointers = pointers.wide_enough_to_pipeline(op.dtype)
        if memory.gather:
            pointers, _ = self.indexed(pointers, op.args[0])
        steps = (self._fills_tile or "k" in self.axes[i]) and not is_gathered_along_k
        steps = steps and self.frame.spans["k"].moved != 0  # a back-to-back GEMM also has spans of k outside any loop
        addresses = pointers.in_loop() if steps else pointers.addresses(moving=True)
        zero = 0.0 if op.dtype.is_float else 0
        is_bulk = any(is_static(term.subaxis.step) and term.subaxis.step <= 8 for term in memory.access.along("k"))
        cache = self._cache if is_bulk or memory.tiles else None
        return pointers.load(addresses, zero if self._in_loop or not op.dtype.is_float else None, cache)

    def _arithmetic(self, op: Op, values: list[Expr]) -> Expr:
        function = OPERATORS[op.kind].triton
        gives = Type(op.dtype, broadcast(*(value.shape for value in values)))
        args: list[Expr | float] = list(values)
        if len(args) > 1 and not function.startswith("libdevice."):
            left, right = (self.program[arg] for arg in op.args[-2:])
            if _reads_bare(right) and left.kind != "constant":
                args[-1] = number(right)
            elif _reads_bare(left) and right.kind != "constant" and op.kind not in ("shl", "shr"):
                args[-2] = number(left)
        nan = Global("tl.PropagateNan.ALL") if op.kind in ("maximum", "minimum") and op.dtype.is_float else None
        return ops.call(function, *args, gives=gives, propagate_nan=nan)


def _reads_bare(op: Op) -> bool:
    """Says whether Triton gives a literal of this constant the type of the value beside it."""
    if op.kind != "constant":
        return False
    if op.dtype is DType.F32:
        return number(op) == 0 or _F32_NORMAL[0] <= abs(number(op)) <= _F32_NORMAL[1]
    return op.dtype in (DType.I32, DType.I64) and abs(number(op)) < 2**31
