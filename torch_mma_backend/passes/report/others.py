"""Arithmetic that is no matmul to us. A report counts it, so that our share is one of the whole program."""

from torch.fx import Node

from ...compat import graph as ops
from ...ir.sizes import normal, prod
from ...runtime.history import Finding
from ..graph.nodes import aten_name, fake
from ..graph.scope import Scope
from ..match.matmuls import is_contraction
from .origin import module_of


def other_finding(node: Node, scope: Scope) -> Finding | None:
    """A convolution or a fused attention, with the sizes of a matmul that has as many FLOPs."""
    name = ops.op_name(node)
    if aten_name(node) in ("convolution", "convolution_backward") and not is_contraction(node):
        return _convolution(node, scope)
    is_torchs = bool(aten_name(node)) and name.startswith("_scaled_dot_product")
    return _attention(node, scope) if is_torchs or name.startswith("flex_attention") else None


def _convolution(node: Node, scope: Scope) -> Finding:
    image, weight = (_tensor(node, name) for name in ("input", "weight"))
    result, passes = node, 1
    reason = "a convolution with windows that overlap, padding or groups is the vendor's"
    if aten_name(node) == "convolution_backward":
        wanted = ops.argument(node, "output_mask")
        assert isinstance(wanted, list | tuple)
        result, passes = _tensor(node, "grad_output"), sum(wanted[:2])
        reason = "a convolution's gradients are the vendor's"
    # Each place of the result, or of a transposed convolution's input, meets the whole weight once.
    images, _, *places = scope.shape(image if ops.argument(node, "transposed") else result)
    n, *window = scope.shape(weight)
    return Finding(
        f"aten.{aten_name(node)}", passes, prod([images, *places]), n, prod(window), _dtype(image),
        False, reason, _modules(node), kind="convolution",
    )  # fmt: skip


def _attention(node: Node, scope: Scope) -> Finding:
    """The forward pass has two products. The backward has five, since it computes the scores again."""
    name = ops.op_name(node)
    if aten_name(node):
        query, key, value = (_tensor(node, each) for each in ("query", "key", "value"))
    else:
        query, key, value = (each for each in node.args[:3] if isinstance(each, Node))
    *heads, rows, depth = scope.shape(query)
    width = scope.shape(value)[-1]
    k = normal(3 * depth + 2 * width if "backward" in name else depth + width)
    return Finding(
        f"aten.{name.replace('_for_cpu', '')}" if aten_name(node) else name, prod(heads), rows, scope.shape(key)[-2], k,
        _dtype(query), False, "attention has a fused kernel of its own", _modules(node), kind="attention",
    )  # fmt: skip


def _tensor(node: Node, name: str) -> Node:
    found = ops.argument(node, name)
    assert isinstance(found, Node)
    return found


def _dtype(node: Node) -> str:
    return str(fake(node).dtype).removeprefix("torch.")


def _modules(node: Node) -> tuple[str, ...]:
    return tuple(filter(None, [module_of(node)]))
