"""Rewrites the graph as decided: one call in place of each region, and other spellings of some products we leave."""

import operator
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch.fx import Graph, Node

from ..compat import graph as ops
from ..errors import Cause
from ..ir import codec
from .custom_ops.region import JOIN, REGION, WINDOW, Window
from .fuse.form import Decisions
from .graph.edits import call_beside, cast_beside, replace_node
from .graph.nodes import READ_AS_BYTES, aten_name, fake, positional
from .graph.scope import Scope
from .match import operands
from .place import Join

aten = torch.ops.aten


def rewrite(scope: Scope, decisions: Decisions, windows: Mapping[Node, Mapping[int, Window]]) -> None:
    """Make the graph what its dataflow says: the same order, a call for each region, and nothing that was dropped."""
    graph = scope.graph
    flow = scope.flow
    end = scope.graph.output_node()
    stale = [node for node in graph.nodes if node not in flow or flow.producer(node)]
    results: dict[Node, Node] = {}  # what stands for each output of a region
    with graph.inserting_before(end):
        for node in flow:
            if claimed := decisions.claimed.get(node):
                inputs = [_readable(results.get(tensor, tensor)) for tensor in claimed.fused.inputs]
                for i, window in windows.get(node, {}).items():
                    inputs[i] = call_beside(inputs[i], WINDOW, inputs[i], codec.dumps(window))
                existing = (results.get(tensor, tensor) for tensor in claimed.fused.overwritten)
                overwritten = [next(existing) if buffer.mutated else None for buffer in claimed.fused.region.outputs]
                call = graph.call_function(REGION, (codec.dumps(claimed.spec(scope.settings)), inputs, overwritten))
                call.meta = node.meta
                for i, output in enumerate(claimed.fused.outputs):
                    if output in flow:
                        results[output] = _stand_in(graph, operator.getitem, (call, i), output)
            elif node is not end and not flow.producer(node):
                end.prepend(node)
    # Each user is changed once, since a stack of a thousand results has a thousand arguments.
    for user in dict.fromkeys(user for output in results for user in output.users):
        user.args, user.kwargs = torch.fx.map_arg((user.args, user.kwargs), lambda arg: results.get(arg, arg))
    for node in reversed(stale):
        graph.erase_node(node)


def _stand_in(graph: Graph, op: Any, args: tuple[Any, ...], node: Node) -> Node:
    """Add a call that gives the same tensor as `node`, which is in no graph if a pass across regions made it up."""
    call = graph.call_function(op, args)
    call.meta = {key: item for key, item in node.meta.items() if key != "eager_input_vals"}
    return call


def _readable(node: Node) -> Node:
    if fake(node).dtype in READ_AS_BYTES:
        return call_beside(node, torch.ops.aten.view.dtype, node, torch.uint8)
    return node


def lower_joins(joins: Mapping[Node, Join]) -> None:
    """Replace each `cat` that has a piece in its slice. `rewrite` has put the regions' results among the pieces."""
    for node, join in joins.items():
        pieces = node.args[0] if isinstance(node.args[0], list | tuple) else [node.args[0]]
        arguments = (pieces, join.dim, join.order, join.placed, join.zeros)
        replace_node(node, partial(_stand_in, node.graph, JOIN, arguments))


def spell_out_dtype(graph: Graph) -> None:
    """Spell out the `out_dtype` products that we left. Inductor lowers them only without a bias, and only on a GPU."""
    for op in aten.addmm.dtype, aten.mm.dtype, aten.bmm.dtype:
        for node in graph.find_nodes(op="call_function", target=op):
            if op is aten.addmm.dtype or fake(node).device.type == "cpu":
                replace_node(node, _in_steps)


def _in_steps(node: Node) -> Node:
    lhs, rhs, bias = operands(node)
    dtype, call = fake(node).dtype, partial(call_beside, node)
    alpha, beta = ops.argument(node, "alpha"), ops.argument(node, "beta")
    multiply = aten.bmm if aten_name(node) == "bmm" else aten.mm
    if alpha == 0:  # eager reads neither operand
        lhs, rhs = call(aten.slice.Tensor, lhs, 1, 0, 0), call(aten.slice.Tensor, rhs, 0, 0, 0)
    if fake(node).device.type == "cpu":
        result = call(multiply.default, cast_beside(node, lhs, dtype), cast_beside(node, rhs, dtype))
    else:
        result = call(multiply.dtype, lhs, rhs, dtype)
    if alpha not in (None, 0, 1):
        result = call(aten.mul.Tensor, result, alpha)
    if bias and beta != 0:
        result = call(aten.add.Tensor, result, call(aten.mul.Tensor, cast_beside(node, bias, dtype), beta))
    return result


def spell_vector_sums(decisions: Decisions) -> None:
    """Turn the `mv` and `dot` that we left back into sums, which Inductor fuses with their operands' kernels."""
    for node, refused in decisions.refused.items():
        if refused.refusal.cause is Cause.JOINS_LOOPS and node.users:
            replace_node(node, _as_sum)


def _as_sum(node: Node) -> Node:
    call = partial(call_beside, node)
    wide = torch.promote_types(fake(node).dtype, torch.float32)
    matrix, column = (cast_beside(node, operand, wide) for operand in positional(node))
    products = call(aten.mul.Tensor, matrix, call(aten.permute.default, column, [1, 0]))
    return cast_beside(node, call(aten.sum.dim_IntList, products, [1], True), fake(node).dtype)
