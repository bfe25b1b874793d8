"""One graph, as the passes see it: its settings, its dataflow and effects, and its tensors in the IR's terms."""

from collections import Counter

import torch
from torch.fx import Graph, Node

from ...compat import shapes
from ...ir.dtype import DType
from ...ir.indexing import Access, IndexMap
from ...ir.program import Memory
from ...ir.region import Buffer
from ...ir.sizes import Size, normal
from ..settings import Settings
from .dataflow import Dataflow
from .effects import Effects
from .nodes import READ_AS_BYTES, dtype_of, fake, viewed
from .statistics import Statistics
from .symbols import Symbols


class Scope:
    def __init__(self, graph: Graph, settings: Settings) -> None:
        self.graph, self.settings = graph, settings
        self.flow, self.symbols, self.statistics = Dataflow(graph), Symbols(), Statistics()
        self.effects = Effects(self.flow)
        self.piece_counts: dict[Node, Counter[Node]] = {}  # of each `cat` that was asked about, which may be long
        self.tensors: dict[str, Node] = {}  # what `Memory.tensor` names, until a region has names of its own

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
