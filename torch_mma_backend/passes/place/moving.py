"""Gives a region's result other strides, in the region that writes it and in all that read it."""

from collections.abc import Sequence
from dataclasses import replace

from torch.fx import Node

from ...ir.relayout import relaid
from ...ir.sizes import Size
from ..fuse.form import Decisions
from ..fuse.regions import FusedRegion
from ..graph.destinations import beneath_views
from ..graph.nodes import base_of
from ..graph.scope import Scope

Changes = dict[Node, FusedRegion]  # by their calls, the writer's first


def move_tensor(view: Node, strides: Sequence[Size], scope: Scope, decisions: Decisions) -> Changes | None:
    """What the regions become if `view`, which rearranges a region's output, is that output and has these strides."""
    source, changes = beneath_views(view), {}
    writer = scope.flow.producer(source)
    assert writer
    for call in dict.fromkeys([writer, *(user for user in scope.flow.consumers(source) if user in decisions.claimed)]):
        fused = decisions.claimed[call].fused
        region = fused.region
        if any(base_of(node) is source for node in fused.overwritten):
            return None
        for node, buffer in zip((*fused.inputs, *fused.outputs), region.buffers, strict=True):
            if node is source or base_of(node) is source:
                moved = relaid(region, buffer.name, scope.shape(view), scope.strides(view), strides)
                if moved is None or node is not source or buffer.mutated or buffer.on_host:
                    return None
                region = moved
        inputs, outputs = (
            [view if each is source else each for each in side] for side in (fused.inputs, fused.outputs)
        )
        changes[call] = replace(fused, region=region, inputs=inputs, outputs=outputs)
    return changes


def commit(changes: Changes, spared: str, scope: Scope, decisions: Decisions) -> None:
    """`spared` is the operator that the writer has taken over, for the report."""
    for i, (call, fused) in enumerate(changes.items()):
        names = fused.fused if i else tuple(dict.fromkeys((*fused.fused, spared)))
        decisions.claimed[call] = replace(decisions.claimed[call], fused=replace(fused, fused=names))
        scope.flow.connect(call, fused.arguments, fused.outputs)
