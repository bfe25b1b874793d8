"""Settles, in the graph, the roundings on which our kernels and Inductor's would otherwise disagree.

Our kernels round the result of every node to its type. Inductor's round only what they store.
"""

import operator
from collections import defaultdict
from itertools import groupby

import torch
from torch.fx import Graph, Node

from ...compat import origins
from ..graph.nodes import CONVERT, aten_name, fake, is_backward, op_name, tensor_arguments, viewed, written_as
from ..graph.widen import is_16_bit, widen

_EXACT = "clone", "where", "neg", "abs", "sign", "maximum", "minimum", "clamp_min", "clamp_max", "relu"
_FIRST_STEPS = torch.mul, torch.div


def widen_operators(graph: Graph) -> None:
    """Keep in f32 what passes between the nodes of one source operator, as eager's kernel for it does.

    In f16, `addcdiv(p, y, d, value=0.001)` is finite where its first node, `y / d`, is not.
    """
    for nodes in (*_decomposed(graph), *_spelled_out(graph)):
        arithmetic = [node for node in nodes if _is_arithmetic(node)]
        if any(_rounds(node) and not node.users.keys().isdisjoint(arithmetic) for node in arithmetic):
            widen(arithmetic)


def round_alike_in_both_passes(graph: Graph) -> None:
    """Have Inductor round as eager does whatever the partitioner may compute in the backward pass again.

    One pass may compute `logits / 0.7` in a kernel of ours, and the other in one of Inductor's. If only one rounded it,
    the saved maximum would not cancel the largest logit, and the probabilities would not sum to 1.
    """
    seen: set[Node] = set()
    pending = [argument for node in graph.nodes if is_backward(node) for argument in tensor_arguments(node)]
    while pending:
        node = pending.pop()
        if node in seen or is_backward(node) or not (viewed(node) or _is_arithmetic(node) or node.target is CONVERT):
            continue
        seen.add(node)
        pending += tensor_arguments(node)
        if is_16_bit(node) and not viewed(node):
            origins.round_as_eager(node)


def _is_arithmetic(node: Node) -> bool:
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ()) or aten_name(node) == "fma"
    return is_pointwise and node.target is not CONVERT and bool(tensor_arguments(node))


def _rounds(node: Node) -> bool:
    """Inductor's patterns would no longer match an operator that was widened for nothing, such as dropout."""
    is_masking = aten_name(node) == "mul" and any(fake(factor).dtype is torch.bool for factor in tensor_arguments(node))
    return is_16_bit(node) and aten_name(node) not in _EXACT and not is_masking


def _decomposed(graph: Graph) -> list[list[Node]]:
    """The nodes of each ATen operator that a decomposition replaced, such as `lerp`."""
    runs = (list(nodes) for _, nodes in groupby(list(graph.nodes), origins.aten_call))
    return [nodes for nodes in runs if any(op_name(node) != written_as(node) for node in nodes)]


def _spelled_out(graph: Graph) -> list[list[Node]]:
    """The nodes of each operator that Dynamo replaced, with those of its gradient.

    It traces `addcdiv`, `addcmul_` and `add_(alpha=)` as calls of `torch.div` and `torch.mul` that end in an addition,
    all at one place in the source. A program's own `a * b + c` calls Python's operators instead.
    """
    gradients = defaultdict(list)
    for node in filter(is_backward, graph.nodes):
        gradients[origins.autograd_node(node)].append(node)
    found = []
    for last in graph.nodes:
        if aten_name(last) not in ("add", "fma") or not is_16_bit(last) or is_backward(last):
            continue
        if origins.traced_function(last) in (operator.add, operator.iadd):
            continue
        nodes = [last]
        while len(nodes) < 3 and (step := _step_before(nodes[0])):
            nodes.insert(0, step)
        if len(nodes) > 1:
            numbers = {origins.autograd_node(node) for node in nodes} - {None}
            found.append([*nodes, *sorted(gradient for number in numbers for gradient in gradients[number])])
    return found


def _step_before(node: Node) -> Node | None:
    steps = (
        argument
        for argument in tensor_arguments(node)
        if origins.traced_function(argument) in _FIRST_STEPS or origins.is_step_of_addcmul(argument)
    )
    return next((step for step in steps if origins.are_at_one_place(step, node)), None)
