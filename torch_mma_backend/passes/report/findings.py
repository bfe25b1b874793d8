"""One finding for each launch of ours, and for each matmul that we leave."""

import logging
from dataclasses import replace

from torch.fx import Graph, Node

from ...analysis.accumulator import storage_dtype
from ...compat import graph as ops
from ...ir.sizes import prod
from ...runtime import history
from ...runtime.history import Finding
from ..custom_ops.region import REGION
from ..failures import FAILED_PASSES
from ..fuse.form import Claimed, Decisions, Refused
from ..graph.nodes import aten_name, fake
from ..graph.scope import Scope
from ..match.matmuls import is_foreign_matmul, operands
from . import nested
from .origin import module_of
from .others import other_finding

log = logging.getLogger(__name__)


def findings_of(scope: Scope, decisions: Decisions) -> list[Finding]:
    """In the order of the graph, which must not have been rewritten yet."""
    anchors = {each.fused.first.node: each for call, each in decisions.claimed.items() if call in scope.flow}
    found: list[tuple[Node, Finding]] = []
    for node in scope.graph.nodes:
        if node in anchors:
            found.append((node, _claimed(anchors[node], scope)))
        elif node not in scope.flow or scope.flow.producer(node):
            continue
        elif node in decisions.refused:
            found.append((node, _refused(node, decisions.refused[node], scope)))
        elif is_foreign_matmul(node):
            found.append((node, _foreign(node, scope)))
        elif other := other_finding(node, scope):
            found.append((node, other))
        else:
            found += ((node, each) for each in nested.findings_of_call(node))
    found = [(node, _in_context(finding, node)) for node, finding in found]
    nested.keep(scope.graph, [each for _, each in found])
    findings = [each for node, each in found if not nested.is_first_call(node)]
    for each in findings:
        log.info("%s %s %sx%sx%s: %s", "took" if each.claimed else "left", each.op, each.m, each.n, each.k, each.reason)
    return findings


def _in_context(finding: Finding, node: Node) -> Finding:
    """Add what the node knows: whether it is a gradient, and which passes over its graph failed."""
    failures = (reason for reason in node.meta.get(FAILED_PASSES, ()) if reason != finding.reason)
    notes = (*finding.notes, *(f"a pass was skipped, because {reason}" for reason in failures))
    return replace(finding, is_gradient=finding.is_gradient or ops.is_backward(node), notes=notes)


def remember(graph: Graph, findings: list[Finding]) -> None:
    """For `what_ran`. In the graph's own code, the findings survive in Inductor's caches."""
    calls = (node.name for node in graph.nodes if ops.nested_region(node))
    if findings and not _attach(graph, text := history.summary(findings, calls)):
        history.note(text)


def _attach(graph: Graph, summary: str) -> bool:
    """False if neither the graph nor a nested one has a region to carry them."""
    for region in graph.find_nodes(op="call_function", target=REGION):
        region.args = (*region.args[:3], "\n".join([*region.args[3:], summary]))
        return True
    return any(_attach(body.graph, summary) for body in map(ops.nested_region, graph.nodes) if body)


def _claimed(claimed: Claimed, scope: Scope) -> Finding:
    fused, region = claimed.fused, claimed.fused.region
    name, dtype = f"aten.{ops.op_name(fused.first.node)}", str(storage_dtype(region.types.lhs))
    k = fused.first.k  # of all the parts, where an operand is read in parts
    return Finding(
        name, region.batch, region.m, region.n, k, dtype,
        True, claimed.reason, _modules(*fused.roots), fused.fused, fused.notes, claimed.spec(scope.settings),
        products=len(fused.roots) + fused.halved,
    )  # fmt: skip


def _refused(node: Node, refused: Refused, scope: Scope) -> Finding:
    lhs, rhs, _ = operands(node)
    *batch, m, n = scope.shape(node)
    k = scope.shape(lhs)[-1]
    if aten_name(node) == "convolution":
        images, n, *places = scope.shape(node)
        batch, m, k = [], prod([images, *places]), prod(scope.shape(rhs)[1:])
    name = f"aten.{ops.op_name(node)}"
    return Finding(
        name, prod(batch), m, n, k, _dtype(lhs), False, refused.refusal.reason, _modules(node), notes=refused.notes
    )


def _foreign(node: Node, scope: Scope) -> Finding:
    *rows, n = scope.shape(node)
    first, name = node.all_input_nodes[0], f"{ops.namespace(node)}.{ops.op_name(node)}"
    reason = "it is an opaque operator with a kernel of its own, which runs as it is"
    return Finding(name, 1, prod(rows), n, scope.shape(first)[-1], _dtype(first), False, reason, _modules(node))


def _dtype(node: Node) -> str:
    return str(fake(node).dtype).removeprefix("torch.")


def _modules(*nodes: Node) -> tuple[str, ...]:
    return tuple(filter(None, map(module_of, nodes)))
