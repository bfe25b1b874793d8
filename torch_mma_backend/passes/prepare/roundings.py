"""Settles, in the graph, the roundings on which our kernels and Inductor's would otherwise disagree.

Our kernels round the result of every node to its type. Inductor's round only what they store.
"""

import operator
from collections import defaultdict
from itertools import groupby

import torch
from torch.fx import Graph, Node

from ...analysis.activations import FUNCTIONS
from ...compat import graph as ops
from ...compat.graph import fake, is_backward, op_name, written_as
from ..graph.edits import respell, widen
from ..graph.nodes import (
    CONVERT,
    EXACT,
    aten_name,
    dtype_of,
    is_16_bit,
    is_tagged_pointwise,
    reachable,
    tensor_arguments,
)
from ..graph.views import viewed
from ..match import is_contraction

_EXACT = "clone", "where", "neg", "abs", "sign", "maximum", "minimum", "clamp_min", "clamp_max", "relu"
_FIRST_STEPS = torch.mul, torch.div
aten = torch.ops.aten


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
    for node in reachable(filter(is_backward, graph.nodes), _recomputable_arguments):
        if is_16_bit(node) and not (viewed(node) or is_backward(node)):
            ops.round_as_eager(node)
    for node in reachable(filter(is_16_bit, _maybe_computed_twice(graph)), _recomputable_arguments):
        if aten_name(node) in (*FUNCTIONS, "sigmoid"):
            node.meta[EXACT] = True  # an approximation of ours would differ from Inductor's in a few last bits


def _maybe_computed_twice(graph: Graph) -> list[Node]:
    """Return the forward pass's values that the backward pass may compute again.

    What only its matmuls read, such as the GELU of an MLP, is saved, unless the program asks to save less.
    """
    saves_operands = not ops.trades_time_for_memory(graph)
    backward = (node for node in graph.nodes if is_backward(node) and not viewed(node))
    readers = (node for node in backward if not (saves_operands and is_contraction(node)))
    read = reachable([*readers, *filter(ops.is_checkpointed, graph.nodes)], _recomputable_arguments)
    return [node for node in read if not is_backward(node)]


def _recomputable_arguments(node: Node) -> list[Node]:
    return [arg for arg in tensor_arguments(node) if viewed(arg) or _is_arithmetic(arg) or arg.target is CONVERT]


def _is_arithmetic(node: Node) -> bool:
    is_pointwise = is_tagged_pointwise(node) or aten_name(node) == "fma"
    return is_pointwise and node.target is not CONVERT and bool(tensor_arguments(node))


def _rounds(node: Node) -> bool:
    """Whether the node may round. Inductor's patterns would miss an operator widened for nothing, such as dropout."""
    is_masking = aten_name(node) == "mul" and any(fake(factor).dtype is torch.bool for factor in tensor_arguments(node))
    return is_16_bit(node) and aten_name(node) not in _EXACT and not is_masking


def _decomposed(graph: Graph) -> list[list[Node]]:
    """Return the nodes of each ATen operator that a decomposition replaced, such as `lerp`."""
    runs = (list(nodes) for _, nodes in groupby(list(graph.nodes), ops.aten_call))
    return [nodes for nodes in runs if any(op_name(node) != written_as(node) for node in nodes)]


def _spelled_out(graph: Graph) -> list[list[Node]]:
    """Return the nodes of each operator that Dynamo replaced, with those of its gradient.

    It traces `addcdiv`, `addcmul_` and `add_(alpha=)` as calls of `torch.div` and `torch.mul` that end in an addition,
    all at one place in the source. A program's own `a * b + c` calls Python's operators instead.
    """
    gradients = defaultdict(list)
    for node in filter(is_backward, graph.nodes):
        gradients[ops.autograd_node(node)].append(node)
    found = []
    for last in graph.nodes:
        if aten_name(last) not in ("add", "fma") or not is_16_bit(last) or is_backward(last):
            continue
        if ops.traced_function(last) in (operator.add, operator.iadd):
            continue
        nodes = [last]
        while len(nodes) < 3 and (step := _step_before(nodes[0])):
            nodes.insert(0, step)
        if len(nodes) > 1:
            numbers = {ops.autograd_node(node) for node in nodes} - {None}
            found.append([*nodes, *sorted(gradient for number in numbers for gradient in gradients[number])])
    return found


def _step_before(node: Node) -> Node | None:
    steps = (
        argument
        for argument in tensor_arguments(node)
        if ops.traced_function(argument) in _FIRST_STEPS or ops.is_step_of_addcmul(argument)
    )
    return next((step for step in steps if ops.are_at_one_place(step, node)), None)


def guard_casts(graph: Graph) -> None:
    """Hide each cast that rounds under another name, since Inductor would take `x.bfloat16().float()` for `x`."""
    for node in graph.find_nodes(op="call_function", target=CONVERT):
        source, dtype = dtype_of(node.args[0]), dtype_of(node)
        rounds = source and dtype and source.is_float and dtype.is_float and dtype.bits <= source.bits
        if rounds and source is not dtype and any(user.target is CONVERT for user in node.users):
            respell(node, aten._to_copy.default, node.args[0], dtype=fake(node).dtype)


def release_casts(graph: Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=aten._to_copy.default):
        if set(node.kwargs) == {"dtype"}:
            respell(node, CONVERT, node.args[0], node.kwargs["dtype"])
