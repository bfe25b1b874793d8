"""Rewrites the graph: one node in place of each region."""

import operator
from collections.abc import Mapping

import torch
from torch.fx import Node

from ...ir import codec
from ..custom_ops.region import REGION
from ..custom_ops.window import WINDOW, Window
from ..fuse.form import Decisions
from ..graph.nodes import READ_AS_BYTES, call_beside, fake
from ..graph.scope import Scope


def rewrite(scope: Scope, decisions: Decisions, windows: Mapping[Node, Mapping[int, Window]]) -> None:
    """Make the graph what its dataflow says: the same order, a call for each region, and nothing that was dropped."""
    graph, flow, end = scope.graph, scope.flow, scope.graph.output_node()
    stale = [node for node in graph.nodes if node not in flow or flow.producer(node)]
    results: dict[Node, Node] = {}  # what stands for each output of a region
    with graph.inserting_before(end):
        for node in flow:
            if claimed := decisions.claimed.get(node):
                inputs = [_readable(results.get(each, each)) for each in claimed.fused.inputs]
                for i, window in windows.get(node, {}).items():
                    inputs[i] = call_beside(inputs[i], WINDOW, inputs[i], codec.dumps(window))
                existing = (results.get(each, each) for each in claimed.fused.overwritten)
                overwritten = [next(existing) if each.mutated else None for each in claimed.fused.region.outputs]
                call = graph.call_function(REGION, (codec.dumps(claimed.spec(scope.settings)), inputs, overwritten))
                call.meta = node.meta
                for i, output in enumerate(claimed.fused.outputs):
                    if output in flow:
                        results[output] = _result(output, call, i)
            elif node is not end and not flow.producer(node):
                end.prepend(node)
    # Each user is changed once, since a stack of a thousand results has a thousand arguments.
    for user in dict.fromkeys(user for output in results for user in output.users):
        user.args, user.kwargs = torch.fx.map_arg((user.args, user.kwargs), lambda each: results.get(each, each))
    for node in reversed(stale):
        graph.erase_node(node)


def _result(output: Node, call: Node, index: int) -> Node:
    result = call.graph.call_function(operator.getitem, (call, index))
    result.meta = {key: item for key, item in output.meta.items() if key != "eager_input_vals"}
    return result


def _readable(node: Node) -> Node:
    if fake(node).dtype in READ_AS_BYTES:
        return call_beside(node, torch.ops.aten.view.dtype, node, torch.uint8)
    return node
