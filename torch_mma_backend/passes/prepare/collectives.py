"""Leaves Inductor the matmuls that its passes over collectives need. They run after ours, and would find none."""

from torch.fx import Graph, Node

from ...compat import collectives
from ..custom_ops.markers import FENCE
from ..graph.dataflow import Dataflow
from ..graph.edits import call_beside
from ..graph.nodes import BAND, LEFT, RECOMPUTED, aten_name, positional, tensor_arguments
from ..graph.views import viewed
from ..match import is_contraction, operands
from ..settings import Settings

_ASYNC_TP = "Inductor's async tensor parallelism takes it, and overlaps it with its all-gather or reduce-scatter"
_RIGHT_OPERANDS = {"mm": 1, "_scaled_mm": 1, "addmm": 2}


def leave_to_collectives(graph: Graph, settings: Settings) -> None:
    """Mark those matmuls with the reason. One that needs our order of summation stays ours."""
    if settings.options.batch_invariant or not collectives.has_collectives(graph):
        return
    matmuls = [node for node in filter(is_contraction, graph.nodes) if not {BAND, RECOMPUTED} & node.meta.keys()]
    if settings.options.coverage == "auto" and (option := collectives.option_needing_every_matmul(graph)):
        reason = f"the graph has collectives, and Inductor's {option} would not know our kernel for a matmul"
        for node in matmuls:
            node.meta[LEFT] = reason
    if collectives.runs_async_tp(graph):
        weights = {node: _RIGHT_OPERANDS[aten_name(node)] for node in matmuls if aten_name(node) in _RIGHT_OPERANDS}
        taken = collectives.rehearse_async_tp(graph, weights)
        for node in taken.matmuls:
            node.meta[LEFT] = _ASYNC_TP
        _fence(graph, _pattern(graph, taken))


def _pattern(graph: Graph, taken: collectives.AsyncTp) -> set[Node]:
    """Return the nodes that must reach Inductor as they are, for it to match them again."""
    flow = Dataflow(graph)
    nodes = set(taken.replaced)
    for matmul in taken.matmuls:
        if viewed(rows := operands(matmul)[0]):
            nodes.add(rows)
        # The pass takes no `addmm`, and Inductor keeps a bias apart only while pointwise operators follow it.
        sums = [matmul] if aten_name(matmul) == "addmm" else [user for user in matmul.users if aten_name(user) == "add"]
        for biased in sums:
            nodes.update([biased], *flow.uses(biased))
    return taken.matmuls | {node for node in nodes if not is_contraction(node)}


def _fence(graph: Graph, inside: set[Node]) -> None:
    """Put a fence on every tensor that enters or leaves these nodes.

    The pass looks for `reshape(mm(reshape(x), w))`. A region of ours would write `x` as the first reshape, and read
    the product from beneath the second.
    """
    fences: dict[Node, Node] = {}
    for user in [node for node in graph.nodes if node.op != "output"]:
        for source in tensor_arguments(user):
            if (source in inside) != (user in inside):
                if source not in fences:
                    with graph.inserting_before(user):
                        fences[source] = call_beside(source, FENCE, source)
                user.replace_input_with(source, fences[source])


def remove_fences(graph: Graph) -> None:
    for fence in graph.find_nodes(op="call_function", target=FENCE):
        fence.replace_all_uses_with(positional(fence)[0])
        graph.erase_node(fence)
