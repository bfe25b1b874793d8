"""A stand-in for a GPU, so that Inductor writes its CUDA wrapper on a machine that has none, or has another."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._guards import TracingContext, tracing
from torch._inductor import config, utils
from torch._inductor.fx_passes import pad_mm
from torch._inductor.runtime.hints import DeviceProperties
from torch.amp.autocast_mode import _enter_autocast
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import get_gradient_edge
from torch.fx import GraphModule, Node, traceback
from torch.fx.node import map_aggregate
from torch.nn import Parameter
from torch.utils import _triton
from torch.utils._device import _device_constructors
from torch.utils._python_dispatch import is_traceable_wrapper_subclass, transform_subclass
from triton.backends.compiler import GPUTarget
from triton.runtime.driver import driver

from ..errors import MmaError
from .dynamo import copied

Edge = tuple[Any, int]  # a node, and which of its forward operator's results
aten = torch.ops.aten
GPU, META = torch.device("cuda", 0), torch.device("meta")

_HALF = (torch.float16, torch.bfloat16)
_FLASH_HEAD = 256  # the widest head that flash attention takes
_BIAS_ALIGNMENT = 8


def device_properties(name: str, capability: int, units: int, l2_bytes: int, shared_bytes: int) -> SimpleNamespace:
    """Return what `torch.cuda.get_device_properties` would answer. A capability of 90 is sm_90."""
    return SimpleNamespace(
        name=name, gcnArchName=name, major=capability // 10, minor=capability % 10, multi_processor_count=units,
        L2_cache_size=l2_bytes, total_memory=80 << 30, regs_per_multiprocessor=65536, warp_size=32,
        max_threads_per_multi_processor=2048, max_threads_per_block=1024, shared_memory_per_block=49152,
        shared_memory_per_block_optin=shared_bytes, shared_memory_per_multiprocessor=shared_bytes + 1024,
    )  # fmt: skip


@contextmanager
def stand_in_gpu(properties: Any) -> Iterator[None]:
    """Answer Inductor's questions about the device. Nothing can allocate, launch or time, so tensors must be fake.

    It patches torch for the whole process, so no other thread should compile meanwhile.
    """
    capability = properties.major, properties.minor
    answers = {
        "torch.cuda.get_device_properties": properties,
        "torch.cuda._get_device_properties": properties,
        "torch.cuda.get_device_capability": capability,
        "torch.cuda.get_device_name": properties.name,
        "torch.cuda.is_bf16_supported": True,
        "torch.cuda.amp.common.amp_definitely_not_available": False,
        "torch._inductor.compile_fx._check_triton_bf16_support": None,
        "torch._inductor.scheduler.has_triton": True,
        "torch._inductor.fx_passes.pad_mm.has_triton": True,
        "torch._inductor.fx_passes.pad_mm.has_triton_for_device": True,
        "torch.utils._triton.has_triton": True,
    }
    if not torch.cuda.is_available():
        answers |= {"torch.cuda.current_device": 0, "torch.cuda.device_count": 1, "torch.cuda._lazy_init": None}
    target = GPUTarget("cuda", 10 * properties.major + properties.minor, 32)
    with ExitStack() as stack:
        stack.enter_context(_forgetting_the_device())
        if not torch.cuda.is_available():
            stack.enter_context(_autograd_without_a_driver())
        for name, answer in answers.items():
            stack.enter_context(mock.patch(name, _always(answer), create=True))
        stack.enter_context(mock.patch.object(driver, "_active", SimpleNamespace(get_current_target=_always(target))))
        stack.enter_context(mock.patch.object(pad_mm, "_should_pad", _would_pad))
        # Constant folding computes on the device.
        stack.enter_context(config.patch(joint_graph_constant_folding=False, compile_threads=1))
        yield


def _always(answer: object) -> Callable[..., object]:
    return lambda *args, **kwargs: answer


@contextmanager
def _forgetting_the_device() -> Iterator[None]:
    """torch remembers what a device answered. The stand-in and the real one must not get each other's answers."""
    from torch._dynamo.device_interface import caching_worker_device_properties

    functions = [DeviceProperties.create, utils.is_big_gpu, utils.get_max_num_sms, *vars(_triton).values()]
    caches = [function for function in functions if hasattr(function, "cache_clear")]
    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(caching_worker_device_properties, clear=True))
        for cached in caches:
            cached.cache_clear()
            stack.callback(cached.cache_clear)
        yield


def _would_pad(match: Any, lhs: torch.Tensor, rhs: torch.Tensor, *args: Any, **kwargs: Any) -> bool:
    """Inductor pads a matmul's operands if that wins a timing. We take it to win wherever rows are misaligned.

    Padding M alone aligns nothing, unless M is the contiguous dimension.
    """
    lengths = [lhs.shape[-1], rhs.shape[-1]]
    if isinstance(lhs.stride(-1), int) and lhs.stride(-1) != 1:
        lengths.append(lhs.shape[-2])
    alignment = pad_mm.get_alignment_size(lhs)
    return config.force_shape_pad or any(pad_mm.get_padded_length(length, alignment) for length in lengths)


@contextmanager
def _autograd_without_a_driver() -> Iterator[None]:
    """Let AOTAutograd trace the backward graph of fake CUDA tensors on a machine with no GPU.

    torch's engine asks the driver about streams before it starts. Its nodes don't, so this calls them in its order.
    """
    engine = torch.autograd._engine_run_backward

    def run(
        outputs: Sequence[Any], seeds: Sequence[Any], retain: bool, create: bool, inputs: Any, *rest: Any, **kw: Any
    ) -> Any:
        if not any(getattr(output, "is_cuda", False) for output in outputs):
            return engine(outputs, seeds, retain, create, inputs, *rest, **kw)
        with torch.set_grad_enabled(create):
            return _gradients(outputs, seeds, inputs)

    with mock.patch.object(torch.autograd, "_engine_run_backward", run):
        yield


def _gradients(outputs: Sequence[Tensor], seeds: Sequence[Tensor], inputs: Sequence[Tensor]) -> tuple[Any, ...]:
    sums: dict[Edge, Tensor] = {}

    def add(edge: Edge, gradient: Tensor) -> None:
        wanted = edge[0]._input_metadata[edge[1]]
        gradient = gradient.sum_to_size(wanted.shape).to(wanted.dtype)
        sums[edge] = sums[edge] + gradient if edge in sums else gradient

    ends = [_edge(tensor) for tensor in inputs]
    for output, seed in zip(outputs, seeds, strict=True):
        add(_edge(output), seed)
    for node in _between(outputs, ends):
        given = [sums.get((node, i)) for i in range(len(node._input_metadata))]
        with _traced_as_backward_of(node):
            for edge, gradient in zip(node.next_functions, _call(node, given), strict=True):
                if edge[0] is not None and gradient is not None:
                    add(edge, gradient)
    return tuple(sums.get(edge) for edge in ends)


@contextmanager
def _traced_as_backward_of(node: Any) -> Iterator[None]:
    """Do what AOTAutograd's hooks on the node would, which gives a gradient's operators their module's name."""
    traceback.set_grad_fn_seq_nr(node._sequence_nr())
    getattr(traceback, "_mark_autograd_backward", lambda: None)()
    try:
        yield
    finally:
        traceback.reset_grad_fn_seq_nr()
        getattr(traceback, "_reset_autograd_backward", lambda: None)()


def _edge(tensor: Tensor) -> Edge:
    edge = get_gradient_edge(tensor)
    return edge.node, edge.output_nr


def autograd_nodes(results: Sequence[Tensor]) -> list[Any]:
    """Return every node that the backward pass of these results may reach."""
    reached: dict[Any, None] = {}
    pending = [get_gradient_edge(result).node for result in results]
    while pending:
        if (node := pending.pop()) not in reached:
            reached[node] = None
            pending += (following for following, _ in node.next_functions if following is not None)
    return list(reached)


def _between(outputs: Sequence[Tensor], ends: Sequence[Edge]) -> list[Any]:
    """Return the nodes that lead from an output to an end, the latest of the forward pass first."""
    leading, found = {node for node, _ in ends}, []
    for node in sorted(autograd_nodes(outputs), key=lambda node: node._sequence_nr()):
        if any(following in leading for following, _ in node.next_functions):
            leading.add(node)
            found.append(node)
    return found[::-1]


def _call(node: Any, given: list[Tensor | None]) -> Sequence[Tensor | None]:
    """Return a gradient for each of the node's `next_functions`."""
    if not isinstance(node, BackwardCFunction):
        results = node(*given)
        return results if isinstance(results, tuple) else (results,)
    # An `autograd.Function` takes zeros for a missing gradient, and also answers for arguments that are no tensors.
    device = next((gradient.device for gradient in given if gradient is not None), None)
    filled = [
        torch.zeros(kind.shape, dtype=kind.dtype, device=device) if gradient is None else gradient
        for gradient, kind in zip(given, node._input_metadata, strict=True)  # type: ignore[attr-defined]
    ]
    results = node.apply(*filled)
    results = results if isinstance(results, tuple) else (results,)
    needed = (gradient for gradient, needs in zip(results, node.needs_input_grad, strict=False) if needs)
    return [None if following is None else next(needed) for following, _ in node.next_functions]


class Traced:
    """A graph from Dynamo, kept so that it can be moved to fake tensors on a GPU. It holds no real tensors."""

    def __init__(self, gm: GraphModule, inputs: Sequence[Any], devices: Sequence[torch.device]) -> None:
        # The type of device that stands for the GPU. Beside meta tensors, CPU tensors stay the host's.
        self._source = next((device.type for device in devices if device.type != "cpu"), "cpu")
        self._gm = copied(gm)
        self._context = TracingContext.get()
        self._grad = torch.is_grad_enabled()
        kind = "cuda" if self._source == "meta" else self._source
        self._autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        self._inputs = []
        for node, real in zip(gm.graph.find_nodes(op="placeholder"), inputs, strict=True):
            moves = isinstance(real, Tensor) and real.device.type == self._source and not _is_python_scalar(node)
            static = getattr(real, "_dynamo_static_input_type", None)
            example = node.meta["example_value"] if moves else real
            self._inputs.append(_Input(example, moves, isinstance(real, Parameter), static))

    def on_meta(self, args: Sequence[Any]) -> list[Any]:
        """Return a call's arguments, with meta tensors for those that stand for the GPU's."""
        pairs = zip(args, self._inputs, strict=True)
        return [like(arg, META) if known.moves and _is_strided(arg) else arg for arg, known in pairs]

    @contextmanager
    def on_gpu(self) -> Iterator[tuple[GraphModule, list[Any]]]:
        """Yield a copy of the graph and its inputs on "cuda", with the symbolic sizes and the state of its trace."""
        if [*self._gm.parameters(), *self._gm.buffers()] and config.freezing:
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


def _move(node: Node, source: str) -> None:
    def moved(value: Any) -> Any:
        if isinstance(value, torch.device) and value.type == source:
            return GPU
        names_device = isinstance(value, str) and value == source and node.target in ("to", _enter_autocast)
        return "cuda" if names_device else value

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
    """Call the fused kernel that torch would choose on a GPU. With none to ask, torch takes attention apart."""
    if torch.is_autocast_enabled("cuda"):
        query, key, value = (tensor.to(torch.get_autocast_dtype("cuda")) for tensor in (query, key, value))
    tensors, head = (query, key, value), query.shape[-1]
    if query.dim() != 4 or query.dtype not in (*_HALF, torch.float32) or head % (16 // query.itemsize):
        unfused: Callable[..., tuple[Tensor, ...]] = aten._scaled_dot_product_attention_math
        return unfused(*tensors, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)[0]
    if attn_mask is None and query.dtype in _HALF and head == value.shape[-1] <= _FLASH_HEAD:
        return aten._scaled_dot_product_flash_attention(*tensors, dropout_p, is_causal, scale=scale)[0]
    if enable_gqa:
        key, value = (tensor.repeat_interleave(query.shape[1] // tensor.shape[1], 1) for tensor in (key, value))
    bias = None if attn_mask is None else _bias(attn_mask, query.dtype).expand(*query.shape[:-1], key.shape[-2])
    trains = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    efficient: Callable[..., tuple[Tensor, ...]] = aten._scaled_dot_product_efficient_attention
    return efficient(query, key, value, bias, trains, dropout_p, is_causal, scale=scale)[0]


def _bias(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the mask as numbers to add, with aligned rows."""
    bias = (torch.where(mask, 0.0, -torch.inf) if mask.dtype is torch.bool else mask).to(dtype)
    length = bias.shape[-1]
    if isinstance(length, int) and length % _BIAS_ALIGNMENT:
        return torch.nn.functional.pad(bias, (0, -length % _BIAS_ALIGNMENT))[..., :length]
    return bias
