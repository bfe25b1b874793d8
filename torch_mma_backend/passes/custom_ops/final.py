"""The memory effects of the graph that Inductor is lowering, which none of its passes will change any more."""

from collections.abc import Callable

from torch.fx import Graph, Node

from ...compat import lowering
from ..failures import attempt
from ..graph.dataflow import Dataflow
from ..graph.effects import Effects


def is_still_proven(proof: Callable[[Node, Effects], bool]) -> bool:
    """`proof` takes the node that Inductor is lowering, and the effects of its graph."""
    node = lowering.current_node()
    verdict = attempt("checking a write", lambda: proof(node, lowering.once_for_graph(_effects_of, node.graph)))
    return verdict is True


def _effects_of(graph: Graph) -> Effects:
    return Effects(Dataflow(graph))
