"""Decides all that will become of a graph's matmuls. It only makes records, so it can start again after a setback."""

from dataclasses import dataclass, field, replace
from functools import partial

from torch.fx import Graph, Node

from ..runtime.module import module_for
from ..runtime.spec import Spec
from .custom_ops.region import Window
from .fuse.back_to_back import fuse_back_to_back
from .fuse.form import Decisions, form_regions
from .fuse.handoff import hand_over_norms
from .fuse.norm_rivals import add_norm_rivals
from .graph.scope import Scope
from .place import Join, place_in_slices, share_kernels, write_in_place
from .reduce.split import split_reductions
from .running import Failure, attempt, dump, run_pass
from .settings import Settings


@dataclass(frozen=True)
class Placement:
    joins: dict[Node, Join] = field(default_factory=dict)
    windows: dict[Node, dict[int, Window]] = field(default_factory=dict)


def decide(graph: Graph, settings: Settings) -> tuple[Scope, Decisions, Placement]:
    """Form and place the graph's regions. There are three setbacks, each with a remedy that the next round applies.

    - A reduction is split on trial. If its product reaches memory after all, the split is undone.
    - If a pass across regions fails, the regions stay as they were formed.
    - If a region's code can't be generated, its matmuls are left to Inductor.
    """
    splits = run_pass(partial(split_reductions, graph, settings), graph) if settings.options.cross_region else []
    failed: dict[Node, Failure] = {}
    placement: Placement | Failure = Placement()
    while True:
        scope = Scope(graph, settings)
        decisions = form_regions(scope, failed)
        dump("After form_regions", decisions)
        if untaken := [split for split in splits if not split.is_fused(scope.flow)]:
            for split in reversed(untaken):
                split.editor.undo()
                splits.remove(split)
            continue
        if isinstance(placement, Failure):
            _note(decisions, f"it was not joined to others or placed, because {placement.reason}")
        elif isinstance(placement := attempt("joining regions", partial(_across_regions, scope, decisions)), Failure):
            continue
        if not (unbuilt := _unbuilt(scope, decisions)):
            return scope, decisions, Placement() if isinstance(placement, Failure) else placement
        failed |= unbuilt


def _across_regions(scope: Scope, decisions: Decisions) -> Placement:
    """Run the passes across regions, each of which may change any region's record."""
    run_pass(partial(fuse_back_to_back, scope, decisions), decisions)
    handoffs = run_pass(partial(hand_over_norms, scope, decisions), decisions)
    run_pass(partial(write_in_place, scope, decisions), decisions)
    joins = run_pass(partial(place_in_slices, scope, decisions), decisions)
    windows = run_pass(partial(share_kernels, decisions), decisions)
    add_norm_rivals(scope, decisions, handoffs)
    return Placement(joins, windows)


def _note(decisions: Decisions, note: str) -> None:
    for call, claimed in decisions.claimed.items():
        decisions.claimed[call] = replace(claimed, fused=replace(claimed.fused, notes=(*claimed.fused.notes, note)))


def _unbuilt(scope: Scope, decisions: Decisions) -> dict[Node, Failure]:
    """Generate each region's source, and return the matmuls of those for which that fails."""
    matmuls: dict[Spec, list[Node]] = {}
    for call, claimed in decisions.claimed.items():
        if call in scope.flow:
            matmuls.setdefault(claimed.spec(scope.settings), []).extend(claimed.fused.roots)
    built = {spec: attempt("generating a kernel", partial(module_for, spec)) for spec in matmuls}
    return {node: result for spec, result in built.items() if isinstance(result, Failure) for node in matmuls[spec]}
