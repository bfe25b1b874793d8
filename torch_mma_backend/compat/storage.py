"""Whether real tensors share memory, judged as AOTAutograd judges it when it traces."""

from collections.abc import Sequence
from typing import Any

import torch
from torch._C._dynamo.guards import compute_overlapping_tensors
from torch._ops import OpOverloadPacket
from torch.fx import GraphModule, Node

from .graph import writes_memory

address = torch._C._storage_address  # type: ignore[attr-defined]  # the same for all views of a storage


def may_overlap(views: list[torch.Tensor]) -> set[int]:
    """Return the positions of those views of one storage that may have an element in common with another."""
    return compute_overlapping_tensors(views, symbolic=False)


def plain_tensors(inputs: Sequence[Any]) -> list[int]:
    """Return the positions of the inputs that have a storage. Fake and sparse tensors and most subclasses have none."""
    plain = torch.Tensor, torch.nn.Parameter
    return [i for i, value in enumerate(inputs) if type(value) in plain and value.layout is torch.strided]


def changed_inputs(gm: GraphModule) -> set[int]:
    """Return the positions of the inputs that one of Dynamo's graphs may write, directly or through a view."""
    graphs = [module.graph for module in gm.modules() if isinstance(module, GraphModule)]
    nodes = [node for graph in graphs for node in graph.nodes]
    written = [tensor for node in nodes for tensor in _tensors(node) if not tensor.is_inference() and tensor._version]
    written += [x for node in nodes if _writes_uncounted(node) for arg in node.all_input_nodes for x in _tensors(arg)]
    storages, inputs = set(map(address, written)), gm.graph.find_nodes(op="placeholder")
    return {i for i, node in enumerate(inputs) if not storages.isdisjoint(map(address, _tensors(node)))}


def _tensors(node: Node) -> list[torch.Tensor]:
    example = node.meta.get("example_value")
    return [example] if isinstance(example, torch.Tensor) and example.layout is torch.strided else []


def _writes_uncounted(node: Node) -> bool:
    """Whether the node may write without raising a version, as `foreach`, Triton and some custom operators do."""
    target = node.target
    if isinstance(target, OpOverloadPacket):
        return any(schema.is_mutable for schema in target._schemas.values())
    name = getattr(target, "__name__", "")
    return writes_memory(node) or (name.startswith(("_foreach_", "_fused_")) and name.endswith("_"))
