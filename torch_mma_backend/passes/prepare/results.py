"""Keeps apart the results that the program has apart, so that changing one changes no other, and no argument.

Inductor's passes on the joint graph return `x` itself for `x * 1`, and one tensor for `h.clone(), h.clone()`.
"""

from typing import Any

import torch
from torch.fx import Graph, Node

from ..custom_ops.snapshot import SNAPSHOT
from ..graph.aliases import view_source
from ..graph.nodes import call_beside, fake, is_backward

_ROOTS = "mma_roots"  # in the output's meta, between the two functions


def note_results(graph: Graph) -> None:
    """Before Inductor's passes."""
    graph.output_node().meta[_ROOTS] = [_root(result) for result in _results(graph)]


def separate_results(graph: Graph) -> None:
    """After them. A result that has come to share an input's memory, or another result's, becomes a snapshot."""
    output, results = graph.output_node(), _results(graph)
    inputs = graph.find_nodes(op="placeholder")
    holders = {node: node for node in inputs}  # for each root, the earlier root that it stands for
    for position, before in enumerate(output.meta.pop(_ROOTS, ())):
        root = _root(result := results[position])
        if before and root and holders.setdefault(root, before) is not before:
            with graph.inserting_after(inputs[-1] if result.op == "placeholder" else result):
                results[position] = call_beside(result, SNAPSHOT, result)
            output.update_arg(0, tuple(results))


def _results(graph: Graph) -> list[Any]:
    results = graph.output_node().args[0]
    return list(results) if isinstance(results, list | tuple) else []


def _root(result: object) -> Node | None:
    """The node whose memory a result of the forward pass has."""
    if not isinstance(result, Node) or not torch.is_tensor(fake(result)) or is_backward(result):
        return None
    while source := view_source(result):
        result = source
    return result
