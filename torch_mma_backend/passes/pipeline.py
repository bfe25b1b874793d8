"""Every pass, in the order in which it runs. Inductor calls these three functions."""

from collections.abc import Callable

from torch.fx import Graph

from ..runtime.history import Finding
from .fuse.chains import form_chains
from .fuse.form import Decisions, form_regions
from .fuse.handoff import hand_over_norms
from .graph.scope import Scope
from .lower.joins import lower_joins
from .lower.out_dtype import spell_out_dtype
from .lower.rewrite import rewrite
from .lower.vector_sums import spell_vector_sums
from .place.in_place import write_in_place
from .place.slices import place_in_slices
from .place.windows import share_kernels
from .prepare.align import align
from .prepare.casts import guard_casts, release_casts
from .prepare.checks import fit_scalars, reject_invalid
from .prepare.insert_packs import insert_packs, release_weights
from .prepare.recompute import recompute_dequantisations
from .prepare.snapshots import keep_snapshots
from .reduce.joint import prepare_reductions
from .reduce.split import split_reductions
from .report.findings import findings_of
from .report.findings import remember as remember
from .settings import Settings

Record = Callable[[Graph, list[Finding]], None]


def before_joint(graph: Graph, settings: Settings) -> None:
    """On forward and backward together, before Inductor's own passes."""
    reject_invalid(graph)
    fit_scalars(graph)
    if settings.options.cross_region:
        prepare_reductions(graph, settings)
    guard_casts(graph)


def after_joint(graph: Graph, settings: Settings) -> None:
    """On the same graph, before it is partitioned and before freezing folds its constants."""
    release_casts(graph)
    insert_packs(graph, settings)
    recompute_dequantisations(graph, settings)


def after_autograd(graph: Graph, settings: Settings, record: Record) -> None:
    """On a forward or a backward graph."""
    release_weights(graph)
    keep_snapshots(graph)
    align(graph, settings)

    # Match, fuse and claim. These only make records, so a pass across regions can follow them and change any.
    scope, decisions = _form(graph, settings)
    form_chains(scope, decisions)
    hand_over_norms(scope, decisions)
    write_in_place(scope, decisions)
    joins = place_in_slices(scope, decisions)
    windows = share_kernels(decisions)
    findings = findings_of(scope, decisions)

    rewrite(scope, decisions, windows)
    lower_joins(joins)
    spell_out_dtype(graph)
    spell_vector_sums(decisions)
    record(graph, findings)


def _form(graph: Graph, settings: Settings) -> tuple[Scope, Decisions]:
    """A reduction is split on trial. If its product reaches memory after all, that is undone and we start again."""
    splits = split_reductions(graph, settings) if settings.options.cross_region else []
    while True:
        scope = Scope(graph, settings)
        decisions = form_regions(scope)
        failed = [each for each in splits if not each.is_fused(scope.flow)]
        if not failed:
            return scope, decisions
        for each in reversed(failed):
            each.editor.undo()
            splits.remove(each)
