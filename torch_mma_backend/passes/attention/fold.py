"""Spares a product or a call of SDPA the copy that repeats its keys and values for each query head.

    q[8, L, D] @ k[2, D, S].repeat_interleave(4, 0)    becomes    (q.view(2, 4 * L, D) @ k).view(8, L, S)

The heads of a group become rows of one head. Where that would take a copy and the vendor's kernel knows groups itself,
it is given the keys as they are instead. This is for the attention that is no region of ours, and needs no kernel.
"""

import logging
import operator
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch.fx import Graph, Node

from ...compat.shapes import are_alike
from ...errors import Cause, Refusal
from ...ir import Access, Size, SubAxis
from ...ir.indexing import spread
from ...ir.sizes import bounds, divides, normal, prod, quotient
from ...strategies.vendor.sdpa import ROW_ALIGNMENT
from ..graph.coordinates import coordinates_of
from ..graph.edits import erase_unused, replace_uses
from ..graph.nodes import CONVERT, aten_name, dtype_of, fake, is_data_dependent, is_sdpa, positional, reachable
from ..graph.scope import Scope
from ..graph.views import share_storage, viewed
from ..reduce.editor import Editor
from ..settings import Settings
from .operands import Digit, Step, digits_of, trail
from .sdpa import Call
from .sizes import ExactSymbols

log = logging.getLogger(__name__)
aten = torch.ops.aten
_REPEATS = ("expand", "repeat", "cat", "index")


def fold_repeats(graph: Graph, settings: Settings) -> None:
    sites = [node for node in graph.nodes if (is_sdpa(node) or node.target is aten.bmm.default) and _may_repeat(node)]
    if not sites:
        return
    scope = Scope(graph, settings)
    scope.symbols = ExactSymbols.of(graph)
    # Every trail is followed first, since the scope doesn't know the nodes that a fold adds.
    folds = [fold for node in sites if (fold := _Fold.of(node, scope))]
    replaced: dict[Node, Node] = {}
    for fold in folds:
        try:
            replaced |= fold.rewrite()
        except Refusal as refusal:
            log.info("%s keeps its repeated operands, because %s", fold.node, refusal)
            fold.edit.undo()
    for old, new in replaced.items():
        replace_uses(old, new)
    erase_unused([*replaced, *(steps[0].node for fold in folds for steps in fold.trails)])


def _may_repeat(node: Node) -> bool:
    """Whether an operator that can repeat lies beneath the keys or the right operand. That is quick to tell."""

    def sources(step: Node) -> list[Node]:
        passes_on = viewed(step) or step.target is CONVERT or aten_name(step) in ("clone", "mul", "div")
        return step.all_input_nodes[:1] if passes_on else []

    beneath = reachable([positional(node)[1]], sources)
    repeats = (step for step in beneath if aten_name(step) in _REPEATS)
    return any(not are_alike(fake(step), fake(step.all_input_nodes[0])) for step in repeats)


class _Fold:
    """The fold of one product or call. The axis b counts its heads, and s the sequences of a call."""

    def __init__(self, node: Node, trails: list[list[Step]], digits: list[Digit], scope: Scope) -> None:
        self.node = node
        self.trails = trails  # of the repeated operands, each down to the first tensor that is not repeated
        self.digits = digits
        self.scope = scope
        self.edit = Editor(node, scope.symbols)
        self.heads = prod(digit.extent for digit in digits if not digit.is_shared)
        self.group = prod(digit.extent for digit in digits if digit.is_shared)

    @staticmethod
    def of(node: Node, scope: Scope) -> "_Fold | None":
        left, *repeated = Call(node).operands if is_sdpa(node) else positional(node)
        heads = scope.shape(left)[-3]
        for tensor in (left, *repeated):
            is_unusual = dtype_of(tensor) is None or is_data_dependent(tensor) or 0 in scope.shape(tensor)
            if is_unusual or scope.shape(tensor)[:-2] != scope.shape(left)[:-2]:
                return None
        if fake(left).device not in scope.settings.targets:
            return None
        trails = []
        for tensor in repeated:
            shape = scope.shape(tensor)
            index_map = tuple(spread(axis, size)[0] for axis, size in zip("sbkn"[-len(shape) :], shape, strict=True))
            trails.append(trail(tensor, coordinates_of(index_map), node, scope))
        digits = digits_of(heads, (index for steps in trails for index in steps[-1].coordinates))
        trails = [_until_unrepeated(steps, heads, digits) for steps in trails]
        copies = [[step.node for step in steps[:-1] if not viewed(step.node)] for steps in trails]
        return _Fold(node, trails, digits, scope) if all(copies) and any(d.is_shared for d in digits) else None

    def rewrite(self) -> dict[Node, Node]:
        """Add the folded nodes, and return each node that one of them replaces. Raises Refusal if that may not pay."""
        unrepeated = [self._unrepeated(steps) for steps in self.trails]
        if is_sdpa(self.node):
            return self._rewrite_call(Call(self.node), *unrepeated)
        product = self._folded(self._as_rows(positional(self.node)[0]), *unrepeated)
        result = self._as_heads(product, self.node)
        self._check_cost()
        return {self.node: result}

    def _rewrite_call(self, call: Call, keys: Node, values: Node) -> dict[Node, Node]:
        query = call.operands[0]
        if call.has_dropout:
            raise Refusal(Cause.STRUCTURE, "dropout is drawn for each head")
        for tensor in keys, values:
            *strides, last = self.scope.strides(tensor)
            steps = [stride for stride, size in zip(strides, self.scope.shape(tensor), strict=False) if size != 1]
            steps.append(self.scope.symbols.size(fake(tensor).storage_offset()))
            if last != 1 or not all(divides(ROW_ALIGNMENT // fake(tensor).itemsize, step) for step in steps):
                raise Refusal(Cause.LAYOUT, "the rows of its keys or values are not provably contiguous and aligned")
        name = aten_name(call.node)
        may_be_rows = not call.is_causal and call.result is not None and "cudnn" not in name
        are_adjacent = not any(digit.is_shared for digit in self.digits[:-1])
        if are_adjacent and "efficient" not in name and not (may_be_rows and self.scope.shape(query)[2] == 1):
            self._check_cost()
            call.node.args = (query, keys, values, *call.node.args[3:])
            return {}
        if not may_be_rows or call.result is None:
            raise Refusal(Cause.STRUCTURE, "its causal mask, its logsumexp or its kernel needs each head's own rows")
        args, kwargs = torch.fx.map_arg((call.node.args[3:], call.node.kwargs), lambda arg: self._mask(arg, call))
        output = self.edit(operator.getitem, self._folded(self._as_rows(query), keys, values, *args, **kwargs), 0)
        result = self._as_heads(output, call.result)
        self._check_cost()
        return {call.result: result}

    def _folded(self, *args: Any, **kwargs: Any) -> Node:
        """Add the same operator with these arguments. It keeps what our earlier passes have noted."""
        folded = self.edit(self.node.target, *args, **kwargs)
        folded.meta |= {key: note for key, note in self.node.meta.items() if key.startswith("mma_")}
        return folded

    def _check_cost(self) -> None:
        """Raise Refusal unless the copies that the fold adds are provably no larger than those that it spares."""

        def size(node: Node) -> Size:
            return prod(self.scope.shape(node)) * fake(node).itemsize

        spared = sum(size(steps[0].node) for steps in self.trails)
        added = sum(size(node) for node in self.edit.added if aten_name(node) == "clone")
        if bounds(normal(spared - added))[0] < 0:
            raise Refusal(Cause.COST, "its queries, its mask or its result would need larger copies")

    def _unrepeated(self, steps: Sequence[Step]) -> Node:
        """Return an operand with only the heads that differ, made from the last tensor of its trail."""
        base, coordinates, _ = steps[-1]
        subaxes: list[SubAxis] = []
        for index, size in zip(coordinates, self.scope.shape(base), strict=True):
            subaxes += _subaxes_of(index, size)
        order = sorted(range(len(subaxes)), key=lambda i: _rank(subaxes[i], subaxes))
        operand = self._permuted(self._reshaped(base, [subaxis.extent for subaxis in subaxes]), order)
        *leading, _, rows, columns = self.scope.shape(steps[0].node)
        if prod(self.scope.shape(base)) != prod([*leading, self.heads, rows, columns]):
            raise Refusal(Cause.STRUCTURE, "its operand repeats more than heads")
        operand = self._reshaped(operand, [*leading, self.heads, rows, columns])
        for step, source in reversed(list(pairwise(steps))):
            if aten_name(step.node) in ("mul", "div"):
                operand = self.edit(step.node.target, operand, *step.node.args[1:])
            elif dtype_of(step.node) is not dtype_of(source.node):
                operand = self.edit.cast(operand, fake(step.node).dtype)
        return operand

    def _as_rows(self, tensor: Node) -> Node:
        """Turn [..., heads, rows, columns] into [..., heads that differ, group * rows, columns]."""
        *leading, _, rows, columns = self.scope.shape(tensor)
        by_digit = self._reshaped(tensor, [*leading, *(digit.extent for digit in self.digits), rows, columns])
        grouped = self._permuted(by_digit, self._order(len(leading)))
        return self._reshaped(grouped, [*leading, self.heads, normal(self.group * rows), columns])

    def _as_heads(self, folded: Node, like: Node) -> Node:
        """Undo `_as_rows` on a result, and give it the strides of `like`."""
        *leading, _, rows, columns = shape = self.scope.shape(like)
        order = self._order(len(leading))
        sizes = [*leading, *(digit.extent for digit in self.digits), rows, columns]
        by_digit = self._reshaped(folded, [sizes[dim] for dim in order])
        result = self._permuted(by_digit, [order.index(dim) for dim in range(len(order))])
        if fake(like).is_contiguous():
            return self._reshaped(self._dense(result), shape)
        # The vendor's kernels put a token's heads side by side.
        swap = [0, len(order) - 2, *range(1, len(order) - 2), len(order) - 1]
        by_token = self._reshaped(self._dense(self._permuted(result, swap)), [*leading, rows, shape[1], columns])
        result = self._permuted(by_token, [0, 2, 1, 3])
        pairs = zip(shape, self.scope.strides(result), self.scope.strides(like), strict=True)
        if any(size != 1 and ours != theirs for size, ours, theirs in pairs):
            raise Refusal(Cause.LAYOUT, "its result has an unusual layout")
        return result

    def _order(self, leading: int) -> list[int]:
        """Return the permutation that moves the shared digits behind the others."""
        count = len(self.digits)
        digits = sorted(range(count), key=lambda i: self.digits[i].is_shared)
        return [*range(leading), *(leading + i for i in digits), leading + count, leading + count + 1]

    def _mask(self, mask: Node, call: Call) -> Node:
        """Return the mask of the folded call. What was only broadcast stays so, and is not copied."""
        if mask is not call.mask:
            return mask
        sequences, heads, queries, _ = self.scope.shape(call.operands[0])
        whole = self.scope.shape(mask)
        mask = self._reshaped(mask, [1] * (4 - len(whole)) + list(whole))
        for dim in range(3):
            if self.scope.strides(mask)[dim] == 0 and self.scope.shape(mask)[dim] != 1:
                mask = self.edit(aten.slice.Tensor, mask, dim, 0, 1)
        own_sequences, own_heads, own_queries, keys = self.scope.shape(mask)
        rows = normal(self.group * queries)
        if own_heads != 1:
            mask = self._as_rows(self._expanded(mask, [own_sequences, heads, queries, keys]))
        elif own_queries != 1:
            mask = self._expanded(mask, [own_sequences, self.group, queries, keys])
            mask = self._reshaped(mask, [own_sequences, 1, rows, keys])
        return self._expanded(mask, [sequences, self.heads, rows, keys])

    def _permuted(self, tensor: Node, order: list[int]) -> Node:
        return tensor if order == sorted(order) else self.edit(aten.permute.default, tensor, order)

    def _expanded(self, tensor: Node, shape: Sequence[Size]) -> Node:
        return self.edit(aten.expand.default, tensor, [self.edit.of_size(size) for size in shape])

    def _dense(self, tensor: Node) -> Node:
        if fake(tensor).is_contiguous():
            return tensor
        return self.edit(aten.clone.default, tensor, memory_format=torch.contiguous_format)

    def _reshaped(self, tensor: Node, shape: Sequence[Size]) -> Node:
        """Reshape a tensor. A copy that this takes is a node of its own, so that it is counted."""
        if self.scope.shape(tensor) == tuple(shape):
            return tensor
        sizes = [self.edit.of_size(size) for size in shape]
        view = self.edit(aten.reshape.default, tensor, sizes)
        if share_storage(fake(view), fake(tensor)):
            return view
        view.graph.erase_node(self.edit.added.pop())
        return self.edit(aten.reshape.default, self._dense(tensor), sizes)


def _until_unrepeated(steps: list[Step], heads: Size, digits: list[Digit]) -> list[Step]:
    def group(found: list[Digit]) -> Size:
        return prod(digit.extent for digit in found if digit.is_shared)

    ends = (i for i, step in enumerate(steps) if group(digits_of(heads, step.coordinates)) == group(digits))
    return steps[: next(ends, 0) + 1]


def _subaxes_of(index: Access, size: Size) -> list[SubAxis]:
    """Return the subaxes that count through a whole dimension, outermost first."""
    by_stride = {term.stride: term.subaxis for term in index.terms}
    found: list[SubAxis] = []
    while (subaxis := by_stride.pop(prod(inner.extent for inner in found), None)) is not None:
        found.insert(0, subaxis)
    if len(found) != len(index.terms) or index.offset != 0 or prod(subaxis.extent for subaxis in found) != size:
        raise Refusal(Cause.STRUCTURE, "only a part of its operand is repeated")
    return found


def _rank(subaxis: SubAxis, subaxes: list[SubAxis]) -> tuple[int, int]:
    """Order subaxes by their axes, and outermost first within one."""
    outer = (other for other in subaxes if other.axis == subaxis.axis and quotient(other.step, subaxis.step))
    return "sbkn".index(subaxis.axis), len(list(outer))
