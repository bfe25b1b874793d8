"""Which of a product's columns a section takes: all of them, or one of the ranges that its users cut it into."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from torch.fx import Node

from ...ir.indexing import Access, IndexMap, reshape
from ...ir.pairs import half_of, paired
from ...ir.program import Memory
from ...ir.sizes import is_static
from ..graph.nodes import RESHAPES, aten_name, fake, permutation, viewed
from ..graph.pieces import piece_of
from ..graph.scope import Scope
from .seeds import Seed


@dataclass(frozen=True)
class Columns:
    """`views` are the nodes that hold just these columns, and `memories` is where they lie in the product's tensor.

    In pairs, there is a seed and a memory for each half.
    """

    seeds: tuple[Seed, ...]
    memories: tuple[Memory, ...]
    views: Mapping[Node, IndexMap]

    @staticmethod
    def all_of(seed: Seed, scope: Scope) -> "Columns":
        node, index_map = seed.contraction.node, seed.contraction.result
        memory = Memory(scope.name(node), Access.of(index_map, scope.strides(node)))
        return Columns((seed,), (memory,), {node: index_map})

    @property
    def node(self) -> Node:
        return self.seeds[0].contraction.node

    def in_pairs(self, gap: int) -> "Columns | None":
        (seed,), (memory,) = self.seeds, self.memories
        if not is_static(seed.n) or seed.n < 4:
            return None
        seeds = tuple(each for half in range(2) if (each := seed.half(gap, half)))
        memories = tuple(moved for half in range(2) if (moved := half_of(memory, gap, half)))
        views = {view: pairs for view, index_map in self.views.items() if (pairs := paired(index_map, gap))}
        return (
            Columns(seeds, memories, views)
            if (len(seeds), len(memories), len(views)) == (2, 2, len(self.views))
            else None
        )

    def ranges(self, scope: Scope) -> list["Columns"]:
        """Q, K and V, if they are cut from this product. Empty unless all its users take ranges that make it up."""
        (seed,), (memory,) = self.seeds, self.memories
        cuts: dict[tuple[int, int], dict[Node, IndexMap]] = {}
        for found in _cuts(self.node, seed.contraction.result, scope):
            if found is None:
                return []
            start, end, view, index_map = found
            cuts.setdefault((start, end), {})[view] = index_map
        starts, ends = ([each[side] for each in sorted(cuts)] for side in range(2))
        if len(cuts) < 2 or [*starts, seed.n] != [0, *ends]:
            return []
        ranges = []
        for start, end in sorted(cuts):
            window, access = seed.window(start, end - start), memory.access.window("n", start, end - start)
            if window is None or access is None:
                return []
            ranges.append(Columns((window,), (replace(memory, access=access),), cuts[start, end]))
        return ranges


def index_map_of(view: Node, index_map: IndexMap, scope: Scope) -> IndexMap | None:
    """Of a view that keeps every element, from its source's."""
    name = aten_name(view)
    if name == "permute":
        return tuple(index_map[dim] for dim in permutation(view))
    return reshape(index_map, scope.shape(view)) if name in (*RESHAPES, "expand") else None


def _cuts(node: Node, index_map: IndexMap, scope: Scope) -> Iterator[tuple[int, int, Node, IndexMap] | None]:
    """Each view that is a range of columns, with its start, its end and its index map; None for any other use."""
    for user in scope.flow.users(node):
        if viewed(user) is not node or "unbacked_bindings" in user.meta:
            yield None
        elif (beyond := index_map_of(user, index_map, scope)) is not None:
            yield from _cuts(user, beyond, scope)
        else:
            views = scope.flow.users(user) if isinstance(fake(user), list | tuple) else [user]
            yield from (_range(view, index_map) for view in views)


def _range(view: Node, index_map: IndexMap) -> tuple[int, int, Node, IndexMap] | None:
    piece = piece_of(view)
    if piece is None or piece.step > 1 or len(index_map[piece.dim]) != 1:
        return None
    (outer,) = index_map[piece.dim]
    if outer.axis != "n" or not outer.leading or not is_static(outer.step):
        return None
    within = (replace(outer, extent=piece.length),) if piece.length > 1 else ()
    width = piece.length * outer.step
    own = tuple(
        tuple(replace(each, leading=each.step * each.extent == width) if each.axis == "n" else each for each in dim)
        for dim in piece.of_view(index_map, within)
    )
    return piece.start * outer.step, piece.start * outer.step + width, view, own
