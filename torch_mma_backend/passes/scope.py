"""One graph, as the passes see it: sizes, views, and what may move where."""

import operator
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.fx import Graph, Node

from ..compat import graph as ops
from ..compat import shapes
from ..ir.dtype import DType
from ..ir.indexing import Access, IndexMap
from ..ir.program import Memory
from ..ir.region import Buffer
from ..ir.sizes import Size, normal
from .settings import Settings
from .symbols import Symbols

RESHAPES = ("view", "reshape", "_unsafe_view", "unsqueeze", "squeeze", "alias", "detach")
READ_AS_BYTES = (torch.float8_e8m0fnu, torch.float4_e2m1fn_x2)  # Triton and Inductor have no such types
_SPLITS = ("split", "split_with_sizes", "unbind")
_VIEWS = (*RESHAPES, *_SPLITS, "permute", "expand", "slice", "select", "unfold", "diagonal")
# A search for what a node depends on gives up after this many, which keeps the passes linear.
_SEARCH_LIMIT = 256
_INHERITED = ("nn_module_stack", "fwd_nn_module_stack", "stack_trace", "partitioner_tag", "ac_graph_id")


def value(node: Node) -> Any:
    return node.meta.get("val")


def dtype_of(node: object) -> DType | None:
    """None for anything but a plain tensor of a type that kernels handle."""
    tensor = value(node) if isinstance(node, Node) else None
    return DType.of(tensor.dtype) if isinstance(tensor, torch.Tensor) and tensor.layout is torch.strided else None


def aten_name(node: Node) -> str:
    return ops.op_name(node) if ops.namespace(node) in ("aten", "prims") else ""


def our_name(node: Node) -> str:
    return ops.op_name(node) if ops.namespace(node) == "mma" else ""


def viewed(node: Node) -> Node | None:
    """The node of which this one is a view."""
    source = node.args[0] if node.args else None
    if not isinstance(source, Node):
        return None
    if node.target is operator.getitem:
        return source if aten_name(source) in _SPLITS else None
    return source if aten_name(node) in _VIEWS and node.target is not torch.ops.aten.view.dtype else None


def consumers(node: Node) -> Iterator[Node]:
    """The nodes that use this one's values, directly or through views."""
    for user in node.users:
        if viewed(user) is node:
            yield from consumers(user)
        else:
            yield user


def needs_memory(user: Node) -> bool:
    """Whether the node takes its arguments from memory. Inductor can fuse into all the others."""
    return user.op == "output" or (ops.is_opaque(user) and our_name(user) not in ("set_encoding", "unset_encoding"))


def is_born_in_memory(node: Node) -> bool:
    while source := viewed(node) or (node.args[0] if node.target is operator.getitem else None):
        assert isinstance(source, Node)
        node = source
    return node.op in ("placeholder", "get_attr") or ops.is_opaque(node)


def call_beside(source: Node, op: Any, *args: Any) -> Node:
    """A new node at the graph's insertion point, which belongs to the same module and pass as `source`."""
    node = source.graph.call_function(op, args)
    node.meta = {key: source.meta[key] for key in _INHERITED if key in source.meta}
    if ops.is_checkpointed(source):
        ops.never_save(node)  # even where a selective policy saves `source`
    with shapes.faking(value(source)):
        node.meta["val"] = op(*torch.fx.map_arg(args, value))
    return node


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
        return self.symbols.sizes(value(node).shape)

    def strides(self, node: Node) -> tuple[Size, ...]:
        return self.symbols.sizes(value(node).stride())

    def buffer(self, name: str, node: Node, on_host: bool = False) -> Buffer:
        dtype = DType.U8 if value(node).dtype in READ_AS_BYTES else dtype_of(node)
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
        offset = self.symbols.size(value(node).storage_offset()) - self.symbols.size(value(base).storage_offset())
        return Memory(self.name(base), Access.of(index_map, self.strides(node), normal(offset)))

    def _base(self, node: Node) -> Node:
        tensor, base, source = value(node), node, viewed(node)
        unbacked = shapes.unbacked_symbols(tensor)
        while source is not None:
            under = value(source)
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
            if unused and isinstance(value(node), torch.Tensor | list | tuple) and "unbacked_bindings" not in node.meta:
                pending += node.all_input_nodes
                self.graph.erase_node(node)
                del self.epoch[node]
