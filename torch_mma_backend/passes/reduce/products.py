"""Finds the products that a program only reduces, or stores beside a softmax of them, and all that uses each."""

import heapq
from collections.abc import Iterator
from dataclasses import dataclass

from torch.fx import Graph, Node

from ...compat import shapes
from ...compat.graph import argument, fake, is_backward
from ...ir import IndexMap, guesses
from ...ir.indexing import spread
from ...planning.payoffs import RUN, Scores, reducing_pays
from ...targets import Target
from ..fuse.translate import can_translate
from ..graph.index_maps import view_index_map
from ..graph.nodes import CONVERT, aten_name, descendants, dim_of, dtype_of, is_tagged_pointwise, tensor_arguments
from ..graph.scope import Symbols
from ..graph.views import viewed
from ..match import operands
from ..settings import Settings

PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "_int_mm", "_scaled_mm", "_scaled_mm_v2")
REDUCTIONS = ("sum", "mean", "amax", "amin", "max", "min", "argmax", "argmin", "gather", "topk")
_MAX_MEMBERS = 192


@dataclass(frozen=True)
class ReducedProduct:
    """A product that is reduced. Its members are itself, its views, and what pointwise operators make of them.

    It is only reduced, unless it is the logits of a softmax. Those may be `stored` too, for the backward pass or for
    the caller, and their kernel then takes the softmax's statistics as it writes them.
    """

    product: Node
    scores: Scores
    target: Target
    members: dict[Node, IndexMap]  # in the graph's order
    sinks: list[Node]  # their other users: reductions, and the matmuls of a backward pass
    stored: list[Node]  # the members that are results of the graph, or that a backward pass needs whole

    @property
    def forward(self) -> list[Node]:
        """Return the sinks of the forward pass."""
        return [sink for sink in self.sinks if not is_backward(sink)]

    @property
    def backward(self) -> list[Node]:
        """Return the sinks of the backward pass."""
        return [sink for sink in self.sinks if is_backward(sink)]

    @property
    def is_needed_later(self) -> bool:
        """Whether the caller or the backward pass needs it, beside the forward pass's reductions."""
        return bool(self.backward or self.stored)

    @property
    def is_forced(self) -> bool:
        """Whether it is too small to gain, and is only here because `mma.coverage` is "all"."""
        return not reducing_pays(self.scores, self.target)


def is_elementwise(node: Node) -> bool:
    """Whether each element of the result depends on one of each argument, whether or not our kernels can compute it."""
    return dtype_of(node) is not None and (can_translate(node) or is_tagged_pointwise(node))


def reduced_dims(sink: Node, rank: int) -> list[int]:
    given = argument(sink, "dim")
    return sorted(dim % rank for dim in ([given] if isinstance(given, int) else given or range(rank)))


def has_softmax(sinks: list[Node]) -> bool:
    """Whether the forward pass sums exponentials that need another of the reductions first."""
    forward = [sink for sink in sinks if not is_backward(sink)]
    sums = [sink for sink in forward if aten_name(sink) == "sum" and aten_name(_beneath_casts(sink)) == "exp"]
    return bool(sums) and not descendants(forward).isdisjoint(sums)


def _beneath_casts(sink: Node) -> Node:
    source = sink.all_input_nodes[0]
    return _beneath_casts(source) if source.target is CONVERT else source


def reduced_products(graph: Graph, settings: Settings, symbols: Symbols, *, joint: bool) -> Iterator[ReducedProduct]:
    """Yield the products that are reduced and are worth it, each once the caller has dealt with the one before."""
    order = {node: i for i, node in enumerate(graph.nodes)}
    for node in [product for product in order if aten_name(product) in PRODUCTS]:
        if node not in order or (joint and is_backward(node)):
            continue
        target, scores = settings.targets.get(fake(node).device), _scores(node, settings.options.batch_invariant)
        if not (target and scores and scores.bytes):
            continue
        wanted = settings.options.coverage == "all" and max(scores.rows, scores.n) > RUN["n"]
        if (wanted or reducing_pays(scores, target)) and (found := _follow(node, symbols, order, joint)):
            yield ReducedProduct(node, scores, target, *found)
            order = {later: i for i, later in enumerate(graph.nodes)}


def _scores(node: Node, batch_invariant: bool) -> Scores | None:
    """Size a product. A dynamic size counts as large, or as its first value if that is larger, and adds no guard.

    For batch invariance any number of rows counts as large, since a split changes the order of a row's sums.
    """
    lhs = operands(node)[0]
    m, n = (shapes.expected(size, guesses.LARGE) for size in fake(node).shape[-2:])
    batch = shapes.expected(fake(node).shape[0], 1) if fake(node).dim() == 3 else 1
    k = shapes.expected(fake(lhs).shape[-1], 1)
    operand, result = dtype_of(lhs), dtype_of(node)
    rows = guesses.LARGE if batch_invariant else batch * m
    return Scores(rows, n, k, operand, result) if operand and result else None


def _follow(
    product: Node, symbols: Symbols, order: dict[Node, int], joint: bool
) -> tuple[dict[Node, IndexMap], list[Node], list[Node]] | None:
    """Return the members, the sinks and the stored members, or None if the product's kernel can't serve them all."""
    shape = symbols.shape(product)
    members = {product: tuple(spread(axis, size)[0] for axis, size in zip("bmn"[-len(shape) :], shape, strict=True))}
    sinks: list[Node] = []
    stored: list[Node] = []
    seen = set(product.users)
    pending = sorted((order[user], user) for user in seen)
    while pending:
        _, node = heapq.heappop(pending)
        if (index_map := _index_map(node, members, symbols)) is not None and len(members) < _MAX_MEMBERS:
            members[node] = index_map
            for user in node.users.keys() - seen:
                seen.add(user)
                heapq.heappush(pending, (order[user], user))
        elif aten_name(node) in REDUCTIONS or (joint and is_backward(node) and aten_name(node) == "mm"):
            sinks.append(node)
        elif node.op == "output" or (joint and is_backward(node)):
            stored += [source for source in node.all_input_nodes if source in members]
        else:
            return None
    if not sinks or (stored and not has_softmax(sinks)):
        return None
    # Probabilities that are stored take a second pass over the logits, wherever their statistics come from.
    late = descendants(sinks) if stored else set()
    return None if any(member in late and not is_backward(member) for member in stored) else (members, sinks, stored)


def _index_map(node: Node, members: dict[Node, IndexMap], symbols: Symbols) -> IndexMap | None:
    if dtype_of(node) is None:
        return None
    name, shape = aten_name(node), symbols.shape(node)
    inside = [source for source in tensor_arguments(node) if source in members]
    if not inside:
        return None
    index_map = members[inside[0]]
    if viewed(node) and name != "slice":
        return view_index_map(node, index_map, symbols)
    if name in ("slice", "slice_scatter"):
        # Some of the rows, as in `logits[:, :-1]`, are counted afresh.
        is_rows = len(index_map) > 1 and all(sub.axis == "m" for dimension in index_map[:-1] for sub in dimension)
        if symbols.shape(inside[0]) == shape:
            return index_map
        return (*spread("m", *shape[:-1]), index_map[-1]) if is_rows and dim_of(node) < len(shape) - 1 else None
    same = all(members[member] == index_map and symbols.shape(member) == shape for member in inside)
    return index_map if same and is_elementwise(node) else None
