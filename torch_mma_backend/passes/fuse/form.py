"""Forms the regions of a whole graph, as records, and decides which of them are ours."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from math import prod

import torch
from torch.fx import Node

from ...errors import Cause, Refusal
from ...ir.printing import format_region
from ...planning.coverage import claim
from ...runtime.spec import Forms, Spec
from ..custom_ops.region import REGION
from ..graph.dataflow import never_read
from ..graph.nodes import BAND, LEFT, RECOMPUTED, aten_name, fake
from ..graph.scope import Scope
from ..running import Failure, attempt
from ..settings import Settings
from .regions import FusedRegion, Fuser

_UNREAD = Refusal(Cause.COST, "the program never reads its values, so Inductor drops it")


@dataclass(frozen=True)
class Claimed:
    fused: FusedRegion
    reason: str
    norm_group: tuple[Forms, ...] = ()  # as in `Spec`
    place_in_group: int = 0

    def spec(self, settings: Settings) -> Spec:
        first = self.fused.first
        spec = settings.spec(self.fused.region, first.target, fake(first.lhs.node).device)
        if self.norm_group and (spec.autotune_vendor or spec.candidate == "vendor"):
            return replace(spec, norm_group=self.norm_group, place_in_group=self.place_in_group)
        return spec


@dataclass(frozen=True)
class Refused:
    refusal: Refusal
    notes: tuple[str, ...] = ()
    fused: FusedRegion | None = None  # what it would have been, if only coverage refused it

    @staticmethod
    def for_failure(failure: Failure) -> "Refused":
        return Refused(Refusal(Cause.STRUCTURE, failure.reason))


@dataclass
class Decisions:
    """What is to become of each contraction. Nothing is final until `lower` reads it.

    A pass over these may hand work from one region to another. `claimed[flow.producer(node)]` is the region that
    writes an input. The pass replaces both records, and `connect`s the writer and then the reader to their tensors.
    """

    claimed: dict[Node, Claimed] = field(default_factory=dict)  # by its call in the dataflow
    refused: dict[Node, Refused] = field(default_factory=dict)  # by its contraction

    def __str__(self) -> str:
        taken = [f"# {ours.fused.roots}\n{format_region(ours.fused.region)}" for ours in self.claimed.values()]
        return "\n".join([*taken, *(f"# {node} is left: {left.refusal}" for node, left in self.refused.items())])


def form_regions(scope: Scope, failed: Mapping[Node, Failure]) -> Decisions:
    """Form the regions in the graph's order. Each sees the earlier ones in `scope.flow`, and the graph stays as it is.

    The contractions in `failed` are those of regions that an earlier round formed, and that we then couldn't build.
    """
    decisions = Decisions()
    scope.flow.drop_dead_code()
    fuser, unread = Fuser(scope), never_read(scope.graph)
    for node in [node for node in fuser.pending if node in unread or node in failed]:
        decisions.refused[node] = Refused.for_failure(failed[node]) if node in failed else Refused(_UNREAD)
        fuser.done(node)
    for node in [node for node in fuser.pending if LEFT in node.meta]:
        decisions.refused[node] = Refused(Refusal(Cause.COST, node.meta[LEFT]))
        fuser.done(node)
    for node in list(fuser.pending):
        if node not in fuser.pending or node not in scope.flow:
            continue  # an earlier region has taken it, or its only use
        decision = attempt("forming a region", partial(_decide, node, fuser))
        if not isinstance(decision, Claimed):
            decisions.refused[node] = decision if isinstance(decision, Refused) else Refused.for_failure(decision)
            fuser.done(node)
            continue
        fused = decision.fused
        call = scope.flow.add_call(REGION, node, fused.hoisted)
        scope.flow.connect(call, fused.arguments, fused.outputs)
        scope.effects.note_overwrites(call, fused.overwritten)
        decisions.claimed[call] = decision
        for root in fused.roots:
            fuser.done(root)
    return decisions


def _decide(node: Node, fuser: Fuser) -> Claimed | Refused:
    try:
        fused = fuser.fuse(node)
    except Refusal as refusal:
        return Refused(refusal.with_traceback(None))
    # The library would take its precision from the switches of the moment, and may refuse an `out_dtype` under them.
    is_in_band = RECOMPUTED in node.meta or (BAND in node.meta and node.target is torch.ops.aten.mm.dtype)
    if is_in_band:
        return Claimed(fused, "it is part of a product that is never stored, which both passes compute alike")
    wide_bias = any(root.target is torch.ops.aten.addmm.dtype for root in fused.roots)
    options, joins_loops = fuser.scope.settings.options, _joins_loops(fused, fuser.scope)
    target = fused.first.target
    verdict = claim(fused.region, target, options, fused=fused.saves, wide_bias=wide_bias, joins_loops=joins_loops)
    if not isinstance(verdict, Refusal):
        return Claimed(fused, verdict)
    notes = fused.notes
    if fused.operators and not fused.saves:
        notes += (f"fusing {', '.join(fused.operators)} would save neither bytes nor a launch",)
    return Refused(verdict, notes, fused)


def _joins_loops(fused: FusedRegion, scope: Scope) -> bool:
    """Whether it was an `mv` or a `dot` whose large operand is not realized, so that Inductor could fuse both."""
    first = fused.first
    by_vector = first.node.target is torch.ops.aten.mm.default and first.n == 1
    if not by_vector or aten_name(first.rhs.node) != "unsqueeze" or len(fused.roots) > 1:
        return False
    size = prod(scope.shape(first.lhs.node))
    return any(prod(scope.shape(tensor)) == size and not scope.flow.is_realized(tensor) for tensor in fused.inputs)
