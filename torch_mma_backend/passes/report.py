"""What the passes tell `explain` and `what_ran`: one finding for each launch of ours, and for each matmul we leave.

Convolutions and the attention that we leave get findings too, so that our share is of all the arithmetic.
"""

import ast
import logging
import re
from dataclasses import replace
from typing import Any, TypeGuard

import torch
from torch.fx import Graph, Node

from ..analysis.accumulator import storage_dtype
from ..compat import graph as ops
from ..ir import Size
from ..ir.sizes import normal, prod
from ..runtime import history
from ..runtime.history import Finding
from .custom_ops.region import REGION
from .fuse.form import Claimed, Decisions, Refused
from .graph.nodes import aten_name, fake, is_sdpa, positional
from .graph.scope import Scope
from .match import is_contraction, operands
from .running import FAILED_PASSES

log = logging.getLogger(__name__)
_MATMUL_WORDS = {"mm", "bmm", "addmm", "matmul", "gemm", "gemv", "linear", "qlinear"}
_QKV = "query", "key", "value"
_ATTENTION = "mma_attention"  # in the meta of a region or of a second product: the finding of its attention
_WHY_LEFT = "mma_attention_left"  # in the meta of a call of SDPA
_FINDINGS, _FIRST_CALL = "mma_findings", "mma_first_call"
_KEY = r"""\[('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|\d+)\]"""
_ROOT = re.compile(rf"^[LG]{_KEY}")
_HOLDER = re.compile(r"^\.(?:__closure__\[\d+\]\.cell_contents|__self__)(?=[.\[])")  # how a function reaches its model
_STEP = re.compile(rf"(?:\._modules)?{_KEY}")


def findings_of(scope: Scope, decisions: Decisions) -> list[Finding]:
    """Return the findings in the order of the graph, which must not have been rewritten yet."""
    anchors = {claimed.fused.first.node: claimed for call, claimed in decisions.claimed.items() if call in scope.flow}
    found: list[tuple[Node, Finding]] = []
    for node in scope.graph.nodes:
        if _ATTENTION in node.meta and _is_where_noted(node):
            found.append((node, node.meta[_ATTENTION]))
        if node in anchors:
            found.append((node, _claimed(anchors[node], scope)))
        elif node not in scope.flow or scope.flow.producer(node):
            continue
        elif node in decisions.refused:
            found.append((node, _refused(node, decisions.refused[node], scope)))
        elif _is_foreign_matmul(node):
            found.append((node, _foreign(node, scope)))
        elif other := _other_finding(node, scope):
            found.append((node, other))
        else:
            found += ((node, finding) for finding in _findings_of_call(node))
    found = [(node, _in_context(finding, node)) for node, finding in found]
    scope.graph.output_node().meta.setdefault(_FINDINGS, [finding for _, finding in found])  # for its callers
    findings = [finding for node, finding in found if not _is_first_call(node)]
    for finding in findings:
        verb = "took" if finding.claimed else "left"
        log.info("%s %s %sx%sx%s: %s", verb, finding.op, finding.m, finding.n, finding.k, finding.reason)
    return findings


def note_attention_taken(call: Node, claimed: Claimed, scope: Scope) -> None:
    """Keep the finding of an attention region, which is formed long before the graph's findings are gathered."""
    fused = claimed.fused
    region = fused.region
    finding = replace(_claimed(claimed, scope), n=region.keys, k=region.k + region.n, kind="attention", products=2)
    call.meta[_ATTENTION] = replace(finding, op=_attention_name(fused.first.node), modules=finding.modules[:1])


def note_attention_left(call: Node, reason: str) -> None:
    call.meta[_WHY_LEFT] = reason


def note_products_left(first: Node, second: Node, sizes: tuple[Size, ...], reason: str, scope: Scope) -> None:
    """Keep why an attention that is written out is no region. Its products have findings of their own, as matmuls."""
    batch, queries, keys, value_size = sizes
    operand = operands(first)[0]
    depth = normal(scope.shape(operand)[-1] + value_size)
    finding = _left(second, operand, (batch, queries, keys, depth), reason, kind="attention", products=0)
    second.meta[_ATTENTION] = replace(finding, op=_attention_name(second))


def _attention_name(node: Node) -> str:
    return f"aten.{ops.op_name(node).removesuffix('_for_cpu')}" if is_sdpa(node) else "written-out attention"


def _is_where_noted(node: Node) -> bool:
    """Whether the node is a region or a product. A pass of Inductor's may copy its meta to what replaces it."""
    return node.target is REGION or is_contraction(node)


def _in_context(finding: Finding, node: Node) -> Finding:
    """Add what the node knows: whether it is a gradient, and which passes over its graph failed."""
    failures = (reason for reason in node.meta.get(FAILED_PASSES, ()) if reason != finding.reason)
    notes = (*finding.notes, *(f"a pass was skipped, because {reason}" for reason in failures))
    return replace(finding, is_gradient=finding.is_gradient or ops.is_backward(node), notes=notes)


def remember(graph: Graph, findings: list[Finding]) -> None:
    """Keep the findings for `what_ran`. In the graph's own code, they survive in Inductor's caches."""
    calls = (node.name for node in graph.nodes if ops.nested_region(node))
    if findings and not _attach(graph, text := history.summary(findings, calls)):
        history.note(text)


def _attach(graph: Graph, summary: str) -> bool:
    """Have a region of the graph or of a nested one carry the summary, and return False if there is none."""
    for region in graph.find_nodes(op="call_function", target=REGION):
        region.args = (*region.args[:3], "\n".join([*region.args[3:], summary]))
        return True
    return any(_attach(body.graph, summary) for body in map(ops.nested_region, graph.nodes) if body)


def _claimed(claimed: Claimed, scope: Scope) -> Finding:
    fused = claimed.fused
    region = fused.region
    name = f"aten.{ops.op_name(fused.first.node)}"
    k = fused.first.k  # of all the parts, where an operand is read in parts
    return Finding(
        name, region.batch, region.m, region.n, k, str(storage_dtype(region.types.lhs)),
        True, claimed.reason, _modules(*fused.roots), fused.operators, fused.notes, claimed.spec(scope.settings),
        products=len(fused.roots) + fused.halved,
    )  # fmt: skip


def _refused(node: Node, refused: Refused, scope: Scope) -> Finding:
    lhs, rhs, _ = operands(node)
    if aten_name(node) == "convolution":
        sizes = 1, *_convolution_sizes(node, rhs, scope)
    else:
        *batch, m, n = scope.shape(node)
        sizes = prod(batch), m, n, scope.shape(lhs)[-1]
    return _left(node, lhs, sizes, refused.refusal.reason, notes=refused.notes)


def _is_foreign_matmul(node: Node) -> bool:
    """Whether the operator is named like a matmul and is opaque to us, as those of quantised formats are."""
    if not ops.namespace(node) or not _MATMUL_WORDS & set(ops.op_name(node).split("_")):
        return False
    return bool(_results(node) and node.all_input_nodes and _has_rows(fake(node.all_input_nodes[0])))


def _has_rows(value: object) -> TypeGuard[torch.Tensor]:
    return isinstance(value, torch.Tensor) and value.dim() > 0


def _results(node: Node) -> list[torch.Tensor]:
    value = node.meta.get("val")
    return [result for result in (value if isinstance(value, tuple | list) else [value]) if _has_rows(result)]


def _foreign(node: Node, scope: Scope) -> Finding:
    """Describe an opaque matmul by its first input and its first result.

    A backward operator has a product for each matrix that it returns, as large as that of the forward pass. Its
    inputs with as many rows as the first are the operand and the gradient of that product.
    """
    first, *others = (source for source in node.all_input_nodes if _has_rows(fake(source)))
    *rows, k = scope.shape(first)
    results = _results(node)
    beside = [source for source in others if list(scope.shape(source)[:-1]) == rows]
    if "backward" in ops.op_name(node) and beside:
        products = max(sum(result.dim() > 1 for result in results), 1)
        n = scope.shape(beside[-1])[-1]
    else:
        products = 1
        *rows, n = scope.symbols.sizes(results[0].shape)
    reason = "it is an opaque operator with a kernel of its own, which runs as it is"
    if ops.namespace(node) == "transformers" and ops.op_name(node).startswith("grouped_mm_fallback"):
        reason = "Transformers gives experts an opaque operator of its own when their weights aren't bfloat16"
    return _left(node, first, (products, prod(rows), n, k), reason, products=products)


def _left(node: Node, operand: Node, sizes: tuple[Size, Size, Size, Size], reason: str, **rest: Any) -> Finding:
    """Describe an operator that we leave alone, as a matmul with this batch, M, N and K, and the type of `operand`."""
    name = ".".join(filter(None, [ops.namespace(node), ops.op_name(node)]))
    return Finding(name, *sizes, str(fake(operand).dtype).removeprefix("torch."), False, reason, _modules(node), **rest)


def _modules(*nodes: Node) -> tuple[str, ...]:
    return tuple(filter(None, map(_module_of, nodes)))


def _other_finding(node: Node, scope: Scope) -> Finding | None:
    """Describe a convolution or a fused attention, with the sizes of a matmul that has as many FLOPs."""
    name = ops.op_name(node)
    if aten_name(node) in ("convolution", "convolution_backward") and not is_contraction(node):
        return _convolution(node, scope)
    is_torchs = bool(aten_name(node)) and name.startswith("_scaled_dot_product")
    return _attention(node, scope) if is_torchs or name.startswith("flex_attention") else None


def _convolution(node: Node, scope: Scope) -> Finding:
    image, weight = (ops.argument(node, name) for name in ("input", "weight"))
    result, passes = node, 1
    reason = "a convolution with windows that overlap, padding or groups is the vendor's"
    if aten_name(node) == "convolution_backward":
        result, passes = ops.argument(node, "grad_output"), sum(ops.argument(node, "output_mask")[:2])
        reason = "a convolution's gradients are the vendor's"
    sizes = _convolution_sizes(image if ops.argument(node, "transposed") else result, weight, scope)
    return _left(node, image, (passes, *sizes), reason, kind="convolution")


def _convolution_sizes(result: Node, weight: Node, scope: Scope) -> tuple[Size, Size, Size]:
    """Return M, N and K. Each place of the result, or of a transposed convolution's input, meets the weight once."""
    images, _, *places = scope.shape(result)
    n, *window = scope.shape(weight)
    return prod([images, *places]), n, prod(window)


def _attention(node: Node, scope: Scope) -> Finding:
    """Describe an attention. Its forward pass has two products, and its backward five, with the scores again."""
    name = ops.op_name(node)
    query, key, value = (ops.argument(node, name) for name in _QKV) if aten_name(node) else positional(node)[:3]
    *heads, rows, depth = scope.shape(query)
    width = scope.shape(value)[-1]
    k = normal(3 * depth + 2 * width if "backward" in name else depth + width)
    sizes = prod(heads), rows, scope.shape(key)[-2], k
    reason = node.meta.get(_WHY_LEFT, "attention has a fused kernel of its own")
    finding = _left(node, query, sizes, reason, kind="attention")
    return replace(finding, op=finding.op.replace("_for_cpu", ""))


def _findings_of_call(node: Node) -> list[Finding]:
    """Return the findings of a `nested_compile_region`, under the name of the module that makes this call.

    The body goes through the passes once, before its callers.
    """
    if (body := ops.nested_region(node)) is None:
        return []
    kept, caller = body.graph.output_node().meta, _module_of(node)
    _, first = kept.setdefault(_FIRST_CALL, (node.name, caller))

    def moved(module: str) -> str:
        return caller + module.removeprefix(first) if first and f"{module}.".startswith(f"{first}.") else module

    return [replace(finding, modules=tuple(map(moved, finding.modules))) for finding in kept.get(_FINDINGS, ())]


def _is_first_call(node: Node) -> bool:
    """Whether the node makes the call that its body has already recorded."""
    body = ops.nested_region(node)
    return body is not None and body.graph.output_node().meta[_FIRST_CALL][0] == node.name


def _module_of(node: Node) -> str:
    """Return the module's path, as `named_modules` gives it, from Dynamo's `L['self'].layers._modules['a b'].0`."""
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}
    source = _ROOT.sub("", str(next(reversed(stack.values()))[0])) if stack else ""
    return _STEP.sub(lambda step: f".{ast.literal_eval(step[1])}", _HOLDER.sub("", source)).removeprefix(".")
