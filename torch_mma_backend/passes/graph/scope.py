"""One graph, as the passes see it: sizes, views, and what may move where."""

from collections.abc import Iterable

import torch
from torch.fx import Graph, Node

from ...compat import graph as ops
from ...compat import shapes
from ...ir.dtype import DType
from ...ir.indexing import Access, IndexMap
from ...ir.program import Memory
from ...ir.region import Buffer
from ...ir.sizes import Size, normal
from ..settings import Settings
from .nodes import READ_AS_BYTES, dtype_of, fake, viewed
from .symbols import Symbols

# A search for what a node depends on gives up after this many, which keeps the passes linear.
_SEARCH_LIMIT = 256


class Scope:
    def __init__(self, graph: Graph, settings: Settings) -> None:
        self.graph, self.settings, self.symbols = graph, settings, Symbols()
        self.tensors: dict[str, Node] = {}  # what `Memory.tensor` names, until a region is sealed
        # No read moves across a write, so each write starts an epoch.
        self.epoch: dict[Node, int] = {}
        count = 0
        for node in graph.nodes:
            count += ops.writes_memory(node)
            self.epoch[node] = count

    def shape(self, node: Node) -> tuple[Size, ...]:
        return self.symbols.sizes(fake(node).shape)

    def strides(self, node: Node) -> tuple[Size, ...]:
        return self.symbols.sizes(fake(node).stride())

    def buffer(self, name: str, node: Node, on_host: bool = False) -> Buffer:
        dtype = DType.U8 if fake(node).dtype in READ_AS_BYTES else dtype_of(node)
        assert dtype
        return Buffer(name, dtype, self.shape(node), self.strides(node), on_host)

    def name(self, node: Node, *, by_value: bool = False) -> str:
        """A kernel may take one tensor both by value and by address, as two arguments."""
        name = f"{node.name}.value" if by_value else node.name
        self.tensors[name] = node
        return name

    def memory(self, node: Node, index_map: IndexMap) -> Memory:
        """A view is read through the tensor beneath it, so that views of one tensor are one argument."""
        base = self._base(node)
        offset = self.symbols.size(fake(node).storage_offset()) - self.symbols.size(fake(base).storage_offset())
        return Memory(self.name(base), Access.of(index_map, self.strides(node), normal(offset)))

    def _base(self, node: Node) -> Node:
        tensor, base, source = fake(node), node, viewed(node)
        unbacked = shapes.unbacked_symbols(tensor)
        while source is not None:
            under = fake(source)
            if isinstance(under, torch.Tensor):
                # A data-dependent size must reach us with the tensor that has it.
                if not shapes.share_storage(tensor, under) or not unbacked <= shapes.unbacked_symbols(under):
                    break
                base = source
            source = viewed(source)
        return base

    def to_hoist(self, needed: Iterable[Node], anchor: Node, forbidden: set[Node]) -> list[Node] | None:
        """What must move before `anchor` for `needed` to be there; None if that can't be done.

        It can't if that would take one of the `forbidden` nodes, which is how fusion avoids cycles.
        """
        found: set[Node] = set()
        pending = list(needed)
        while pending:
            node = pending.pop()
            if node in forbidden:
                return None
            if node in found or node < anchor:
                continue
            if len(found) >= _SEARCH_LIMIT or not self._movable(node, anchor):
                return None
            found.add(node)
            pending += node.all_input_nodes
        # Checkpointed blocks save memory only while they run one after another.
        blocks = {ops.checkpoint_of(node) for node in found if ops.is_opaque(node)}
        return sorted(found) if len(blocks - {None, ops.checkpoint_of(anchor)}) <= 1 else None

    def _movable(self, node: Node, anchor: Node) -> bool:
        if node.op == "get_attr":
            return True
        if self.epoch[node] != self.epoch[anchor] or "unbacked_bindings" in node.meta or ops.is_random(node):
            return False
        # Collectives and other libraries' operators stay where the program put them.
        plain = not isinstance(node.target, ops.OpOverload) and not ops.is_opaque(node)
        return plain or ops.namespace(node) in ("aten", "prims", "mma")

    def erase_unused(self, nodes: Iterable[Node]) -> None:
        """Erase the nodes that nothing uses, and then their arguments that nothing else uses."""
        pending = list(nodes)
        while pending:
            node = pending.pop()
            unused = node in self.epoch and not node.users and node.op == "call_function"
            unused = unused and not ops.writes_memory(node)
            if unused and isinstance(fake(node), torch.Tensor | list | tuple) and "unbacked_bindings" not in node.meta:
                pending += node.all_input_nodes
                self.graph.erase_node(node)
                del self.epoch[node]
