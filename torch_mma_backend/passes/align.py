"""Gives an operand with odd rows a copy with aligned ones, where it is read often enough to repay that.

The gradient of a vocabulary of 50,257 is the usual case. Inductor fuses the copy into whatever produces it.
"""

from dataclasses import replace

import torch
from torch.fx import Graph, Node

from ..ir.indexing import Term
from ..ir.program import Memory
from .match import operands
from .scope import aten_name, call_beside, value
from .settings import Settings

aten = torch.ops.aten

_MARK = "mma_aligned"
_MIN_REUSE = 512
_MIN_SIDE = 256


def align(graph: Graph, settings: Settings) -> None:
    for node in [each for each in graph.nodes if aten_name(each) in ("mm", "addmm", "_int_mm")]:
        if settings.target(value(node).device):
            for operand, reuse in zip(operands(node)[:2], value(node).shape[::-1], strict=True):
                if operand and _at_least(reuse, _MIN_REUSE) and (inner := _odd_dimension(operand)) is not None:
                    with graph.inserting_before(node):
                        node.replace_input_with(operand, _aligned(operand, inner, node))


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


def _aligned(operand: Node, inner: int, user: Node) -> Node:
    size, order = value(operand).shape[inner], [1 - inner, inner]
    rows = call_beside(user, aten.permute.default, operand, order)
    padded = call_beside(user, aten.constant_pad_nd.default, rows, [0, -size % (16 // value(operand).itemsize)])
    padded.meta[_MARK] = True
    return call_beside(user, aten.permute.default, call_beside(user, aten.slice.Tensor, padded, 1, 0, size), order)


def with_padding(memory: Memory, tensor: Node) -> Memory:
    """An access to one of our copies runs on into its zeros, so that masks don't cut its loads short."""
    if _MARK not in tensor.meta:
        return memory
    width, access = value(tensor).shape[1], memory.access
    terms = tuple(Term(replace(t.digit, extent=width), 1) if t.stride == 1 else t for t in access.terms)
    return replace(memory, access=replace(access, terms=terms))
