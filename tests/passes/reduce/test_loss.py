"""Linear + cross-entropy and its relatives, forward and backward, against float64 and eager's own error."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from tests.programs.reductions import saving_logits
from tests.support import (
    AMD,
    DEVICE,
    NVIDIA,
    assert_same,
    check,
    compiled,
    launches,
    rand,
    slow_or_full,
    under_other_candidates,
)
from torch_mma_backend.ir.sizes import is_static

pytestmark = pytest.mark.numeric
interpreted_only = pytest.mark.compilers(machine_code=False, loops="aten")
BF16 = torch.bfloat16
F16 = torch.float16
F32 = torch.float32
VOCABULARY = 300


def batch(dtype=F32, length=10, vocabulary=VOCABULARY):
    labels = torch.randint(vocabulary, (2, length), device=DEVICE)
    labels[0, 1] = -100
    labels[1, 2] = vocabulary - 1
    labels[1, 3] = 0
    return rand(2, length, 32, dtype=dtype), rand(vocabulary, 32, dtype=dtype) / 3, labels


def step(fn, args, scale=1.0, context=nullcontext):
    args = [tensor.detach().requires_grad_(tensor.is_floating_point()) for tensor in args]
    with context():
        loss = fn(*args)
    return loss, *torch.autograd.grad((loss.float() * scale).sum(), [tensor for tensor in args if tensor.requires_grad])


def check_step(fn, args, run=None, scale=1.0, context=nullcontext, columns=VOCABULARY, saved=False):
    """Within 1.5 times eager's error. No launch writes all the logits, or if `saved` the one that reduces them does."""
    with launches() as kernels:
        got = step(run or compiled(fn), args, scale, context)
    eager = step(fn, args, scale, context)
    exact = step(fn, [tensor.double() if tensor.is_floating_point() else tensor for tensor in args], scale)
    for ours, theirs, truth in zip(got, eager, exact, strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        floor = 2 * torch.finfo(ours.dtype).eps * truth.norm()
        assert (ours - truth).norm() <= max(1.5 * (theirs - truth).norm(), floor)
    assert any(op.reduction for kernel in kernels for op in kernel.context.region.ops())
    if saved:
        regions = [kernel.context.region for kernel in kernels]
        (head,) = (region for region in regions if any(op.reduction for op in region.ops()))
        assert sum(buffer.shape[-1] == columns for buffer in head.outputs) == 1
        assert sum(len(region.products) for region in regions) == 3
        return
    for buffer in (buffer for kernel in kernels for buffer in kernel.context.region.outputs):
        assert not (all(map(is_static, buffer.shape)) and buffer.shape[-1:] == (columns,))


def flat(logits, labels, **options):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), **options)


def plain(x, w, labels):
    return flat(F.linear(x, w), labels)


def upcast(logits):
    return logits.to(torch.promote_types(logits.dtype, F32))


def capped_and_smoothed(x, w, labels, **options):
    return flat(upcast(torch.tanh(F.linear(x, w) / 4) * 4), labels, label_smoothing=0.1, **options)


def weighted(x, w, labels):
    classes = torch.linspace(0.5, 2, len(w), dtype=x.dtype, device=x.device)
    return flat(F.linear(x, w, w[:, 0]), labels.clamp(min=0), weight=classes, label_smoothing=0.2, ignore_index=0)


def picked(x, w, labels):
    return (F.linear(x, w) / 0.7).log_softmax(-1).gather(-1, labels.clamp(min=0)[..., None])


def with_z_loss(x, w, labels):
    logits = upcast(F.linear(x, w))
    return flat(logits, labels, reduction="sum") + 1e-2 * logits.logsumexp(-1).square().sum()


LOSSES = {
    "plain": (plain, BF16),
    "capped and smoothed": (capped_and_smoothed, BF16),
    "shifted": (lambda x, w, labels: flat(upcast(F.linear(x, w))[:, :-1].contiguous(), labels[:, 1:]), BF16),
    "classes along dimension 1": (lambda x, w, t: F.cross_entropy(F.linear(x, w).mT, t, reduction="none"), F32),
    "log_softmax, then nll": (
        lambda x, w, t: F.nll_loss(F.linear(x, w).log_softmax(-1).flatten(0, 1), t.view(-1)),
        F32,
    ),
    "bias and class weights": (weighted, F32),
    "log-probabilities": (picked, F32),
    "z-loss": (with_z_loss, F16),
}


@pytest.mark.sampled
@pytest.mark.slow
@interpreted_only
@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_and_its_gradients(name):
    fn, dtype = LOSSES[name]
    check_step(fn, batch(dtype))


@interpreted_only
@saving_logits()
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=slow_or_full(i in (1, 2)) if i else []) for i, name in enumerate(LOSSES)]
)
def test_a_loss_that_saves_its_logits(name):
    fn, dtype = LOSSES[name]
    if fn is capped_and_smoothed:
        fn = partial(fn, reduction="none")  # a mean's error is one draw of the logits' rounding, and eager's is another
    check_step(fn, batch(dtype), saved=True)


@pytest.mark.slow
@pytest.mark.seam
@saving_logits()
def test_saved_logits_outlive_a_backward_pass_that_retains_the_graph():
    """Without `retain_graph`, their gradient is written over them."""
    x, w, labels = batch(BF16)
    w.requires_grad_()
    loss = compiled(capped_and_smoothed, NVIDIA)(x, w, labels)
    first = torch.autograd.grad(loss, w, retain_graph=True)
    assert_same(torch.autograd.grad(loss, w), first, exact=True)
    assert_same(first, torch.autograd.grad(capped_and_smoothed(x, w, labels), w))


@interpreted_only
@pytest.mark.slow
@saving_logits()
def test_saved_logits_with_dynamic_token_counts():
    run = compiled(plain, NVIDIA, dynamic=True)
    for i, length in enumerate([10, 5]):
        with torch.compiler.set_stance("fail_on_recompile" if i else "default"), launches() as kernels:
            args = batch(length=length)
            assert_same(step(run, args), step(plain, args))
        assert any(op.reduction for op in kernels[0].context.region.ops())


@interpreted_only
def test_logits_that_are_returned_with_infinities_and_nan():
    def fn(x, w, bias, labels):
        logits = F.linear(x, w) + bias
        return flat(logits, labels, reduction="none"), logits

    x, w, labels = batch()
    bias = torch.zeros(2, 10, VOCABULARY, device=DEVICE)
    bias[0, 0, 128:256] = bias[0, 2] = bias[1, 3, 0] = float("-inf")
    bias[0, 3, 5] = float("inf")
    bias[0, 4, 299] = float("nan")
    (kernel,) = check(fn, x, w, bias, labels)
    assert any(op.reduction for op in kernel.context.region.ops())


@interpreted_only
def test_f16_autocast_with_loss_scaling():
    """The scale must come before the logits' gradient is rounded: a mean over a million tokens would underflow."""

    def fn(x, w, labels):
        return flat(upcast(F.linear(x, w)), labels) / 2**16

    check_step(fn, batch(), scale=2.0**20, context=lambda: torch.autocast(DEVICE, F16))


@pytest.mark.slow
@interpreted_only
@pytest.mark.parametrize("vocabulary", ["static", pytest.param("dynamic", marks=pytest.mark.full)])
def test_dynamic_token_counts(vocabulary):
    def fn(x, w, labels):
        for tensor in (x, labels) if vocabulary == "static" else ():
            torch._dynamo.mark_dynamic(tensor, 1)
        return run(x, w, labels)

    run = compiled(plain, NVIDIA, dynamic=vocabulary == "dynamic" or None)
    for i, length in enumerate([10, 5]):
        with torch.compiler.set_stance("fail_on_recompile" if i else "default"):
            check_step(plain, batch(length=length), fn)


@interpreted_only
def test_a_contrastive_loss():
    def clip(images, texts, scale):
        logits = images @ texts.T * scale.exp()
        labels = torch.arange(len(images), device=images.device)
        return (F.cross_entropy(logits, labels) + F.cross_entropy(logits.T, labels)) / 2

    check_step(clip, (rand(140, 16) / 2, rand(140, 16) / 2, rand()), columns=140)


@interpreted_only
def test_with_every_label_ignored_the_mean_is_nan_and_the_gradients_are_zero():
    x, w, labels = batch()
    args = x, w, torch.full_like(labels, -100)
    torch.testing.assert_close(step(compiled(plain), args), step(plain, args), equal_nan=True)


@pytest.mark.slow
@pytest.mark.seam
@pytest.mark.skipif(DEVICE == "cuda", reason="an index out of range ends the process's use of the GPU")
@pytest.mark.parametrize("returns_logits", [False, True])
def test_a_label_out_of_range_is_an_error(returns_logits):
    def with_logits(x, w, labels):
        logits = F.linear(x, w)
        return flat(logits, labels), logits

    fn = with_logits if returns_logits else plain
    run = compiled(fn)
    x, w, labels = batch()
    torch.testing.assert_close(run(x, w, labels), fn(x, w, labels))
    for label in -1, VOCABULARY, 2**32:
        labels[0, 0] = label
        with pytest.raises(RuntimeError, match="out of bounds"):
            run(x, w, labels)


@pytest.mark.slow
@pytest.mark.seam
def test_every_kind_of_candidate():
    args = batch(BF16)
    for _ in under_other_candidates(
        lambda candidate: check_step(plain, args, compiled(plain, AMD, candidate=candidate))
    ):
        pass
