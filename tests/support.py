"""What numeric tests share. Each is written once, and runs on the GPU if there is one."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from torch._inductor.codecache import PyCodeCache
from torch.utils._pytree import tree_leaves

import torch_mma_backend as mma
from torch_mma_backend.runtime import loader
from torch_mma_backend.runtime.check import compile_soon
from torch_mma_backend.runtime.kernels import GpuKernel, InterpretedKernel
from torch_mma_backend.runtime.module import module_for
from torch_mma_backend.targets import from_device

GPU = from_device(torch.cuda.get_device_properties()) if torch.cuda.is_available() else None
DEVICE = "cuda" if GPU else "cpu"
TOLERANCE = {torch.float16: 2e-3, torch.bfloat16: 1.6e-2, torch.float32: 1e-4, torch.float64: 1e-9}


def runnable(*targets):
    """The targets to run kernels for: these in the interpreter, or else the GPU's own."""
    return [GPU.name] if GPU else list(targets)


AMD, NVIDIA = runnable("gfx942")[0], runnable("sm_90")[0]
both_vendors = pytest.mark.parametrize("target", runnable("gfx942", "sm_90"))


def options_for(target, **options):
    """Our options by their short names, with coverage "all" unless given. `inductor` holds Inductor's."""
    inductor = options.pop("inductor", {})
    return {f"mma.{name}": value for name, value in {"target": target, "coverage": "all", **options}.items()} | inductor


def compiled(fn, target=AMD, dynamic=False, **options):
    return torch.compile(fn, backend="mma", dynamic=dynamic, options=options_for(target, **options))


def entries(fn, *args, target=AMD, dynamic=None, **options):
    """The report's entries. This compiles machine code; `findings` doesn't."""
    with torch.no_grad():
        return mma.explain(fn, *args, dynamic=dynamic, options=options_for(target, **options)).to_dict()["matmuls"]


def findings(fn, *args, target=AMD, dynamic=None, **options):
    """What the passes decide, as `Finding` records."""
    with mock.patch("torch_mma_backend.tools.explain.Report", lambda target, found: list(found)):
        return mma.explain(fn, *args, dynamic=dynamic, options=options_for(target, **options))


@contextmanager
def launches():
    """Yields a list that gains a `codegen.kernel.Kernel` for each launch of ours."""
    seen = []

    def spy(cls):
        original = cls.__getitem__

        def counted(self, grid):
            seen.append(self.kernel)
            return original(self, grid)

        return mock.patch.object(cls, "__getitem__", counted)

    with spy(InterpretedKernel), spy(GpuKernel):
        yield seen


def forget_kernels():
    """Make the next call choose and compile again. Loaded wrappers hold on to their kernels, so those go too."""
    for cached in (loader.load, module_for, compile_soon, PyCodeCache):
        cached.cache_clear()


def regions(kernels):
    """The launches that multiply, which leaves out split-K's second passes."""
    return [kernel for kernel in kernels if kernel.context.region.products]


def rand(*shape, dtype=torch.float32):
    return torch.randn(shape).to(DEVICE, dtype)


def whole(*shape, dtype=torch.float32, low=-2, high=2):
    """Small integers, whose sums are exact in any order."""
    return torch.randint(low, high + 1, shape).to(DEVICE, dtype)


def assert_same(got, want, exact=False):
    """Equal in dtype, shape and strides, and close in value."""
    for ours, eager in zip(tree_leaves(got), tree_leaves(want), strict=True):
        tolerance = 0 if exact else TOLERANCE.get(eager.dtype, 0)
        torch.testing.assert_close(ours, eager, rtol=tolerance, atol=tolerance, equal_nan=True)
        significant = [dim for dim, size in enumerate(eager.shape) if size > 1 and eager.numel()]
        assert [ours.stride(dim) for dim in significant] == [eager.stride(dim) for dim in significant]


def check(fn, *args, target=AMD, dynamic=False, exact=False, **options):
    """Assert that compiled `fn` equals eager and that our kernels ran. Returns those that multiply."""
    with torch.no_grad(), launches() as kernels:
        got = compiled(fn, target, dynamic, **options)(*args)
        assert_same(got, fn(*args), exact)
    assert kernels, "no generated kernel ran"
    return regions(kernels)
