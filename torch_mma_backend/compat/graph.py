"""What Inductor and the dispatcher know about a node."""

import torch
from torch._inductor import lowering
from torch._ops import HigherOrderOperator, OpOverload
from torch.fx import Node

__all__ = ["OpOverload"]

aten = torch.ops.aten

# Inductor has lowerings for these, but they end in a library call or a template.
_LIBRARY = {
    "mm", "addmm", "bmm", "baddbmm", "_int_mm", "_scaled_mm", "_scaled_mm_v2", "_grouped_mm", "_scaled_grouped_mm",
    "convolution", "_convolution", "convolution_backward",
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


def is_opaque(node: Node) -> bool:
    """Whether Inductor leaves the node to a call of its own, which reads and writes whole tensors."""
    target = node.target
    if not isinstance(target, OpOverload):
        return isinstance(target, HigherOrderOperator)
    if target.namespace not in ("aten", "prims") or op_name(node) in _LIBRARY:
        return True
    return target in lowering.fallbacks or target not in lowering.lowerings


def writes_memory(node: Node) -> bool:
    """Whether the node may change a tensor that exists already."""
    if isinstance(node.target, OpOverload):
        return node.target._schema.is_mutable
    return isinstance(node.target, HigherOrderOperator) and ("mutation" in op_name(node) or "effects" in op_name(node))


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
