"""Reads a tensor into a program: by loading it, or by computing it from what is in memory anyway."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from torch.fx import Node

from ...errors import Cause, Refusal
from ...ir import Access, Builder, Combine, DType, IndexedDim, IndexMap, Memory, Op, Reduction, Size, Statistic
from ...ir.indexing import broadcast_from, reshape, spread
from ...ir.program import number
from ...ir.sizes import bounds, prod, quotient
from ..custom_ops.packs import packed_load
from ..graph.index_maps import beneath, covers
from ..graph.nodes import aten_name, dim_of, dtype_of, fake, known_dtype, our_name, tensor_arguments, tensor_leaves
from ..graph.scope import Scope
from ..graph.views import base_of, viewed
from .reductions import AtenReduction, aten_reduction
from .translate import SOURCES, Translation, can_translate, is_fp8_cast, position

MAX_DEPTH = 128  # the longest chain of operations in any program. A sigmoid of f32 is four.
_MAX_READ_DEPTH = MAX_DEPTH - 16  # a read leaves room for the scales and the bias that may follow it
_MAX_NODES = 48  # computed for one read, which also bounds how deep `_read` recurses
TOO_LARGE = f"it has more than {_MAX_NODES} operators, or is more than {_MAX_READ_DEPTH} operations deep"
_MAX_PIECES = 8
_LEAST_ROW = 8  # of a table. With shorter rows, writing their int64 indices costs as much as writing the rows.


Rematerialises = Callable[[Node], bool]  # whether a user will compute a value again, and so needs no one to write it


class _NotInMemory(Exception):
    """Computing the value would need another one written first."""


class _TooLarge(_NotInMemory):
    """Computing the value would pass one of the limits."""


@dataclass(eq=False)
class Reader:
    """Reads tensors into the programs of a kernel that will run where `anchor` is.

    A tensor that someone has to write anyway is loaded, not computed. `rematerialises` names the users that don't count
    towards that. Take `h = x.half()`, which feeds both `h @ wq` and `h @ wk`. As library calls, each would need `h` in
    memory. But the second product may yet cast `x` in its own prologue, so the first does, and `h` is never written.

    Given `row_length`, which is K, the reader turns reductions over a whole row into statistics. Otherwise it may use
    only those in `statistics`, which its region has anyway.
    """

    scope: Scope
    builder: Builder
    anchor: Node
    rematerialises: Rematerialises = lambda node: False
    in_prologue: bool = False
    row_length: Size | None = None

    def __post_init__(self) -> None:
        self.computed: dict[tuple[Node, IndexMap], int] = {}
        self.statistics: set[int] = set()
        self.met_limit = False
        self._depths: list[int] = []
        self._reads_tile = False  # whether the value being read varies along both m and n

    def read(self, node: Node, index_map: IndexMap) -> int:
        before, self._reads_tile = dict(self.computed), _fills_tile(index_map)
        try:
            result = self._read(node, index_map, len(before) + _MAX_NODES)
            if self.depth(result) > _MAX_READ_DEPTH:
                raise _TooLarge
        except _NotInMemory as error:
            self.computed = before
            self.met_limit |= isinstance(error, _TooLarge)
            return self.load(node, index_map)
        return result

    def depth(self, value: int) -> int:
        """Return the longest chain of operations that leads to a value of the builder's."""
        for op in self.builder.ops[len(self._depths) : value + 1]:
            self._depths.append(1 + max((self._depths[arg] for arg in op.args), default=0))
        return self._depths[value]

    def load(self, node: Node, index_map: IndexMap) -> int:
        """Load the tensor from memory. Raises Refusal if a kernel can't take it at all."""
        scope = self.scope
        tensor = fake(node)
        dtype = dtype_of(node)
        device = fake(self.anchor).device
        target = scope.settings.targets[device]
        if dtype is None or (dtype.is_fp8 and not target.arch.reads(dtype)):
            raise Refusal(Cause.TYPES, f"Triton can't convert {tensor.dtype} on {target.name}")
        if tensor.dim() == 0 and tensor.device.type == "cpu" and dtype.bits >= 32:
            if scope.settings.cuda_graphs and device.type != "cpu":
                raise Refusal(Cause.STRUCTURE, "a CUDA graph would freeze the value of a scalar on the host")
            return self.builder.add(Op("scalar", dtype, memory=Memory(scope.name(node, by_value=True), Access())))
        if tensor.device != device:
            raise Refusal(Cause.STRUCTURE, f"it is on {tensor.device}")
        access = packed_load(node, index_map, scope) or scope.memory(node, index_map)
        return self.builder.add(Op("load", dtype, memory=access))

    def _read(self, node: Node, index_map: IndexMap, limit: int) -> int:
        if not self._may_compute(base_of(node)):
            return self._leaf(node, index_map)
        while source := beneath(node, index_map, self.scope.symbols):
            node, index_map = source
        if (node, index_map) in self.computed:
            return self.computed[node, index_map]
        name, reduced = aten_name(node), aten_reduction(node)
        if viewed(node) or not (name or reduced):  # a view that no index map follows, or packed tiles
            return self._leaf(node, index_map)
        if len(self.computed) >= limit:
            raise _TooLarge
        self.computed[node, index_map] = -1  # counts towards the limit from now on
        if reduced:
            result = self._statistic(reduced, index_map, limit)
        elif name == "cat":
            result = self._concatenation(node, index_map, limit)
        elif name in ("index", "embedding"):
            result = self._gather(node, index_map)
        else:

            def read(argument: Node) -> int:
                return self._read(argument, broadcast_from(index_map, self.scope.shape(argument)), limit)

            result = Translation(node, self.scope, self.builder, read).result(index_map)
        self.computed[node, index_map] = result
        return result

    def _may_compute(self, node: Node) -> bool:
        scope = self.scope
        if scope.flow.producer(node) or not (scope.effects.may_move(node, self.anchor) or aten_name(node) in SOURCES):
            return False
        if our_name(node) == "unset_encoding":
            return True  # so that its views are followed
        takes_rows = self.row_length is not None or self.statistics
        is_special = _is_gather(node) or self._has_equal_pieces(node) or (takes_rows and aten_reduction(node))
        if not (can_translate(node) or is_special or (self.row_length is not None and is_fp8_cast(node, self.scope))):
            return False
        return aten_name(node) in SOURCES or not self._is_written(node)

    def _is_written(self, node: Node) -> bool:
        """Whether someone has to write the tensor beneath the node's views anyway."""
        return self.scope.flow.is_written(base_of(node), self.rematerialises)

    def _leaf(self, node: Node, index_map: IndexMap) -> int:
        """Load a tensor. A prologue starts only from what Inductor doesn't compute, as it would fuse the rest for free.

        In an epilogue, it is better to have two vectors written than their sum, `rows[:, None] + columns`.
        """
        base, is_vector = base_of(node), self._reads_tile and not _fills_tile(index_map)
        if not self.scope.flow.is_realized(base) and (self.in_prologue or not (is_vector or self._is_written(base))):
            raise _NotInMemory
        try:
            return self.load(node, index_map)
        except Refusal as error:
            raise _NotInMemory from error

    def _has_equal_pieces(self, node: Node) -> bool:
        pieces = tensor_arguments(node) if aten_name(node) == "cat" else []
        return 1 < len(pieces) <= _MAX_PIECES and len({(self.scope.shape(p), dtype_of(p)) for p in pieces}) == 1

    def _concatenation(self, node: Node, index_map: IndexMap, limit: int) -> int:
        """Read a `cat` by computing every piece and selecting by position, as when a byte is unpacked to two int4."""
        nodes = tensor_leaves(node)
        dim = dim_of(node)
        builder = self.builder
        split = reshape((index_map[dim],), (len(nodes), self.scope.shape(nodes[0])[dim]))
        if split is None:
            raise _NotInMemory
        which = position(builder, split[:1], DType.I32)
        within = (*index_map[:dim], split[1], *index_map[dim + 1 :])
        if builder.ops[which].kind == "constant":
            return self._read(nodes[int(number(builder.ops[which]))], within, limit)
        if not self.in_prologue:
            raise _NotInMemory
        result = self._read(nodes[0], within, limit)
        for i, piece in enumerate(nodes[1:], 1):
            chosen = builder.apply("eq", which, builder.constant(i, DType.I32), dtype=DType.BOOL)
            result = builder.apply("where", chosen, self._read(piece, within, limit), result)
        return result

    def _statistic(self, reduced: AtenReduction, index_map: IndexMap, limit: int) -> int:
        """Read a reduction that has one result for each row, as a statistic."""
        builder, known = self.builder, self.scope.statistics
        rows = Access.of(index_map, self.scope.strides(reduced.node))
        if self.row_length is None:
            program = known.results.get((reduced.node, rows))
            if program is None or not self.statistics.issuperset(known.used_by([program])):
                raise _NotInMemory
            return builder.splice(program)[-1]
        sizes = [self.scope.shape(reduced.source)[dim] for dim in reduced.dims]
        if not rows.axes <= {"m"} or prod(sizes) != self.row_length:
            raise _NotInMemory

        def total(combine: Combine, parts: Sequence[int]) -> int:
            statistic = Statistic(builder.finish(parts)[0], Reduction(combine, "k", self.row_length))
            return builder.add(Op("statistic", builder.dtype(parts[0]), index=known.number(statistic)))

        row = self._read(reduced.source, reduced.of_source(index_map, spread("k", *sizes)), limit)
        result = reduced.result(builder, [row], self.row_length, total)
        known.results[reduced.node, rows] = builder.finish([result])[0]
        return result

    def _gather(self, node: Node, index_map: IndexMap) -> int:
        table, indices = tensor_arguments(node)
        count = fake(indices).dim()
        scope = self.scope
        dtype = known_dtype(node)
        if not covers(index_map, node, scope.symbols) or dtype.is_fp8 or fake(indices).device != fake(node).device:
            raise _NotInMemory
        # Inductor may as well write a table that is no larger than the rows picked from it, as tokens for experts are.
        is_small = self.in_prologue and quotient(prod(scope.shape(node)), prod(scope.shape(table))) is not None
        if not (scope.flow.is_realized(table) or self._is_written(table) or is_small):
            raise _NotInMemory
        is_short_row = bounds(prod(scope.shape(table)[1:]))[1] < _LEAST_ROW
        if is_short_row and not scope.flow.is_realized(indices) and not self._is_written(indices):
            raise _NotInMemory
        memory = replace(
            scope.memory(table, ((), *index_map[count:])),
            gather=IndexedDim(scope.shape(table)[0], scope.strides(table)[0], wraps=aten_name(node) == "index"),
        )
        if self.in_prologue and not any(index_map[:count]):
            raise _NotInMemory
        index = (self.load if self.in_prologue else self.read)(indices, index_map[:count])
        return self.builder.add(Op("load", dtype, (index,), memory))


def _fills_tile(index_map: IndexMap) -> bool:
    return {subaxis.axis for dimension in index_map for subaxis in dimension} >= {"m", "n"}


def _is_gather(node: Node) -> bool:
    """Whether the node picks whole rows by one tensor of indices."""
    name, arguments = aten_name(node), tensor_arguments(node)
    if name not in ("index", "embedding") or len(arguments) != 2 or dtype_of(node) is None:
        return False
    rows_only = name == "embedding" or node.args[1] in ([arguments[1]], (arguments[1],))
    return rows_only and dtype_of(arguments[1]) in (DType.I32, DType.I64)
