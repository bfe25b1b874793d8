"""A stand-in for a GPU, so that Inductor writes its CUDA wrapper on a machine that has none, or has another."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._inductor import config, utils
from torch._inductor.fx_passes import joint_graph, pad_mm
from torch._inductor.runtime.hints import DeviceProperties
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import get_gradient_edge
from torch.fx import traceback
from torch.fx.experimental import proxy_tensor
from torch.fx.node import map_aggregate
from torch.overrides import TorchFunctionMode
from torch.utils import _triton
from triton.backends.compiler import GPUTarget
from triton.runtime.driver import driver

Edge = tuple[Any, int]  # a node, and which of its forward operator's results
aten = torch.ops.aten
GPU, META = torch.device("cuda", 0), torch.device("meta")

_HALF = (torch.float16, torch.bfloat16)
_FLASH_HEAD = 256  # the widest head that flash attention takes
_BIAS_ALIGNMENT = 8
_BUS_BITS = 4096  # any width will do: with two transfers in a clock of so many kHz, it gives the bandwidth


def device_properties(
    name: str, capability: int, units: int, l2_bytes: int, shared_bytes: int, bandwidth: float = 3.35e12
) -> SimpleNamespace:
    """Return what `torch.cuda.get_device_properties` would answer. A capability of 90 is sm_90."""
    return SimpleNamespace(
        name=name, gcnArchName=name, major=capability // 10, minor=capability % 10, multi_processor_count=units,
        L2_cache_size=l2_bytes, total_memory=80 << 30, regs_per_multiprocessor=65536, warp_size=32,
        max_threads_per_multi_processor=2048, max_threads_per_block=1024, shared_memory_per_block=49152,
        shared_memory_per_block_optin=shared_bytes, shared_memory_per_multiprocessor=shared_bytes + 1024,
        memory_bus_width=_BUS_BITS, memory_clock_rate=int(bandwidth * 8 / _BUS_BITS / 2e3), is_integrated=0,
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
        answers["torch._C._accelerator_getDefaultGenerator"] = _Generator()
    target = GPUTarget("cuda", 10 * properties.major + properties.minor, 32)
    with ExitStack() as stack:
        stack.enter_context(_forgetting_the_device())
        if not torch.cuda.is_available():
            stack.enter_context(_autograd_without_a_driver())
            stack.enter_context(_folding_on_the_host())
            stack.enter_context(mock.patch.object(torch.cuda, "default_generators", (_Generator(),)))
            # Tracing would compute with a constant of one element, such as `torch.tensor([-1])`, on the device.
            stack.enter_context(mock.patch.object(proxy_tensor, "CONSTANT_NUMEL_LIMIT", -1))
        for name, answer in answers.items():
            stack.enter_context(mock.patch(name, _always(answer), create=True))
        stack.enter_context(mock.patch.object(driver, "_active", SimpleNamespace(get_current_target=_always(target))))
        stack.enter_context(mock.patch.object(pad_mm, "_should_pad", _would_pad))
        stack.enter_context(config.patch(compile_threads=1))
        yield


def _always(answer: object) -> Callable[..., object]:
    return lambda *args, **kwargs: answer


def on_device(arguments: Any, source: str, device: torch.device) -> Any:
    """Return a call's arguments, with `device` in place of each device of the type `source`."""

    def moved(value: Any) -> Any:
        return device if isinstance(value, torch.device) and value.type == source else value

    return map_aggregate(arguments, moved)


class _Generator(torch.Generator):
    """Stands for the GPU's random state, which a graph takes as an input if it recomputes a dropout."""

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return GPU

    def clone_state(self) -> torch.Generator:
        return _Generator()


class _OnTheHost(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = on_device((args, kwargs or {}), "cuda", torch.device("cpu"))
        return func(*args, **kwargs)


def _folding_on_the_host() -> AbstractContextManager[Any]:
    """Inductor finds the tensors that hold one value throughout, such as a factor of 1, by computing an element."""
    fold = joint_graph.constant_fold_uniform_value

    def fold_on_the_host(gm: Any) -> None:
        with _OnTheHost():
            fold(gm)

    return mock.patch.object(joint_graph, "constant_fold_uniform_value", fold_on_the_host)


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


def fused_attention(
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
