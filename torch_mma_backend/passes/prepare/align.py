"""Gives an awkward operand a better copy, where it is read often enough to repay that.

Rows that are not 16-byte aligned, as in the gradient of a vocabulary of 50,257, are padded. An 8-bit operand that
is not K-contiguous is transposed. Inductor fuses the copy into whatever produces it.
"""

import torch
from torch.fx import Graph, Node

from ...compat import graph as ops
from ..graph.dataflow import Dataflow
from ..graph.effects import Effects
from ..graph.nodes import ZERO_PADDED, aten_name, base_of, call_beside, fake, viewed
from ..match.matmuls import operands
from ..settings import Settings

aten = torch.ops.aten

_MIN_REUSE = 512
_MIN_SIDE = 256
_LINE = 128  # bytes


def align(graph: Graph, settings: Settings) -> None:
    effects = Effects(flow := Dataflow(graph))
    copies: dict[tuple[Node, int], Node] = {}  # both gradients of a layer read one matrix, one of them transposed
    previous: Node | None = None
    for node in flow:
        if aten_name(node) in ("mm", "addmm", "_int_mm") and settings.target(fake(node).device):
            if previous and not effects.may_share_work(previous, node):
                copies.clear()
            previous = node
            for operand, k, reuse in zip(operands(node)[:2], (1, 0), fake(node).shape[::-1], strict=True):
                if operand and _at_least(reuse, _MIN_REUSE) and (inner := _inner_of_copy(operand, k)) is not None:
                    with graph.inserting_before(node):
                        node.replace_input_with(operand, _copy(operand, inner, node, copies))


def _at_least(size: int | torch.SymInt, least: int) -> bool:
    return isinstance(size, int) and size >= least


def _inner_of_copy(operand: Node, k: int) -> int | None:
    """The dimension along which a copy should be contiguous, if the operand needs one. `k` is its K dimension."""
    tensor, base = fake(operand), base_of(operand)
    if ops.namespace(base) == "mma" or any(isinstance(size, int) and size < _MIN_SIDE for size in tensor.shape):
        return None
    for dim, stride in enumerate(tensor.stride()):
        if isinstance(stride, int) and stride == 1:
            inner = k if tensor.itemsize == 1 else dim
            size = tensor.shape[inner]
            return inner if isinstance(size, int) and (inner != dim or size * tensor.itemsize % 16) else None
    return None


def _copy(operand: Node, inner: int, user: Node, copies: dict[tuple[Node, int], Node]) -> Node:
    size, order, vector = fake(operand).shape[inner], [1 - inner, inner], 16 // fake(operand).itemsize
    turned = viewed(operand) if aten_name(operand) == "permute" and operand.args[1] == [1, 0] else None
    key = (turned, 1 - inner) if turned else (operand, inner)
    if key not in copies:
        # With nothing to add, a pad would keep its input's strides.
        rows, extra = call_beside(user, aten.permute.default, operand, order), -size % vector or _LINE
        copies[key] = call_beside(user, aten.constant_pad_nd.default, rows, [0, extra])
        copies[key].meta[ZERO_PADDED] = True
    return call_beside(user, aten.permute.default, call_beside(user, aten.slice.Tensor, copies[key], 1, 0, size), order)
