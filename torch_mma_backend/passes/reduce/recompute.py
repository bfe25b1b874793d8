"""Lets a backward pass compute a product again, a band of columns at a time, so that none of it is saved.

For `cross_entropy(x @ w.T, labels)`, the forward pass then saves two numbers for each row, and each band is

    g = softmax's gradient, in the epilogue of x @ w[band].T
    dw[band] = g.T @ x
    dx += g @ w[band]

A band has all the tokens, so a row of `dw` is one sum in an f32 accumulator, whatever their number. `dx` is summed in
f32 too. The gradient that comes in is applied before `g` is rounded, as in eager, so loss scaling works.
"""

import math
import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from ...compat import graph as ops
from ...compat import shapes
from ...compat.graph import argument, fake, is_backward
from ...errors import Cause, Refusal
from ...planning.payoffs import band_count, band_width
from ..custom_ops.region import SNAPSHOT
from ..graph.dataflow import Dataflow
from ..graph.edits import call_beside
from ..graph.effects import Effects
from ..graph.nodes import BAND, aten_name, descendants, dtype_of, is_data_dependent, positional, tensor_arguments
from ..graph.views import viewed
from .editor import Bound, Editor, Slicer
from .products import ReducedProduct, is_elementwise, reduced_dims

aten = torch.ops.aten
_SPARE_BANDS = 2  # of a dynamic width, so that the last, which takes the remainder, is within its share too
_DYNAMIC_MULTIPLE = 16
_MOST_COPIED = 0.5  # of the product's bytes. With more, computing it again would save too little memory.


def recompute_in_bands(reduced: ReducedProduct, sinks: list[Node], editor: Editor) -> None:
    """Compute the backward pass's `sinks` in bands. Raises Refusal if a member or a sink needs one of their results."""
    later = descendants(sinks)
    if later & {*reduced.members, *sinks}:
        raise Refusal(Cause.STRUCTURE, "one of its gradients needs another")
    spell_out_scatters(reduced, editor)
    editor.place = sinks[-1]
    parts: dict[Node, list[Node]] = {sink: [] for sink in sinks}
    for i, (start, end, size) in enumerate(_bands(reduced, editor)):
        first, slicer = len(editor.added), Slicer(reduced, editor, start, end, size)
        for sink, found in parts.items():
            is_summed = _joined_along(sink, reduced) is None
            found.append(_part(sink, slicer, found.pop() if found and is_summed else None))
        for node in editor.added[first:]:
            node.meta[BAND] = reduced.product.name, i
    for sink, found in parts.items():
        dim = _joined_along(sink, reduced)
        whole = found[0] if dim is None else editor(aten.cat.default, found, dim)
        editor.replace(sink, editor.cast(whole, fake(sink).dtype))
    for node in list(sinks[0].graph.nodes):
        if node is sinks[-1]:
            break
        if node in later:
            sinks[-1].prepend(node)  # it used an earlier sink, whose result is now known only here


def trains_columns(reduced: ReducedProduct) -> bool:
    """Whether the backward pass has a matmul that keeps the product's columns, as the gradient of a head does."""
    columns = reduced.members[reduced.product][-1]
    matmuls = [sink for sink in reduced.backward if aten_name(sink) == "mm"]
    sides = (found for sink in matmuls for found in enumerate(positional(sink)))
    return any(operand in reduced.members and reduced.members[operand][side] == columns for side, operand in sides)


def _bands(reduced: ReducedProduct, editor: Editor) -> list[tuple[Bound, Bound, Bound]]:
    """Return the start, the end and the width of each band."""
    n, count = editor.size(reduced.product, 1), band_count(reduced.scores)
    if isinstance(n, int):
        width = band_width(n, count)
        return [(start, min(start + width, n), min(width, n - start)) for start in range(0, n, width)]
    if is_data_dependent(n):
        raise Refusal(Cause.SIZES, "its width depends on data")
    count += _SPARE_BANDS
    step = editor(operator.mul, editor(operator.floordiv, n, count * _DYNAMIC_MULTIPLE), _DYNAMIC_MULTIPLE)
    starts: list[Bound] = [0, *(editor(operator.mul, step, i) for i in range(1, count))]
    widths = [*(step for _ in starts[1:]), editor(operator.sub, n, starts[-1])]
    return list(zip(starts, [*starts[1:], n], widths, strict=True))


def _columns(member: Node, reduced: ReducedProduct) -> int:
    """Return the dimension that is the product's columns."""
    for dim, dimension in enumerate(reduced.members[member]):
        if dimension == reduced.members[reduced.product][-1]:
            return dim
    raise Refusal(Cause.STRUCTURE, "a view cuts across its columns")


def _member(sink: Node, reduced: ReducedProduct) -> tuple[int, Node]:
    """Return which argument of the sink is a member."""
    found = [(i, arg) for i, arg in enumerate(sink.args) if isinstance(arg, Node) and arg in reduced.members]
    if len(found) != 1 or aten_name(sink) not in ("mm", "sum") or not fake(sink).is_floating_point():
        raise Refusal(Cause.STRUCTURE, "a gradient is no matmul or sum of it")
    return found[0]


def _joined_along(sink: Node, reduced: ReducedProduct) -> int | None:
    """Return the dimension of the sink's result along which the bands lie side by side, or None if they are added."""
    side, member = _member(sink, reduced)
    dim = _columns(member, reduced)
    if aten_name(sink) == "mm":
        return dim if dim == side else None
    summed = reduced_dims(sink, fake(member).dim())
    if dim in summed:
        return None
    return dim if argument(sink, "keepdim") else dim - sum(other < dim for other in summed)


def _part(sink: Node, slicer: Slicer, so_far: Node | None) -> Node:
    """Return the sink for one band, added to the sum of the bands before if there is one."""
    editor = slicer.editor
    side, member = _member(sink, slicer.reduced)
    args: list[Any] = list(sink.args)
    args[side] = slicer.of(member, _columns(member, slicer.reduced))
    if _joined_along(sink, slicer.reduced) is not None:
        return editor(sink.target, *args, **sink.kwargs)
    wide = torch.promote_types(fake(sink).dtype, torch.float32)
    if aten_name(sink) == "sum":
        part = editor(sink.target, *args, dtype=wide)
    else:
        args[1 - side] = slicer.cut(args[1 - side], side)
        if fake(member).dtype == wide:
            return editor(aten.addmm.default, so_far, *args[:2]) if so_far else editor(aten.mm.default, *args[:2])
        part = editor(aten.mm.dtype, *args[:2], wide)  # torch 2.11 can't trace `addmm` with an `out_dtype`
    return editor(aten.add.Tensor, so_far, part) if so_far else part


def spell_out_scatters(reduced: ReducedProduct, editor: Editor) -> None:
    """Spell a gather's gradient as a comparison. As a scatter into zeros, it would be as large as the product."""
    pending = [source for member in reduced.members if is_backward(member) for source in tensor_arguments(member)]
    seen = set(reduced.members)
    while pending:
        node = pending.pop()
        if node in seen or not is_backward(node) or dtype_of(node) is None:
            continue
        seen.add(node)
        if aten_name(node) in ("scatter", "scatter_add") and len(node.args) == 4 and not node.kwargs:
            _as_comparison(node, editor)
        if viewed(node) or is_elementwise(node):
            pending += tensor_arguments(node)


def _as_comparison(node: Node, editor: Editor) -> None:
    base, dim, index, source = positional(node)
    dim, sizes = dim % fake(node).dim(), editor.symbols.sizes
    rows = tuple(1 if i == dim else size for i, size in enumerate(sizes(fake(node).shape)))
    if any(isinstance(arg, Node) and sizes(getattr(fake(arg), "shape", ())) != rows for arg in (index, source)):
        return
    editor.place = node
    value = source if isinstance(source, Node) else editor.number(source, node)
    if aten_name(node) == "scatter_add":
        value = editor(aten.add.Tensor, base, value)
    chosen = editor(aten.eq.Tensor, editor.positions(node, dim, torch.int32), editor.cast(index, torch.int32))
    editor.replace(node, editor(aten.where.self, chosen, value, base))


class Sources:
    """Makes sure that the product which the backward pass computes is the one that the forward pass computed.

    Eager saves the logits, so a program may change the head's bias between the passes, or the input of a frozen head.
    Such a tensor is saved as the forward pass had it, which takes a snapshot if the caller holds its memory. Make this
    before any product is computed again, while the graph still shows what eager's backward pass reads.
    """

    def __init__(self, graph: Graph) -> None:
        self._effects = Effects(Dataflow(graph))
        read = (tensor for node in graph.nodes if is_backward(node) for tensor in tensor_arguments(node))
        self._saved_by_eager = set(map(self._effects.origin, read))

    def hold(self, reduced: ReducedProduct, editor: Editor) -> None:
        """Hold on to all that the edit's nodes read of the forward pass. Raises Refusal if that takes a large copy."""
        if ops.is_checkpointed(reduced.product):
            return  # eager computes it again too
        effects, readers = self._effects, dict.fromkeys(editor.added)
        read = dict.fromkeys(tensor for node in readers for tensor in tensor_arguments(node) if tensor not in readers)
        sources = [node for node in read if not is_backward(node) and effects.origin(node) not in self._saved_by_eager]
        copied = list(filter(effects.is_visible, sources))
        if sum(map(_bytes, copied)) > _MOST_COPIED * reduced.scores.bytes and not reduced.is_forced:
            raise Refusal(Cause.COST, "computing it again would take a large snapshot")
        for source in sources:
            if source in copied:
                with source.graph.inserting_before(max(reduced.product, source.next)):
                    snapshot = call_beside(reduced.product, SNAPSHOT, source)
                editor.added.insert(0, snapshot)  # it is undone after its readers
                source.replace_all_uses_with(snapshot, readers.__contains__)
            elif tensor_arguments(origin := effects.origin(source)):
                ops.never_recompute(origin)  # from tensors that the caller may hold


def _bytes(node: Node) -> int:
    return fake(node).itemsize * math.prod(shapes.expected(size, 1) for size in fake(node).shape)
