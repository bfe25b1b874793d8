"""Steers what the forward pass saves: no dequantised weight, and no tensor that the caller may change meanwhile.

Eager saves `s * 2` for the gradient of `(x @ w) * (s * 2)`, so the caller may change `s` between the passes. torch's
partitioner would save `s` itself, and multiply again. So the readers of `s` are given a snapshot *on offer*, and the
partitioner chooses between that and a later value, by their sizes. A snapshot that it doesn't save is withdrawn.
The same holds for a result, which the caller holds too.
"""

from collections import defaultdict

import torch
from torch.fx import Graph, Node

from ...compat import graph as ops
from ...compat.graph import fake, is_backward, reads_values, written_as
from ..custom_ops.region import SNAPSHOT
from ..graph.dequantised import Dequantised, dequantised, elements
from ..graph.edits import call_beside
from ..graph.nodes import CONVERT, aten_name, is_tagged_pointwise, reachable, tensor_arguments
from ..graph.scope import Scope
from ..graph.views import storage_owner, view_source, viewed
from ..match import is_contraction, operands
from ..settings import Settings
from .snapshots import results_of

_CHANGEABLE = "mma_changeable"  # in the output's meta: the inputs, and the positions of the results
_ON_OFFER = "mma_on_offer"  # in the meta of a snapshot


def note_changeable(graph: Graph) -> None:
    """Note the inputs and results that eager doesn't save. Inductor's passes would blur that."""
    if not ops.has_backward(graph):
        return
    readers = [node for node in graph.nodes if is_backward(node) or ops.is_checkpointed(node)]
    saved = {
        storage_owner(tensor) for node in readers for tensor in tensor_arguments(node) if reads_values(node, tensor)
    }
    inputs = [node for node in graph.find_nodes(op="placeholder") if node not in saved and not ops.is_tangent(node)]
    exempt = saved | _logits(graph)
    results = [i for i, result in enumerate(results_of(graph)) if result and storage_owner(result) not in exempt]
    graph.output_node().meta[_CHANGEABLE] = inputs, results


def _logits(graph: Graph) -> set[Node]:
    """Return the scores of each log-softmax, which are too large to copy. Autograd refuses a change to them."""

    def sources(node: Node) -> list[Node]:
        return tensor_arguments(node) if is_tagged_pointwise(node) or node.target is CONVERT or viewed(node) else []

    return reachable((node for node in graph.nodes if written_as(node) == "_log_softmax"), sources)


def offer_snapshots(graph: Graph, settings: Settings) -> None:
    """Put a snapshot between each tensor that `note_changeable` found, or each view of it, and its readers."""
    inputs, positions = graph.output_node().meta.pop(_CHANGEABLE, ((), ()))
    results = results_of(graph)
    returned = [storage_owner(result) for position in positions if (result := results[position])]
    changeable = {node for node in (*inputs, *returned) if _can_copy(node)}
    # Changing a trained parameter is an error, as it is for most of them in eager, unless the program saves a copy.
    trained = {node for node in inputs if ops.input_index(node) in settings.weights and ops.needs_gradient(node)}
    readers: dict[Node, list[Node]] = defaultdict(list)
    for node in filter(_may_read_in_backward, graph.nodes):
        for tensor in tensor_arguments(node):
            owner = storage_owner(tensor)
            if owner in changeable and reads_values(node, tensor) and (is_backward(node) or owner not in trained):
                readers[tensor].append(node)
    for tensor, users in readers.items():
        if not is_backward(tensor) and not ops.is_checkpointed(tensor):
            _offer(tensor, users)


def _can_copy(node: Node) -> bool:
    """Whether it is a dense tensor, and not a Python float that Dynamo passes as one."""
    tensor = fake(node)
    if not isinstance(tensor, torch.Tensor) or tensor.layout is not torch.strided:
        return False
    return (tensor.dim(), tensor.dtype, tensor.device.type) != (0, torch.float64, "cpu")


def _may_read_in_backward(node: Node) -> bool:
    """Whether the backward pass has the node, or may compute it again where eager would not."""
    if node.op != "call_function" or node.target is SNAPSHOT or ops.is_checkpointed(node) or ops.synchronises(node):
        return False
    return is_backward(node) or not (view_source(node) or ops.writes_memory(node))


def _offer(tensor: Node, readers: list[Node]) -> None:
    """Give the readers a snapshot, which the forward pass takes. A broadcast is copied before it is expanded."""
    graph = tensor.graph
    if is_backward(readers[0]):
        beside = tensor
        place = max(tensor, graph.find_nodes(op="placeholder")[-1]).next
    else:
        beside = place = readers[0]  # on that reader's stream
    is_broadcast = aten_name(tensor) == "expand"
    with graph.inserting_before(place):
        copy = call_beside(beside, SNAPSHOT, tensor.args[0] if is_broadcast else tensor)
        copy.meta[_ON_OFFER] = True
        if is_broadcast:
            copy = call_beside(beside, tensor.target, copy, *tensor.args[1:])
    for reader in readers:
        reader.replace_input_with(tensor, copy)


def withdraw_snapshots(graph: Graph) -> None:
    """After partitioning, give the readers their own tensors back. A snapshot stays only where it is saved."""
    offers = [node for node in graph.find_nodes(op="call_function", target=SNAPSHOT) if _ON_OFFER in node.meta]
    saved = reachable(graph.output_node().all_input_nodes, lambda node: filter(None, [view_source(node)]))
    for snapshot in offers:
        for user in list(snapshot.users):
            if user.op != "output" and not (user in saved and view_source(user)):
                user.replace_input_with(snapshot, snapshot.all_input_nodes[0])
        if not snapshot.users:
            graph.erase_node(snapshot)


def recompute_dequantisations(graph: Graph, settings: Settings) -> None:
    """Have the backward pass dequantise each weight again, from the packed one.

    The partitioner would never compute again what a matmul reads, as it expects that to be in memory anyway.
    """
    if not ops.has_backward(graph):
        return
    scope = Scope(graph, settings)
    products = [node for node in graph.nodes if is_contraction(node)]
    weights = [(product, dequantised(operand, scope)) for product in products for operand in operands(product)[:2]]
    # A checkpoint's own policy stands, and eager dequantises again there too.
    recomputed = {node for _, weight in weights if weight for node in weight.nodes if not ops.is_checkpointed(node)}
    exposed = [_exposed(weight, scope) for product, weight in weights if weight and is_backward(product)]
    snapshots: dict[Node, Node] = {}
    for reader, stored in sorted(set().union(*exposed), key=lambda pair: tuple(map(scope.flow.place, pair))):
        if reader in recomputed and not is_backward(reader):
            if stored not in snapshots:
                with graph.inserting_before(reader):
                    snapshots[stored] = call_beside(reader, SNAPSHOT, stored)
            reader.replace_input_with(stored, snapshots[stored])
    for node in recomputed:
        ops.never_save(node)


def _exposed(weight: Dequantised, scope: Scope) -> set[tuple[Node, Node]]:
    """Return the tensors of which the backward pass needs snapshots, each after a node that reads it.

    Eager saves the wide weight, so a program may change its scales before the backward pass. A module's own codes are
    saved as they are, since copies of them would double the model. Autograd then refuses a change, as for any weight.
    """
    codes = max(scope.flow.in_order(weight.stored), key=lambda stored: elements(stored) * fake(stored).itemsize)
    is_state = codes.op == "placeholder" and ops.input_index(codes) in scope.settings.weights
    copied = {stored for stored in weight.stored if scope.effects.is_visible(stored)} - ({codes} if is_state else set())
    return {(reader, stored) for reader in weight.nodes for stored in reader.all_input_nodes if stored in copied}
