"""A change to a graph that can be taken back."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.fx import Graph, Node

from ..failures import attempt
from ..graph.nodes import CONVERT, call_beside, fake
from ..graph.symbols import Symbols

aten = torch.ops.aten


class Unsuited(Exception):
    """The product is needed whole after all. `Editor.tries` then undoes the edit."""


class Editor:
    """`editor(op, *args)` adds a call before `editor.place`. What is replaced stays in the graph, unused."""

    def __init__(self, place: Node, symbols: Symbols) -> None:
        self.place, self.symbols = place, symbols
        self.added: list[Node] = []
        self.products: list[Node] = []  # those of the added nodes that compute a part of the family's product again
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
        """A size of the node, from the graph's first node that has it. Asking the node itself would keep it alive."""
        wanted = self.symbols.size(fake(node).shape[dim])
        if isinstance(wanted, int):
            return wanted
        if node in self.added:
            return self(aten.sym_size.int, node, dim)
        for other in node.graph.nodes:
            if other is node:
                break
            if isinstance(fake(other), torch.SymInt) and self.symbols.size(fake(other)) == wanted:
                return other
            if other.op == "placeholder" and isinstance(fake(other), torch.Tensor):
                shape = self.symbols.sizes(fake(other).shape)
                if wanted in shape:
                    return self(aten.sym_size.int, other, shape.index(wanted))
        raise Unsuited

    def positions(self, node: Node, dim: int, dtype: torch.dtype) -> Node:
        """0, 1, 2 and so on along a dimension of the node, shaped to broadcast against it."""
        tensor, iota = fake(node), torch.ops.prims.iota.default
        line = self(iota, self.size(node, dim), start=0, step=1, dtype=dtype, device=tensor.device, requires_grad=False)
        return self(aten.reshape.default, line, [-1 if each == dim else 1 for each in range(tensor.dim())])

    def replace(self, old: Node, new: Node) -> None:
        """`new` must be a node of this edit, and replace nothing else."""
        old.replace_all_uses_with(new)
        self.replaced[old] = new

    def tries(self, edit: Callable[[], None]) -> bool:
        """Whether the edit went through. If it raises Unsuited, or fails, all of it is taken back."""

        def is_suited() -> bool:
            try:
                edit()
            except Unsuited:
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
        erase_unused(self.place.graph, [*self.replaced, *self.added])


def erase_unused(graph: Graph, nodes: Iterable[Node]) -> None:
    pending, erased = list(nodes), set()
    while pending:
        node = pending.pop()
        if node not in erased and not node.users and node.op == "call_function" and not node.is_impure():
            pending += node.all_input_nodes
            erased.add(node)
            graph.erase_node(node)


def descendants(nodes: Iterable[Node]) -> set[Node]:
    found: set[Node] = set()
    pending = list(nodes)
    while pending:
        fresh = pending.pop().users.keys() - found
        found |= fresh
        pending += fresh
    return found
