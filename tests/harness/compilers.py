"""The one switch for the compilers, which take most of a test's time. A test sets it with the marker `compilers`."""

from contextlib import ExitStack, contextmanager
from unittest import mock

import torch

from tests.harness.quick_loops import optimised_loops, quick_loops
from tests.support import GPU, forget_kernels
from torch_mma_backend.compat.compiler import inspect_kernel
from torch_mma_backend.passes.graph.nodes import op_name
from torch_mma_backend.runtime import check
from torch_mma_backend.runtime.check import Choice
from torch_mma_backend.runtime.kernels import InterpretedKernel, LoadedKernel
from torch_mma_backend.runtime.module import LoadedModule
from torch_mma_backend.strategies.vendor import VENDOR


def _first_candidate(spec, variant, failures):
    left = [schedule for schedule in check._in_order(spec, variant) if schedule not in dict(failures)]
    return Choice(left[0] if left else VENDOR, failures=failures, by_reference=not left)


def _nothing(*args, **kwargs):
    pass


# What stands in for each function that would compile a kernel. A report still gets machine code when it asks.
_STAND_INS = {
    (check, "_compile_and_check"): _first_candidate,
    (InterpretedKernel, "compile"): _nothing,
    (LoadedModule, "compile"): _nothing,
    (InterpretedKernel, "machine_code"): lambda kernel: inspect_kernel(LoadedKernel.compile(kernel)),
}
_SHIPPED = {place: getattr(*place) for place in _STAND_INS}


@contextmanager
def _aten(packs_too=False):
    def runs_in_eager(node):
        namespace = getattr(node.target, "namespace", None)
        is_pack = namespace == "mma" and op_name(node) not in ("window", "join", "snapshot")
        return (namespace in ("aten", "prims") or (packs_too and is_pack)) and torch.is_tensor(node.meta.get("val"))

    with (
        torch._inductor.config.patch(fx_graph_cache=False),  # its key knows nothing of this
        torch._functorch.config.patch(enable_autograd_cache=False),
        mock.patch("torch._inductor.graph.should_fallback_by_default", runs_in_eager),
        quick_loops(),
    ):
        yield


_LOOPS = {"optimised": optimised_loops, "quick": quick_loops, "aten": _aten, "aten and packs": lambda: _aten(True)}


@contextmanager
def compilers(machine_code=None, loops=None):
    """Chooses what is compiled for CPU tensors inside the block. An argument that is left out changes nothing.

    Without `machine_code`, the first candidate is interpreted and Triton compiles nothing. `loops` says what runs the
    rest of the graph: Inductor's C++, built as for users ("optimised") or unoptimised ("quick"); or ATen's kernels in
    its place ("aten"), and also in place of our packing ("aten and packs").
    """
    with ExitStack() as stack:
        if loops and not GPU:
            stack.enter_context(_LOOPS[loops]())
        if machine_code is not None:
            for place, function in (_SHIPPED if machine_code else _STAND_INS).items():
                stack.enter_context(mock.patch.object(*place, function))
            forget_kernels()
            stack.callback(forget_kernels)
        yield
