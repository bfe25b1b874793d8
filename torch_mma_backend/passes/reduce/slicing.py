"""Rebuilds a value for a slice of one of its dimensions, so that the whole of it is never computed.

Columns 0 to 128 of `tanh(x @ w) * scale[:, None] + bias` are `tanh(x @ w[:, :128]) * scale[:, None] + bias[:128]`.
"""

from typing import Any

import torch
from torch.fx import Node

from ...ir.sizes import prod
from ..graph.nodes import RESHAPES, argument, aten_name, fake, permutation, tensor_arguments, viewed
from ..match.matmuls import operands
from .editor import Editor, Unsuited
from .family import ProductFamily, is_elementwise

aten = torch.ops.aten
Bound = int | Node


def source_dim(view: Node, dim: int, editor: Editor) -> int | None:
    """The dimension of the viewed tensor that is exactly this one of the view."""
    source = viewed(view)
    if source is None or aten_name(view) not in (*RESHAPES, "permute"):
        return None
    if aten_name(view) == "permute":
        return permutation(view)[dim]
    shape, under = (editor.symbols.sizes(fake(each).shape) for each in (view, source))
    found = (i for i, size in enumerate(under) if size == shape[dim] and prod(under[i:]) == prod(shape[dim:]))
    return next(found, None)


def view_again(view: Node, dim: int, source: Node, size: Bound, editor: Editor) -> Node:
    """The same view, of a tensor in which that dimension has another size."""
    if aten_name(view) in ("view", "reshape", "_unsafe_view"):
        return editor(aten.reshape.default, source, _resized(view.args[1], dim, size))
    if aten_name(view) == "squeeze":  # which must not take the dimension if it is now 1
        sizes = [size if each == dim else editor.size(view, each) for each in range(fake(view).dim())]
        return editor(aten.reshape.default, source, sizes)
    return editor(view.target, source, *view.args[1:], **view.kwargs)


def _resized(shape: Any, dim: int, size: Bound) -> list[Bound]:
    return [size if i == dim else each for i, each in enumerate(shape)]


class Slicer:
    """For positions `start` to `end`, which are `size` in number."""

    def __init__(self, family: ProductFamily, editor: Editor, start: Bound, end: Bound, size: Bound) -> None:
        self.family, self.editor, self.start, self.end, self.size = family, editor, start, end, size
        self._known: dict[tuple[Node, int], Node] = {}

    def of(self, node: Node, dim: int) -> Node:
        if (node, dim) not in self._known:
            others = [size for i, size in enumerate(self._shape(node)) if i != dim]
            # A vector is cheap to compute whole, and its slices then differ only in their addresses.
            found = self._rebuilt(node, dim) if node in self.family.members or prod(others) != 1 else None
            if found is None and node in self.family.members:
                raise Unsuited
            self._known[node, dim] = found or self.cut(node, dim)
        return self._known[node, dim]

    def cut(self, node: Node, dim: int) -> Node:
        return self.editor(aten.slice.Tensor, node, dim, self.start, self.end)

    def _shape(self, node: Node) -> tuple[Any, ...]:
        return self.editor.symbols.sizes(fake(node).shape)

    def _broadcast(self, argument: Node, node: Node, dim: int) -> Node:
        """An argument that is broadcast to `node`. It stays as it is if it is the same all along the dimension."""
        if not isinstance(fake(argument), torch.Tensor):
            return argument
        dim -= fake(node).dim() - fake(argument).dim()
        return argument if dim < 0 or self._shape(argument)[dim] == 1 else self.of(argument, dim)

    def _rebuilt(self, node: Node, dim: int) -> Node | None:
        name, editor, source = aten_name(node), self.editor, viewed(node)
        if node is self.family.product:
            return self._product(dim)
        if name == "full":
            return editor(node.target, _resized(node.args[0], dim, self.size), *node.args[1:], **node.kwargs)
        if source and name == "expand":
            return editor(node.target, self._broadcast(source, node, dim), _resized(node.args[1], dim, self.size))
        if source and (beneath := source_dim(node, dim, editor)) is not None:
            return view_again(node, dim, self.of(source, beneath), self.size, editor)
        if source is self.family.product and name in RESHAPES:
            return self._some_rows(node, dim)
        along = argument(node, "dim") if name in ("slice", "slice_scatter") else None
        crosswise = isinstance(along, int) and along % fake(node).dim() != dim
        # Beyond the family, only what no one has to write is computed again.
        if (crosswise or is_elementwise(node)) and tensor_arguments(node):
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), lambda each: self._broadcast(each, node, dim))
            return editor(node.target, *args, **kwargs)
        return None

    def _product(self, dim: int) -> Node | None:
        node = self.family.product
        if aten_name(node) not in ("mm", "addmm"):
            return None
        lhs, rhs, bias = operands(node)
        lhs, rhs = (self.cut(lhs, 0), rhs) if dim == 0 else (lhs, self.cut(rhs, 1))
        return self._multiplied(lhs, rhs, bias and self._broadcast(bias, node, dim))

    def _some_rows(self, view: Node, dim: int) -> Node | None:
        """Of `(x @ w).view(batch, length, n)`, a slice along the length is the product of that slice of `x`."""
        node, editor = self.family.product, self.editor
        if aten_name(node) not in ("mm", "addmm") or self._shape(view)[-1] != self._shape(node)[1]:
            return None
        lhs, rhs, bias = operands(node)
        if (bias and fake(bias).dim() > 1) or dim == fake(view).dim() - 1:
            return None
        *rows, n = (editor.size(view, each) for each in range(fake(view).dim()))
        k = editor.size(lhs, 1)
        kept = self.cut(editor(aten.reshape.default, lhs, [*rows, k]), dim)
        kept = editor(aten.clone.default, kept, memory_format=torch.contiguous_format)
        product = self._multiplied(editor(aten.reshape.default, kept, [-1, k]), rhs, bias)
        return editor(aten.reshape.default, product, [*_resized(rows, dim, self.size), n])

    def _multiplied(self, lhs: Node, rhs: Node, bias: Node | None) -> Node:
        node = self.family.product
        tensors = [bias, lhs, rhs] if bias else [lhs, rhs]
        self.editor.products.append(self.editor(node.target, *tensors, *node.args[len(tensors) :], **node.kwargs))
        return self.editor.products[-1]
