"""Moves a graph that Dynamo traced on CPU or meta tensors to fake tensors on a GPU."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._guards import TracingContext, tracing
from torch._inductor import config as inductor_config
from torch.amp.autocast_mode import _enter_autocast
from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate
from torch.nn import Parameter
from torch.utils._device import _device_constructors
from torch.utils._python_dispatch import is_traceable_wrapper_subclass, transform_subclass

from ..errors import MmaError
from .dynamo import copied

aten = torch.ops.aten
GPU, META = torch.device("cuda", 0), torch.device("meta")

_HALF = (torch.float16, torch.bfloat16)
_FLASH_HEAD = 256  # the widest head that flash attention takes
_BIAS_ALIGNMENT = 8


class Traced:
    """A graph from Dynamo, kept so that it can be compiled for a GPU later. It holds none of the program's tensors."""

    def __init__(self, gm: GraphModule, inputs: Sequence[Any], devices: Sequence[torch.device]) -> None:
        # The type of device that stands for the GPU. Beside meta tensors, CPU tensors stay the host's.
        self._source = next((each.type for each in devices if each.type != "cpu"), "cpu")
        self._gm, self._context, self._grad = copied(gm), TracingContext.get(), torch.is_grad_enabled()
        kind = "cuda" if self._source == "meta" else self._source
        self._autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        self._inputs = []
        for node, real in zip(gm.graph.find_nodes(op="placeholder"), inputs, strict=True):
            moves = isinstance(real, Tensor) and real.device.type == self._source and not _is_python_scalar(node)
            static = getattr(real, "_dynamo_static_input_type", None)
            self._inputs.append(
                _Input(node.meta["example_value"] if moves else real, moves, isinstance(real, Parameter), static)
            )

    def on_meta(self, args: Sequence[Any]) -> list[Any]:
        """A call's arguments, with meta tensors for those that stand for the GPU's."""
        pairs = zip(args, self._inputs, strict=True)
        return [like(arg, META) if each.moves and _is_strided(arg) else arg for arg, each in pairs]

    @contextmanager
    def on_gpu(self) -> Iterator[tuple[GraphModule, list[Any]]]:
        """A copy of the graph and its inputs on "cuda", with the same symbolic sizes, in the state of its trace."""
        if [*self._gm.parameters(), *self._gm.buffers()] and inductor_config.freezing:
            raise MmaError("Freezing folds the weights on the device, so a frozen graph can't be counted.")
        moved, mode = copied(self._gm), self._context.fake_mode
        assert mode and mode.shape_env
        for module in moved.modules():
            if isinstance(module, GraphModule):
                for node in module.graph.nodes:
                    _move(node, self._source)
                module.recompile()
        with (
            tracing(self._context),
            mode.shape_env.suppress_guards(),  # Dynamo is done with them
            torch.set_grad_enabled(self._grad),
            torch.autocast("cuda", self._autocast, enabled=self._autocast is not None),
        ):
            with mode:
                fakes = [each.on_gpu() if each.moves else each.value for each in self._inputs]
            yield moved, fakes


@dataclass(frozen=True)
class _Input:
    value: Any
    moves: bool
    is_parameter: bool
    static: str | None  # Dynamo's mark for a tensor whose address doesn't change

    def on_gpu(self) -> Tensor:
        fake = like(self.value, GPU)
        if self.is_parameter:
            fake = Parameter(fake, fake.requires_grad)
        if self.static:
            fake._dynamo_static_input_type = self.static  # type: ignore[attr-defined]
        return fake


def _is_python_scalar(placeholder: Node) -> bool:
    """Dynamo passes a float that may change as a 0-d CPU tensor."""
    return bool(getattr(placeholder.meta.get("grapharg"), "pass_arg_as_tensor", False))


def _is_strided(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested


def like(tensor: Tensor, device: torch.device) -> Tensor:
    """An empty tensor of the same layout and subclass, which needs a gradient if this one does."""
    with torch.no_grad():
        if is_traceable_wrapper_subclass(tensor):
            made = transform_subclass(tensor, lambda name, inner: like(inner, device))
        else:
            made = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)
    made.requires_grad_(tensor.requires_grad)
    return made if tensor.is_leaf else _NotALeaf.apply(made)


class _NotALeaf(torch.autograd.Function):
    """A graph may write to an input that needs a gradient, but not to a leaf."""

    @staticmethod
    def forward(context: Any, tensor: Tensor) -> Tensor:
        return tensor.detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return gradient


def _move(node: Node, source: str) -> None:
    def moved(value: Any) -> Any:
        if isinstance(value, torch.device) and value.type == source:
            return GPU
        return (
            "cuda" if isinstance(value, str) and value == source and node.target in ("to", _enter_autocast) else value
        )

    node.args, node.kwargs = map_aggregate((node.args, node.kwargs), moved)
    result = node.meta.get("example_value")
    makes = node.target in _device_constructors() or "device" in node.kwargs
    if makes and isinstance(result, Tensor) and result.device.type == source:
        node.update_kwarg("device", GPU)
    elif node.target is torch.nn.functional.scaled_dot_product_attention:
        node.target = _attention
    elif node.op == "call_method" and node.target == source:
        node.target, node.args = "to", (node.args[0], GPU)  # x.cpu()


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """The fused kernel that torch would choose on a GPU. With none to ask, it takes attention apart."""
    if torch.is_autocast_enabled("cuda"):
        query, key, value = (each.to(torch.get_autocast_dtype("cuda")) for each in (query, key, value))
    tensors, head = (query, key, value), query.shape[-1]
    if query.dim() != 4 or query.dtype not in (*_HALF, torch.float32) or head % (16 // query.itemsize):
        unfused: Callable[..., tuple[Tensor, ...]] = aten._scaled_dot_product_attention_math
        return unfused(*tensors, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)[0]
    if attn_mask is None and query.dtype in _HALF and head == value.shape[-1] <= _FLASH_HEAD:
        return aten._scaled_dot_product_flash_attention(*tensors, dropout_p, is_causal, scale=scale)[0]
    if enable_gqa:
        key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], 1) for each in (key, value))
    bias = None if attn_mask is None else _bias(attn_mask, query.dtype).expand(*query.shape[:-1], key.shape[-2])
    trains = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
    efficient: Callable[..., tuple[Tensor, ...]] = aten._scaled_dot_product_efficient_attention
    return efficient(query, key, value, bias, trains, dropout_p, is_causal, scale=scale)[0]


def _bias(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """The mask as numbers to add, with aligned rows."""
    bias = (torch.where(mask, 0.0, -torch.inf) if mask.dtype is torch.bool else mask).to(dtype)
    length = bias.shape[-1]
    if isinstance(length, int) and length % _BIAS_ALIGNMENT:
        return torch.nn.functional.pad(bias, (0, -length % _BIAS_ALIGNMENT))[..., :length]
    return bias
