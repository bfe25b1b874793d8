"""Launches, bytes and buffers at real sizes, in Inductor's CUDA wrapper."""

from unittest import mock

import pytest
import torch

import torch_mma_backend as mma
from tests.programs.reductions import FORWARD, LOGIT_BYTES, VOCABULARY, WIDTH, language_model_loss, loss_arguments
from tests.support import meta
from torch_mma_backend.codegen.steps import Allocate
from torch_mma_backend.ir.sizes import evaluate
from torch_mma_backend.tools.report import counts
from torch_mma_backend.tools.report.counts import variant_for

SLOW = pytest.mark.slow


def compare(fn, *args, target="sm_90", backward=False, **options):
    options = {f"mma.{name}": value for name, value in options.items()}
    found = mma.compare(fn, *args, target=target, options=options, backward=backward).to_dict()
    return found["mma"], found["inductor"]


def buffers(fn, *args, **options):
    """The bytes of all that our side allocates: in the wrapper, and inside our own calls."""
    sizes = {}
    allocated = counts.Counts.allocated
    traffic = counts.traffic
    workspaces = []

    def in_wrapper(self, size):
        sizes.setdefault(id(self), (self, []))[1].append(size)
        allocated(self, size)

    def in_call(spec, schedule, values):
        steps = schedule.steps(spec.problem(variant_for(spec, values)))
        found = (step.buffer for step in steps if isinstance(step, Allocate))
        workspaces.extend(evaluate(finding.span, values) * finding.dtype.bytes for finding in found)
        return traffic(spec, schedule, values)

    with mock.patch.object(counts.Counts, "allocated", in_wrapper), mock.patch.object(counts, "traffic", in_call):
        compare(fn, *args, **options)
    (ours,) = (found for side, found in sizes.values() if any(call.name.startswith("mma") for call in side.calls))
    return ours + workspaces


@pytest.mark.seam
@pytest.mark.parametrize("name", [name if name == "top-32" else pytest.param(name, marks=SLOW) for name in FORWARD])
def test_a_quarter_of_inductors_bytes_in_no_more_launches(name):
    fn, args = FORWARD[name]
    ours, theirs = compare(fn, *args)
    assert ours["bytes"] <= theirs["bytes"] / 4
    assert ours["launches"] + ours["second_passes"] <= theirs["launches"]


@pytest.mark.parametrize(
    ("target", "candidate"),
    [("sm_90", "vendor"), pytest.param("gfx942", "auto", marks=SLOW), pytest.param("sm_90", 2, marks=SLOW)],
)
def test_without_gradients_no_buffer_exceeds_a_sixteenth_of_the_logits(target, candidate):
    assert max(buffers(language_model_loss, *loss_arguments(), target=target, candidate=candidate)) <= LOGIT_BYTES / 16


@SLOW
@pytest.mark.seam
@pytest.mark.parametrize(("candidate", "dynamic"), [("auto", False), ("vendor", True)])
def test_with_gradients_only_the_weights_exceeds_an_eighth(candidate, dynamic):
    x, w, labels = loss_arguments(grad=True)
    for tensor in (x, labels) if dynamic else ():
        torch._dynamo.mark_dynamic(tensor, 1)
    sizes = buffers(language_model_loss, x, w, labels, backward=True, candidate=candidate)
    assert [size for size in sizes if size > LOGIT_BYTES / 8] == [2 * VOCABULARY * WIDTH]


@SLOW
def test_each_band_adds_to_the_gradient_and_writes_no_logits():
    x = meta(1, 8192, 768, grad=True)
    w = meta(50304, 768, grad=True)
    ours, theirs = compare(language_model_loss, x, w, meta(1, 8192, dtype=torch.int64), backward=True)
    apart = sum(call["bytes"] for call in ours["calls"] if call["backward"] and call["name"].startswith("triton"))
    assert apart < 8192 * 50304 * 2 / 8
    assert ours["peak_bytes"] < theirs["peak_bytes"] / 3


@SLOW
def test_the_off_switch_and_small_products_leave_the_reduction_to_inductor():
    fn, args = FORWARD["max"]
    for ours, theirs in compare(fn, *args, cross_region=False), compare(fn, meta(64, 128), meta(1000, 128)):
        assert ours["bytes"] == theirs["bytes"]
