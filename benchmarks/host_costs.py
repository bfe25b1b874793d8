"""What we cost on the host, which needs no GPU: a launch, the passes, and a cold compile.

Run `python -m benchmarks.host_costs` in a checkout.
"""

import gc
import os
import tempfile
import time
import timeit
from contextlib import suppress
from functools import partial
from typing import Any
from unittest import mock

import torch
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from tests.harness import libcuda
from tests.harness.built import spec_for
from tests.harness.stand_in import stand_in_driver
from tests.programs.regions import ROWS, product
from tests.support import findings
from torch_mma_backend.ir import codec
from torch_mma_backend.passes import pipeline
from torch_mma_backend.runtime import autotune, loader
from torch_mma_backend.runtime.check import compile_and_check
from torch_mma_backend.runtime.kernels import TooLarge
from torch_mma_backend.runtime.module import module_for
from torch_mma_backend.targets import TARGETS
from torch_mma_backend.tools.workloads.decoders import Block

_CALLS = 20_000


def launch_microseconds(target: str, dynamic: bool) -> tuple[float, float]:
    """Times a launch from Inductor's wrapper to the driver, and the same kernel through `JITFunction[grid]`."""
    spec = spec_for(product(ROWS if dynamic else 16, 8192, 256, epilogue=("bias", "residual")), target)
    shapes = (16, 256), (8192, 256), (8192,), (16, 8192), (16, 8192)
    args: list[Any] = [*(torch.empty(shape, dtype=torch.bfloat16) for shape in shapes), *[16] * dynamic]
    variant = next(variant for variant in spec.plan.variants if variant.covers((("m", 16),)))
    (kernel,) = module_for(spec).kernels(variant.schedule)
    rest = {"first_program": 0, "INDEX": tl.int32}
    passed = [*args, *(rest[parameter.name] for parameter in kernel.kernel.parameters if parameter.name in rest)]
    grid = (1,)
    options = kernel.kernel.options
    with stand_in_driver(target, TARGETS[target].arch.shared_bytes, record=False):
        run = loader.load(codec.dumps(spec))
        calls = (lambda: run(*args), lambda: kernel.function[grid](*passed, **options))
        ours, theirs = (1e6 * min(timeit.repeat(call, number=_CALLS, repeat=7)) / _CALLS for call in calls)
    return ours, theirs


def tma_launch_microseconds() -> dict[str, float]:
    """Times a launch through Triton's C launcher to a stand-in libcuda, which stays loaded for good."""
    with tempfile.TemporaryDirectory() as folder:
        libcuda.install(folder)
        spec = spec_for(product(4096, 4096, 1024), "sm_90")
        (variant,) = spec.plan.variants
        assert variant.unaligned
        args = [torch.empty(4096, width, dtype=torch.bfloat16) for width in (1024, 1024, 4096)]
        module = module_for(spec)

        def microseconds(schedule: Any) -> float:
            call = partial(module.launch(schedule), *args)
            return 1e6 * min(timeit.repeat(call, timer=time.process_time, number=_CALLS, repeat=3)) / _CALLS

        times = {"pointers": microseconds(variant.unaligned), "kept descriptors": microseconds(variant.schedule)}
        with mock.patch.dict(module.namespace, TensorDescriptor=TensorDescriptor):
            return times | {"new descriptors": microseconds(variant.schedule)}


def transformer(layers: int) -> list[Any]:
    """Returns a stack of decoder layers, and its argument."""
    with torch.device("meta"):
        return [torch.nn.Sequential(*(Block(512) for _ in range(layers))), torch.empty(1, 64, 512)]


def unrolled_loop(steps: int) -> list[Any]:
    """Returns a recurrent layer, which reads its inputs from one tensor and stacks its states, and its arguments."""

    def recur(inputs: torch.Tensor, state: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        states = []
        for step in range(steps):
            state = (inputs[step] + state @ weight + bias).tanh()
            states.append(state)
        return torch.stack(states)

    return [recur, *(torch.empty(shape, device="meta") for shape in [(steps, 8, 64), (8, 64), (64, 64), (64,)])]


def pass_seconds(program: list[Any]) -> float:
    """Times our passes, which include generating each distinct kernel's source."""
    spent = []
    module_for.cache_clear()

    def timed(original: Any, *args: Any, **kwargs: Any) -> None:
        gc.disable()  # a collection's time follows the whole process's heap
        start = time.process_time()
        original(*args, **kwargs)
        spent.append(time.process_time() - start)
        gc.enable()

    passes = {
        name: partial(timed, getattr(pipeline, name)) for name in ("before_joint", "after_joint", "after_autograd")
    }
    with mock.patch.multiple(pipeline, **passes), torch.no_grad():
        findings(*program, target="sm_90")
    return sum(spent)


def cold_compile_seconds(target: str, tokens: int) -> tuple[int, float, float]:
    """Counts a layer's distinct regions, and times the compile of their planned kernels, then of all candidates."""
    with torch.device("meta"), torch.no_grad():
        model = Block(4096).bfloat16()
        x = torch.empty(1, tokens, 4096, dtype=torch.bfloat16)
        specs = dict.fromkeys(found.spec for found in findings(model, x, target=target) if found.spec)
    ranges = [(spec, variant) for spec in specs for variant in spec.plan.variants]
    with tempfile.TemporaryDirectory() as empty, mock.patch.dict(os.environ, TRITON_CACHE_DIR=empty):
        start = _processor_seconds()
        planned = [compile_and_check(spec, variant).schedule for spec, variant in ranges]
        middle = _processor_seconds()
        for (spec, variant), first in zip(ranges, planned, strict=True):
            for schedule in autotune.candidates(spec, variant, first):
                with suppress(TooLarge):
                    module_for(spec, variant, schedule).machine_code(schedule)
        return len(specs), middle - start, _processor_seconds() - start


def _processor_seconds() -> float:
    """Returns the processor time of this process and of its assemblers."""
    return sum(os.times()[:4])


if __name__ == "__main__":
    for target in "sm_90", "gfx942":
        for dynamic in False, True:
            ours, theirs = launch_microseconds(target, dynamic)
            print(f"{target}, {dynamic=}: {ours:.2f} us against {theirs:.2f} us: {ours / theirs:.2f}")
    for program, unit, sizes in (transformer, "layers", (4, 40)), (unrolled_loop, "unrolled steps", (100, 1000)):
        few, many = (min(pass_seconds(program(size)) for _ in range(3)) for size in sizes)
        print(f"Passes: {few:.3f} s for {sizes[0]} {unit} and {many:.3f} s for {sizes[1]}: {many / few:.1f} times")
    for target in "sm_90", "gfx942":
        for tokens in 16, 2048:
            regions, one, three = cold_compile_seconds(target, tokens)
            print(f"Cold compile, {target}, {tokens} tokens, {regions} regions: {one:.1f} s; of three, {three:.1f} s")
    for passed, microseconds in tma_launch_microseconds().items():
        print(f"sm_90, through the C launcher, with three {passed}: {microseconds:.2f} us")
