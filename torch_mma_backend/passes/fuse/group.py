"""Grows a fusion group: from its products, through views, over the pointwise operators that follow."""

import heapq
from dataclasses import dataclass, replace

from torch.fx import Node

from ...ir.indexing import Access, IndexMap, broadcast_from, reshape, spread
from ...ir.program import Builder, Memory, Op, needed
from ...ir.sizes import is_static
from ..custom_ops.packs import packed_store
from ..graph.nodes import RESHAPES, aten_name, fake, op_name, permutation, tensor_arguments, viewed
from ..graph.scope import Scope
from .reader import MAX_DEPTH, Reader, Unreadable
from .runs import is_reduction, reduced, reduction_name
from .seeds import Seed
from .translate import Translation, is_pointwise

_MAX_NODES = 96
_MAX_LOADS = 6  # of whole tiles: each takes as many registers as a narrow accumulator


@dataclass(frozen=True)
class Member:
    """A node whose values the kernel has in registers."""

    stores: tuple[tuple[int, Memory], ...]  # how to write it, should something else need it
    parents: tuple[Node, ...] = ()
    side_inputs: tuple[Node, ...] = ()  # the tensors that computing it loads
    fused: tuple[str, ...] = ()


@dataclass(frozen=True)
class Value:
    """A member, or a view of one."""

    member: Node
    op: int  # its place in the group's program
    index_map: IndexMap


class FusionGroup:
    """All that one section's kernel could compute. `cut.py` then decides how much of it the kernel keeps.

    `forbidden` are the contractions of this launch, on which nothing that it loads may depend.
    """

    def __init__(self, scope: Scope, anchor: Node, forbidden: set[Node]) -> None:
        self.scope, self.anchor, self.forbidden = scope, anchor, forbidden
        self.flow = scope.flow
        self.notes: list[str] = []
        self.builder = Builder()
        self.reader = Reader(scope, self.builder, anchor)
        self.seeds: list[Seed] = []
        self.members: dict[Node, Member] = {}
        self.values: dict[Node, Value] = {}
        self._needs: list[Node] = []  # all of which must be able to move before the anchor together

    def start(self, seed: Seed) -> None:
        node, index_map = seed.contraction.node, seed.contraction.result
        result = self._accumulate(seed)
        self.members[node] = Member(((result, self._own(node, index_map)),), fused=seed.fused)
        self.values[node] = Value(node, result, index_map)

    def start_halves(self, seed: Seed) -> bool:
        """Start from the two halves of a product's columns, if it is cut so, as if they were two products.

        In `gate, up = (x @ w).chunk(2, -1)` with N = 2048, `silu(gate) * up` pairs column j with column 1024 + j, and
        no one tile holds both. As `x @ w[:, :1024]` and `x @ w[:, 1024:]`, each with N = 1024, they are the same
        place in two accumulators. If the whole product is needed too, it is stored from both.
        """
        node, n = seed.contraction.node, seed.n
        if not is_static(n) or n % 2 or n < 4:
            return False
        halves = self._halves(node, seed.contraction.result, n)
        if {half for _, half, _ in halves} != {0, 1}:
            return False
        windows = [seed.window(start, n // 2) for start in (0, n // 2)]
        whole = self._own(node, seed.contraction.result)
        accesses = [whole.access.window("n", start, n // 2) for start in (0, n // 2)]
        if not all(windows) or not all(accesses):
            return False
        results = [self._accumulate(window) for window in windows if window]
        stores = tuple(
            (result, Memory(whole.tensor, access)) for result, access in zip(results, accesses, strict=True) if access
        )
        self.members[node] = Member(stores, fused=seed.fused)
        self.values |= {view: Value(node, results[half], index_map) for view, half, index_map in halves}
        return True

    def grow(self) -> None:
        """Visit the users in the graph's order, so that each one's arguments have been decided."""
        flow = self.flow
        seen = {user for node in self.values for user in flow.users(node)}
        pending = sorted((flow.place(user), user) for user in seen)
        while pending and len(self.members) < _MAX_NODES:
            _, node = heapq.heappop(pending)
            if flow.no_write_between(node, self.anchor) and (self._follow(node) or self._absorb(node)):
                for user in flow.users(node).keys() - seen:
                    seen.add(user)
                    heapq.heappush(pending, (flow.place(user), user))
        if pending:
            self.notes.append(f"the rest of the epilogue is left to Inductor: it has over {_MAX_NODES} operators")

    def side_memories(self) -> list[tuple[Node, Memory]]:
        """What the members load, and how."""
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

    def _own(self, node: Node, index_map: IndexMap) -> Memory:
        return Memory(self.scope.name(node), Access.of(index_map, self.scope.strides(node)))

    def _through(self, view: Node, index_map: IndexMap) -> IndexMap | None:
        name = aten_name(view)
        if name == "permute":
            return tuple(index_map[dim] for dim in permutation(view))
        return reshape(index_map, self.scope.shape(view)) if name in (*RESHAPES, "expand") else None

    def _follow(self, node: Node) -> bool:
        source = viewed(node)
        if source is None or source not in self.values or "unbacked_bindings" in node.meta:
            return False
        if (index_map := self._through(node, self.values[source].index_map)) is not None:
            self.values[node] = replace(self.values[source], index_map=index_map)
        return index_map is not None

    def _halves(self, product: Node, index_map: IndexMap, n: int) -> list[tuple[Node, int, IndexMap]]:
        """Each view that is one half of the product's columns, which half it is, and its index map over n / 2."""
        found, pending, (columns,) = [], [(product, index_map)], spread("n", n)
        while pending:
            node, index_map = pending.pop()
            for user in (user for user in self.flow.users(node) if viewed(user) is node):
                if (beyond := self._through(user, index_map)) is not None:
                    pending.append((user, beyond))
                elif aten_name(user) in ("slice", "split", "split_with_sizes") and columns in index_map:
                    dim = index_map.index(columns)
                    halved = (*index_map[:dim], *spread("n", n // 2), *index_map[dim + 1 :])
                    for view in [user] if aten_name(user) == "slice" else self.flow.users(user):
                        if (half := self._which_half(view, node, dim, n)) is not None:
                            found.append((view, half, halved))
        return found

    def _which_half(self, view: Node, whole: Node, dim: int, n: int) -> int | None:
        scope, strides = self.scope, self.scope.strides(whole)
        shape = tuple(n // 2 if i == dim else size for i, size in enumerate(scope.shape(whole)))
        offset = scope.symbols.size(fake(view).storage_offset() - fake(whole).storage_offset())
        if scope.shape(view) != shape or scope.strides(view) != strides:
            return None
        return {0: 0, strides[dim] * (n // 2): 1}.get(offset)

    def _absorb(self, node: Node) -> bool:
        inside = [self.values[each] for each in tensor_arguments(node) if each in self.values]
        if not inside or any(value.index_map != inside[0].index_map for value in inside):
            return False
        index_map, parents = inside[0].index_map, tuple(value.member for value in inside)
        if memory := packed_store(node, index_map, self.scope):
            self.members[node] = Member(((inside[0].op, memory),), parents)
            return False  # nothing computes on packed tiles
        if is_reduction(node):
            result, coarse = reduced(node, inside[0].op, index_map, self.builder, self.scope)
            self.members[node] = Member(((result, self._own(node, coarse)),), parents, fused=(reduction_name(node),))
            return False  # what follows is Inductor's
        if not is_pointwise(node) or fake(node).device != fake(self.anchor).device:
            return False
        if any(
            self.scope.shape(each) != self.scope.shape(node) for each in tensor_arguments(node) if each in self.values
        ):
            return False  # a broadcast product would be computed many times over
        outside = [each for each in tensor_arguments(node) if each not in self.values]
        if self.flow.to_hoist([*self._needs, *outside], self.anchor, self.forbidden) is None:
            return False

        before, read = set(self.reader.computed), []

        def value_of(each: Node) -> int:
            if each in self.values:
                return self.values[each].op
            read.append(self.reader.read(each, broadcast_from(index_map, self.scope.shape(each))))
            return read[-1]

        try:
            result = Translation(node, self.scope, self.builder, value_of).result(index_map)
        except Unreadable:
            return False
        if self.reader.depth(result) > MAX_DEPTH:
            self.notes.append(f"the rest of the epilogue is left to Inductor: it is over {MAX_DEPTH} operations deep")
            return False
        if self._tile_loads(result) > _MAX_LOADS:
            return False
        computed = self.flow.in_order(each for each, _ in set(self.reader.computed) - before)
        loaded = (
            self.builder.ops[i].memory for i in needed(self.builder.ops, read) if self.builder.ops[i].kind == "load"
        )
        side_inputs = tuple(self.scope.tensors[memory.tensor] for memory in loaded if memory and memory.tensor)
        names = tuple(op_name(each) for each in (*computed, node))
        self.members[node] = Member(((result, self._own(node, index_map)),), parents, side_inputs, names)
        self.values[node] = Value(node, result, index_map)
        self._needs += outside
        return True

    def _tile_loads(self, result: int) -> int:
        live = needed(self.builder.ops, [result, *(value.op for value in self.values.values())])
        memories = (self.builder.ops[i].memory for i in live if self.builder.ops[i].kind == "load")
        return sum(memory.access.axes >= {"m", "n"} for memory in memories if memory)
