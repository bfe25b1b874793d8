"""Spells out the products with `out_dtype` that we leave to Inductor."""

from functools import partial

import torch
from torch.fx import Graph, Node

from ...compat import graph as ops
from ..graph.nodes import aten_name, call_beside, fake
from ..match.matmuls import operands

aten = torch.ops.aten


def spell_out_dtype(graph: Graph) -> None:
    """For the products that we left. Inductor lowers `out_dtype` only without a bias, and only on a GPU."""
    for op in aten.addmm.dtype, aten.mm.dtype, aten.bmm.dtype:
        for node in graph.find_nodes(op="call_function", target=op):
            if op is aten.addmm.dtype or fake(node).device.type == "cpu":
                with graph.inserting_before(node):
                    node.replace_all_uses_with(_in_steps(node))
                graph.erase_node(node)


def _in_steps(node: Node) -> Node:
    (lhs, rhs, bias), dtype, call = operands(node), fake(node).dtype, partial(call_beside, node)
    alpha, beta = ops.argument(node, "alpha"), ops.argument(node, "beta")
    multiply = aten.bmm if aten_name(node) == "bmm" else aten.mm

    def converted(each: Node) -> Node:
        return each if fake(each).dtype == dtype else call(torch.ops.prims.convert_element_type.default, each, dtype)

    if alpha == 0:  # eager reads neither operand
        lhs, rhs = call(aten.slice.Tensor, lhs, 1, 0, 0), call(aten.slice.Tensor, rhs, 0, 0, 0)
    if fake(node).device.type == "cpu":
        result = call(multiply.default, converted(lhs), converted(rhs))
    else:
        result = call(multiply.dtype, lhs, rhs, dtype)
    if alpha not in (None, 0, 1):
        result = call(aten.mul.Tensor, result, alpha)
    if bias and beta != 0:
        result = call(aten.add.Tensor, result, call(aten.mul.Tensor, converted(bias), beta))
    return result
