"""Forms the regions of a whole graph, as records, and decides which of them are ours."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from math import prod

import torch
from torch.fx import Node

from ...errors import Cause, Refusal
from ...planning.coverage import claim
from ...runtime.spec import Spec
from ..custom_ops.region import REGION
from ..failures import Failure, attempt
from ..graph.liveness import never_read
from ..graph.nodes import BAND, RECOMPUTED, aten_name, fake
from ..graph.scope import Scope
from ..settings import Settings
from .regions import FusedRegion, Fuser

_UNREAD = "the program never reads its values, so Inductor drops it"


@dataclass(frozen=True)
class Claimed:
    fused: FusedRegion
    reason: str

    def spec(self, settings: Settings) -> Spec:
        first = self.fused.first
        return settings.spec(self.fused.region, first.target, fake(first.node).device)


@dataclass(frozen=True)
class Refused:
    refusal: Refusal
    notes: tuple[str, ...] = ()
    fused: FusedRegion | None = None  # what it would have been, if only coverage refused it


@dataclass
class Decisions:
    """What is to become of each contraction. Nothing is final until `lower` reads it.

    A pass over these may hand work from one region to another. `claimed[flow.producer(node)]` is the region that
    writes an input. The pass replaces both records, and `connect`s the writer and then the reader to their tensors.
    """

    claimed: dict[Node, Claimed] = field(default_factory=dict)  # by its call in the dataflow
    refused: dict[Node, Refused] = field(default_factory=dict)  # by its contraction


def form_regions(scope: Scope, failed: Mapping[Node, Failure]) -> Decisions:
    """In the graph's order. Each region sees the earlier ones in `scope.flow`, and the graph is left as it is.

    The contractions in `failed` are those of regions that an earlier round formed, and that we then couldn't build.
    """
    flow, decisions = scope.flow, Decisions()
    flow.drop_dead_code()
    fuser, unread = Fuser(scope), never_read(scope.graph)
    for node in [each for each in fuser.pending if each in unread or each in failed]:
        decisions.refused[node] = Refused(Refusal(Cause.STRUCTURE, failed[node].reason if node in failed else _UNREAD))
        fuser.done(node)
    for node in list(fuser.pending):
        if node not in fuser.pending or node not in flow:
            continue  # an earlier region has taken it, or its only use
        decision = attempt("forming a region", partial(_decide, node, fuser))
        if not isinstance(decision, Claimed):
            decisions.refused[node] = (
                decision if isinstance(decision, Refused) else Refused(Refusal(Cause.STRUCTURE, decision.reason))
            )
            fuser.done(node)
            continue
        fused = decision.fused
        call = flow.add_call(REGION, node, fused.hoisted)
        flow.connect(call, fused.arguments, fused.outputs)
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
    verdict = claim(
        fused.region, fused.first.target, options, fused=fused.saves, wide_bias=wide_bias, joins_loops=joins_loops
    )
    if not isinstance(verdict, Refusal):
        return Claimed(fused, verdict)
    notes = fused.notes
    if fused.fused and not fused.saves:
        notes += (f"fusing {', '.join(fused.fused)} would save neither bytes nor a launch",)
    return Refused(verdict, notes, fused)


def _joins_loops(fused: FusedRegion, scope: Scope) -> bool:
    """Whether it was an `mv` or a `dot`, and would load its large operand from one of Inductor's kernels."""
    first = fused.first
    by_vector = first.node.target is torch.ops.aten.mm.default and first.n == 1
    if not by_vector or aten_name(first.rhs.node) != "unsqueeze" or len(fused.roots) > 1:
        return False
    size = prod(scope.shape(first.lhs.node))
    return any(prod(scope.shape(each)) == size and not scope.flow.is_born_in_memory(each) for each in fused.inputs)
