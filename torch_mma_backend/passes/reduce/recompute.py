"""Lets a backward pass compute a product again, a band of columns at a time, so that none of it is saved.

For `cross_entropy(x @ w.T, labels)`, the forward pass then saves two numbers for each row, and each band is

    g = softmax's gradient, in the epilogue of x @ w[band].T
    dw[band] = g.T @ x
    dx += g @ w[band]

A band has all the tokens, so a row of `dw` is one sum in an f32 accumulator, whatever their number. `dx` is summed in
f32 too. The gradient that comes in is applied before `g` is rounded, as in eager, so loss scaling works.
"""

import operator
from typing import Any

import torch
from torch.fx import Node

from ...planning.payoffs import band_count, band_width
from ..graph.nodes import (
    BAND,
    argument,
    aten_name,
    dtype_of,
    fake,
    is_backward,
    is_data_dependent,
    tensor_arguments,
    viewed,
)
from .editor import Editor, Unsuited, descendants
from .family import ProductFamily, is_elementwise
from .slicing import Bound, Slicer

aten = torch.ops.aten
_SPARE_BANDS = 2  # of a dynamic width, so that the last, which takes the remainder, is within its share too
_DYNAMIC_MULTIPLE = 16


def recompute_in_bands(family: ProductFamily, sinks: list[Node], editor: Editor) -> None:
    """`sinks` are those of the backward pass. Raises Unsuited if a member or a sink needs one of their results."""
    later = descendants(sinks)
    if later & {*family.members, *sinks}:
        raise Unsuited
    _spell_out_scatters(family, editor)
    editor.place = sinks[-1]
    parts: dict[Node, list[Node]] = {sink: [] for sink in sinks}
    for i, (start, end, size) in enumerate(_bands(family, editor)):
        first, slicer = len(editor.added), Slicer(family, editor, start, end, size)
        for sink, found in parts.items():
            is_summed = _joined_along(sink, family) is None
            found.append(_part(sink, slicer, found.pop() if found and is_summed else None))
        for node in editor.added[first:]:
            node.meta[BAND] = family.product.name, i
    for sink, found in parts.items():
        dim = _joined_along(sink, family)
        whole = found[0] if dim is None else editor(aten.cat.default, found, dim)
        editor.replace(sink, editor.cast(whole, fake(sink).dtype))
    for node in list(sinks[0].graph.nodes):
        if node is sinks[-1]:
            break
        if node in later:
            sinks[-1].prepend(node)  # it used an earlier sink, whose result is now known only here


def _bands(family: ProductFamily, editor: Editor) -> list[tuple[Bound, Bound, Bound]]:
    """The start, the end and the width of each."""
    n, count = editor.size(family.product, 1), band_count(family.scores)
    if isinstance(n, int):
        width = band_width(n, count)
        return [(start, min(start + width, n), min(width, n - start)) for start in range(0, n, width)]
    if is_data_dependent(n):
        raise Unsuited
    count += _SPARE_BANDS
    step = editor(operator.mul, editor(operator.floordiv, n, count * _DYNAMIC_MULTIPLE), _DYNAMIC_MULTIPLE)
    starts: list[Bound] = [0, *(editor(operator.mul, step, i) for i in range(1, count))]
    widths = [*(step for _ in starts[1:]), editor(operator.sub, n, starts[-1])]
    return list(zip(starts, [*starts[1:], n], widths, strict=True))


def _columns(member: Node, family: ProductFamily) -> int:
    """The dimension that is the product's columns."""
    for dim, dimension in enumerate(family.members[member]):
        if dimension == family.members[family.product][-1]:
            return dim
    raise Unsuited


def _member(sink: Node, family: ProductFamily) -> tuple[int, Node]:
    """Which argument of the sink is of the family."""
    found = [(i, each) for i, each in enumerate(sink.args) if isinstance(each, Node) and each in family.members]
    if len(found) != 1 or aten_name(sink) not in ("mm", "sum") or not fake(sink).is_floating_point():
        raise Unsuited
    return found[0]


def _summed_dims(sink: Node, member: Node) -> list[int]:
    given: Any = argument(sink, "dim")
    return [dim % fake(member).dim() for dim in given or range(fake(member).dim())]


def _joined_along(sink: Node, family: ProductFamily) -> int | None:
    """The dimension of the sink's result along which the bands lie side by side. None if they are added."""
    side, member = _member(sink, family)
    dim = _columns(member, family)
    if aten_name(sink) == "mm":
        return dim if dim == side else None
    summed = _summed_dims(sink, member)
    if dim in summed:
        return None
    return dim if argument(sink, "keepdim") else dim - sum(each < dim for each in summed)


def _part(sink: Node, slicer: Slicer, so_far: Node | None) -> Node:
    """The sink for one band, added to the sum of the bands before if there is one."""
    family, editor = slicer.family, slicer.editor
    side, member = _member(sink, family)
    args: list[Any] = list(sink.args)
    args[side] = slicer.of(member, _columns(member, family))
    if _joined_along(sink, family) is not None:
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


def _spell_out_scatters(family: ProductFamily, editor: Editor) -> None:
    """The gradient of a gather is scattered into zeros as large as the product. As a comparison, it takes no memory."""
    pending = [each for member in family.members if is_backward(member) for each in tensor_arguments(member)]
    seen = set(family.members)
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
    arguments: Any = node.args
    base, dim, index, source = arguments
    dim, sizes = dim % fake(node).dim(), editor.symbols.sizes
    rows = tuple(1 if i == dim else size for i, size in enumerate(sizes(fake(node).shape)))
    if any(isinstance(each, Node) and sizes(getattr(fake(each), "shape", ())) != rows for each in (index, source)):
        return
    editor.place = node
    value = source if isinstance(source, Node) else editor.number(source, node)
    if aten_name(node) == "scatter_add":
        value = editor(aten.add.Tensor, base, value)
    chosen = editor(aten.eq.Tensor, editor.positions(node, dim, torch.int32), editor.cast(index, torch.int32))
    editor.replace(node, editor(aten.where.self, chosen, value, base))
