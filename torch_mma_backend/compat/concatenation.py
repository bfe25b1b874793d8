"""Inductor's `cat` that takes no kernel of its own: each piece is a buffer that aliases its slice of the result.

Inductor's lowering picks the result's strides, and can't alias a buffer whose strides are fixed, as ours are.
"""

from collections.abc import Sequence
from typing import Any

import sympy
from torch._inductor import ir, lowering
from torch._inductor.codegen.common import BackendFeature
from torch._inductor.utils import is_dynamic
from torch._inductor.virtualized import V


def concatenate(pieces: Sequence[Any], dim: int, order: Sequence[int], placed: Sequence[int], zeros: int) -> Any:
    device, dtype, shape = pieces[0].get_device(), pieces[0].get_dtype(), list(pieces[0].get_size())
    if zeros:
        shape[dim] = sympy.Integer(zeros)
        pieces = [*pieces, lowering.full(list(shape), 0, dtype=dtype, device=device)]
    shape[dim] = sum(piece.get_size()[dim] for piece in pieces)
    strides = ir.FlexibleLayout.fill_ordered(shape, order[::-1])
    whole = ir.ConcatKernel(name=None, layout=ir.FixedLayout(device, dtype, shape, strides), inputs=[])
    storage, start, buffers, copies = ir.StorageBox(whole), sympy.Integer(0), [], []
    for i, piece in enumerate(pieces):
        end = start + piece.get_size()[dim]
        destination: Any = ir.SliceView.create(storage, dim, start, end, clamp=False)
        start = end
        if i in placed and _has_strides(piece, strides):
            piece.data.data.layout = ir.NonOwningLayout(destination)
            buffers.append(piece.data.data)
            continue
        is_copied = _is_copied(piece)
        buffers.append(ir.ConcatKernel.realize_into(piece, destination))
        if is_copied and not is_dynamic(buffers[-1]):
            copies.append(buffers[-1].get_operation_name())
    if len(copies) > 1 and V.graph.has_feature(device, BackendFeature.FOREACH):
        V.graph.register_operation_list(copies)  # one launch for all
    whole.name = V.graph.register_buffer(whole)
    whole.inputs = ir.ConcatKernel.unwrap_storage(buffers)
    V.graph.register_operation(whole)
    return ir.TensorBox(storage)


def _has_strides(piece: Any, strides: Sequence[sympy.Expr]) -> bool:
    """Whether it is still the region's own buffer, and lies as the region was told."""
    buffer = piece.data.data if isinstance(piece.data, ir.StorageBox) else None
    if not isinstance(buffer, ir.OperationBuffer) or type(buffer.layout) is not ir.FixedLayout:
        return False
    same = V.graph.sizevars.statically_known_equals
    dims = zip(buffer.get_size(), buffer.get_stride(), strides, strict=True)
    return all(same(size, 1) or same(ours, theirs) for size, ours, theirs in dims)


def _is_copied(piece: Any) -> bool:
    """Whether its slice takes a new loop. Nothing depends on those yet, so they can all share a kernel."""
    if not isinstance(piece.data, ir.StorageBox) or isinstance(piece.data.data, ir.Pointwise):
        return True
    return isinstance(piece.data.data, ir.Buffer) and not ir.ConcatKernel.can_realize_into_without_copy(piece)
