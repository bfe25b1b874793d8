"""Keeps autograd from saving a dequantised weight. The backward pass dequantises again, from the packed one."""

from torch.fx import Graph, Node

from ...compat import graph as ops
from ..custom_ops.snapshot import SNAPSHOT
from ..graph.dequantised import Dequantised, dequantised, elements
from ..graph.nodes import call_beside, fake
from ..graph.scope import Scope
from ..match.matmuls import is_contraction, operands
from ..settings import Settings


def recompute_dequantisations(graph: Graph, settings: Settings) -> None:
    """The partitioner would never compute again what a matmul reads, as it expects that to be in memory anyway."""
    if not ops.has_backward(graph):
        return
    scope = Scope(graph, settings)
    products = [node for node in graph.nodes if is_contraction(node)]
    weights = [(product, dequantised(operand, scope)) for product in products for operand in operands(product)[:2]]
    # A checkpoint's own policy stands, and eager dequantises again there too.
    recomputed = {node for _, weight in weights if weight for node in weight.nodes if not ops.is_checkpointed(node)}
    exposed = [_exposed(weight, scope) for product, weight in weights if weight and ops.is_backward(product)]
    snapshots: dict[Node, Node] = {}
    for reader, stored in sorted(set().union(*exposed), key=lambda pair: tuple(map(scope.flow.place, pair))):
        if reader in recomputed and not ops.is_backward(reader):
            if stored not in snapshots:
                with graph.inserting_before(reader):
                    snapshots[stored] = call_beside(reader, SNAPSHOT, stored)
            reader.replace_input_with(stored, snapshots[stored])
    for node in recomputed:
        ops.never_save(node)


def _exposed(weight: Dequantised, scope: Scope) -> set[tuple[Node, Node]]:
    """The tensors of which the backward pass needs snapshots, each after a node that reads it.

    Eager saves the wide weight, so a program may change its scales before the backward pass. A module's own codes are
    saved as they are, since copies of them would double the model. Autograd then refuses a change, as for any weight.
    """
    codes = max(scope.flow.in_order(weight.stored), key=lambda stored: elements(stored) * fake(stored).itemsize)
    is_state = codes.op == "placeholder" and ops.input_index(codes) in scope.settings.weights
    copied = {stored for stored in weight.stored if scope.effects.is_visible(stored)} - ({codes} if is_state else set())
    return {(reader, stored) for reader in weight.nodes for stored in reader.all_input_nodes if stored in copied}
