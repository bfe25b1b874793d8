"""Gives an operand with odd rows a copy with aligned ones, where it is read often enough to repay that.

The gradient of a vocabulary of 50,257 is the usual case. Inductor fuses the copy into whatever produces it.
"""

from dataclasses import replace

import torch
from torch.fx import Graph, Node

from ..compat import graph as ops
from ..ir.indexing import Term
from ..ir.program import Memory
from .match import operands
from .scope import aten_name, call_beside, value, viewed
from .settings import Settings

aten = torch.ops.aten

_MARK = "mma_aligned"
_MIN_REUSE = 512
_MIN_SIDE = 256


def align(graph: Graph, settings: Settings) -> None:
    copies: dict[tuple[Node, int], Node] = {}  # both gradients of a layer read one matrix, one of them transposed
    for node in list(graph.nodes):
        if ops.writes_memory(node):
            copies.clear()
        elif aten_name(node) in ("mm", "addmm", "_int_mm") and settings.target(value(node).device):
            for operand, reuse in zip(operands(node)[:2], value(node).shape[::-1], strict=True):
                if operand and _at_least(reuse, _MIN_REUSE) and (inner := _odd_dimension(operand)) is not None:
                    with graph.inserting_before(node):
                        node.replace_input_with(operand, _aligned(operand, inner, node, copies))


def _at_least(size: int | torch.SymInt, least: int) -> bool:
    return isinstance(size, int) and size >= least


def _odd_dimension(operand: Node) -> int | None:
    """The contiguous dimension of a large matrix, if its rows are not whole 16-byte loads."""
    tensor = value(operand)
    for dim in (1, 0) if operand.op != "call_function" or aten_name(operand) else ():
        size, stride, other = tensor.shape[dim], tensor.stride(dim), tensor.shape[1 - dim]
        large = _at_least(size, _MIN_SIDE) and (not isinstance(other, int) or other >= _MIN_SIDE)
        if large and isinstance(stride, int) and stride == 1 and size * tensor.itemsize % 16:
            return dim
    return None


def _aligned(operand: Node, inner: int, user: Node, copies: dict[tuple[Node, int], Node]) -> Node:
    size, order = value(operand).shape[inner], [1 - inner, inner]
    turned = viewed(operand) if aten_name(operand) == "permute" and operand.args[1] == [1, 0] else None
    key = (turned, 1 - inner) if turned else (operand, inner)
    if key not in copies:
        rows, extra = call_beside(user, aten.permute.default, operand, order), -size % (16 // value(operand).itemsize)
        copies[key] = call_beside(user, aten.constant_pad_nd.default, rows, [0, extra])
        copies[key].meta[_MARK] = True
    return call_beside(user, aten.permute.default, call_beside(user, aten.slice.Tensor, copies[key], 1, 0, size), order)


def with_padding(memory: Memory, tensor: Node) -> Memory:
    """An access to one of our copies runs on into its zeros, so that masks don't cut its loads short."""
    if _MARK not in tensor.meta:
        return memory
    width, access = value(tensor).shape[1], memory.access
    terms = tuple(Term(replace(t.digit, extent=width), 1) if t.stride == 1 else t for t in access.terms)
    return replace(memory, access=replace(access, terms=terms))
