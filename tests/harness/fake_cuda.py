"""Inductor's CUDA wrapper for a program, written with no GPU: fake tensors, and a stand-in H100."""

import re
from unittest import mock

import torch
from torch._inductor.graph import GraphLowering
from torch._subclasses import FakeTensorMode

from torch_mma_backend.compat.stand_in import device_properties, stand_in_gpu

H100 = device_properties("NVIDIA H100 80GB HBM3", 90, 132, 50 << 20, 232448)


class _Written(BaseException):
    pass


def wrapper(build, device=H100, **compile_arguments):
    """`build()` makes a function and its arguments, on "cuda". Returns the wrapper's text and the bytes it moves."""
    codegen = GraphLowering.codegen

    def stop(graph):
        raise _Written(codegen(graph)[0].value, graph.count_bytes()[0])

    torch.compiler.reset()
    with (
        stand_in_gpu(device),
        mock.patch.object(GraphLowering, "codegen", stop),
        torch._inductor.config.patch(force_disable_caches=True),
        torch.no_grad(),
    ):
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
