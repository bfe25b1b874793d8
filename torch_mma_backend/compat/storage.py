"""Whether real tensors share memory, judged as AOTAutograd judges it when it traces."""

from collections.abc import Sequence
from typing import Any

import torch
from torch._C._dynamo.guards import compute_overlapping_tensors
from torch.fx import GraphModule

address = torch._C._storage_address  # type: ignore[attr-defined]  # the same for all views of a storage


def may_overlap(views: list[torch.Tensor]) -> set[int]:
    """Of views of one storage, the positions of those that may have an element in common with another."""
    return compute_overlapping_tensors(views, symbolic=False)


def plain_tensors(inputs: Sequence[Any]) -> list[int]:
    """The positions of the inputs that have a storage. Fake tensors, sparse ones and most subclasses have none."""
    plain = torch.Tensor, torch.nn.Parameter
    return [i for i, each in enumerate(inputs) if type(each) in plain and each.layout is torch.strided]


def changed_inputs(gm: GraphModule) -> set[int]:
    """The positions of the inputs that one of Dynamo's graphs writes. Tracing has counted the writes."""
    examples = (node.meta.get("example_value") for node in gm.graph.find_nodes(op="placeholder"))
    tensors = ((i, each) for i, each in enumerate(examples) if isinstance(each, torch.Tensor))
    return {i for i, each in tensors if not each.is_inference() and each._version}
