"""Keeps autograd from saving a dequantised weight. The backward pass dequantises again, from the packed one."""

import torch
from torch.fx import Graph

from ...compat import graph as ops
from ..graph.dequantised import dequantised
from ..graph.scope import Scope
from ..match.matmuls import is_contraction, operands
from ..settings import Settings


def recompute_dequantisations(graph: Graph, settings: Settings) -> None:
    """The partitioner would never compute again what a matmul reads, as it expects that to be in memory anyway."""
    if not ops.has_backward(graph):
        return
    scope = Scope(graph, settings)
    overwritten = {node.args[0] for node in graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)}
    for product in filter(is_contraction, graph.nodes):
        for operand in operands(product)[:2]:
            if (weight := dequantised(operand, scope)) and not weight.stored & overwritten:
                for node in weight.nodes:
                    if not ops.is_checkpointed(node):  # a policy of the user's own stands
                        ops.never_save(node)
