"""Every pass, in the order in which it runs. Inductor calls these three functions."""

from collections.abc import Callable
from functools import partial

from torch.fx import Graph

from ..errors import Cause, Refusal
from ..runtime.history import Finding
from .decide import decide
from .failures import Failure, attempt, attempt_pass
from .fuse.form import Decisions, Refused
from .graph.scope import Scope
from .lower.joins import lower_joins
from .lower.out_dtype import spell_out_dtype
from .lower.rewrite import rewrite
from .lower.vector_sums import spell_vector_sums
from .match.matmuls import is_contraction
from .prepare.align import align
from .prepare.casts import guard_casts, release_casts
from .prepare.checks import fit_scalars, reject_invalid
from .prepare.insert_packs import insert_packs, release_weights
from .prepare.recompute import recompute_dequantisations
from .prepare.results import note_results, separate_results
from .prepare.roundings import round_alike_in_both_passes, widen_operators
from .prepare.saved import note_changeable, offer_snapshots, withdraw_snapshots
from .prepare.snapshots import keep_snapshots, name_changed_inputs
from .reduce.joint import prepare_reductions
from .report.findings import findings_of
from .report.findings import remember as remember
from .settings import Settings

Record = Callable[[Graph, list[Finding]], None]


def before_joint(graph: Graph, settings: Settings) -> None:
    """On forward and backward together, before Inductor's own passes."""
    reject_invalid(graph)
    fit_scalars(graph)
    attempt_pass("preparing the graph", graph, partial(_prepare, graph, settings))
    guard_casts(graph)


def _prepare(graph: Graph, settings: Settings) -> None:
    name_changed_inputs(graph)
    note_changeable(graph)
    note_results(graph)
    widen_operators(graph)
    if settings.options.cross_region:
        prepare_reductions(graph, settings)
    round_alike_in_both_passes(graph)


def after_joint(graph: Graph, settings: Settings) -> None:
    """On the same graph, before it is partitioned and before freezing folds its constants."""
    release_casts(graph)
    attempt_pass("choosing what is packed and saved", graph, partial(_pack_and_save, graph, settings))


def _pack_and_save(graph: Graph, settings: Settings) -> None:
    separate_results(graph)
    insert_packs(graph, settings)
    recompute_dequantisations(graph, settings)
    offer_snapshots(graph, settings)


def after_autograd(graph: Graph, settings: Settings, record: Record) -> None:
    """On a forward or a backward graph."""
    release_weights(graph)
    withdraw_snapshots(graph)
    attempt_pass("adding copies", graph, partial(_add_copies, graph, settings))
    if failure := attempt_pass("taking the graph's matmuls", graph, partial(_take_matmuls, graph, settings, record)):
        attempt("reporting that", partial(_leave_matmuls, graph, settings, record, failure))


def _add_copies(graph: Graph, settings: Settings) -> None:
    keep_snapshots(graph)
    align(graph, settings)


def _take_matmuls(graph: Graph, settings: Settings, record: Record) -> None:
    scope, decisions, placement = decide(graph, settings)
    findings = findings_of(scope, decisions)

    rewrite(scope, decisions, placement.windows)
    lower_joins(placement.joins)
    spell_out_dtype(graph)
    spell_vector_sums(decisions)
    record(graph, findings)


def _leave_matmuls(graph: Graph, settings: Settings, record: Record, failure: Failure) -> None:
    refused = dict.fromkeys(filter(is_contraction, graph.nodes), Refused(Refusal(Cause.STRUCTURE, failure.reason)))
    record(graph, findings_of(Scope(graph, settings), Decisions(refused=refused)))
