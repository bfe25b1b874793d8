"""Finds the part of a graph that widens a quantised weight, whether or not we can fuse it."""

import math
import operator
from dataclasses import dataclass

import torch
from torch.fx import Node

from ...compat import graph as ops
from ...compat.shapes import example_value
from ...ir import guesses
from .nodes import aten_name, fake, our_name
from .scope import Scope
from .views import base_of, viewed

_MAX_NODES = 256


@dataclass(frozen=True)
class Dequantised:
    nodes: frozenset[Node]  # from the stored tensors up to the operand
    stored: frozenset[Node]
    elements: int  # of the weight


def dequantised(operand: Node, scope: Scope) -> Dequantised | None:
    """Return the operand's dequantisation, if it is widened from integer or fp8 codes that take fewer bytes."""
    if not fake(operand).is_floating_point() or fake(operand).itemsize < 2:
        return None
    nodes: set[Node] = set()
    stored: set[Node] = set()
    pending, weight = [operand], elements(base_of(operand))
    while pending:
        node = pending.pop()
        if node in nodes or not isinstance(fake(node), torch.Tensor | list | tuple):
            continue
        if not is_stored(node, scope):
            nodes.add(node)
            pending += scope.flow.arguments(node)
        elif isinstance(fake(node), torch.Tensor):
            stored.add(node)
        if len(nodes) > _MAX_NODES:
            return None
    sizes = {node: elements(node) * fake(node).itemsize for node in stored}
    codes = sum(size for node, size in sizes.items() if not fake(node).is_floating_point() or fake(node).itemsize == 1)
    # One weight may be picked from many, as an expert's is, so the measure is the widest tensor on the way.
    tensors = (node for node in (*nodes, *stored) if isinstance(fake(node), torch.Tensor) and not viewed(node))
    widest = max(map(elements, tensors), default=0)
    if 8 * codes < weight or 2 * codes < sum(sizes.values()) or sum(sizes.values()) >= widest * fake(operand).itemsize:
        return None
    return Dequantised(frozenset(nodes), frozenset(stored), weight)


def is_stored(node: Node, scope: Scope) -> bool:
    """Whether a dequantisation starts at this node, because it is in memory or must not be computed twice."""
    if node.target is operator.getitem and isinstance(node.args[0], Node) and not scope.flow.producer(node):
        return is_stored(node.args[0], scope)
    if scope.flow.producer(node) or "unbacked_bindings" in node.meta or ops.is_random(node) or ops.writes_memory(node):
        return True
    if our_name(node) in ("hold", "set_encoding", "unset_encoding"):
        return False
    return not aten_name(node) or ops.is_library_call(node) or "inductor_" in aten_name(node)


def elements(node: Node) -> int:
    """Count the node's elements in the traced call, with a guess for each size that depends on data."""
    return math.prod(guesses.LARGE if size is None else size for size in map(example_value, fake(node).shape))
