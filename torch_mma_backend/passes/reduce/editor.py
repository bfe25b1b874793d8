"""A change to a graph that can be taken back, and the slices of a product that such a change computes."""

import logging
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node

from ...errors import Cause, Refusal
from ...ir import Size
from ...ir.sizes import is_static, monomials, prod
from ..graph.edits import call_beside, erase_unused
from ..graph.nodes import CONVERT, aten_name, dim_of, fake, tensor_arguments
from ..graph.scope import Symbols
from ..graph.views import RESHAPES, permutation, viewed
from ..match import operands
from ..running import attempt
from .products import ReducedProduct, is_elementwise

log = logging.getLogger(__name__)
aten = torch.ops.aten
Bound = int | Node


class Editor:
    """Records a change to a graph. `editor(op, *args)` adds a call before `editor.place`, and `undo` takes all back."""

    def __init__(self, place: Node, symbols: Symbols) -> None:
        self.place, self.symbols = place, symbols
        self.added: list[Node] = []
        self.products: list[Node] = []  # those of the added nodes that compute a part of the reduced product again
        self.replaced: dict[Node, Node] = {}

    def __call__(self, op: Any, *args: Any, **kwargs: Any) -> Node:
        with self.place.graph.inserting_before(self.place):
            self.added.append(call_beside(self.place, op, *args, **kwargs))
        return self.added[-1]

    def cast(self, node: Node, dtype: torch.dtype) -> Node:
        return node if fake(node).dtype == dtype else self(CONVERT, node, dtype)

    def number(self, value: float, like: Node) -> Node:
        return self(aten.full.default, [], value, dtype=fake(like).dtype, device=fake(like).device)

    def size(self, node: Node, dim: int) -> int | Node:
        """Return a size of the node, from the graph's first node that has it. Asking the node would keep it alive."""
        wanted = self.symbols.size(fake(node).shape[dim])
        if isinstance(wanted, int):
            return wanted
        if node in self.added:
            return self(aten.sym_size.int, node, dim)
        return self._found(wanted, before=node)

    def of_size(self, size: Size) -> int | Node:
        """Return any size whose symbols the graph has before `place`."""
        if is_static(size):
            return size
        total: int | Node = 0
        for coefficient, symbols in monomials(size):
            term: int | Node = coefficient
            for symbol in symbols:
                factor = self._found(symbol, self.place)
                term = factor if term == 1 else self(operator.mul, term, factor)
            total = term if total == 0 else self(operator.add, total, term)
        return total

    def _found(self, wanted: Size, before: Node) -> Node:
        for other in before.graph.nodes:
            if other is before:
                break
            if isinstance(fake(other), torch.SymInt) and self.symbols.size(fake(other)) == wanted:
                return other
            if other.op == "placeholder" and isinstance(fake(other), torch.Tensor):
                shape = self.symbols.shape(other)
                if wanted in shape:
                    return self(aten.sym_size.int, other, shape.index(wanted))
        raise Refusal(Cause.SIZES, "no earlier node has one of its dynamic sizes")

    def positions(self, node: Node, dim: int, dtype: torch.dtype) -> Node:
        """Count 0, 1, 2 and so on along a dimension of the node, shaped to broadcast against it."""
        tensor, iota = fake(node), torch.ops.prims.iota.default
        line = self(iota, self.size(node, dim), start=0, step=1, dtype=dtype, device=tensor.device, requires_grad=False)
        return self(aten.reshape.default, line, [-1 if i == dim else 1 for i in range(tensor.dim())])

    def replace(self, old: Node, new: Node) -> None:
        """Give the users of `old` the node `new`, which must be of this edit and replace nothing else."""
        old.replace_all_uses_with(new)
        self.replaced[old] = new

    def tries(self, edit: Callable[[], None]) -> bool:
        """Whether the edit went through. If it raises Refusal, or fails, all of it is taken back."""

        def is_suited() -> bool:
            try:
                edit()
            except Refusal as refusal:
                log.info("The product before %s is stored whole, because %s", self.place, refusal)
                return False
            return True

        if not (is_done := attempt("keeping a product out of memory", is_suited) is True):
            self.undo()
        return is_done

    def undo(self) -> None:
        for old, new in self.replaced.items():
            new.replace_all_uses_with(old)
        for node in reversed(self.added):
            node.graph.erase_node(node)

    def keep(self) -> None:
        """Erase what was replaced, and all that only it used."""
        erase_unused([*self.replaced, *self.added])


def source_dim(view: Node, dim: int, editor: Editor) -> int | None:
    """Return the dimension of the viewed tensor that is exactly this one of the view."""
    source = viewed(view)
    if source is None or aten_name(view) not in (*RESHAPES, "permute"):
        return None
    if aten_name(view) == "permute":
        return permutation(view)[dim]
    shape, under = (editor.symbols.shape(node) for node in (view, source))
    found = (i for i, size in enumerate(under) if size == shape[dim] and prod(under[i:]) == prod(shape[dim:]))
    return next(found, None)


def view_again(view: Node, dim: int, source: Node, size: Bound, editor: Editor) -> Node:
    """Return the same view, of a tensor in which that dimension has another size."""
    if aten_name(view) in ("view", "reshape", "_unsafe_view"):
        return editor(aten.reshape.default, source, _resized(view.args[1], dim, size))
    if aten_name(view) == "squeeze":  # which must not take the dimension if it is now 1
        sizes = [size if i == dim else editor.size(view, i) for i in range(fake(view).dim())]
        return editor(aten.reshape.default, source, sizes)
    return editor(view.target, source, *view.args[1:], **view.kwargs)


def _resized(shape: Any, dim: int, size: Bound) -> list[Bound]:
    return [size if i == dim else old for i, old in enumerate(shape)]


@dataclass
class Slicer:
    """Rebuilds values for positions `start` to `end` of a dimension, `size` in all, so that none is computed whole.

    Columns 0 to 128 of `tanh(x @ w) * scale[:, None] + bias` are `tanh(x @ w[:, :128]) * scale[:, None] + bias[:128]`.
    """

    reduced: ReducedProduct
    editor: Editor
    start: Bound
    end: Bound
    size: Bound
    _known: dict[tuple[Node, int], Node] = field(default_factory=dict)

    def of(self, node: Node, dim: int) -> Node:
        if (node, dim) not in self._known:
            others = [size for i, size in enumerate(self.editor.symbols.shape(node)) if i != dim]
            # A vector is cheap to compute whole, and its slices then differ only in their addresses.
            found = self._rebuilt(node, dim) if node in self.reduced.members or prod(others) != 1 else None
            if found is None and node in self.reduced.members:
                raise Refusal(Cause.STRUCTURE, "a value that is made of it can't be computed in slices")
            self._known[node, dim] = found or self.cut(node, dim)
        return self._known[node, dim]

    def cut(self, node: Node, dim: int) -> Node:
        return self.editor(aten.slice.Tensor, node, dim, self.start, self.end)

    def _broadcast(self, argument: Node, node: Node, dim: int) -> Node:
        """Slice an argument that is broadcast to `node`, unless it is the same all along the dimension."""
        if not isinstance(fake(argument), torch.Tensor):
            return argument
        dim -= fake(node).dim() - fake(argument).dim()
        return argument if dim < 0 or self.editor.symbols.shape(argument)[dim] == 1 else self.of(argument, dim)

    def _rebuilt(self, node: Node, dim: int) -> Node | None:
        name = aten_name(node)
        editor = self.editor
        source = viewed(node)
        if node is self.reduced.product:
            return self._product(dim)
        if name == "full":
            return editor(node.target, _resized(node.args[0], dim, self.size), *node.args[1:], **node.kwargs)
        if source and name == "expand":
            return editor(node.target, self._broadcast(source, node, dim), _resized(node.args[1], dim, self.size))
        if source and (beneath := source_dim(node, dim, editor)) is not None:
            return view_again(node, dim, self.of(source, beneath), self.size, editor)
        if source is self.reduced.product and name in RESHAPES:
            return self._some_rows(node, dim)
        crosswise = name in ("slice", "slice_scatter") and dim_of(node) != dim
        # Beyond the members, only what no one has to write is computed again.
        if (crosswise or is_elementwise(node)) and tensor_arguments(node):
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), lambda arg: self._broadcast(arg, node, dim))
            return editor(node.target, *args, **kwargs)
        return None

    def _product(self, dim: int) -> Node | None:
        node = self.reduced.product
        if aten_name(node) not in ("mm", "addmm"):
            return None
        lhs, rhs, bias = operands(node)
        lhs, rhs = (self.cut(lhs, 0), rhs) if dim == 0 else (lhs, self.cut(rhs, 1))
        return self._multiplied(lhs, rhs, bias and self._broadcast(bias, node, dim))

    def _some_rows(self, view: Node, dim: int) -> Node | None:
        """Slice `(x @ w).view(batch, length, n)` along the length, as the product of that slice of `x`."""
        node, editor = self.reduced.product, self.editor
        if aten_name(node) not in ("mm", "addmm") or editor.symbols.shape(view)[-1] != editor.symbols.shape(node)[1]:
            return None
        lhs, rhs, bias = operands(node)
        if (bias and fake(bias).dim() > 1) or dim == fake(view).dim() - 1:
            return None
        *rows, n = (editor.size(view, i) for i in range(fake(view).dim()))
        k = editor.size(lhs, 1)
        kept = self.cut(editor(aten.reshape.default, lhs, [*rows, k]), dim)
        kept = editor(aten.clone.default, kept, memory_format=torch.contiguous_format)
        product = self._multiplied(editor(aten.reshape.default, kept, [-1, k]), rhs, bias)
        return editor(aten.reshape.default, product, [*_resized(rows, dim, self.size), n])

    def _multiplied(self, lhs: Node, rhs: Node, bias: Node | None) -> Node:
        node = self.reduced.product
        tensors = [bias, lhs, rhs] if bias else [lhs, rhs]
        self.editor.products.append(self.editor(node.target, *tensors, *node.args[len(tensors) :], **node.kwargs))
        return self.editor.products[-1]
