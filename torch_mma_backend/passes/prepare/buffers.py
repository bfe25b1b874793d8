"""Keeps the buffers of Inductor's kernels between our regions as small as they are without us.

In gpt-oss's attention, a softmax over 2,049 columns lies between two batched products. Inductor stores the scores
once, in 16 bits and with padded rows, and turns them into probabilities in place. Both passes here preserve that.
"""

import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from ...compat import lowering
from ..custom_ops.markers import BEFORE_WIDENING
from ..custom_ops.region import REGION
from ..graph.dataflow import Dataflow
from ..graph.edits import call_beside
from ..graph.nodes import CONVERT, aten_name, fake, faking, is_16_bit, is_tagged_pointwise, needs_memory, positional
from ..graph.views import base_of, share_storage, viewed
from ..match import operands
from ..settings import Settings

_BATCHED = "bmm", "baddbmm"


def pad_batched_operands(graph: Graph, settings: Settings) -> None:
    """Give a computed operand of batched products the padded strides that Inductor would choose for it.

    A region asks for the strides that it finds in the graph. Unpadded, its loads are narrow, and the buffer differs in
    size from Inductor's others, so none is reused for it. A plain product's operand gets a copy from `align` instead.
    """
    products = (node for node in graph.nodes if aten_name(node) in _BATCHED and fake(node).device in settings.targets)
    bases = dict.fromkeys(base_of(operand) for product in products for operand in operands(product)[:2])
    computed = (base for base in bases if base.target is CONVERT or is_tagged_pointwise(base))
    if not (padded := {base: strides for base in computed if (strides := lowering.padded_strides(fake(base)))}):
        return
    flow = Dataflow(graph)
    for base, strides in padded.items():
        if all(aten_name(user) in _BATCHED for user in flow.consumers(base)):
            for node, tensor in _restrided(base, strides).items():
                node.meta["val"] = tensor
                node.meta.pop("tensor_meta", None)


def _restrided(base: Node, strides: list[int]) -> dict[Node, torch.Tensor]:
    """Return the fake tensors of a node and its views under these strides, or none if a view would become a copy."""
    with faking(old := fake(base)):
        tensors = {base: torch.empty_strided(old.shape, strides, dtype=old.dtype, device=old.device)}
        pending = [base]
        while pending:
            source = pending.pop()
            for view in (user for user in source.users if viewed(user) is source):
                args, kwargs = torch.fx.map_arg((view.args, view.kwargs), lambda arg: tensors.get(arg, fake(arg)))
                # `view` would raise where `reshape` copies.
                op: Any = torch.reshape if aten_name(view) in ("view", "_unsafe_view") else view.target
                tensors[view] = op(*args, **kwargs)
                if not isinstance(tensors[view], torch.Tensor) or not share_storage(tensors[view], tensors[base]):
                    return {}
                pending.append(view)
    return tensors


def store_before_widening(graph: Graph) -> None:
    """Keep Inductor from storing in f32 a 16-bit value that it computes from a region's result.

    It stores a value with several users once the expression has grown long. With a scale gone into our epilogue, that
    point can move from before a softmax's cast to after it.
    """
    following: set[Node] = set()  # the regions' results, and what Inductor computes from them in its next loops
    for node in list(graph.nodes):
        if node.target is operator.getitem and positional(node)[0].target is REGION:
            following.add(node)
        elif not following.isdisjoint(node.all_input_nodes) and not needs_memory(node):
            following.add(node)
            source = positional(node)[0]
            widens = node.target is CONVERT and is_16_bit(source) and fake(node).dtype is torch.float32
            if widens and len(node.users) > 1 and base_of(source).target is not operator.getitem:
                with graph.inserting_before(node):
                    node.update_arg(0, call_beside(node, BEFORE_WIDENING, source))
