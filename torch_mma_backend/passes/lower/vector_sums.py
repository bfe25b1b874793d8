"""Turns the `mv` and `dot` that we leave to Inductor back into sums, which it fuses with their operands' kernels."""

from functools import partial

import torch
from torch.fx import Node

from ...errors import Cause
from ..fuse.form import Decisions
from ..graph.nodes import call_beside, fake

aten, convert = torch.ops.aten, torch.ops.prims.convert_element_type.default


def spell_vector_sums(decisions: Decisions) -> None:
    for node, refused in decisions.refused.items():
        if refused.refusal.cause is Cause.JOINS_LOOPS and node.users:
            with node.graph.inserting_before(node):
                node.replace_all_uses_with(_as_sum(node))
            node.graph.erase_node(node)


def _as_sum(node: Node) -> Node:
    dtype, call = fake(node).dtype, partial(call_beside, node)
    wide = torch.promote_types(dtype, torch.float32)
    matrix, column = (each if wide == dtype else call(convert, each, wide) for each in node.args)
    products = call(aten.mul.Tensor, matrix, call(aten.permute.default, column, [1, 0]))
    total = call(aten.sum.dim_IntList, products, [1], True)
    return total if wide == dtype else call(convert, total, dtype)
