"""Which results may lie in the memory of an argument, once Inductor has dropped copies and made updates in place."""

import inspect
import operator
from typing import Any

import torch
from torch._higher_order_ops.auto_functionalize import get_mutable_args
from torch._inductor.fx_passes import post_grad, reinplace
from torch._inductor.fx_utils import get_fake_args_kwargs
from torch._ops import OpOverload
from torch.fx import Node

from .graph import namespace, op_name
from .shapes import are_alike, share_storage

_SCATTERS = ("slice_scatter", "select_scatter", "diagonal_scatter", "as_strided_scatter")
_SIZES = ("sym_size", "sym_stride", "sym_numel", "sym_storage_offset")


def view_source(node: Node) -> Node | None:
    """The argument that the node is a view of, or is itself, as the result of `index_put_` is."""
    first = node.args[0] if node.args and isinstance(node.args[0], Node) else None
    if first and node.target is operator.getitem and isinstance(first.target, OpOverload) and first.target.is_view:
        return first  # one piece of a split
    if isinstance(node.target, OpOverload) and any(each.alias_info for each in node.target._schema.returns):
        return first
    if not isinstance(result := _value(node), torch.Tensor) or result.layout is not torch.strided:
        return None
    caller = first if first and node.target is operator.getitem else node
    tensors = (each for each in caller.all_input_nodes if isinstance(_value(each), torch.Tensor))
    return next((x for x in tensors if _value(x).layout is torch.strided and share_storage(result, _value(x))), None)


def copy_source(node: Node) -> Node | None:
    """The argument that Inductor may put in the node's place, because the node only copies it, as `clone` does."""
    if node.target not in post_grad.noop_registry:
        return None
    condition, where = post_grad.noop_registry[node.target]
    if isinstance(where, int):
        source = node.args[where]
    else:
        source = where(node if "node" in inspect.signature(where).parameters else node.args)  # 2.16 passes the node
    if not isinstance(source, Node) or not are_alike(_value(node), _value(source)):
        return None
    has_values, args, kwargs = get_fake_args_kwargs(node)
    return source if has_values and condition(*args, **kwargs) else None


def updated_argument(node: Node) -> Node | None:
    """The argument of which the node is the new value, and which Inductor may therefore overwrite with it."""
    found: Any = None
    if namespace(node) == "aten" and op_name(node) in _SCATTERS:
        found = node.args[0]
    elif node.target in reinplace.inplaceable_ops:
        found = _mutated(node)
    elif node.target is operator.getitem and isinstance(node.args[0], Node):
        found = _updated_by(node.args[0], node.args[1])
    return found if isinstance(found, Node) else None


def _mutated(node: Node) -> Any:
    position = reinplace.inplaceable_ops[node.target].mutated_arg  # type: ignore[index]
    return node.args[position if isinstance(position, int) else position[0]]


def _updated_by(call: Node, index: Any) -> Any:
    """For one result of a call that updates several tensors: a `foreach`, a custom operator or a Triton kernel."""
    name: str = op_name(call)
    kwargs: Any = call.kwargs
    if name == "triton_kernel_wrapper_functional":
        return kwargs["kwargs"].get(index)
    if call.target in reinplace.inplaceable_foreach_ops:
        updated: Any = call.args[0]
    elif name == "auto_functionalized_v2":
        updated = kwargs["_all_bases"]
    elif name == "auto_functionalized":
        updated = [kwargs[each] for each in get_mutable_args(call.args[0])[0]]  # type: ignore[arg-type]
    else:
        return None
    from_end = index - len(_value(call))  # the operator's own results come first
    return updated[from_end] if -from_end <= len(updated) else None


def reads_values(user: Node, tensor: Node) -> bool:
    """Whether the user needs the tensor's elements, and not only its sizes or its place in the order."""
    name = op_name(user)
    if name in ("copy", "copy_"):
        return tensor in user.args[1:]
    if name == "control_deps":
        return tensor in user.args[2:]
    return name not in _SIZES


def _value(node: Node) -> Any:
    return node.meta.get("val")
