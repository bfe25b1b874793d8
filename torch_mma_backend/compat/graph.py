"""What torch knows about a node: its operator, its origin, and the argument in whose memory Inductor may put it."""

import inspect
import operator
from typing import Any

import torch
from torch._functorch import config as functorch_config
from torch._higher_order_ops.auto_functionalize import get_mutable_args
from torch._inductor import lowering
from torch._inductor.fx_passes import post_grad, reinplace
from torch._inductor.fx_utils import get_fake_args_kwargs
from torch._ops import HigherOrderOperator, OpOverload
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Graph, GraphModule, Node, traceback
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.checkpoint import CheckpointPolicy

from .shapes import are_alike, share_storage

__all__ = ["OpOverload"]

aten = torch.ops.aten

# Inductor has lowerings for these, but they end in a library call or a template.
_LIBRARY = {
    "mm", "addmm", "bmm", "baddbmm", "_int_mm", "_scaled_mm", "_scaled_mm_v2", "_grouped_mm", "_scaled_grouped_mm",
    "convolution", "_convolution", "convolution_backward",
    "sort", "topk",  # torch 2.11 lists these as fallbacks; later versions fall back while lowering them
}  # fmt: skip
_SCATTERS = ("slice_scatter", "select_scatter", "diagonal_scatter", "as_strided_scatter")
_SIZES = ("sym_size", "sym_stride", "sym_numel", "sym_storage_offset")


def fake(node: Node) -> Any:
    """Return the node's result as tracing saw it: a fake tensor, a symbolic size, or a list of those."""
    return node.meta.get("val")


def op_name(node: Node) -> str:
    """Return the operator's name without its overload, such as `add` for `aten.add.Tensor`."""
    target = node.target
    return target.overloadpacket.__name__ if isinstance(target, OpOverload) else getattr(target, "__name__", "")


def namespace(node: Node) -> str:
    return node.target.namespace if isinstance(node.target, OpOverload) else ""


def argument(node: Node, name: str) -> Any:
    """Return an operator's argument, wherever it was passed, or its default. None if it has no such argument."""
    assert isinstance(node.target, OpOverload)
    for position, declared in enumerate(node.target._schema.arguments):
        if declared.name == name:
            passed = position < len(node.args)
            return node.args[position] if passed else node.kwargs.get(name, declared.default_value)
    return None


def set_argument(node: Node, name: str, new: int) -> None:
    assert isinstance(node.target, OpOverload)
    position = [declared.name for declared in node.target._schema.arguments].index(name)
    if position < len(node.args):
        node.update_arg(position, new)
    else:
        node.update_kwarg(name, new)


def is_opaque(node: Node) -> bool:
    """Whether Inductor leaves the node to a call of its own, which reads and writes whole tensors."""
    target = node.target
    if not isinstance(target, OpOverload):
        return isinstance(target, HigherOrderOperator)
    if target.namespace not in ("aten", "prims") or op_name(node) in _LIBRARY:
        return True
    # `cat` joins the fallbacks once Inductor has met one of bytes on a CPU, which must not change later graphs.
    return (target in lowering.fallbacks and op_name(node) != "cat") or target not in lowering.lowerings


def is_library_call(node: Node) -> bool:
    return op_name(node) in _LIBRARY or "attention" in op_name(node)


def writes_memory(node: Node) -> bool:
    """Whether the node may change a tensor that exists already."""
    if isinstance(node.target, OpOverload):
        return node.target._schema.is_mutable
    return isinstance(node.target, HigherOrderOperator) and ("mutation" in op_name(node) or "effects" in op_name(node))


def synchronises(node: Node) -> bool:
    """Whether the node records an event or waits for one. `control_deps` wraps those, to hold them in their place."""
    return namespace(node) == "streams" or op_name(node) == "control_deps"


def stream_of(node: Node) -> tuple[object, object]:
    """Return the stream on which the node runs, and the memory pool from which it allocates."""
    annotations = node.meta.get("custom", {})
    return annotations.get("stream"), annotations.get("mempool")


def written_as(node: Node) -> str:
    """Return the operator that the program called, of which this node may be a decomposition."""
    original = node.meta.get("original_aten")
    return original.overloadpacket.__name__ if isinstance(original, OpOverload) else op_name(node)


def is_random(node: Node) -> bool:
    return isinstance(node.target, OpOverload) and torch.Tag.nondeterministic_seeded in node.target.tags


def input_index(placeholder: Node) -> int | None:
    """Return which of Dynamo's inputs this is, or is part of. A parameter set aside for freezing gives None."""
    description = placeholder.meta.get("desc")
    while type(description).__name__ == "SubclassGetAttrAOTInput":
        description = description.base  # type: ignore[union-attr]
    is_set_aside = type(description).__name__ in ("ParamAOTInput", "BufferAOTInput")
    return None if is_set_aside else getattr(description, "idx", -1)


def has_backward(graph: Graph) -> bool:
    """Whether it is a forward and a backward pass, not yet partitioned."""
    return any(map(is_tangent, graph.find_nodes(op="placeholder")))


def is_tangent(placeholder: Node) -> bool:
    """Whether the input is the gradient of a result."""
    return "tangents" in str(placeholder.target)


def needs_gradient(placeholder: Node) -> bool:
    return getattr(placeholder.meta.get("tensor_meta"), "requires_grad", False)


def checkpoint_of(node: Node) -> int | None:
    """Return the number of the checkpointed block that the node is in."""
    return node.meta.get("ac_graph_id")


def is_checkpointed(node: Node) -> bool:
    """Whether the node is in a checkpointed block, or marked by `never_save`. `never_recompute` doesn't count."""
    policy = node.meta.get("recompute")
    return policy is not None and (policy is not CheckpointPolicy.MUST_SAVE or checkpoint_of(node) is not None)


def trades_time_for_memory(graph: Graph) -> bool:
    """Whether the partitioner is set to compute again even what a matmul of the backward pass reads."""
    return functorch_config.aggressive_recomputation or any(memory_budget(node) < 1 for node in graph.nodes)


def is_recomputed(node: Node) -> bool:
    """Whether a checkpoint has the backward pass compute the node again. A selective one may save it instead."""
    return node.meta.get("recompute") in (CheckpointPolicy.PREFER_RECOMPUTE, CheckpointPolicy.MUST_RECOMPUTE)


def memory_budget(node: Node) -> float:
    """Return the share of its usual activations that the program lets the node's graph save. The default is 1."""
    annotation = getattr(traceback, "_get_memory_budget_annotation", None)  # torch 2.11 has only the global setting
    budget = annotation(node) if annotation else None
    return functorch_config.activation_memory_budget if budget is None else budget


def never_save(node: Node) -> None:
    """Have the backward pass compute the node again, if it needs it."""
    node.meta["recompute"] = CheckpointPolicy.PREFER_RECOMPUTE


def never_recompute(node: Node) -> None:
    """Have the forward pass save the node, or something made of it. A checkpoint's own policy stands."""
    node.meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)


def always_save(node: Node) -> None:
    """Have the forward pass save the node, or something made of it, even within a checkpointed block."""
    node.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def share_between_checkpoints(node: Node) -> None:
    """Take the node out of its block. The partitioner saves only what passes from one block to a later one."""
    node.meta.pop("ac_graph_id", None)


def nested_region(node: Node) -> GraphModule | None:
    """Return the body that the node calls, if that is a `nested_compile_region`."""
    if not any(value is torch.ops.higher_order.invoke_subgraph for value in (node.target, *node.args[:2])):
        return None
    owner = node.graph.owning_module
    found = (getattr(owner, str(arg.target), None) for arg in node.all_input_nodes if arg.op == "get_attr")
    return next((module for module in found if isinstance(module, GraphModule)), None)


def is_backward(node: Node) -> bool:
    """Whether autograd added the node. One that a backward graph computes again is not."""
    return node.meta.get("partitioner_tag") == "is_backward"


def constant_of(node: Node) -> torch.Tensor | None:
    """Return a tensor that the program spells out. A frozen weight is none, as its values are not in the cache key."""
    if node.op != "get_attr" or not str(node.target).startswith("_tensor_constant"):
        return None
    tensor = getattr(node.graph.owning_module, str(node.target), None)
    tensor = tensor.constant if isinstance(tensor, FakeTensor) else tensor
    return tensor if type(tensor) is torch.Tensor and not tensor.is_meta else None


def values_of(constant: torch.Tensor) -> list[int]:
    with _disable_current_modes():
        return constant.flatten().tolist()


def aten_call(node: Node) -> object:
    """Return a key that the nodes of one call of an ATen operator share, once it is decomposed."""
    traced = tuple(source.name for source in node.meta.get("from_node", ()))
    return str(node.meta.get("original_aten", node)), traced, autograd_node(node)


def autograd_node(node: Node) -> int | None:
    """Return a number that a forward node shares with the nodes that compute its gradient."""
    return node.meta.get("seq_nr")


def traced_function(node: Node) -> object:
    """Return the function, or the method's name, of the call in Dynamo's graph."""
    stack = node.meta.get("source_fn_stack")
    return stack[-1][1] if stack else None


def is_step_of_addcmul(node: Node) -> bool:
    """Whether torch 2.11 traced the node for `addcmul_`, as a Python `a * b` that only the source tells apart."""
    last_line = node.meta.get("stack_trace", "").rpartition('File "')[2]
    return traced_function(node) is operator.mul and "addcmul_" in last_line


def are_at_one_place(first: Node, second: Node) -> bool:
    """Whether they come from one expression of the source, or before torch 2.14 from one line."""
    return first.meta.get("stack_trace") == second.meta.get("stack_trace")


def round_as_eager(node: Node) -> None:
    """Do for one node what Inductor's option `emulate_precision_casts` does for all."""
    node.meta["low_precision_pointwise_barrier"] = True


def view_source(node: Node) -> Node | None:
    """Return the argument that the node is a view of, or is itself, as the result of `index_put_` is."""
    first = node.args[0] if node.args and isinstance(node.args[0], Node) else None
    if first and node.target is operator.getitem and isinstance(first.target, OpOverload) and first.target.is_view:
        return first  # one piece of a split
    if isinstance(node.target, OpOverload) and any(returned.alias_info for returned in node.target._schema.returns):
        return first
    if not isinstance(result := fake(node), torch.Tensor) or result.layout is not torch.strided:
        return None
    caller = first if first and node.target is operator.getitem else node
    tensors = (argument for argument in caller.all_input_nodes if isinstance(fake(argument), torch.Tensor))
    return next((x for x in tensors if fake(x).layout is torch.strided and share_storage(result, fake(x))), None)


def copy_source(node: Node) -> Node | None:
    """Return the argument that Inductor may put in the node's place, since the node only copies it, as `clone` does."""
    if node.target not in post_grad.noop_registry:
        return None
    condition, where = post_grad.noop_registry[node.target]
    if isinstance(where, int):
        source = node.args[where]
    else:
        source = where(node if "node" in inspect.signature(where).parameters else node.args)  # 2.16 passes the node
    if not isinstance(source, Node) or not are_alike(fake(node), fake(source)):
        return None
    has_values, args, kwargs = get_fake_args_kwargs(node)
    return source if has_values and condition(*args, **kwargs) else None


def updated_argument(node: Node) -> Node | None:
    """Return the argument of which the node is the new value, and which Inductor may therefore overwrite with it."""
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
    """Return the tensor of which one result of a `foreach`, a custom operator or a Triton kernel is the new value."""
    name: str = op_name(call)
    kwargs: Any = call.kwargs
    if name == "triton_kernel_wrapper_functional":
        return kwargs["kwargs"].get(index)
    if call.target in reinplace.inplaceable_foreach_ops:
        updated: Any = call.args[0]
    elif name == "auto_functionalized_v2":
        updated = kwargs["_all_bases"]
    elif name == "auto_functionalized":
        updated = [kwargs[parameter] for parameter in get_mutable_args(call.args[0])[0]]  # type: ignore[arg-type]
    else:
        return None
    from_end = index - len(fake(call))  # the operator's own results come first
    return updated[from_end] if -from_end <= len(updated) else None


def reads_values(user: Node, tensor: Node) -> bool:
    """Whether the user needs the tensor's elements, and not only its sizes or its place in the order."""
    name = op_name(user)
    if name in ("copy", "copy_"):
        return tensor in user.args[1:]
    if name == "control_deps":
        return tensor in user.args[2:]
    return name not in _SIZES
