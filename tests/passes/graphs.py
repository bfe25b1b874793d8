"""For tests of the passes alone: ways to leave out the compilers, which take nearly all of the time."""

from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from tests.support import AMD, DEVICE, GPU, forget_kernels
from torch_mma_backend.options import Options
from torch_mma_backend.passes.graph.nodes import op_name
from torch_mma_backend.passes.graph.scope import Scope
from torch_mma_backend.passes.settings import Precision, Settings
from torch_mma_backend.runtime.kernels import LoadedKernel
from torch_mma_backend.targets import lookup


def scope_of(fn, *args):
    graph = make_fx(fn, tracing_mode="fake")(*args).graph
    targets = ((torch.empty(0, device=DEVICE).device, lookup(AMD)),)
    return Scope(graph, Settings(Options(coverage="all"), targets, Precision()))


@contextmanager
def without_compilers(packs_too=False):
    """With CPU tensors, make no machine code, and have Inductor's wrapper call ATen's kernels in place of its C++.

    There is then no assembly to judge candidates by, so the caller names one with `mma.candidate`.
    """

    def runs_in_eager(node):
        namespace = getattr(node.target, "namespace", None)
        wanted = namespace in ("aten", "prims") or (
            packs_too and namespace == "mma" and op_name(node) not in ("window", "join", "snapshot")
        )
        return wanted and torch.is_tensor(node.meta.get("val"))

    with ExitStack() as stack:
        if not GPU:
            stack.enter_context(torch._inductor.config.patch(fx_graph_cache=False))  # its key knows nothing of this
            stack.enter_context(torch._functorch.config.patch(enable_autograd_cache=False))
            stack.enter_context(mock.patch("torch._inductor.graph.should_fallback_by_default", runs_in_eager))
            stack.enter_context(mock.patch.multiple(LoadedKernel, compile=mock.DEFAULT, machine_code=mock.DEFAULT))
            stack.callback(forget_kernels)
        yield
