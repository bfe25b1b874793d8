"""The memory effects of the graph that Inductor is lowering, which none of its passes will change any more."""

from torch.fx import Graph, Node

from ...compat import lowering
from ..graph.dataflow import Dataflow
from ..graph.effects import Effects


def being_lowered() -> tuple[Node, Effects]:
    """The node that Inductor is lowering, and the effects of its graph."""
    node = lowering.current_node()
    return node, lowering.once_for_graph(_effects_of, node.graph)


def _effects_of(graph: Graph) -> Effects:
    return Effects(Dataflow(graph))
