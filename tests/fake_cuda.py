"""Inductor's CUDA wrapper for a program, written with no GPU: fake tensors, and a stand-in H100."""

import re
from contextlib import ExitStack
from types import SimpleNamespace
from unittest import mock

import torch
from torch._inductor.graph import GraphLowering
from torch._subclasses import FakeTensorMode

from tests.stand_in import stand_in_driver

H100 = SimpleNamespace(
    name="NVIDIA H100 80GB HBM3", gcnArchName="NVIDIA H100 80GB HBM3", major=9, minor=0, multi_processor_count=132,
    L2_cache_size=50 << 20, total_memory=80 << 30, regs_per_multiprocessor=65536, warp_size=32,
    max_threads_per_multi_processor=2048, max_threads_per_block=1024, shared_memory_per_block=49152,
    shared_memory_per_block_optin=232448, shared_memory_per_multiprocessor=233472,
)  # fmt: skip


class _Written(BaseException):
    pass


def wrapper(build, device=H100, **compile_arguments):
    """`build()` makes a function and its arguments, on "cuda". Returns the wrapper's text and the bytes it moves."""
    codegen = GraphLowering.codegen

    def stop(graph):
        raise _Written(codegen(graph)[0].value, graph.count_bytes()[0])

    answers = {
        "get_device_properties": device, "_get_device_properties": device,
        "get_device_capability": (device.major, device.minor), "current_device": 0,
        "get_device_name": device.name, "device_count": 1, "_lazy_init": None,
    }  # fmt: skip
    torch.compiler.reset()
    with ExitStack() as stack:
        for name, answer in answers.items():
            stack.enter_context(
                mock.patch.object(torch.cuda, name, lambda *args, answer=answer, **kwargs: answer, create=True)
            )
        stack.enter_context(stand_in_driver("sm_90", H100.shared_memory_per_block_optin))
        stack.enter_context(mock.patch("torch._inductor.compile_fx._check_triton_bf16_support"))
        stack.enter_context(mock.patch.object(GraphLowering, "codegen", stop))
        for home in "torch._inductor.scheduler", "torch.utils._triton":
            stack.enter_context(mock.patch(f"{home}.has_triton", return_value=True))
        stack.enter_context(
            torch._inductor.config.patch(shape_padding=False, force_disable_caches=True, compile_threads=1)
        )
        stack.enter_context(torch.no_grad())
        with FakeTensorMode(allow_non_fake_inputs=True):
            fn, args = build()
        try:
            torch.compile(fn, fullgraph=True, **compile_arguments)(*args)
        except _Written as written:
            return written.args
    raise AssertionError("Inductor wrote no wrapper")


def launch_count(text):
    calls = (
        re.split(r"def (?:partition_0|call)\(", text, maxsplit=1)[1]
        .partition("def benchmark_compiled_module")[0]
        .partition("def get_args")[0]
    )
    return len(
        re.findall(
            r"^\s+(?:\w+\.run\(|extern_kernels\.|mma_region_\d+\(|\w+ = (?:torch\.ops|extern_kernels)\.)", calls, re.M
        )
    )
