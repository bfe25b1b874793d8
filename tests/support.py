"""What numeric tests share. Each is written once, and runs on the GPU if there is one."""

import re
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from torch._inductor.codecache import PyCodeCache
from torch._inductor.exc import LoweringException
from torch.utils._pytree import tree_leaves

import torch_mma_backend as mma
from torch_mma_backend.passes import report
from torch_mma_backend.runtime import history, loader
from torch_mma_backend.runtime.check import choices, compile_soon, ranked_schedules
from torch_mma_backend.runtime.kernels import GpuKernel, InterpretedKernel
from torch_mma_backend.runtime.module import module_for
from torch_mma_backend.runtime.shared_norms import as_decided
from torch_mma_backend.runtime.worker import is_autotuning
from torch_mma_backend.strategies.vendor import VENDOR
from torch_mma_backend.targets import from_device

GPU = from_device(torch.cuda.get_device_properties()) if torch.cuda.is_available() else None
DEVICE = "cuda" if GPU else "cpu"
TOLERANCE = {torch.float16: 2e-3, torch.bfloat16: 1.6e-2, torch.float32: 1e-4, torch.float64: 1e-9}

if GPU:  # eager is the reference, so cuBLAS may not sum the parts of a split K in 16 bits
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False


def runnable(*targets):
    """The targets to run kernels for: these in the interpreter, or else the GPU's own."""
    return [GPU.name] if GPU else list(targets)


AMD = runnable("gfx942")[0]
NVIDIA = runnable("sm_90")[0]
both_vendors = pytest.mark.parametrize("target", runnable("gfx942", "sm_90"))


def slow_or_full(is_in_ci):
    """The marks of a case in a grid of which CI runs a sample."""
    return [pytest.mark.slow] if is_in_ci else [pytest.mark.slow, pytest.mark.full]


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


def findings(fn, *args, target=AMD, dynamic=None, kinds=("matmul",), **options):
    """What the passes decide, as `Finding` records."""

    def wanted(target, found, **unused):
        return [finding for finding in found if finding.kind in kinds]

    with mock.patch("torch_mma_backend.tools.report.report.Report", wanted):
        return mma.explain(fn, *args, dynamic=dynamic, options=options_for(target, **options))


@contextmanager
def causes():
    """Yields a list that gains the typed cause of each matmul that is refused. Its finding has only the words."""
    seen = []
    describe = report._refused

    def spy(node, refused, scope):
        seen.append(refused.refusal.cause)
        return describe(node, refused, scope)

    with mock.patch.object(report, "_refused", spy):
        yield seen


def kernel_that_ran():
    """The report's entry for the one kernel that has run."""
    ((kernel,),) = (entry["kernels"] for entry in mma.what_ran().to_dict()["matmuls"])
    return kernel


@contextmanager
def launches():
    """Yields a list that gains a `codegen.kernel.Kernel` for each launch of ours, but for autotuning's."""
    seen = []

    def spy(cls):
        original = cls.__getitem__

        def counted(self, grid):
            if not is_autotuning():
                seen.append(self.kernel)
            return original(self, grid)

        return mock.patch.object(cls, "__getitem__", counted)

    with spy(InterpretedKernel), spy(GpuKernel):
        yield seen


def forget_kernels():
    """Make the next call choose and compile again."""
    loader.reset()
    loader._alive.clear()  # their wrappers go too, and a test may have given them a plan of its own
    for cached in (module_for, compile_soon, PyCodeCache):
        cached.cache_clear()


def under_other_candidates(run):
    """Yields `run(candidate)` for "vendor", 1 and 2, and asserts that each ran what was asked, and not the same."""
    sources = {}
    for candidate in "vendor", 1, 2:
        torch.compiler.reset()
        with launches() as kernels:
            result = run(candidate)
        specs = {as_decided(finding.spec) for finding in history.findings() if finding.spec}
        chosen = [(*key, choice.schedule) for key, choice in choices.items() if key[0] in specs]
        assert chosen, "no region of ours ran"
        for spec, variant, schedule in chosen:
            if candidate == "vendor":
                assert schedule == VENDOR or spec.vendor_refusal
            else:
                assert schedule == ranked_schedules(spec, variant)[: candidate + 1][-1]
        sources[candidate] = {(kernel.source, str(kernel.options)) for kernel in kernels}
        yield result
    if any(len(ranked_schedules(spec, variant)) > 2 for spec, variant, _ in chosen):
        assert sources["vendor"] != sources[1] != sources[2]


def assert_raises_as_eager(run, wrap, saying=None):
    """`run(wrap)` must fail as `run` does with nothing compiled, and before any launch.

    Dynamo finds some errors as it traces, before a backend is called, and words them its own way. Otherwise the
    error has eager's type, and either eager's words or those of the pattern `saying`.
    """

    def error_of(wrap):
        torch.compiler.reset()
        with launches() as kernels, pytest.raises(Exception) as raised:
            run(wrap)
        assert not kernels
        error = getattr(raised.value, "inner_exception", raised.value)  # torch.compile wraps what a backend raises
        return error.__context__ if isinstance(error, LoweringException) else error

    eager = error_of(lambda fn: fn)
    ours = error_of(wrap)
    if saying and re.search(saying, _words(ours)):
        assert isinstance(ours, type(eager)), repr(ours)
    elif (type(ours), _words(ours)) != (type(eager), _words(eager)):
        traced = error_of(lambda fn: torch.compile(fn, backend="aot_eager"))
        assert (type(ours), _words(ours)) == (type(traced), _words(traced)), f"{ours!r}, not {eager!r}"


def _words(error):
    return str(error).partition("\n")[0]


def regions(kernels):
    """The launches that multiply, which leaves out split-K's second passes."""
    return [kernel for kernel in kernels if kernel.context.region.products]


def rand(*shape, dtype=torch.float32):
    return torch.randn(shape).to(DEVICE, dtype)


def meta(*shape, dtype=torch.bfloat16, grad=False):
    """A tensor with no memory, for programs of real sizes that are traced and not run."""
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=grad)


def whole(*shape, dtype=torch.float32, low=-2, high=2):
    """Small integers, whose sums are exact in any order."""
    return torch.randint(low, high + 1, shape).to(DEVICE, dtype)


def assert_same(got, want, exact=False):
    """Equal in dtype, shape and strides, and close in value."""
    for ours, eager in zip(tree_leaves(got), tree_leaves(want), strict=True):
        if eager is None:
            assert ours is None
            continue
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
