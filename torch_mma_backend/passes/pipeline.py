"""The passes, in the order in which Inductor calls them."""

import logging
from collections.abc import Callable

from torch.fx import Graph, Node

from ..compat import graph as ops
from ..ir.sizes import product
from ..planning.coverage import claim
from ..planning.selection import stored
from . import prepare
from .encode import encode
from .finding import Finding, module_of
from .fuse import Fuser
from .lower import replace_with_region
from .match import Refusal, operands
from .scope import Scope, aten_name, value
from .settings import Settings

log = logging.getLogger(__name__)


def before_joint(graph: Graph) -> None:
    prepare.reject_mixed_types(graph)
    prepare.guard_casts(graph)


def after_joint(graph: Graph, settings: Settings) -> None:
    prepare.release_casts(graph)
    encode(graph, settings)


def after_autograd(graph: Graph, settings: Settings, record: Callable[[Finding], None]) -> None:
    """Match, fuse, claim and lower, on a forward or a backward graph."""
    prepare.release_weights(graph)
    scope = Scope(graph, settings)
    fuser = Fuser(scope)
    for node in list(fuser.pending):
        if node in fuser.pending:
            finding = _take(node, fuser)
            log.info("%s %s: %s", "took" if finding.claimed else "left", node.name, finding.reason)
            record(finding)


def _take(node: Node, fuser: Fuser) -> Finding:
    scope, options = fuser.scope, fuser.scope.settings.options
    try:
        fused = fuser.fuse(node)
    except Refusal as refusal:
        fuser.done(node)
        return _refused(node, scope, str(refusal))
    region, target = fused.region, fused.first.target
    verdict = claim(region, target, options)
    spec = scope.settings.spec(region, target, value(node).device)
    roots = fused.roots if verdict.taken else [node]
    finding = Finding(
        f"aten.{ops.op_name(node)}", region.batch, region.m, region.n, region.k, str(stored(region.types.lhs)),
        verdict.taken, verdict.reason, tuple(filter(None, map(module_of, roots))),
        fused.fused if verdict.taken else (), fused.notes, spec,
    )  # fmt: skip
    for root in roots:
        fuser.done(root)
    if verdict.taken:
        replace_with_region(fused, spec, scope)
    return finding


def _refused(node: Node, scope: Scope, reason: str) -> Finding:
    lhs, rhs, _ = operands(node)
    *batch, m, n = scope.shape(node)
    k = scope.shape(lhs)[-1]
    if aten_name(node) == "convolution":
        images, n, *places = scope.shape(node)
        batch, m, k = [], product([images, *places]), product(scope.shape(rhs)[1:])
    dtype = str(value(lhs).dtype).removeprefix("torch.")
    return Finding(
        f"aten.{ops.op_name(node)}",
        product(batch),
        m,
        n,
        k,
        dtype,
        False,
        reason,
        tuple(filter(None, [module_of(node)])),
    )
