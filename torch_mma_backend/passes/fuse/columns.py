"""Which of a product's columns a section takes: all of them, or one of the ranges that its users cut it into."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from torch.fx import Node

from ...ir import Access, IndexMap, Memory
from ...ir.pairs import half_of, paired
from ...ir.sizes import is_static
from ..graph.index_maps import piece_of, view_index_map
from ..graph.nodes import fake
from ..graph.scope import Scope
from ..graph.views import viewed
from .seeds import Seed


@dataclass(frozen=True)
class Columns:
    """Some of a product's columns. `views` are the nodes that hold just these, and `memories` says where they lie.

    In pairs, there is a seed and a memory for each half.
    """

    seeds: tuple[Seed, ...]
    memories: tuple[Memory, ...]
    views: Mapping[Node, IndexMap]

    @staticmethod
    def all_of(seed: Seed, scope: Scope) -> "Columns":
        index_map = seed.contraction.result
        memory = Memory(scope.name(seed.contraction.node), Access.of(index_map, scope.strides(seed.contraction.node)))
        return Columns((seed,), (memory,), {seed.contraction.node: index_map})

    @property
    def node(self) -> Node:
        return self.seeds[0].contraction.node

    def in_pairs(self, gap: int) -> "Columns | None":
        (seed,), (memory,) = self.seeds, self.memories
        if not is_static(seed.n) or seed.n < 4:
            return None
        seeds = tuple(part for half in range(2) if (part := seed.half(gap, half)))
        memories = tuple(moved for half in range(2) if (moved := half_of(memory, gap, half)))
        views = {view: pairs for view, index_map in self.views.items() if (pairs := paired(index_map, gap))}
        is_whole = (len(seeds), len(memories), len(views)) == (2, 2, len(self.views))
        return Columns(seeds, memories, views) if is_whole else None

    def ranges(self, scope: Scope) -> list["Columns"]:
        """Return the ranges, such as Q, K and V, that the product's users cut it into, if those make up all of it."""
        (seed,), (memory,) = self.seeds, self.memories
        cuts: dict[tuple[int, int], dict[Node, IndexMap]] = {}
        for found in _cuts(self.node, seed.contraction.result, scope):
            if found is None:
                return []
            start, end, view, index_map = found
            cuts.setdefault((start, end), {})[view] = index_map
        starts, ends = ([cut[side] for cut in sorted(cuts)] for side in range(2))
        if len(cuts) < 2 or [*starts, seed.n] != [0, *ends]:
            return []
        ranges = []
        for start, end in sorted(cuts):
            window, access = seed.window(start, end - start), memory.access.window("n", start, end - start)
            if window is None or access is None:
                return []
            ranges.append(Columns((window,), (replace(memory, access=access),), cuts[start, end]))
        return ranges


def _cuts(node: Node, index_map: IndexMap, scope: Scope) -> Iterator[tuple[int, int, Node, IndexMap] | None]:
    """Yield the start, the end, the view and the index map of each range of columns, and None for any other use."""
    for user in scope.flow.users(node):
        if viewed(user) is not node or "unbacked_bindings" in user.meta:
            yield None
        elif (beyond := view_index_map(user, index_map, scope.symbols)) is not None:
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
        tuple(replace(sub, leading=sub.step * sub.extent == width) if sub.axis == "n" else sub for sub in dim)
        for dim in piece.of_view(index_map, within)
    )
    return piece.start * outer.step, piece.start * outer.step + width, view, own
