"""A product's family: the product, its views, and what pointwise operators make of them. All are as large as it is."""

import heapq
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch.fx import Graph, Node

from ...compat import shapes
from ...ir import guesses
from ...ir.indexing import IndexMap, reshape, spread
from ...planning.payoffs import RUN, Scores, reducing_pays
from ...targets import Target
from ..fuse.translate import is_pointwise
from ..graph.nodes import (
    RESHAPES,
    argument,
    aten_name,
    dtype_of,
    fake,
    is_backward,
    permutation,
    tensor_arguments,
    viewed,
)
from ..graph.symbols import Symbols
from ..match.matmuls import operands
from ..settings import Settings

PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "_int_mm", "_scaled_mm", "_scaled_mm_v2")
REDUCTIONS = ("sum", "mean", "amax", "amin", "max", "min", "argmax", "argmin", "gather", "topk")
_MAX_MEMBERS = 192


@dataclass(frozen=True)
class ProductFamily:
    product: Node
    scores: Scores
    target: Target
    members: dict[Node, IndexMap]  # in the graph's order
    sinks: list[Node]  # their other users: reductions, and the matmuls of a backward pass

    @property
    def is_forced(self) -> bool:
        """Whether it is too small to gain, and is only here because `mma.coverage` is "all"."""
        return not reducing_pays(self.scores, self.target)


def is_elementwise(node: Node) -> bool:
    tags = getattr(node.target, "tags", ())
    return dtype_of(node) is not None and (is_pointwise(node) or torch.Tag.pointwise in tags)


def families(graph: Graph, settings: Settings, symbols: Symbols, *, joint: bool) -> Iterator[ProductFamily]:
    """Those that are only reduced and are worth it, each found once the caller has dealt with the one before."""
    order = {node: i for i, node in enumerate(graph.nodes)}
    for node in [each for each in order if aten_name(each) in PRODUCTS]:
        if node not in order or (joint and is_backward(node)):
            continue
        target, scores = settings.target(fake(node).device), _scores(node, settings.options.batch_invariant)
        if not (target and scores and scores.bytes):
            continue
        wanted = settings.options.coverage == "all" and max(scores.rows, scores.n) > RUN["n"]
        if (wanted or reducing_pays(scores, target)) and (found := _follow(node, symbols, order, joint)):
            yield ProductFamily(node, scores, target, *found)
            order = {each: i for i, each in enumerate(graph.nodes)}


def _scores(node: Node, batch_invariant: bool) -> Scores | None:
    """A dynamic size counts as large, or as its first value if that is larger. No guard follows from either.

    For batch invariance any number of rows counts as large, since a split changes the order of a row's sums.
    """
    lhs = operands(node)[0]
    m, n = (shapes.expected(size, guesses.LARGE) for size in fake(node).shape[-2:])
    batch = shapes.expected(fake(node).shape[0], 1) if fake(node).dim() == 3 else 1
    k = shapes.expected(fake(lhs).shape[-1], 1)
    operand, result = dtype_of(lhs), dtype_of(node)
    return (
        Scores(guesses.LARGE if batch_invariant else batch * m, n, k, operand, result) if operand and result else None
    )


def _follow(
    product: Node, symbols: Symbols, order: dict[Node, int], joint: bool
) -> tuple[dict[Node, IndexMap], list[Node]] | None:
    """The members and the sinks. None if anything else needs a member."""
    shape = symbols.sizes(fake(product).shape)
    members = {product: tuple(spread(axis, size)[0] for axis, size in zip("bmn"[-len(shape) :], shape, strict=True))}
    sinks, seen = [], set(product.users)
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
        else:
            return None
    return (members, sinks) if sinks else None


def _index_map(node: Node, members: dict[Node, IndexMap], symbols: Symbols) -> IndexMap | None:
    if dtype_of(node) is None:
        return None
    name, shape, source = aten_name(node), symbols.sizes(fake(node).shape), viewed(node)
    inside = [each for each in tensor_arguments(node) if each in members]
    if not inside:
        return None
    index_map = members[inside[0]]
    if source and name == "permute":
        return tuple(index_map[dim] for dim in permutation(node))
    if source and name in (*RESHAPES, "expand"):
        return reshape(index_map, shape)
    if name in ("slice", "slice_scatter"):
        # Some of the rows, as in `logits[:, :-1]`, are counted afresh.
        is_rows = len(index_map) > 1 and all(sub.axis == "m" for dimension in index_map[:-1] for sub in dimension)
        dim = argument(node, "dim")
        assert isinstance(dim, int)
        whole = symbols.sizes(fake(inside[0]).shape)
        if whole == shape:
            return index_map
        return (*spread("m", *shape[:-1]), index_map[-1]) if is_rows and dim % len(shape) < len(shape) - 1 else None
    same = all(members[each] == index_map and symbols.sizes(fake(each).shape) == shape for each in inside)
    return index_map if same and is_elementwise(node) else None
