"""The operator that stands for a fused region, and its way into Inductor's wrapper."""

import operator
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch.fx import Graph, Node

from ..compat import graph as ops
from ..compat import lowering, shapes
from ..ir import codec
from ..ir.sizes import Size
from ..runtime.spec import Spec
from .fuse import Fused
from .library import LIBRARY
from .scope import READ_AS_BYTES, Scope, call_beside, value
from .symbols import graph_expression

# One region of each graph carries the findings of all, which are noted when it runs.
LIBRARY.define('region(str spec, Tensor[] inputs, str findings="") -> Tensor[]')
REGION = torch.ops.mma.region.default


@lru_cache(maxsize=1024)
def _parse(spec: str) -> Spec:
    return codec.loads(Spec, spec)


def _expressions(sizes: Sequence[Size]) -> list[Size]:
    return [graph_expression(size) for size in sizes]


def _device(inputs: Sequence[torch.device]) -> torch.device:
    """Scalars may be on the host."""
    return next((device for device in inputs if device.type != "cpu"), inputs[0])


def _fake(spec: str, inputs: list[torch.Tensor], findings: str = "") -> list[torch.Tensor]:
    def sizes(each: Sequence[Size]) -> list[Any]:
        return [shapes.symint(size, inputs) for size in _expressions(each)]

    device = _device([tensor.device for tensor in inputs])
    outputs = _parse(spec).region.outputs
    return [torch.empty_strided(sizes(o.shape), sizes(o.strides), dtype=o.dtype.torch, device=device) for o in outputs]


def _lower(spec: str, inputs: list[Any], findings: str = "") -> list[Any]:
    region = _parse(spec).region
    call = lowering.Call(
        "mma_region",
        "from torch_mma_backend.runtime import loader as mma_loader",
        f"mma_loader.load({spec!r})",
        _expressions(region.symbols),
        f"mma_loader.note({findings!r})" if findings else "",
    )
    return lowering.call_directly(
        call,
        [(x, _expressions(buffer.strides)) for x, buffer in zip(inputs, region.inputs, strict=True)],
        [lowering.Layout(o.dtype.torch, _expressions(o.shape), _expressions(o.strides)) for o in region.outputs],
        _device([x.get_device() for x in inputs]),
    )


torch.library.register_fake(REGION, _fake, lib=LIBRARY)
lowering.register(REGION, _lower)


def replace_with_region(fused: Fused, spec: Spec, scope: Scope) -> Node:
    """Put one node where the first contraction stood, and remove what it makes unnecessary."""
    graph, anchor = scope.graph, fused.first.node
    for node in fused.hoisted:
        anchor.prepend(node)
    with graph.inserting_before(anchor):
        inputs = [_readable(node) for node in fused.inputs]
        call = graph.call_function(REGION, (codec.dumps(spec), inputs))
        results = [graph.call_function(operator.getitem, (call, i)) for i in range(len(fused.outputs))]
    call.meta = {**anchor.meta, "val": [value(node) for node in fused.outputs]}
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
        call_beside(node, torch.ops.aten.view.dtype, node, torch.uint8) if value(node).dtype in READ_AS_BYTES else node
    )


def attach_findings(graph: Graph, summary: str) -> bool:
    """False if neither the graph nor a nested one has a region to carry them."""
    for region in graph.find_nodes(op="call_function", target=REGION):
        region.args = (*region.args[:2], "\n".join([*region.args[2:], summary]))
        return True
    return any(attach_findings(body.graph, summary) for body in map(ops.nested_region, graph.nodes) if body)
