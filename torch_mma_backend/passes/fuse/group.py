"""Grows a fusion group: from its products, through views, over the operators that follow.

Take `(x @ w).view(m, heads, 128).relu() * scale`. The product, `relu` and `mul` are members, which the kernel computes.
The view is only a value: the product's registers under another index map. `scale` is a side input, which it loads.

Where columns are taken in pairs (`ir/pairs.py`), a value may have two halves, with an operation for each.
"""

import heapq
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce

from torch.fx import Node

from ...errors import Refusal
from ...ir import Access, Builder, Combine, Dimension, IndexMap, Memory, Op, Reduction, Size, Store
from ...ir.indexing import broadcast_from, reshape
from ...ir.pairs import PAIR, halves
from ...ir.program import needed
from ...ir.sizes import is_static, prod
from ..custom_ops.packs import packed_store
from ..graph.index_maps import piece_of, view_index_map
from ..graph.nodes import aten_name, dtype_of, fake, our_name, tensor_arguments, tensor_leaves
from ..graph.scope import Scope
from ..graph.views import viewed
from .columns import Columns
from .reader import MAX_DEPTH, Reader
from .reductions import aten_reduction, below_maximum, has_two_results, is_our_reduction, name_of, reduction_value
from .seeds import Seed
from .translate import Translation, can_translate, is_fp8_cast
from .updates import Update, store_of, update_at
from .values import Value, broadcast, concatenated, swapped_dim

_MAX_NODES = 96
_MAX_LOADS = 6  # of whole tiles: each takes as many registers as a narrow accumulator
_MAX_RUN = 256  # the columns of a head or a block, which one tile must hold
_OF_BOTH_HALVES = {Combine.SUM: "add", Combine.MAX: "maximum", Combine.MIN: "minimum"}

Read = Callable[[Node, IndexMap], int]


@dataclass(frozen=True)
class Member:
    """A node whose values the kernel has in registers."""

    stores: tuple[Store, ...]  # how to write it, should something else need it
    parents: tuple[Node, ...] = ()  # the members that it is computed from; a product has none
    side_inputs: tuple[Node, ...] = ()  # the tensors that computing it loads
    operators: tuple[str, ...] = ()  # the names of its operators, for the report
    is_rearranged: bool = False  # it is made of pairs or of reductions, or it is an update
    elements: Size | None = None  # how many the stores write, where that may be only a part of the node
    update: Update | None = None


class FusionGroup:
    """All that one section's kernel could compute. `cut.py` then decides how much of it the kernel keeps.

    `forbidden` are the contractions of this launch, on which nothing that it loads may depend. A reduction over a
    section's whole width joins only with `whole_rows`, for a single head beside other sections.
    """

    def __init__(self, scope: Scope, anchor: Node, forbidden: set[Node], *, whole_rows: bool = False) -> None:
        self.scope = scope
        self.anchor = anchor
        self.forbidden = forbidden
        self.whole_rows = whole_rows
        self.flow = scope.flow
        self.notes: list[str] = []
        self.builder = Builder()
        self.reader = Reader(scope, self.builder, anchor)
        self.seeds: list[Seed] = []
        self.members: dict[Node, Member] = {}
        self.values: dict[Node, Value] = {}
        self.in_pairs = False
        # The distances between two columns that an operator combines, such as 64 for a rotary embedding over heads
        # of 128. Growth stops there, and `Fuser` tries again with the columns in pairs.
        self.gaps: dict[int, None] = {}
        self.awaited: set[Node] = set()  # the tensors that it would have updated, had they been ready
        self._views: dict[Node, list[Node]] = {}  # of each product: those that hold this section's columns
        self._results: dict[Node, Node] = {}  # of each update, by its first node
        self._needs: list[Node] = []  # what the members read from outside, which must all be there by the anchor

    def start(self, columns: Columns) -> None:
        results = tuple(map(self._accumulate, columns.seeds))
        stores = tuple(Store(*half) for half in zip(results, columns.memories, strict=True))
        seed, is_paired = columns.seeds[0], len(results) == 2
        elements = prod([seed.contraction.batch, seed.contraction.m, seed.n, len(results)])
        self.members[columns.node] = Member(
            stores, operators=seed.operators, is_rearranged=is_paired, elements=elements
        )
        self.values |= {view: Value(columns.node, results, index_map) for view, index_map in columns.views.items()}
        self._views[columns.node], self.in_pairs = list(columns.views), is_paired
        self.reader.statistics |= set(self.scope.statistics.used_by([seed.product.lhs]))

    def grow(self) -> None:
        """Visit the users in the graph's order, so that each one's arguments have been decided."""
        flow = self.flow
        seen = {user for node in self.values for user in flow.users(node)}
        pending = sorted((flow.place(user), user) for user in seen)
        while pending and len(self.members) < _MAX_NODES:
            _, node = heapq.heappop(pending)
            if self.scope.effects.may_move(node, self.anchor) and (self._follow(node) or self._absorb(node)):
                for user in flow.users(node).keys() - seen:
                    seen.add(user)
                    heapq.heappush(pending, (flow.place(user), user))
        if pending:
            self.notes.append(f"the rest of the epilogue is left to Inductor: it has over {_MAX_NODES} operators")

    def uses(self, member: Node) -> Iterator[tuple[Node, Node]]:
        """Yield the uses of this section's columns of a member, as `Dataflow.uses` does for all.

        A user is given as the node that would be a member: `var_mean` as its two results, an update as its last node.
        """
        for own in self._views.get(member, [member]):
            for view, user in self.flow.uses(own):
                users = self.flow.users(user) if has_two_results(user) else [self._results.get(user, user)]
                yield from ((view, reader) for reader in users)

    def side_memories(self) -> list[tuple[Node, Memory]]:
        """Return what the members load, and how."""
        side_inputs = {side.name for member in self.members.values() for side in member.side_inputs}
        memories = (op.memory for op in self.builder.ops if op.kind == "load" and op.memory)
        return [(self.scope.tensors[memory.tensor], memory) for memory in memories if memory.tensor in side_inputs]

    def _accumulate(self, seed: Seed) -> int:
        index = len(self.seeds)
        self.notes += seed.notes
        self.seeds.append(replace(seed, product=replace(seed.product, accumulator=index)))

        def renumber(op: Op) -> int | None:
            return self.builder.add(replace(op, index=index)) if op.kind == "product" else None

        return self.builder.splice(seed.program, renumber)[-1]

    def _follow(self, node: Node) -> bool:
        """Whether the node only passes a value on, so that its users are worth a visit."""
        source = viewed(node)
        piece = piece_of(node)
        if "unbacked_bindings" in node.meta:
            return False
        if isinstance(fake(node), list | tuple):
            return source in self.values or (has_two_results(node) and node.args[0] in self.values)
        if piece and (value := self.values.get(piece.source)) and (parts := piece.parted(value.index_map)):
            which, within = parts
            if which and not self._is_pair(which):
                return False
            ops = (value.ops[piece.number],) if which else value.ops
            self.values[node] = replace(value, ops=ops, index_map=piece.of_view(value.index_map, within))
        elif source is None or (value := self.values.get(source)) is None:
            return node in self.values
        elif (beyond := view_index_map(node, value.index_map, self.scope.symbols)) is not None:
            self.values[node] = replace(value, index_map=beyond)
        elif value.run > 1 and aten_name(node) == "expand":
            is_only_broadcast = all(can_translate(user) for user in self.flow.users(node))
            if is_only_broadcast and fake(node).dim() == fake(source).dim():
                self.values[node] = value  # as `F.normalize` spreads each norm over its run
        return node in self.values

    def _is_pair(self, which: Dimension) -> bool:
        """Whether these subaxes choose between the halves. If they could, that gap is noted."""
        if len(which) == 1 and (which[0].axis, which[0].extent) == ("n", 2) and is_static(which[0].step):
            self.gaps[which[0].step] = None
        return which == (PAIR,)

    def _absorb(self, node: Node) -> bool:
        """Whether the node has become a member that others may compute on."""
        if dtype_of(node) is None or fake(node).device != fake(self.anchor).device:
            return False
        if len(node.all_input_nodes) > _MAX_NODES:
            return False  # the stack of a long loop's steps, through which each step would otherwise search
        rules = self._update, self._pointwise, self._reduce, self._centre, self._concatenate, self._swap
        return any(rule(node) for rule in (*rules, self._store_only)) and node in self.values

    def _pointwise(self, node: Node) -> bool:
        inside = [self.values[argument] for argument in tensor_arguments(node) if argument in self.values]
        if not inside or not (can_translate(node) or is_fp8_cast(node, self.scope)):
            return False
        if (index_map := broadcast(inside, self.scope.shape(node), in_pairs=self.in_pairs)) is None:
            return False

        def compute(half: int, own: IndexMap, read: Read) -> int:
            def value_of(argument: Node) -> int:
                if argument in self.values:
                    return self.values[argument].half(half)
                return read(argument, broadcast_from(own, self.scope.shape(argument)))

            return Translation(node, self.scope, self.builder, value_of).result(own)

        return self._add_value(node, inside, index_map, compute, min(value.run for value in inside))

    def _reduce(self, node: Node) -> bool:
        """Take in a reduction over each head or block of columns."""
        found = aten_reduction(node)
        if found is None or (value := self.values.get(found.source)) is None:
            return False
        subaxes = [subaxis for dim in found.dims for subaxis in value.index_map[dim]]
        columns = tuple(subaxis for subaxis in subaxes if subaxis != PAIR)
        count = prod(subaxis.extent for subaxis in subaxes)
        extent = prod(subaxis.extent for subaxis in columns)
        if not is_static(count) or count > _MAX_RUN or count.bit_count() != 1:
            return False
        (joined,) = reshape((columns,), (extent,)) or (columns,)
        is_one_run = len(joined) == 1 and (joined[0].axis, joined[0].step) == ("n", 1)
        if not is_one_run or (joined[0].leading and not self.whole_rows):
            return False

        def total(combine: Combine, parts: Sequence[int]) -> int:
            both = reduce(lambda left, right: self.builder.apply(_OF_BOTH_HALVES[combine], left, right), parts)
            reduction = Reduction(combine, "n", extent)
            return self.builder.add(Op("reduce", self.builder.dtype(both), (both,), reduction=reduction))

        def compute(half: int, own: IndexMap, read: Read) -> int:
            return found.result(self.builder, value.ops if PAIR in subaxes else [value.half(half)], count, total)

        return self._add_value(node, [value], found.of_result(value.index_map), compute, extent)

    def _centre(self, node: Node) -> bool:
        """Take in `mma.below_maximum`, which a split reduction puts before a sum."""
        value = self.values.get(node.all_input_nodes[0]) if our_name(node) == "below_maximum" else None
        if value is None or len(value.ops) > 1 or value.run > 1:
            return False
        centred = below_maximum(node, value.ops[0], value.index_map, self.builder)
        return self._add_value(node, [value], value.index_map, lambda *_: centred, 1)

    def _concatenate(self, node: Node) -> bool:
        """Take in a `cat` of two values, as in `cat([-second, first], -1)`. They become the halves of a pair."""
        pieces = tensor_leaves(node) if aten_name(node) == "cat" and self.in_pairs else []
        if not pieces or not all(piece in self.values for piece in pieces) or not (dtype := dtype_of(node)):
            return False
        values = [self.values[piece] for piece in pieces]
        if (index_map := concatenated(node, values)) is None:
            return False
        run = min(value.run for value in values)
        return self._add_value(
            node, values, index_map, lambda half, *_: self.builder.cast(values[half].ops[0], dtype), run
        )

    def _swap(self, node: Node) -> bool:
        """Take in a flip or a roll that exchanges the halves of a pair. The kernel just uses the other half's value."""
        dim, source = swapped_dim(node), next(iter(node.all_input_nodes), None)
        if dim is None or source not in self.values:
            return False
        value, size = self.values[source], self.scope.shape(node)[dim]
        parts = reshape((value.index_map[dim],), (2, size // 2))
        if not parts or not self._is_pair(parts[0]):
            return False
        return self._add_value(node, [value], value.index_map, lambda half, *_: value.half(1 - half), value.run)

    def _update(self, node: Node) -> bool:
        """Take in a write of a value into a part of another tensor, such as a KV cache. See `updates.py`."""
        update = update_at(node, self.anchor, self.scope)
        if update is None or (value := self.values.get(update.value)) is None or value.run > 1:
            return False

        def stores(read: Read) -> list[Store]:
            both_halves = zip(value.ops, halves(value.index_map), strict=True)
            return [store_of(update, *half, self.scope, self.builder, read) for half in both_halves]

        # An update that starts with a `copy` is reported under the name of the node after it.
        if member := self._try_member([value], update.needs, stores, update.nodes[aten_name(node) == "copy"]):
            elements = prod(self.scope.shape(update.value))
            self.members[update.result] = replace(member, is_rearranged=True, elements=elements, update=update)
            self._results[node] = update.result
        elif update.overwritten:
            self.awaited.add(update.overwritten)
        return member is not None

    def _store_only(self, node: Node) -> bool:
        """Take in a pack, `mma.reduce_runs` or `mma.top_k`. Such a member is only stored, so the group ends there."""
        value = self.values.get(node.all_input_nodes[0]) if node.all_input_nodes else None
        if value is None or len(value.ops) > 1 or value.run > 1:
            return False
        if memory := packed_store(node, value.index_map, self.scope):
            self.members[node] = Member((Store(value.ops[0], memory),), (value.member,))
        elif is_our_reduction(node):
            result, coarse = reduction_value(node, value.ops[0], value.index_map, self.builder, self.scope)
            store = Store(result, Memory(self.scope.name(node), Access.of(coarse, self.scope.strides(node))))
            self.members[node] = Member((store,), (value.member,), operators=(name_of(node),))
        return node in self.members

    def _add_value(
        self,
        node: Node,
        inside: Sequence[Value],
        index_map: IndexMap,
        compute: Callable[[int, IndexMap, Read], int],
        run: int,
    ) -> bool:
        """Make the node a member and a value, if the limits allow. `compute` gives the operation for one half."""

        def stores(read: Read) -> list[Store]:
            tensor, strides = self.scope.name(node), self.scope.strides(node)
            return [
                Store(compute(half, own, read), Memory(tensor, Access.of(own, strides)))
                for half, own in enumerate(halves(index_map))
            ]

        outside = [argument for argument in tensor_arguments(node) if argument not in self.values]
        if member := self._try_member(inside, outside, stores, node):
            self.members[node] = replace(member, is_rearranged=len(member.stores) > 1 or run > 1)
            self.values[node] = Value(node, tuple(store.value for store in member.stores), index_map, run)
        return member is not None

    def _try_member(
        self, inside: Sequence[Value], outside: list[Node], stores: Callable[[Read], list[Store]], named: Node
    ) -> Member | None:
        """Make a member, unless what it reads from `outside` comes too late or the epilogue would pass a limit."""
        if self.scope.effects.to_hoist([*self._needs, *outside], self.anchor, self.forbidden) is None:
            return None
        before, reads = set(self.reader.computed), list[int]()

        def read(node: Node, index_map: IndexMap) -> int:
            reads.append(self.reader.read(node, index_map))
            return reads[-1]

        try:
            made = stores(read)
        except Refusal:
            return None
        results = [value for store in made for value in store.values]
        if max(map(self.reader.depth, results)) > MAX_DEPTH:
            self.notes.append(f"the rest of the epilogue is left to Inductor: it is over {MAX_DEPTH} operations deep")
            return None
        if self._tile_loads(results) > _MAX_LOADS:
            return None
        computed = self.flow.in_order(source for source, _ in set(self.reader.computed) - before)
        loaded = (op.memory for i in needed(self.builder.ops, reads) if (op := self.builder.ops[i]).kind == "load")
        side_inputs = tuple(self.scope.tensors[memory.tensor] for memory in loaded if memory and memory.tensor)
        self._needs += outside
        operators = tuple(map(name_of, (*computed, named)))
        return Member(tuple(made), tuple(value.member for value in inside), side_inputs, operators)

    def _tile_loads(self, results: list[int]) -> int:
        live = needed(self.builder.ops, [*results, *(op for value in self.values.values() for op in value.ops)])
        memories = (self.builder.ops[i].memory for i in live if self.builder.ops[i].kind == "load")
        return sum(memory.access.axes >= {"m", "n"} for memory in memories if memory)
