"""Every pass, in the order in which it runs. Inductor calls these three functions."""

from collections.abc import Callable
from functools import partial

from torch.fx import Graph

from ..runtime.history import Finding
from .attention.fold import fold_repeats
from .attention.form import form_attention
from .decide import decide
from .fuse.form import Decisions, Refused
from .graph.scope import Scope
from .lower import lower_joins, rewrite, spell_out_dtype, spell_vector_sums
from .match import is_contraction
from .prepare.buffers import pad_batched_operands, store_before_widening
from .prepare.checks import fit_scalars, reject_invalid
from .prepare.collectives import leave_to_collectives, remove_fences
from .prepare.layouts import align, insert_packs, release_weights
from .prepare.roundings import guard_casts, release_casts, round_alike_in_both_passes, widen_operators
from .prepare.saved import note_changeable, offer_snapshots, recompute_dequantisations, withdraw_snapshots
from .prepare.snapshots import keep_snapshots, name_changed_inputs, note_results, separate_results
from .reduce.joint import prepare_reductions
from .report import findings_of
from .running import Failure, attempt, attempt_passes, run_pass
from .settings import Settings

Record = Callable[[Graph, list[Finding]], None]


def before_joint(graph: Graph, settings: Settings) -> None:
    """Run on forward and backward together, before Inductor's own passes."""
    _run(graph, reject_invalid, fit_scalars)
    passes = name_changed_inputs, note_changeable, note_results, widen_operators
    reductions = partial(prepare_reductions, settings=settings)
    attempt_passes("preparing the graph", graph, lambda: _run(graph, *passes, reductions, round_alike_in_both_passes))
    attempt_passes("taking attention", graph, lambda: _run(graph, partial(form_attention, settings=settings)))
    _run(graph, guard_casts)


def after_joint(graph: Graph, settings: Settings) -> None:
    """Run on the same graph, before it is partitioned and before freezing folds its constants."""
    _run(graph, release_casts, remove_fences)
    passes = [partial(step, settings=settings) for step in (insert_packs, recompute_dequantisations, offer_snapshots)]
    attempt_passes("choosing what is packed and saved", graph, lambda: _run(graph, separate_results, *passes))


def after_autograd(graph: Graph, settings: Settings, record: Record) -> None:
    """Run on a forward or a backward graph."""
    _run(graph, release_weights, withdraw_snapshots)
    attempt_passes("folding repeated keys", graph, lambda: _run(graph, partial(fold_repeats, settings=settings)))
    passes = [partial(step, settings=settings) for step in (leave_to_collectives, align, pad_batched_operands)]
    attempt_passes("adding copies", graph, lambda: _run(graph, keep_snapshots, *passes))
    if failure := attempt_passes("taking the graph's matmuls", graph, partial(_take_matmuls, graph, settings, record)):
        attempt("reporting that", partial(_leave_matmuls, graph, settings, record, failure))
    _run(graph, remove_fences)


def _run(graph: Graph, *passes: Callable[[Graph], None]) -> None:
    for step in passes:
        run_pass(partial(step, graph), graph)


def _take_matmuls(graph: Graph, settings: Settings, record: Record) -> None:
    scope, decisions, placement = decide(graph, settings)
    findings = findings_of(scope, decisions)
    run_pass(partial(rewrite, scope, decisions, placement.windows), graph)
    run_pass(partial(lower_joins, placement.joins), graph)
    run_pass(partial(spell_out_dtype, graph), graph)
    run_pass(partial(spell_vector_sums, decisions), graph)
    _run(graph, store_before_widening)
    record(graph, findings)


def _leave_matmuls(graph: Graph, settings: Settings, record: Record, failure: Failure) -> None:
    refused = dict.fromkeys(filter(is_contraction, graph.nodes), Refused.for_failure(failure))
    record(graph, findings_of(Scope(graph, settings), Decisions(refused=refused)))
