"""Rewrites the graph: one node in place of each region."""

import operator

import torch
from torch.fx import Graph, Node

from ...compat import graph as ops
from ...ir import codec
from ...runtime.spec import Spec
from ..custom_ops.region import REGION
from ..fuse.regions import FusedRegion
from ..graph.nodes import READ_AS_BYTES, call_beside, fake
from ..graph.scope import Scope


def replace_with_region(fused: FusedRegion, spec: Spec, scope: Scope) -> Node:
    """Put one node where the first contraction stood, and remove what it makes unnecessary."""
    graph, anchor = scope.graph, fused.first.node
    for node in fused.hoisted:
        anchor.prepend(node)
    with graph.inserting_before(anchor):
        inputs = [_readable(node) for node in fused.inputs]
        call = graph.call_function(REGION, (codec.dumps(spec), inputs))
        results = [graph.call_function(operator.getitem, (call, i)) for i in range(len(fused.outputs))]
    call.meta = {**anchor.meta, "val": [fake(node) for node in fused.outputs]}
    for key in ("tensor_meta", "eager_input_vals", "unbacked_bindings"):
        call.meta.pop(key, None)
    scope.epoch |= dict.fromkeys([*set(inputs).difference(fused.inputs), call, *results], scope.epoch[anchor])
    for old, new in zip(fused.outputs, results, strict=True):
        new.meta = {key: item for key, item in old.meta.items() if key != "eager_input_vals"}
        old.replace_all_uses_with(new)
    scope.erase_unused([*fused.outputs, *fused.roots])
    return call


def _readable(node: Node) -> Node:
    return (
        call_beside(node, torch.ops.aten.view.dtype, node, torch.uint8) if fake(node).dtype in READ_AS_BYTES else node
    )


def attach_findings(graph: Graph, summary: str) -> bool:
    """False if neither the graph nor a nested one has a region to carry them."""
    for region in graph.find_nodes(op="call_function", target=REGION):
        region.args = (*region.args[:2], "\n".join([*region.args[2:], summary]))
        return True
    return any(attach_findings(body.graph, summary) for body in map(ops.nested_region, graph.nodes) if body)
