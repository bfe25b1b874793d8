"""Runs a program with attention, holds it to float64, and says what became of its graph."""

from dataclasses import dataclass
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves

from tests.harness.compilers import compilers
from tests.support import DEVICE, NVIDIA, compiled, launches, options_for
from torch_mma_backend import explain
from torch_mma_backend.passes import pipeline
from torch_mma_backend.passes.graph.nodes import fake
from torch_mma_backend.passes.graph.views import viewed
from torch_mma_backend.passes.match import is_contraction
from torch_mma_backend.runtime import history


def tensors(queries=19, keys=37, kv_heads=4, head_size=16, dtype=torch.float32):
    shapes = (2, 4, queries, head_size), (2, kv_heads, keys, head_size), (2, kv_heads, keys, head_size)
    return [torch.randn(shape).to(DEVICE, dtype) for shape in shapes]


@dataclass
class Ran:
    findings: list  # of attention
    largest: int  # the elements of the largest tensor that the graph computes, in the traced call
    graphs: int
    products: int  # in the last graph, outside its attention regions

    @property
    def region(self):
        (finding,) = self.findings
        assert finding.claimed, finding.reason
        return finding.spec.region


def ran(fn, *calls, target=NVIDIA, dynamic=False, **options):
    """Each call is a list of arguments. Its results, and its arguments afterwards, must be as right as eager's."""
    sizes = [0]
    graphs = []
    products = []
    after_autograd = pipeline.after_autograd

    def spy(graph, *rest):
        products.append(sum(map(is_contraction, graph.nodes)))
        after_autograd(graph, *rest)
        graphs.append(graph)
        computed = (fake(node) for node in graph.nodes if node.op == "call_function" and not viewed(node))
        counts = (value.numel() for value in computed if torch.is_tensor(value))
        sizes.extend(count if isinstance(count, int) else count.node.hint for count in counts)

    torch.compiler.reset()
    ours = compiled(fn, target, dynamic, **options)
    with (
        torch.no_grad(),
        compilers(machine_code=False, loops="aten"),
        mock.patch.object(pipeline, "after_autograd", spy),
        launches() as kernels,
    ):
        for args in calls:
            for got, eager, exact in zip(_run(ours, args), _run(fn, args), _run(fn, args, wide=True), strict=True):
                assert_as_close_as_eager(got, eager, exact)
    findings = [finding for finding in history.findings() if finding.kind == "attention"]
    if any(finding.claimed for finding in findings) and options.get("candidate") != "vendor":
        assert any(kernel.context.region.softmax for kernel in kernels), "no attention kernel ran"
    return Ran(findings, max(sizes), len(graphs), products[-1])


def _run(fn, args, wide=False):
    copies = [_copied(arg, wide) if torch.is_tensor(arg) else arg for arg in args]
    return tree_leaves([fn(*copies), list(filter(torch.is_tensor, copies))])


def _copied(tensor, wide):
    copy = tensor.double() if wide and tensor.is_floating_point() else tensor.clone()
    vars(copy).update(vars(tensor))  # the marks of dynamic sizes
    return copy


def assert_as_close_as_eager(got, eager, exact):
    assert (got.shape, got.dtype) == (eager.shape, eager.dtype)
    significant = [dim for dim, size in enumerate(eager.shape) if size > 1 and eager.numel()]
    assert [got.stride(dim) for dim in significant] == [eager.stride(dim) for dim in significant]
    assert torch.equal(got.isnan(), eager.isnan())
    if got.is_floating_point():
        ours, theirs = ((result.double() - exact).nan_to_num().norm() for result in (got, eager))
        assert ours <= 1.5 * theirs + 2 * torch.finfo(torch.float32).eps * exact.nan_to_num(0, 0, 0).norm(), (
            ours,
            theirs,
        )
    else:
        assert torch.equal(got, eager)


def attention_in(fn, *args, target="sm_90", dynamic=None, **options):
    """The findings of attention, with nothing compiled. Meta tensors are traced as the GPU's."""

    def of_attention(target, found, **unused):
        return [finding for finding in found if finding.kind == "attention"]

    with mock.patch("torch_mma_backend.tools.report.report.Report", of_attention):
        return explain(fn, *args, dynamic=dynamic, options=options_for(target, **options))
