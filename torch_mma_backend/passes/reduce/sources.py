"""Makes sure that a product which the backward pass computes again is the one that the forward pass computed.

Eager saves the logits, so a program may change the head's bias between the passes, or the input of a frozen head.
A tensor that eager's backward pass reads too can't change without an error there, and is simply saved. Any other is
saved as the forward pass had it, which takes a snapshot if the caller holds its memory.
"""

import math

from torch.fx import Graph, Node

from ...compat import graph as ops
from ...compat import shapes
from ..custom_ops.snapshot import SNAPSHOT
from ..graph.dataflow import Dataflow
from ..graph.effects import Effects
from ..graph.nodes import call_beside, fake, is_backward, tensor_arguments
from .editor import Editor, Unsuited
from .family import ProductFamily

_MOST_COPIED = 0.5  # of the product's bytes. With more, computing it again would save too little memory.


class Sources:
    """Of the graph before any product is computed again."""

    def __init__(self, graph: Graph) -> None:
        self._effects = Effects(Dataflow(graph))
        read = (tensor for node in graph.nodes if is_backward(node) for tensor in tensor_arguments(node))
        self._saved_by_eager = set(map(self._effects.origin, read))

    def hold(self, family: ProductFamily, editor: Editor) -> None:
        """Hold on to all that the edit's nodes read of the forward pass. Raises Unsuited if that takes a large copy."""
        if ops.is_checkpointed(family.product):
            return  # eager computes it again too
        effects, readers = self._effects, dict.fromkeys(editor.added)
        read = dict.fromkeys(tensor for node in readers for tensor in tensor_arguments(node) if tensor not in readers)
        sources = [each for each in read if not is_backward(each) and effects.origin(each) not in self._saved_by_eager]
        copied = list(filter(effects.is_visible, sources))
        if sum(map(_bytes, copied)) > _MOST_COPIED * family.scores.bytes and not family.is_forced:
            raise Unsuited
        for source in sources:
            if source in copied:
                with source.graph.inserting_before(max(family.product, source.next)):
                    snapshot = call_beside(family.product, SNAPSHOT, source)
                editor.added.insert(0, snapshot)  # it is undone after its readers
                source.replace_all_uses_with(snapshot, readers.__contains__)
            elif tensor_arguments(origin := effects.origin(source)):
                ops.never_recompute(origin)  # from tensors that the caller may hold


def _bytes(node: Node) -> int:
    return fake(node).itemsize * math.prod(shapes.expected(size, 1) for size in fake(node).shape)
