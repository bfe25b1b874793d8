"""Dynamo's graphs on their way to a stand-in GPU, and tracing in which meta tensors pose as that GPU's."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._dynamo import trace_rules
from torch._dynamo import utils as dynamo_utils
from torch._guards import TracingContext, tracing
from torch._inductor import config
from torch._subclasses.meta_utils import MetaTensorDescriber
from torch.amp.autocast_mode import _enter_autocast
from torch.fx import GraphModule, Node
from torch.nn import Parameter
from torch.nn.functional import scaled_dot_product_attention
from torch.utils._device import _device_constructors
from torch.utils._python_dispatch import is_traceable_wrapper_subclass, transform_subclass

from ..errors import MmaError
from .dynamo import constant_floats, copied
from .stand_in import GPU, META, fused_attention, on_device, stand_in_gpu


class MetaTensorFound(BaseException):
    """Ends a trace. Dynamo would catch an `Exception`."""


def stopping_at_meta_tensors() -> AbstractContextManager[Any]:
    """Raise `MetaTensorFound` as soon as Dynamo meets a meta tensor, wherever the program keeps it."""

    def stop(description: Any) -> None:
        raise MetaTensorFound

    return _describing_meta_tensors(stop)


@contextmanager
def meta_tensors_as_gpus(properties: Any) -> Iterator[None]:
    """Have Dynamo see meta tensors as those of a GPU with these properties, so that it traces what would run there.

    On the meta device itself autocast does nothing, a loss has no gradient, attention is taken apart, and a library's
    test of `x.is_cuda` takes the other branch. Here autocast for the CPU counts as the GPU's too, since torch turns
    autocast for "cuda" off on a machine that has none.
    """
    run_node = dynamo_utils.run_node
    make_autocast = torch.autocast.__init__

    def run_on_gpu(tracer: Any, node: Node, args: Any, kwargs: Any, module: Any) -> Any:
        if node.target is scaled_dot_product_attention:
            return fused_attention(*args, **kwargs)
        return run_node(tracer, node, *_moved(node, (args, kwargs), "meta", GPU), module)

    @functools.wraps(make_autocast)
    def autocast_on_gpu(self: Any, device_type: str, *args: Any, **kwargs: Any) -> None:
        make_autocast(self, "cuda", *args, **kwargs)

    trace_rules.get_torch_obj_rule_map()  # it remembers torch's functions, which must not be the stand-ins
    kind = "cuda" if torch.is_autocast_enabled("cuda") else "cpu"
    with (
        stand_in_gpu(properties),
        torch.autocast("cuda", torch.get_autocast_dtype(kind), enabled=torch.is_autocast_enabled(kind)),
        _describing_meta_tensors(partial(replace, device=GPU)),
        mock.patch.object(dynamo_utils, "run_node", run_on_gpu),
        mock.patch.object(torch.autocast, "__init__", autocast_on_gpu),
    ):
        yield


def _describing_meta_tensors(change: Callable[[Any], Any]) -> AbstractContextManager[Any]:
    """Change the description from which torch makes a meta tensor's fake one."""
    describe = MetaTensorDescriber.describe_tensor

    def described(*args: Any, **kwargs: Any) -> Any:
        description = describe(*args, **kwargs)
        return change(description) if description.device.type == "meta" else description

    return mock.patch.object(MetaTensorDescriber, "describe_tensor", described)


def on_meta_tensors(gm: GraphModule) -> Callable[..., Any]:
    """Return what runs a graph of `meta_tensors_as_gpus` on the real tensors. Its results have autocast's types."""

    def move(node: Node) -> None:
        node.args, node.kwargs = _moved(node, (node.args, node.kwargs), "cuda", META)

    eager = copied(gm)
    _rewrite(eager, move)
    outputs: Any = gm.graph.output_node().args[0]
    examples = [node.meta.get("example_value") if isinstance(node, Node) else None for node in outputs]

    def run(*args: Any) -> list[Any]:
        pairs = zip(eager(*args), examples, strict=True)
        return [result.to(example.dtype) if isinstance(example, Tensor) else result for result, example in pairs]

    return run


class Traced:
    """A graph from Dynamo, kept so that it can be moved to fake tensors on a GPU. It holds no real tensors."""

    def __init__(self, gm: GraphModule, inputs: Sequence[Any], devices: Sequence[torch.device]) -> None:
        # The type of device that stands for the GPU. Beside meta tensors, CPU tensors stay the host's.
        kinds = {device.type for device in devices}
        self._source = "meta" if "meta" in kinds else min(kinds - {"cpu"}, default="cpu")
        self._gm = copied(gm)
        self._context = TracingContext.get()
        self._grad = torch.is_grad_enabled()
        kind = "cuda" if self._source == "meta" else self._source
        self._autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        placeholders = gm.graph.find_nodes(op="placeholder")
        self.has_floats = any(map(_is_python_scalar, placeholders))
        self.is_dynamic = any(isinstance(node.meta.get("example_value"), torch.SymInt) for node in placeholders)
        self._inputs = []
        for node, real in zip(placeholders, inputs, strict=True):
            moves = isinstance(real, Tensor) and real.device.type == self._source and not _is_python_scalar(node)
            static = getattr(real, "_dynamo_static_input_type", None)
            example = node.meta["example_value"] if moves else real
            self._inputs.append(_Input(example, moves, isinstance(real, Parameter), static))

    @property
    def is_meta(self) -> bool:
        return self._source == "meta"

    def on_meta(self, args: Sequence[Any]) -> list[Any]:
        """Return a call's arguments, with meta tensors for those that stand for the GPU's."""
        pairs = zip(args, self._inputs, strict=True)
        return [like(arg, META) if known.moves and _is_strided(arg) else arg for arg, known in pairs]

    @contextmanager
    def on_gpu(self, *, may_retrace: bool = False) -> Iterator[tuple[GraphModule, list[Any]]]:
        """Yield a copy of the graph and its inputs on "cuda", with the symbolic sizes and the state of its trace.

        Only while Dynamo waits for its backend may a compilation have it trace again, with floats as constants.
        """
        if [*self._gm.parameters(), *self._gm.buffers()] and config.freezing:
            raise MmaError("Freezing folds the weights on the device, so a frozen graph can't be counted.")
        moved, mode = copied(self._gm), self._context.fake_mode
        assert mode and mode.shape_env
        _rewrite(moved, partial(_move_to_gpu, source=self._source))
        with (
            tracing(self._context),
            mode.shape_env.suppress_guards(),  # Dynamo is done with them
            nullcontext() if may_retrace else constant_floats(map(str, mode.shape_env.var_to_range)),
            torch.set_grad_enabled(self._grad),
            torch.autocast("cuda", self._autocast, enabled=self._autocast is not None),
        ):
            with mode:
                fakes = [known.on_gpu() if known.moves else known.value for known in self._inputs]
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
    """Whether the input is a float that may change, which Dynamo passes as a 0-d CPU tensor."""
    return bool(getattr(placeholder.meta.get("grapharg"), "pass_arg_as_tensor", False))


def _is_strided(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested


def like(tensor: Tensor, device: torch.device) -> Tensor:
    """Return an empty tensor of the same layout and subclass, which needs a gradient if this one does."""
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


def _rewrite(gm: GraphModule, change: Callable[[Node], None]) -> None:
    for module in gm.modules():
        if isinstance(module, GraphModule):
            for node in module.graph.nodes:
                change(node)
            module.recompile()


def _moved(node: Node, arguments: tuple[Any, Any], source: str, device: torch.device) -> tuple[Any, Any]:
    """Return a node's arguments and keywords, with `device` for each device of the type `source`, or for its name."""
    args, kwargs = on_device(arguments, source, device)
    if node.target == "to":
        args = tuple(device if isinstance(value, str) and value == source else value for value in args)
    if isinstance(name := kwargs.get("device"), str) and name == source:
        kwargs = {**kwargs, "device": device}
    return args, kwargs


def _move_to_gpu(node: Node, source: str) -> None:
    node.args, node.kwargs = _moved(node, (node.args, node.kwargs), source, GPU)
    result = node.meta.get("example_value")
    makes = node.target in _device_constructors() or "device" in node.kwargs
    if makes and isinstance(result, Tensor) and result.device.type == source:
        node.update_kwarg("device", GPU)
    elif node.target is _enter_autocast and source in (node.args[0], "meta"):
        node.update_arg(0, "cuda")
    elif node.target is scaled_dot_product_attention:
        node.target = fused_attention
    elif node.op == "call_method" and node.target == source:
        node.target, node.args = "to", (node.args[0], GPU)  # x.cpu()
