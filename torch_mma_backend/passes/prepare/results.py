"""Keeps apart the results that the program has apart, so that changing one changes no other, and no argument.

Inductor's passes on the joint graph return `x` itself for `x * 1`, and one tensor for `h.clone(), h.clone()`.
"""

from typing import Any

import torch
from torch.fx import Graph, Node

from ..custom_ops.snapshot import SNAPSHOT
from ..graph.aliases import storage_owner
from ..graph.nodes import call_beside, fake, is_backward

_OWNERS = "mma_owners"  # in the output's meta, between the two functions


def note_results(graph: Graph) -> None:
    """Note whose memory each result has, before Inductor's passes."""
    graph.output_node().meta[_OWNERS] = [result and storage_owner(result) for result in results_of(graph)]


def separate_results(graph: Graph) -> None:
    """After Inductor's passes, snapshot each result that has come to share an input's memory, or another result's."""
    output = graph.output_node()
    inputs = graph.find_nodes(op="placeholder")
    holders = {node: node for node in inputs}  # for each owner, the earlier owner that it stands for
    for position, (before, result) in enumerate(zip(output.meta.pop(_OWNERS, ()), results_of(graph), strict=False)):
        if before and result and holders.setdefault(storage_owner(result), before) is not before:
            outputs: Any = output.args[0]
            with graph.inserting_after(inputs[-1] if result.op == "placeholder" else result):
                snapshot = call_beside(result, SNAPSHOT, result)
            output.update_arg(0, (*outputs[:position], snapshot, *outputs[position + 1 :]))


def results_of(graph: Graph) -> list[Node | None]:
    """Return the graph's outputs, with None for each that is not a tensor of the forward pass."""
    outputs = graph.output_node().args[0]
    return [
        output if isinstance(output, Node) and torch.is_tensor(fake(output)) and not is_backward(output) else None
        for output in (outputs if isinstance(outputs, list | tuple) else ())
    ]
