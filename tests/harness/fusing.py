"""Runs a program against eager, and says what our passes left of its graph."""

from contextlib import nullcontext
from dataclasses import dataclass
from unittest import mock

import torch

from tests.harness.compilers import compilers
from tests.support import AMD, assert_same, compiled, launches, regions
from torch_mma_backend.compat import lowering
from torch_mma_backend.passes import pipeline
from torch_mma_backend.passes.graph.nodes import aten_name
from torch_mma_backend.passes.graph.views import viewed

_NO_KERNEL = {"", "copy_", "empty", "sym_size"}


@dataclass
class Ran:
    kernels: list
    left: set  # the operators that Inductor had to compute
    operators: list  # of ours
    copies: bool  # whether a region copied a tensor that it overwrites

    @property
    def regions(self):
        return [kernel.context.region for kernel in regions(self.kernels)]


def fused(fn, *calls, target=AMD, dynamic=False, exact=False, machine_code=False, candidate=0, **options):
    """Each call is a tuple of arguments. Its results, and its arguments afterwards, must be eager's."""
    left = set()
    operators = []
    rewrite = pipeline.rewrite

    def spy(scope, *records):
        rewrite(scope, *records)
        left.update({aten_name(node) for node in scope.graph.nodes if not viewed(node)} - _NO_KERNEL)
        operators.extend(scope.graph.find_nodes(op="call_function", target=torch.ops.mma.region.default))

    def copied(args):
        return [tensor.clone() if torch.is_tensor(tensor) else tensor for tensor in args]

    torch.compiler.reset()
    ours = compiled(fn, target, dynamic, candidate=candidate, **options)
    with (
        torch.no_grad(),
        torch._inductor.config.patch(fx_graph_cache=False),
        nullcontext() if machine_code else compilers(machine_code=False, loops="aten"),
        mock.patch.object(pipeline, "rewrite", spy),
        mock.patch.object(lowering, "copy_of", wraps=lowering.copy_of) as copy_of,
        launches() as kernels,
    ):
        for args in calls:
            got = copied(args)
            want = copied(args)
            assert_same(ours(*got), fn(*want), exact)
            assert_same(*([tensor for tensor in side if torch.is_tensor(tensor)] for side in (got, want)), exact)
    assert kernels, "no generated kernel ran"
    return Ran(kernels, left, operators, copy_of.called)
