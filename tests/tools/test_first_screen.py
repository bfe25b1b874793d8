"""The first screen agrees with itself and with `torch.compile`, whatever the program and the options."""

import re
from collections import defaultdict

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.symbolic_convert import TensorifyState

import torch_mma_backend as mma
from tests.support import AMD, GPU, meta
from tests.tools.test_summary import explain, first_screen
from torch_mma_backend.tools.measure import Step
from torch_mma_backend.tools.report.entry import Entry
from torch_mma_backend.tools.report.report import explain_step
from torch_mma_backend.tools.report.table import kernel_lines
from torch_mma_backend.tools.text import Subject
from torch_mma_backend.tools.trial import Trial

pytestmark = [pytest.mark.skipif(bool(GPU), reason="it stands in for a GPU"), pytest.mark.compilers(machine_code=False)]


@pytest.fixture(autouse=True)
def no_kernels(monkeypatch):
    monkeypatch.setattr(Entry, "kernels", [])  # their machine code has tests of its own


def uncompared(fn, *args, backward=False, dynamic=None):
    with torch.set_grad_enabled(backward):
        step = Step(fn, args, backward=backward)
        return explain_step(step, Subject("It"), {"mma.target": AMD}, dynamic, compares=False)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(32)
        self.first = nn.Linear(32, 32)
        self.second = nn.Linear(32, 32)

    def forward(self, x):
        x = self.first(x).relu()
        torch._dynamo.graph_break()
        return self.second(self.norm(x)).relu()


def blocks(count, device="meta"):
    with torch.device(device):
        return nn.Sequential(*(Block() for _ in range(count)), nn.Linear(32, 32)).bfloat16()


def test_dynamic_sizes_with_a_float_that_must_be_a_constant():
    with torch.device("meta"):
        model = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 32)).bfloat16()
    report = explain(model, meta(24, 32), dynamic=True)
    assert [entry["computes"] for entry in report.to_dict()["matmuls"]] == [["LayerNorm", "bias"]]
    assert TensorifyState.empty(), "a later compilation must find what it would have"
    assert "for one call on gfx942, at the example's sizes." in first_screen(report)


@pytest.mark.slow
@pytest.mark.full
@pytest.mark.parametrize(("device", "backward"), [("meta", False), ("meta", True), ("cpu", False), ("cpu", True)])
def test_dynamic_sizes_with_floats_and_a_graph_break_have_the_plan_of_torch_compile(device, backward):
    def plan(report):
        return sorted((e["gradient"], e["claimed"], e["fused"]) for e in report.to_dict()["matmuls"])

    x = torch.randn(24, 32).bfloat16()
    with torch.set_grad_enabled(backward):
        step = Step(Block().to(device, x.dtype), (x.to(device),), backward=backward)
        report = explain_step(step, Subject("It"), {"mma.target": AMD}, True)
        y = torch.compile(Block().bfloat16(), backend="mma", dynamic=True, options={"mma.target": AMD})(x)
    if backward:
        y.sum().backward()
    assert plan(report) == plan(mma.what_ran())
    assert "at the example's sizes" in first_screen(report)


def test_a_graph_in_a_loop_counts_at_each_call():
    report = explain(blocks(3), meta(16, 32))
    screen = first_screen(report)
    assert "Launches 6 " in screen
    assert "6 of 6 matmuls are ours, in 6 launches" in screen
    assert "100.0% of the matmul and convolution FLOPs in those graphs" in screen
    assert "example's sizes" not in screen
    assert report.to_dict()["graph_breaks"]


def test_a_graph_break_is_mentioned_without_a_comparison_or_a_matmul():
    def no_matmul(x):
        torch._dynamo.graph_break()
        return x + 1

    for fn in blocks(1), no_matmul:
        assert "It has graph breaks, so this covers only" in first_screen(uncompared(fn, meta(16, 32)))
    assert not uncompared(torch.mm, meta(16, 16), meta(16, 16)).to_dict()["graph_breaks"]


def test_a_graph_break_before_any_operator_hides_no_later_graph():
    def inner(x):
        torch._dynamo.graph_break()
        return (x @ x).relu()

    found = uncompared(lambda x: inner(x) @ x, meta(16, 16)).to_dict()
    assert (found["graph_breaks"], len(found["matmuls"])) == (True, 2)


@pytest.mark.slow
@pytest.mark.compilers(loops="aten")
def test_run_mentions_a_graph_break():
    x = torch.randn(16, 32).bfloat16()
    for model, breaks in (nn.Linear(32, 32).bfloat16(), False), (blocks(2, "cpu"), True):
        report, _ = Trial.choose(AMD).run(Step(model, (x,)), Subject("It"), {})
        assert report.to_dict()["graph_breaks"] == breaks
        assert ("only its compiled graphs, each counted once" in first_screen(report)) == breaks


@pytest.mark.parametrize("tiling", ["weights", "full"])
def test_undoing_our_packing_is_no_saving(tiling):
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(256, 256)).bfloat16()
    options = {"mma.target": AMD, "mma.data_tiling": tiling}
    with torch.no_grad():
        report = explain_step(Step(model, (meta(64, 256),)), Subject("It"), options, None, compares=False)
    assert "bias 1 100.0% 0 0 B" in first_screen(report)
    assert "No row is charged for packing" in first_screen(report)


@pytest.mark.parametrize(("count", "names"), [(2, "0, 1"), (5, "0, 1, ..., 4")])
def test_the_layers_of_a_sequential_are_named_by_their_numbers(count, names):
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(count))).bfloat16()
    assert f"{names} bias {count} 100.0%" in first_screen(uncompared(model, meta(8, 512)))


def test_one_stage_is_not_in_the_plural():
    kernel = defaultdict(int, kind="vector", tile=[1, 4, 256], warps=4, stages=1, shared_loads=[], steps=[])
    assert kernel_lines(kernel)[0] == "1x4x256 vector, 4 warps, 1 stage"


def test_attention_in_training_says_which_row_is_the_backward_pass():
    report = uncompared(
        lambda q: F.scaled_dot_product_attention(q, q, q), meta(1, 2, 32, 64).requires_grad_(), backward=True
    )
    forward, backward = report._summary.left
    assert forward.why.startswith("it needs a gradient")
    assert backward.why == "attention has a fused kernel of its own (backward)"


def test_the_share_counts_an_opaque_operators_two_gradients():
    pytest.importorskip("transformers.integrations.moe")

    def fn(x, w, experts, ends):
        return torch.ops.transformers.grouped_mm_fallback((x @ w).relu(), experts, ends)

    tensors = (meta(*shape).requires_grad_() for shape in ((16, 32), (32, 64), (4, 64, 48)))
    report = uncompared(fn, *tensors, meta(4, dtype=torch.int32), backward=True)
    opaque = [entry for entry in report.to_dict()["matmuls"] if "fallback" in entry["op"]]
    assert [(entry["products"], entry["flops"]) for entry in opaque] == [(n, n * 2 * 16 * 64 * 48) for n in (1, 2)]
    assert report.to_dict()["flop_share"] == 32 / (32 + 48)
    assert re.search("Transformers gives experts .* bfloat16", first_screen(report))
