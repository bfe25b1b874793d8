"""A stand-in for a GPU, so that Inductor writes its CUDA wrapper on a machine that has none, or has another."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch._inductor import config, utils
from torch._inductor.fx_passes import pad_mm
from torch._inductor.runtime.hints import DeviceProperties
from torch.utils import _triton
from triton.backends.compiler import GPUTarget
from triton.runtime.driver import driver

from .autograd import without_a_driver


def device_properties(name: str, capability: int, units: int, l2_bytes: int, shared_bytes: int) -> SimpleNamespace:
    """What `torch.cuda.get_device_properties` would answer. A capability of 90 is sm_90."""
    return SimpleNamespace(
        name=name, gcnArchName=name, major=capability // 10, minor=capability % 10, multi_processor_count=units,
        L2_cache_size=l2_bytes, total_memory=80 << 30, regs_per_multiprocessor=65536, warp_size=32,
        max_threads_per_multi_processor=2048, max_threads_per_block=1024, shared_memory_per_block=49152,
        shared_memory_per_block_optin=shared_bytes, shared_memory_per_multiprocessor=shared_bytes + 1024,
    )  # fmt: skip


@contextmanager
def stand_in_gpu(properties: Any) -> Iterator[None]:
    """Answers Inductor's questions about the device. It can't allocate, launch or time, so tensors must be fake.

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
            stack.enter_context(without_a_driver())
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
    caches = [each for each in functions if hasattr(each, "cache_clear")]
    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(caching_worker_device_properties, clear=True))
        for each in caches:
            each.cache_clear()
            stack.callback(each.cache_clear)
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
