"""Reads a quantised weight into a program, through whatever the PyTorch code that unpacks it does.

It knows no format. It follows each operator back to the checkpoint's tensors, and keeps track of which element is
wanted:

    views, slices, index expressions   change the index map: AWQ's `w[:, order]` costs nothing
    stacks and strided writes          choose among pieces by position
    gathers                            move their index down to the table's loads
    a view that cuts across a row      computes the flattened index, as scales over the flattened weight need
"""

from collections.abc import Callable, Sequence

import torch
from torch.fx import Node

from ...errors import Cause, Refusal
from ...ir import Access, Dimension, DType, IndexedDim, IndexMap, NoSubstitution, Op, Program, Size
from ...ir.index_expressions import as_dimension, fitted, fixed, flat_index
from ...ir.indexing import broadcast_from, reshape, spread
from ...ir.program import needed
from ...ir.sizes import bounds, prod, quotient
from ...ir.substitution import expression_of, position_of, select, substitute
from ..graph import nodes
from ..graph.dequantised import Dequantised, elements, is_stored
from ..graph.index_maps import covers, source_index_map
from ..graph.nodes import argument, aten_name, constant_of, dtype_of, fake, op_name, positional, values_of
from ..graph.views import RESHAPES, base_of, viewed
from .reader import Reader
from .translate import SOURCES, Translation, can_translate
from .unpacking_ops import as_position, reinterpret, translate

_MAX_PIECES = 16
_MAX_READS = 2048  # of a node at one index map
_MAX_NESTING = 96
_MAX_OPS = 112
_MAX_SMALL_OPS = 48
_MAX_CONSTANT = 2**18  # elements, of a tensor whose values are searched for a pattern
_SMALL = 8  # a tensor with this many times fewer elements than the weight, such as its scales, may be left to Inductor


class WeightReader:
    """Turns a dequantisation, as in W4A16, into a prologue. `computed` are the nodes that the prologue stands for."""

    def __init__(self, reader: Reader, weight: Dequantised) -> None:
        self.reader = reader
        self.scope = reader.scope
        self.builder = reader.builder
        self.weight = weight
        self.computed: list[Node] = []
        self._values: dict[tuple[Node, IndexMap], int] = {}
        self._nesting = 0
        self._within_small = False

    def program(self, node: Node, index_map: IndexMap) -> Program:
        program, _ = self.builder.finish([self._read(node, index_map)])
        if len(program) > _MAX_OPS:
            raise Refusal(Cause.COST, f"it takes more than {_MAX_OPS} operations")
        return program

    def _read(self, node: Node, index_map: IndexMap) -> int:
        if (node, index_map) not in self._values:
            if len(self._values) > _MAX_READS or self._nesting > _MAX_NESTING:
                raise Refusal(Cause.COST, "it has too many operators")
            is_small = _SMALL * elements(base_of(node)) <= self.weight.elements
            may_be_left, count = is_small and not self._within_small, len(self.computed)
            self._nesting += 1
            self._within_small |= may_be_left
            try:
                value = self._value(node, index_map)
                if may_be_left and len(needed(self.builder.ops, [value])) > _MAX_SMALL_OPS:
                    raise Refusal(Cause.COST, "its scales take too many operations")
            except Refusal:
                if not may_be_left:
                    raise
                del self.computed[count:]
                value = self._load(node, index_map)
            finally:
                self._nesting -= 1
                self._within_small &= not may_be_left
            self._values[node, index_map] = as_position(self.builder, value)
        return self._values[node, index_map]

    def _value(self, node: Node, index_map: IndexMap) -> int:
        base, name = base_of(node), aten_name(node)
        if (known := self._constant(node, index_map)) is not None:
            return known
        is_constant = base is not node and _constant_values(base) is not None
        if (is_stored(base, self.scope) and not is_constant) or nodes.our_name(node) in ("hold", "unset_encoding"):
            return self._load(node, index_map)
        if source := viewed(node):
            return self._view(node, source, index_map)
        if not self.scope.effects.may_move(node, self.reader.anchor) and name not in SOURCES:
            reason = "a write or a change of stream lies between the dequantisation and the product"
            raise Refusal(Cause.STRUCTURE, reason)
        self.computed.append(node)
        if node.target is torch.ops.aten.view.dtype:
            return self._bits(node, index_map)
        if name in _MOVES:
            return _MOVES[name](self, node, index_map)

        def read(argument: Node) -> int:
            return self._read(argument, broadcast_from(index_map, self.scope.shape(argument)))

        if (value := translate(node, self.builder, read)) is not None:
            return value
        if not can_translate(node):
            raise _unknown(node)
        return Translation(node, self.scope, self.builder, read).result(index_map)

    def _load(self, node: Node, index_map: IndexMap) -> int:
        if fake(node).dtype in nodes.READ_AS_BYTES and fake(node).device == fake(self.reader.anchor).device:
            return self.builder.add(Op("load", DType.U8, memory=self.scope.memory(node, index_map)))
        try:
            return self.reader.load(node, index_map)
        except Refusal as error:
            raise Refusal(error.cause, f"a tensor can't be read: {error}") from error

    def _constant(self, node: Node, index_map: IndexMap) -> int | None:
        values, dtype = _constant_values(node), dtype_of(node)
        index = fitted(values, index_map) if values and covers(index_map, node, self.scope.symbols) else None
        return position_of(self.builder, index, dtype) if index and dtype else None

    def _view(self, view: Node, source: Node, index_map: IndexMap) -> int:
        name = aten_name(view)
        if (beneath := source_index_map(view, index_map, self.scope.symbols)) is not None:
            return self._read(source, beneath)
        if name in RESHAPES:
            shape = self.scope.shape(source)
            index = self._position(flat_index(index_map, self.scope.shape(view)), prod(shape))
            axis = self._stand_in()
            return self._substitute(self._read(source, spread(axis, *shape)), axis, index, IndexedDim(prod(shape), 1))
        if name in ("unfold", "diagonal"):
            raise _unknown(view)
        whole, cut = (source, view) if name else (positional(source)[0], source)  # a piece of a split is a getitem
        dim, start, step = self._slice(cut, view, whole)
        if aten_name(cut) in ("select", "unbind"):
            index_map = (*index_map[:dim], (), *index_map[dim:])
        along = Access.of(index_map[dim : dim + 1], (step,), start)
        return self._indexed(whole, index_map, {dim: self._position(along, self.scope.shape(whole)[dim])})

    def _slice(self, cut: Node, piece: Node, whole: Node) -> tuple[int, int, int]:
        """Return the dimension, the first position and the step of a slice, a selection or one piece of a split."""
        shape, name = self.scope.shape(whole), aten_name(cut)
        dim = _integer(argument(cut, "dim") or 0) % len(shape)
        if cut is not piece:
            before = fake(cut)[: _integer(piece.args[1])]
            return dim, len(before) if name == "unbind" else _integer(sum(earlier.shape[dim] for earlier in before)), 1
        start = _integer(argument(cut, "index" if name.startswith("select") else "start") or 0)
        step = _integer(argument(cut, "step") or 1)
        return dim, max(start + _integer(shape[dim]), 0) if start < 0 else start, step

    def _position(self, index: Access, size: Size) -> int:
        return position_of(self.builder, index, DType.I32 if bounds(size)[1] < 2**31 else DType.I64)

    def _stand_in(self) -> str:
        """Return the name of an axis that none of the index maps being read has."""
        return f"i{self._nesting}"

    def _substitute(self, table: int, axis: str, index: int, dim: IndexedDim) -> int:
        try:
            return substitute(self.builder, table, axis, index, dim)
        except NoSubstitution as error:
            raise Refusal(Cause.STRUCTURE, str(error)) from error

    def _indexed(self, table: Node, index_map: IndexMap, indices: dict[int, int], *, wraps: bool = False) -> int:
        """Read the table at `index_map`, but for the dimensions whose positions are the values `indices`."""
        shape = self.scope.shape(table)
        dimensions = list(index_map)
        gathered = {}
        for dim, index in indices.items():
            known = expression_of(self.builder.ops[index])
            if known and (dimension := as_dimension(known, shape[dim])) is not None:
                dimensions[dim] = dimension
            else:
                gathered[dim] = f"{self._stand_in()}.{dim}"
                (dimensions[dim],) = spread(gathered[dim], shape[dim])
        value = self._read(table, tuple(dimensions))
        for dim, axis in gathered.items():
            value = self._substitute(value, axis, indices[dim], IndexedDim(shape[dim], 1, wraps))
        return value

    def _index_value(self, node: Node, index_map: IndexMap) -> int:
        if dtype_of(node) not in (DType.I32, DType.I64):
            raise Refusal(Cause.STRUCTURE, "a mask picks its elements")
        return self._read(node, broadcast_from(index_map, self.scope.shape(node)))

    def _index(self, node: Node, index_map: IndexMap) -> int:
        table, given, *_ = positional(node)
        listed = given if isinstance(given, list | tuple) else [given]  # an embedding has just one
        indices = {dim: index for dim, index in enumerate(listed) if isinstance(index, Node)}
        rank = max(fake(index).dim() for index in indices.values())
        # The indices' dimensions stand where the indexed ones stood, or first if those are not neighbours.
        first = min(indices) if max(indices) - min(indices) < len(indices) else 0
        others = iter(index_map[:first] + index_map[first + rank :])
        beneath = tuple(() if dim in indices else next(others) for dim in range(fake(table).dim()))
        values = {dim: self._index_value(index, index_map[first : first + rank]) for dim, index in indices.items()}
        return self._indexed(table, beneath, values, wraps=aten_name(node) == "index")

    def _gather(self, node: Node, index_map: IndexMap) -> int:
        table, along, index, *_ = positional(node)
        if not index_map:
            raise _unknown(node)
        sides = enumerate(zip(index_map, self.scope.shape(table), strict=True))
        values = {dim: self._position(Access.of((dimension,), (1,)), size) for dim, (dimension, size) in sides}
        values[along % len(index_map)] = self._index_value(index, index_map)
        return self._indexed(table, index_map, values)

    def _copy(self, node: Node, index_map: IndexMap) -> int:
        source = positional(node)[aten_name(node) == "copy"]
        value = self._read(source, broadcast_from(index_map, self.scope.shape(source)))
        if fake(source).dtype == fake(node).dtype:
            return value
        if (dtype := dtype_of(node)) is None or dtype.is_fp8 or dtype_of(source) is None:
            raise _unknown(node)
        return self.builder.cast(value, dtype)

    def _choice(self, which: Dimension, count: int, piece: Callable[[int], int]) -> int:
        index = Access.of((which,), (1,))
        if not index.terms:
            return piece(index.offset)
        if count > _MAX_PIECES:
            raise Refusal(Cause.COST, f"it is put together from more than {_MAX_PIECES} pieces")
        return select(self.builder, index, [piece(i) for i in range(count)])

    def _cut(self, dimension: Dimension, *sizes: Size | None) -> IndexMap:
        halves = None if None in sizes else reshape((dimension,), sizes)
        if halves is None:
            raise Refusal(Cause.SIZES, "it is put together from pieces that are not provably equal")
        return halves

    def _cat(self, node: Node, index_map: IndexMap) -> int:
        pieces, dim = positional(node)[0], nodes.dim_of(node)
        is_even = len({(self.scope.shape(piece), fake(piece).dtype) for piece in pieces}) == 1
        which, within = self._cut(index_map[dim], len(pieces), self.scope.shape(pieces[0])[dim] if is_even else None)
        return self._choice(which, len(pieces), lambda i: self._read(pieces[i], _with(index_map, dim, within)))

    def _scatter(self, node: Node, index_map: IndexMap) -> int:
        """`base[start::step] = piece` interleaves, and `base[start : start + length] = piece` concatenates."""
        base, piece = positional(node)[:2]
        (dim, start, step), is_one = self._slice(node, node, base), aten_name(node) == "select_scatter"
        length = 1 if is_one else self.scope.shape(piece)[dim]
        count = quotient(self.scope.shape(base)[dim], length)
        is_interleaved = step == count or length == 1
        written = start if is_interleaved else quotient(start, length) if step == 1 else None
        if written is None or not isinstance(count, int) or dtype_of(piece) is not dtype_of(base):
            raise Refusal(Cause.SIZES, "it is written in slices that are not provably equal")
        if is_interleaved:
            within, which = self._cut(index_map[dim], length, count)
        else:
            which, within = self._cut(index_map[dim], count, length)

        def part(i: int) -> int:
            if i == written:
                return self._read(piece, _with(index_map, dim) if is_one else _with(index_map, dim, within))
            dimension = within + fixed(i, count) if is_interleaved else fixed(i, count) + within
            return self._read(base, _with(index_map, dim, dimension))

        return self._choice(which, count, part)

    def _flip(self, node: Node, index_map: IndexMap) -> int:
        source, dims = positional(node)
        if len(dims) != 1:
            raise _unknown(node)
        dim = _integer(dims[0]) % len(index_map)
        size = _integer(self.scope.shape(source)[dim])
        return self._choice(
            index_map[dim], size, lambda i: self._read(source, _with(index_map, dim, fixed(size - 1 - i, size)))
        )

    def _bits(self, node: Node, index_map: IndexMap) -> int:
        """Read a `view(dtype)`. A narrower element is a part of a wider one, with the low part first."""
        source = positional(node)[0]
        old, new = (DType.U8 if fake(side).dtype in nodes.READ_AS_BYTES else dtype_of(side) for side in (source, node))
        target = self.scope.settings.targets[fake(self.reader.anchor).device]
        if old is None or new is None or DType.BOOL in (old, new) or (new.is_fp8 and not target.arch.converts(new)):
            raise _unknown(node)
        if new.bits == old.bits:
            return reinterpret(self.builder, self._read(source, index_map), new)
        if new.bits > old.bits or old.is_float or new.is_float:
            if not is_stored(base_of(source), self.scope):
                raise _unknown(node)
            return self._load(node, index_map)
        element, part = self._cut(index_map[-1], self.scope.shape(source)[-1], old.bits // new.bits)
        shift = position_of(self.builder, Access.of((part,), (new.bits,)), old)
        return self.builder.cast(self.builder.apply("shr", self._read(source, (*index_map[:-1], element)), shift), new)


_MOVES: dict[str, Callable[[WeightReader, Node, IndexMap], int]] = {
    **dict.fromkeys(("index", "_unsafe_index", "embedding"), WeightReader._index),
    **dict.fromkeys(("copy", "clone", "lift_fresh_copy"), WeightReader._copy),
    **dict.fromkeys(("slice_scatter", "select_scatter"), WeightReader._scatter),
    **dict.fromkeys(("flip", "rev"), WeightReader._flip),
    "gather": WeightReader._gather,
    "cat": WeightReader._cat,
}


def _constant_values(node: Node) -> Sequence[int] | None:
    """Return the values of an integer tensor that the program itself spells out, such as a list of indices."""
    tensor = constant_of(node)
    if tensor is None or tensor.is_floating_point() or dtype_of(node) in (None, DType.BOOL):
        return None
    return values_of(tensor) if tensor.numel() <= _MAX_CONSTANT else None


def _with(index_map: IndexMap, dim: int, *dimensions: Dimension) -> IndexMap:
    return *index_map[:dim], *dimensions, *index_map[dim + 1 :]


def _integer(given: object) -> int:
    if not isinstance(given, int):
        raise Refusal(Cause.SIZES, "it is cut at a dynamic position")
    return given


def _unknown(node: Node) -> Refusal:
    return Refusal(Cause.STRUCTURE, f"we can't fuse its {op_name(node)}")
