"""What one FX node is: its fake tensor, its operator, and whether it is a view."""

import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.fx import Node

from ...compat import graph as ops
from ...compat import shapes
from ...compat.graph import argument as argument
from ...compat.graph import constant_of as constant_of
from ...compat.graph import is_backward as is_backward
from ...compat.graph import namespace as namespace
from ...compat.graph import op_name as op_name
from ...compat.graph import values_of as values_of
from ...compat.graph import written_as as written_as
from ...compat.shapes import faking as faking
from ...compat.shapes import is_same_view as is_same_view
from ...compat.shapes import share_storage as share_storage
from ...ir.dtype import DType

CONVERT = torch.ops.prims.convert_element_type.default
RESHAPES = ("view", "reshape", "_unsafe_view", "unsqueeze", "squeeze", "alias", "detach")
SCATTERS: dict[str, Any] = {"slice_scatter": torch.ops.aten.slice.Tensor, "select_scatter": torch.ops.aten.select.int}
READ_AS_BYTES = (torch.float8_e8m0fnu, torch.float4_e2m1fn_x2)  # Triton and Inductor have no such types
ZERO_PADDED = "mma_aligned"  # in the meta of a copy whose rows end in zeros, up to a multiple of 16 bytes
BAND = "mma_band"  # in the meta of a node: which band of a recomputed product it belongs to
RECOMPUTED = "mma_recomputed"  # in the meta of a product that both passes compute: the forward pass's `Precision`
_SPLITS = ("split", "split_with_sizes", "unbind")
_VIEWS = (*RESHAPES, *_SPLITS, "permute", "expand", "slice", "select", "unfold", "diagonal")
_INHERITED = ("nn_module_stack", "fwd_nn_module_stack", "stack_trace", "partitioner_tag", "ac_graph_id", "custom")


def fake(node: Node) -> Any:
    """Its result as tracing saw it: a fake tensor, a symbolic size, or a list of those."""
    return node.meta.get("val")


def dtype_of(node: object) -> DType | None:
    """None for anything but a plain tensor of a type that kernels handle."""
    tensor = fake(node) if isinstance(node, Node) else None
    return DType.of(tensor.dtype) if isinstance(tensor, torch.Tensor) and tensor.layout is torch.strided else None


def aten_name(node: Node) -> str:
    return op_name(node) if namespace(node) in ("aten", "prims") else ""


def our_name(node: Node) -> str:
    return op_name(node) if namespace(node) == "mma" else ""


def is_input(node: Node) -> bool:
    """Whether the tensor exists before the graph runs."""
    return node.op in ("placeholder", "get_attr")


def viewed(node: Node) -> Node | None:
    """The node of which this one is a view."""
    source = node.args[0] if node.args else None
    if not isinstance(source, Node):
        return None
    if node.target is operator.getitem:
        return source if aten_name(source) in _SPLITS else None
    return source if aten_name(node) in _VIEWS and node.target is not torch.ops.aten.view.dtype else None


def scattered_view(scatter: Node, tensor: Any) -> Any:
    """The view of a fake tensor that a `slice_scatter` or a `select_scatter` writes."""
    with faking(tensor):
        return SCATTERS[aten_name(scatter)](tensor, *torch.fx.map_arg(scatter.args[2:], fake), **scatter.kwargs)


def base_of(node: Node) -> Node:
    """The node beneath all of this one's views."""
    while source := viewed(node):
        node = source
    return node


def reachable(starts: Iterable[Node], neighbours: Callable[[Node], Iterable[Node]]) -> set[Node]:
    """Return the nodes that any number of steps to `neighbours` lead to, with `starts` themselves."""
    found = set(starts)
    pending = list(found)
    while pending:
        fresh = set(neighbours(pending.pop())) - found
        found |= fresh
        pending += fresh
    return found


def permutation(node: Node) -> list[int]:
    dims = node.args[1]
    assert isinstance(dims, list | tuple)
    return [dim % len(dims) for dim in dims if isinstance(dim, int)]


def tensor_arguments(node: Node) -> list[Node]:
    return [each for each in node.all_input_nodes if isinstance(fake(each), torch.Tensor)]


def tensor_leaves(node: Node) -> list[Node]:
    """The nodes among its positional arguments, in order, and as often as they are passed."""
    found: list[Node] = []
    torch.fx.map_arg(node.args, found.append)
    return found


def is_data_dependent(node: Node) -> bool:
    """Whether it is, or has, a size that only running the graph tells."""
    return bool(shapes.unbacked_symbols(fake(node)))


def needs_memory(user: Node) -> bool:
    """Whether the node takes its arguments from memory. Inductor can fuse into all the others."""
    return user.op == "output" or (ops.is_opaque(user) and our_name(user) not in ("set_encoding", "unset_encoding"))


def call_beside(source: Node, op: Any, *args: Any, **kwargs: Any) -> Node:
    """A new node at the graph's insertion point, which belongs to the same module, pass and stream as `source`."""
    value = traced(source, op, args, kwargs)
    node = source.graph.call_function(op, args, kwargs)
    node.meta = {key: source.meta[key] for key in _INHERITED if key in source.meta} | {"val": value}
    if ops.is_checkpointed(source):
        ops.never_save(node)  # even where a selective policy saves `source`
    return node


def traced(like: Node, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The fake result of a call, made in the same tracing context as that of `like`."""
    with faking(fake(like)):
        return op(*torch.fx.map_arg(args, fake), **torch.fx.map_arg(kwargs, fake))


def example_elements(node: Node) -> int | None:
    """How many elements it has in the call that is being compiled, unless that depends on data."""
    sizes = [shapes.example_value(size) for size in fake(node).shape]
    return None if None in sizes else math.prod(int(size or 0) for size in sizes)


def are_equally_long(first: Node, second: Node) -> bool:
    """Whether their first dimensions are provably equal."""
    return shapes.statically_known_true(fake(first).shape[0] == fake(second).shape[0])
