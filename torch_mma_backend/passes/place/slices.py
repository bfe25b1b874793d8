"""Has a region write its result straight into its slice of a `cat`, or of the aligned copy that a matmul reads.

    cat([relu(x @ a), y], 1)        the kernel stores through `m * (n + width of y) + n`, and only y is copied

The result then lives there, so every region that reads it is given the slice's strides too.
"""

from dataclasses import dataclass

from torch.fx import Node

from ...analysis.addressing import sectors
from ...ir.relayout import dense_order, memories_of
from ...ir.sizes import normal
from ..fuse.form import Decisions
from ..fuse.regions import FusedRegion
from ..graph.destinations import beneath_views, fits_slice, is_elementwise, pieces_of
from ..graph.nodes import ZERO_PADDED, argument, aten_name, fake, needs_memory
from ..graph.scope import Scope
from ..match.matmuls import is_contraction
from .moving import commit, move_tensor

_MOST_INLINED = 8  # pieces of a `cat` that Inductor computes within the loops that read it


@dataclass(frozen=True)
class Join:
    """A `cat` whose layout is ours to fix."""

    dim: int
    order: list[int]  # of its dimensions in memory, outermost first
    placed: list[int]  # the pieces that are written in their slices
    zeros: int = 0  # positions after the last piece


def place_in_slices(scope: Scope, decisions: Decisions) -> dict[Node, Join]:
    joins: dict[Node, Join] = {}
    taken: set[Node] = set()
    for node in [each for each in scope.flow if pieces_of(each) and not scope.flow.producer(each)]:
        order = dense_order(scope.shape(node), scope.strides(node))
        if order is None or not _is_better_joined(node, scope):
            continue
        placed = []
        for i, piece in enumerate(pieces_of(node)):
            if beneath_views(piece) not in taken and _place(piece, node, scope, decisions):
                taken |= {beneath_views(piece), piece}
                placed.append(i)
        if placed:
            order = [dim for dim in range(fake(node).dim()) if dim not in order] + order
            joins[node] = _join(node, order, placed, scope)
    return joins


def _join(node: Node, order: list[int], placed: list[int], scope: Scope) -> Join:
    if ZERO_PADDED in node.meta:
        return Join(1, order, placed, normal(scope.shape(node)[1] - scope.shape(pieces_of(node)[0])[1]))
    dim = argument(node, "dim")
    assert isinstance(dim, int)
    return Join(dim % len(order), order, placed)


def _is_better_joined(node: Node, scope: Scope) -> bool:
    """If only loops read a short `cat`, Inductor may never write it. Then no piece should be copied for its sake."""
    flow, pieces = scope.flow, pieces_of(node)
    if flow.is_written(node) or len(pieces) > _MOST_INLINED:
        return True
    from_library = [each for each in pieces if is_contraction(each) and not flow.producer(each)]
    is_repeated = len(set(pieces)) < len(pieces)  # and so must be copied
    if not is_repeated and all(flow.producer(beneath_views(each)) or each in from_library for each in pieces):
        return True
    # These are the cases in which it writes the `cat` all the same.
    shared = any(user is not node and not needs_memory(user) for each in pieces for user in flow.users(each))
    return shared or (bool(from_library) and not all(map(is_elementwise, flow.consumers(node))))


def _place(piece: Node, joined: Node, scope: Scope, decisions: Decisions) -> bool:
    flow, source = scope.flow, beneath_views(piece)
    writer = flow.producer(source)
    if writer not in decisions.claimed or not fits_slice(piece, joined, scope):
        return False
    if not (changes := move_tensor(piece, scope.strides(joined), scope, decisions)):
        return False
    copying = _sectors(decisions.claimed[writer].fused, source) + 2  # the copy reads and writes each byte
    if piece is not source and _sectors(changes[writer], piece) >= copying:
        return False  # as in a stack along the last dimension
    commit(changes, aten_name(joined), scope, decisions)
    return True


def _sectors(fused: FusedRegion, output: Node) -> float:
    buffer = fused.region.outputs[fused.outputs.index(output)]
    return max(sectors(memory, buffer.dtype.bytes, "mn") for memory in memories_of(fused.region, buffer.name))
