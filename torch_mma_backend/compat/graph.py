"""What Inductor and the dispatcher know about a node."""

import torch
from torch._inductor import lowering
from torch._ops import HigherOrderOperator, OpOverload
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Graph, GraphModule, Node
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.checkpoint import CheckpointPolicy

__all__ = ["OpOverload"]

aten = torch.ops.aten

# Inductor has lowerings for these, but they end in a library call or a template.
_LIBRARY = {
    "mm", "addmm", "bmm", "baddbmm", "_int_mm", "_scaled_mm", "_scaled_mm_v2", "_grouped_mm", "_scaled_grouped_mm",
    "convolution", "_convolution", "convolution_backward",
    "sort", "topk",  # torch 2.11 lists these as fallbacks; later versions fall back while lowering them
}  # fmt: skip


def op_name(node: Node) -> str:
    """`add`, for any overload of `aten.add`."""
    target = node.target
    return target.overloadpacket.__name__ if isinstance(target, OpOverload) else getattr(target, "__name__", "")


def namespace(node: Node) -> str:
    return node.target.namespace if isinstance(node.target, OpOverload) else ""


def argument(node: Node, name: str) -> object:
    """An operator's argument, wherever it was passed, or its default. None if it has no such argument."""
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
    """The stream on which the node runs, and the memory pool from which it allocates."""
    annotations = node.meta.get("custom", {})
    return annotations.get("stream"), annotations.get("mempool")


def written_as(node: Node) -> str:
    """The operator that the program called, of which this node may be a decomposition."""
    original = node.meta.get("original_aten")
    return original.overloadpacket.__name__ if isinstance(original, OpOverload) else op_name(node)


def is_random(node: Node) -> bool:
    return isinstance(node.target, OpOverload) and torch.Tag.nondeterministic_seeded in node.target.tags


def input_index(placeholder: Node) -> int | None:
    """Which of Dynamo's inputs this is, or is part of. None for a parameter that Dynamo set aside for freezing."""
    description = placeholder.meta.get("desc")
    while type(description).__name__ == "SubclassGetAttrAOTInput":
        description = description.base  # type: ignore[union-attr]
    return (
        None if type(description).__name__ in ("ParamAOTInput", "BufferAOTInput") else getattr(description, "idx", -1)
    )


def has_backward(graph: Graph) -> bool:
    """Whether it is a forward and a backward pass, not yet partitioned."""
    return any(map(is_tangent, graph.find_nodes(op="placeholder")))


def is_tangent(placeholder: Node) -> bool:
    """Whether the input is the gradient of a result."""
    return "tangents" in str(placeholder.target)


def needs_gradient(placeholder: Node) -> bool:
    return getattr(placeholder.meta.get("tensor_meta"), "requires_grad", False)


def checkpoint_of(node: Node) -> int | None:
    """The number of the checkpointed block that the node is in."""
    return node.meta.get("ac_graph_id")


def is_checkpointed(node: Node) -> bool:
    """Or marked by `never_save`. A node that is only marked by `never_recompute` is not."""
    policy = node.meta.get("recompute")
    return policy is not None and (policy is not CheckpointPolicy.MUST_SAVE or checkpoint_of(node) is not None)


def never_save(node: Node) -> None:
    """The backward pass computes the node again, if it needs it."""
    node.meta["recompute"] = CheckpointPolicy.PREFER_RECOMPUTE


def never_recompute(node: Node) -> None:
    """The backward pass gets the node, or something made of it, from the forward pass. A checkpoint's policy stands."""
    node.meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)


def share_between_checkpoints(node: Node) -> None:
    """The partitioner saves what passes from one block to a later one, but not what belongs to neither."""
    node.meta.pop("ac_graph_id", None)


def nested_region(node: Node) -> GraphModule | None:
    """The body that the node calls, if that is a `nested_compile_region`."""
    if not any(each is torch.ops.higher_order.invoke_subgraph for each in (node.target, *node.args[:2])):
        return None
    owner = node.graph.owning_module
    found = (getattr(owner, str(each.target), None) for each in node.all_input_nodes if each.op == "get_attr")
    return next((each for each in found if isinstance(each, GraphModule)), None)


def is_backward(node: Node) -> bool:
    """Whether autograd added the node. One that a backward graph computes again is not."""
    return node.meta.get("partitioner_tag") == "is_backward"


def constant_of(node: Node) -> torch.Tensor | None:
    """A tensor that the program spells out. Not a frozen weight, whose values are no part of Inductor's cache key."""
    if node.op != "get_attr" or not str(node.target).startswith("_tensor_constant"):
        return None
    tensor = getattr(node.graph.owning_module, str(node.target), None)
    tensor = tensor.constant if isinstance(tensor, FakeTensor) else tensor
    return tensor if type(tensor) is torch.Tensor and not tensor.is_meta else None


def values_of(constant: torch.Tensor) -> list[int]:
    with _disable_current_modes():
        return constant.flatten().tolist()
