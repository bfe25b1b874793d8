"""The passes, in the order in which Inductor calls them."""

import logging
from collections.abc import Callable

import torch
from torch.fx import Graph, Node

from ..compat import graph as ops
from ..ir.sizes import prod
from ..planning.coverage import claim
from ..planning.selection import storage_dtype
from ..runtime import history
from ..runtime.history import Finding
from .fuse.regions import Fuser
from .graph.nodes import aten_name, fake
from .graph.scope import Scope
from .lower.out_dtype import spell_out_dtype
from .lower.rewrite import attach_findings, replace_with_region
from .match.contraction import Refusal
from .match.matmuls import is_foreign_matmul, operands
from .prepare import casts, checks
from .prepare.align import align
from .prepare.insert_packs import insert_packs, release_weights
from .report import nested
from .report.origin import module_of
from .settings import Settings

log = logging.getLogger(__name__)

Record = Callable[[Graph, list[Finding]], None]


def before_joint(graph: Graph) -> None:
    checks.reject_invalid(graph)
    checks.fit_scalars(graph)
    casts.guard_casts(graph)


def after_joint(graph: Graph, settings: Settings) -> None:
    casts.release_casts(graph)
    insert_packs(graph, settings)


def after_autograd(graph: Graph, settings: Settings, record: Record) -> None:
    """Match, fuse, claim and lower, on a forward or a backward graph."""
    release_weights(graph)
    align(graph, settings)
    scope = Scope(graph, settings)
    fuser = Fuser(scope)
    found: list[tuple[Node, Finding]] = []
    for node in list(graph.nodes):
        if node not in scope.epoch:
            continue  # a region has replaced it, or its only use
        if node in fuser.pending:
            found.append(_take(node, fuser))
        elif is_foreign_matmul(node):
            found.append((node, _foreign(node, scope)))
        else:
            found += ((node, each) for each in nested.findings_of_call(node))
    alive = [(node, each) for node, each in found if node in scope.epoch]
    nested.keep(graph, [each for _, each in alive])
    findings = [each for node, each in alive if not nested.is_first_call(node)]
    spell_out_dtype(graph)
    for each in findings:
        log.info("%s %s %sx%sx%s: %s", "took" if each.claimed else "left", each.op, each.m, each.n, each.k, each.reason)
    record(graph, findings)


def remember(graph: Graph, findings: list[Finding]) -> None:
    """For `what_ran`. In the graph's own code, the findings survive in Inductor's caches."""
    calls = (node.name for node in graph.nodes if ops.nested_region(node))
    if findings and not attach_findings(graph, text := history.summary(findings, calls)):
        history.note(text)


def _take(node: Node, fuser: Fuser) -> tuple[Node, Finding]:
    """Also returns the node that now does the work."""
    scope, options = fuser.scope, fuser.scope.settings.options
    try:
        fused = fuser.fuse(node)
    except Refusal as refusal:
        fuser.done(node)
        return node, _refused(node, scope, str(refusal))
    region, target = fused.region, fused.first.target
    wide_bias = any(root.target is torch.ops.aten.addmm.dtype for root in fused.roots)
    verdict = claim(region, target, options, fused=fused.saves, wide_bias=wide_bias)
    if not verdict.taken:
        fuser.done(node)
        notes = fused.notes
        if fused.fused and not fused.saves:
            notes += (f"fusing {', '.join(fused.fused)} would save neither bytes nor a launch",)
        return node, _refused(node, scope, verdict.reason, notes)
    spec = scope.settings.spec(region, target, fake(node).device)
    finding = Finding(
        f"aten.{ops.op_name(node)}", region.batch, region.m, region.n, region.k, str(storage_dtype(region.types.lhs)),
        True, verdict.reason, _modules(*fused.roots), fused.fused, fused.notes, spec,
    )  # fmt: skip
    for root in fused.roots:
        fuser.done(root)
    return replace_with_region(fused, spec, scope), finding


def _refused(node: Node, scope: Scope, reason: str, notes: tuple[str, ...] = ()) -> Finding:
    lhs, rhs, _ = operands(node)
    *batch, m, n = scope.shape(node)
    k = scope.shape(lhs)[-1]
    if aten_name(node) == "convolution":
        images, n, *places = scope.shape(node)
        batch, m, k = [], prod([images, *places]), prod(scope.shape(rhs)[1:])
    name = f"aten.{ops.op_name(node)}"
    return Finding(name, prod(batch), m, n, k, _dtype(lhs), False, reason, _modules(node), notes=notes)


def _foreign(node: Node, scope: Scope) -> Finding:
    *rows, n = scope.shape(node)
    first, name = node.all_input_nodes[0], f"{ops.namespace(node)}.{ops.op_name(node)}"
    reason = "it is an opaque operator with a kernel of its own, which runs as it is"
    return Finding(name, 1, prod(rows), n, scope.shape(first)[-1], _dtype(first), False, reason, _modules(node))


def _dtype(node: Node) -> str:
    return str(fake(node).dtype).removeprefix("torch.")


def _modules(*nodes: Node) -> tuple[str, ...]:
    return tuple(filter(None, map(module_of, nodes)))
