"""Launches, bytes and buffers at real sizes, in Inductor's CUDA wrapper."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import torch_mma_backend as mma
from tests.passes.traffic import without_split_k
from tests.programs.reductions import (
    FORWARD,
    LOGIT_BYTES,
    VOCABULARY,
    WIDTH,
    language_model_loss,
    loss_arguments,
    memory_budget,
)
from tests.support import meta
from torch_mma_backend.codegen.steps import Allocate
from torch_mma_backend.ir.sizes import evaluate
from torch_mma_backend.passes.reduce import joint
from torch_mma_backend.tools.report import counts
from torch_mma_backend.tools.report.counts import variant_for

SLOW = pytest.mark.slow
FULL = pytest.mark.full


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
        steps = schedule.steps(spec.problem(variant_for(spec, dict(values))))
        found = (step.buffer for step in steps if isinstance(step, Allocate))
        workspaces.extend(evaluate(buffer.span, dict(values)) * buffer.dtype.bytes for buffer in found)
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
@pytest.mark.parametrize(
    ("candidate", "dynamic"), [("auto", False), pytest.param("vendor", True, marks=pytest.mark.full)]
)
def test_with_gradients_only_the_weights_exceeds_an_eighth(candidate, dynamic):
    x, w, labels = loss_arguments(grad=True)
    for tensor in (x, labels) if dynamic else ():
        torch._dynamo.mark_dynamic(tensor, 1)
    sizes = buffers(language_model_loss, x, w, labels, backward=True, candidate=candidate)
    assert [size for size in sizes if size > LOGIT_BYTES / 8] == [2 * VOCABULARY * WIDTH]


def plain_loss(x, head, labels):
    return F.cross_entropy(F.linear(x, head).flatten(0, 1).float(), labels.flatten())


def policy_loss(x, head, labels):
    return (F.linear(x, head) / 0.7).float().log_softmax(-1).gather(-1, labels[..., None]).sum()


def step_arguments(tokens, width, words):
    return meta(1, tokens, width, grad=True), meta(words, width, grad=True), meta(1, tokens, dtype=torch.int64)


def count_products(side):
    return sum(call["name"] == "mm" or call["name"].startswith("mma") for call in side["calls"])


@pytest.mark.parametrize(
    ("fn", "sizes"),
    [
        pytest.param(plain_loss, (1024, 2048, 128256), marks=pytest.mark.seam),
        pytest.param(language_model_loss, (8192, 768, 50304), marks=[SLOW, pytest.mark.seam]),
        pytest.param(policy_loss, (8192, 768, 50304), marks=[SLOW, FULL]),
        pytest.param(plain_loss, (8192, 768, 50304), marks=[SLOW, FULL]),
    ],
)
def test_by_default_a_loss_has_inductors_three_products_in_fewer_bytes(fn, sizes):
    with without_split_k():  # the cost model may pay for one in the rows' gradient, whose K is the vocabulary
        ours, theirs = compare(fn, *step_arguments(*sizes), backward=True)
    tokens, _, words = sizes
    assert count_products(ours) == count_products(theirs) == 3
    assert ours["bytes"] <= theirs["bytes"] - 0.9 * tokens * words * 2
    assert ours["launches"] + ours["second_passes"] <= theirs["launches"]
    assert ours["peak_bytes"] <= 1.001 * theirs["peak_bytes"]


@SLOW
def test_the_vendors_path_for_saved_logits_holds_them_once():
    ours, theirs = compare(plain_loss, *step_arguments(8192, 768, 50304), backward=True, candidate="vendor")
    assert ours["bytes"] <= 1.02 * theirs["bytes"]
    assert ours["peak_bytes"] <= 1.001 * theirs["peak_bytes"]


def in_checkpoint(x, head, labels):
    return checkpoint(plain_loss, x, head, labels, use_reentrant=False)


@SLOW
@pytest.mark.parametrize(
    ("fn", "budget"), [(language_model_loss, 0.5), pytest.param(in_checkpoint, 1.0, marks=FULL)], ids=["budget", "ac"]
)
def test_where_the_program_asks_each_band_adds_to_the_gradient_and_writes_no_logits(fn, budget):
    args = step_arguments(8192, 768, 50304)
    with memory_budget(budget):
        ours, theirs = compare(fn, *args, backward=True)
    apart = sum(call["bytes"] for call in ours["calls"] if call["backward"] and call["name"].startswith("triton"))
    assert apart < 8192 * 50304 * 2 / 8
    assert ours["peak_bytes"] < theirs["peak_bytes"] / 3
    head, *others = (call["name"] for call in ours["calls"] if call["name"].startswith("mma"))
    assert head not in others, "the softmax's statistics were computed again, in a fifth product"


@SLOW
@FULL
def test_a_long_sequence_peaks_under_half_of_its_logits():
    ours, theirs = compare(plain_loss, *step_arguments(32768, 4096, 150_000), backward=True)
    assert ours["peak_bytes"] < 32768 * 150_000 < theirs["peak_bytes"] / 2


@SLOW
@pytest.mark.parametrize(
    ("sizes", "target", "budget", "has_bands"),
    [
        ((8192, 2304, 256_000), "sm_90", 1.0, True),
        ((8192, 2304, 256_000), "gfx942", 1.0, False),  # a fiftieth of its memory
        ((8192, 768, 50304), "sm_89", 1.0, True),
        ((8192, 8192, 256_000), "sm_90", 1.0, False),  # the head's gradient is as large, so the peak can't halve
        ((4096, 768, 50304), "sm_90", 0.9, True),
        ((1024, 2048, 128256), "sm_90", 0.9, False),
    ],
)
def test_bands_need_a_reason_and_must_halve_the_peak(sizes, target, budget, has_bands):
    class Decided(BaseException):
        """It ends the compilation, of which only this one decision is wanted."""

    def decide(*args):
        raise Decided(should_recompute(*args))

    should_recompute = joint._should_recompute
    with memory_budget(budget), mock.patch.object(joint, "_should_recompute", decide), pytest.raises(Decided) as raised:
        compare(plain_loss, *step_arguments(*sizes), target=target, backward=True)
    assert raised.value.args == (has_bands,)


@SLOW
def test_the_off_switch_and_small_products_leave_the_reduction_to_inductor():
    fn, args = FORWARD["max"]
    for ours, theirs in compare(fn, *args, cross_region=False), compare(fn, meta(64, 128), meta(1000, 128)):
        assert ours["bytes"] == theirs["bytes"]
