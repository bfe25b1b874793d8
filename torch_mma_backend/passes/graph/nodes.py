"""What one FX node is (its fake tensor, its operator, whether it is a view), and how to add or change one."""

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.fx import Node

from ...compat import graph as ops
from ...compat import shapes
from ...compat.graph import argument, constant_of, is_backward, namespace, op_name, values_of, written_as  # noqa: F401
from ...compat.shapes import faking, is_same_view, share_storage  # noqa: F401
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
_CASTS = ("_to_copy", "to", "convert_element_type", "copy", "copy_")


def fake(node: Node) -> Any:
    """Return the node's result as tracing saw it: a fake tensor, a symbolic size, or a list of those."""
    return node.meta.get("val")


def dtype_of(node: object) -> DType | None:
    """Return the node's type, or None for anything but a plain tensor of a type that kernels handle."""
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
    """Return the node of which this one is a view."""
    source = node.args[0] if node.args else None
    if not isinstance(source, Node):
        return None
    if node.target is operator.getitem:
        return source if aten_name(source) in _SPLITS else None
    return source if aten_name(node) in _VIEWS and node.target is not torch.ops.aten.view.dtype else None


def scattered_view(scatter: Node, tensor: Any) -> Any:
    """Return the view of a fake tensor that a `slice_scatter` or a `select_scatter` writes."""
    with faking(tensor):
        return SCATTERS[aten_name(scatter)](tensor, *torch.fx.map_arg(scatter.args[2:], fake), **scatter.kwargs)


def lineage(node: Node, source_of: Callable[[Node], Node | None] = viewed) -> list[Node]:
    """Return the node, the node of which it is a view, and so on. `source_of` says what counts as a view."""
    found = [node]
    while source := source_of(found[-1]):
        found.append(source)
    return found


def base_of(node: Node, source_of: Callable[[Node], Node | None] = viewed) -> Node:
    """Return the node beneath all of this one's views."""
    return lineage(node, source_of)[-1]


def reachable(starts: Iterable[Node], neighbours: Callable[[Node], Iterable[Node]]) -> set[Node]:
    """Return the nodes that any number of steps to `neighbours` lead to, with `starts` themselves."""
    found = set(starts)
    pending = list(found)
    while pending:
        fresh = set(neighbours(pending.pop())) - found
        found |= fresh
        pending += fresh
    return found


def positional(node: Node) -> tuple[Any, ...]:
    """Return the node's positional arguments, whose types follow from its operator."""
    return node.args


def permutation(node: Node) -> list[int]:
    return [dim % fake(node).dim() for dim in argument(node, "dims")]


def dim_of(node: Node) -> int:
    """Return the dimension along which a `cat` or a slice works, counted from the front."""
    return argument(node, "dim") % fake(node).dim()


def is_tagged_pointwise(node: Node) -> bool:
    """Whether torch calls the operator pointwise. It doesn't say so of a cast."""
    return torch.Tag.pointwise in getattr(node.target, "tags", ())


def tensor_arguments(node: Node) -> list[Node]:
    return [source for source in node.all_input_nodes if isinstance(fake(source), torch.Tensor)]


def tensor_leaves(node: Node) -> list[Node]:
    """Return the nodes among its positional arguments, in order, and as often as they are passed."""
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
    """Add a node at the graph's insertion point, which belongs to the same module, pass and stream as `source`."""
    value = traced(source, op, args, kwargs)
    node = source.graph.call_function(op, args, kwargs)
    node.meta = {key: source.meta[key] for key in _INHERITED if key in source.meta} | {"val": value}
    if ops.is_checkpointed(source):
        ops.never_save(node)  # even where a selective policy saves `source`
    return node


def cast_beside(beside: Node, node: Node, dtype: torch.dtype) -> Node:
    return node if fake(node).dtype == dtype else call_beside(beside, CONVERT, node, dtype)


def replace_node(node: Node, make: Callable[[Node], Node]) -> None:
    """Erase the node, and give its users what `make(node)` adds in its place."""
    with node.graph.inserting_before(node):
        node.replace_all_uses_with(make(node))
    node.graph.erase_node(node)


def traced(like: Node, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Return the fake result of a call, made in the same tracing context as that of `like`."""
    with faking(fake(like)):
        return op(*torch.fx.map_arg(args, fake), **torch.fx.map_arg(kwargs, fake))


def example_elements(node: Node) -> int | None:
    """Count the node's elements in the call that is being compiled, unless that depends on data."""
    sizes = [shapes.example_value(size) for size in fake(node).shape]
    return None if None in sizes else math.prod(int(size or 0) for size in sizes)


def are_equally_long(first: Node, second: Node) -> bool:
    """Whether their first dimensions are provably equal."""
    return shapes.statically_known_true(fake(first).shape[0] == fake(second).shape[0])


def is_16_bit(node: Node) -> bool:
    return isinstance(fake(node), torch.Tensor) and fake(node).dtype in (torch.float16, torch.bfloat16)


def is_asked_rounding(node: Node) -> bool:
    """Whether the node is a cast of a float that the program itself asks for, and that may change the value."""
    if node.target is not CONVERT or written_as(node) not in _CASTS:
        return False
    source, result = fake(tensor_arguments(node)[0]).dtype, fake(node).dtype
    is_wider = result.is_floating_point and result.itemsize > source.itemsize
    return source.is_floating_point and source != result and not is_wider


def widen(nodes: Sequence[Node]) -> None:
    """Compute these nodes, given in the graph's order, from f32 arguments. Other users still get the old type.

    With `q = y / d` and `r = q * 0.001` in f16, they become `y.float() / d.float()` and `q * 0.001`, and those who used
    `r` get `r.half()`.
    """
    inside = set(nodes)
    for node in nodes:
        was_narrow, dtype = is_16_bit(node), fake(node).dtype
        if node.target is CONVERT:
            node.update_arg(1, torch.float32 if was_narrow else dtype)
        else:
            for narrow in filter(is_16_bit, tensor_arguments(node)):
                with node.graph.inserting_before(node):
                    node.replace_input_with(narrow, _cast(node, narrow, torch.float32))
        node.meta["val"] = traced(node, node.target, node.args, node.kwargs)
        node.meta.pop("tensor_meta", None)
        if was_narrow and not is_16_bit(node) and (others := node.users.keys() - inside):
            with node.graph.inserting_after(node):
                node.replace_all_uses_with(_cast(node, node, dtype), others.__contains__)


def _cast(beside: Node, source: Node, dtype: torch.dtype) -> Node:
    """Add a cast that is part of the same source operator as `beside`."""
    cast = call_beside(beside, CONVERT, source, dtype)
    cast.meta["original_aten"] = beside.meta.get("original_aten", beside.target)
    return cast
