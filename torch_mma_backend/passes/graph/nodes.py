"""What one FX node is: its operator, its arguments and its fake tensor."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.fx import Node

from ...compat import graph as ops
from ...compat import shapes
from ...compat.graph import argument, constant_of, is_backward, namespace, op_name, values_of, written_as  # noqa: F401
from ...compat.graph import fake as fake
from ...compat.shapes import faking, static_float  # noqa: F401
from ...ir import DType

CONVERT = torch.ops.prims.convert_element_type.default
READ_AS_BYTES = (torch.float8_e8m0fnu, torch.float4_e2m1fn_x2)  # Triton and Inductor have no such types
ZERO_PADDED = "mma_aligned"  # in the meta of a copy whose rows end in zeros, up to a multiple of 16 bytes
BAND = "mma_band"  # in the meta of a node: which band of a recomputed product it belongs to
LEFT = "mma_left"  # in the meta of a matmul that a later pass of Inductor's needs: the reason
RECOMPUTED = "mma_recomputed"  # in the meta of a product that both passes compute: the forward pass's `Precision`
EXACT = "mma_exact"  # in the meta of a function, such as tanh, whose rounded result both passes may compute
_SDPA = [f"_scaled_dot_product_{kernel}" for kernel in ("flash_attention", "efficient_attention", "cudnn_attention")]
_CASTS = ("_to_copy", "to", "convert_element_type", "copy", "copy_")


def dtype_of(node: object) -> DType | None:
    """Return the node's type, or None for anything but a plain tensor of a type that kernels handle."""
    tensor = fake(node) if isinstance(node, Node) else None
    return DType.of(tensor.dtype) if isinstance(tensor, torch.Tensor) and tensor.layout is torch.strided else None


def known_dtype(node: Node) -> DType:
    """Return the type of a node that `dtype_of` has already accepted."""
    dtype = dtype_of(node)
    assert dtype
    return dtype


def aten_name(node: Node) -> str:
    return op_name(node) if namespace(node) in ("aten", "prims") else ""


def our_name(node: Node) -> str:
    return op_name(node) if namespace(node) == "mma" else ""


def is_sdpa(node: Node) -> bool:
    """Whether it is the forward pass of one of the fused kernels behind `scaled_dot_product_attention`."""
    is_named = aten_name(node).removesuffix("_for_cpu") in _SDPA
    return is_named and argument(node, "q_descale") is None


def has_effects(node: Node) -> bool:
    """Whether the node must run even if nothing uses it. torch says so of SDPA, which with no dropout draws nothing."""
    return node.is_impure() and not (is_sdpa(node) and argument(node, "dropout_p") == 0)


def is_input(node: Node) -> bool:
    """Whether the tensor exists before the graph runs."""
    return node.op in ("placeholder", "get_attr")


def reachable(starts: Iterable[Node], neighbours: Callable[[Node], Iterable[Node]]) -> set[Node]:
    """Return the nodes that any number of steps to `neighbours` lead to, with `starts` themselves."""
    found = set(starts)
    pending = list(found)
    while pending:
        fresh = set(neighbours(pending.pop())) - found
        found |= fresh
        pending += fresh
    return found


def descendants(nodes: Iterable[Node]) -> set[Node]:
    """Return all that is computed from these nodes."""
    return reachable((user for node in nodes for user in node.users), lambda node: node.users)


def positional(node: Node) -> tuple[Any, ...]:
    """Return the node's positional arguments, whose types follow from its operator."""
    return node.args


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
