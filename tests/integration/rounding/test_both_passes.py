"""A value that the backward pass computes again is the one that the forward pass had."""

import pytest
import torch
import torch.nn.functional as F

from tests.passes.reduce.test_loss import check_step, step, upcast
from tests.programs.reductions import saving_logits
from tests.support import AMD, DEVICE, NVIDIA, assert_same, compiled, launches, rand, slow_or_full, whole

pytestmark = pytest.mark.numeric
slow = pytest.mark.slow
BF16 = torch.bfloat16
WORDS = 300


def confident(rows=24, width=32, logit=40):
    """Rows, a head and labels, where each label's logit is about `logit` and far above the others."""
    head = F.normalize(rand(WORDS, width))
    labels = torch.randint(WORDS, (rows,), device=DEVICE)
    return (head[labels] * logit * (1 + 0.1 * rand(rows, 1).abs())).to(BF16), head.to(BF16), labels


def picked(logits, labels):
    return logits.gather(1, labels[:, None])[:, 0]


def by_hand(logits, labels):
    shifted = logits - logits.amax(1, keepdim=True).detach()
    return picked(shifted, labels) - shifted.exp().sum(1).log()


LOG_PROBABILITIES = {
    "a temperature": lambda logits, labels: picked(upcast(logits / 0.7).log_softmax(1), labels),
    "a temperature, in bf16": lambda logits, labels: picked((logits / 0.7).log_softmax(1), labels),
    "soft-capped": lambda logits, labels: picked(upcast((logits / 50).tanh() * 50).log_softmax(1), labels),
    "logsumexp": lambda logits, labels: picked(logits / 0.7, labels) - (logits / 0.7).logsumexp(1),
    "by hand": by_hand,
}


def assert_certain_tokens_have_no_gradient(fn, args, **options):
    with launches() as kernels:
        ours = step(compiled(fn, **options), args)
    for got, eager in zip(ours, step(fn, args), strict=True):
        assert got.abs().max() <= 3 * eager.abs().max() + 1e-3
    return kernels


@pytest.mark.sampled
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=slow if i else pytest.mark.seam) for i, name in enumerate(LOG_PROBABILITIES)]
)
def test_log_probabilities_of_certain_tokens(name):
    def fn(x, head, labels):
        return LOG_PROBABILITIES[name](F.linear(x, head), labels)

    kernels = assert_certain_tokens_have_no_gradient(fn, confident(), target=NVIDIA)
    assert any(op.reduction for kernel in kernels for op in kernel.context.region.ops())


@saving_logits()
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=slow_or_full(i == 0)) for i, name in enumerate(LOG_PROBABILITIES)]
)
def test_log_probabilities_of_certain_tokens_from_saved_logits(name):
    test_log_probabilities_of_certain_tokens(name)


@slow
@pytest.mark.seam
@pytest.mark.parametrize("candidate", [0, "vendor"])
def test_a_logit_between_two_bf16_values(candidate):
    """The label's logit is 4,112 and a little. The two passes sum K in different orders."""

    def fn(x, head, bias, labels):
        return F.cross_entropy(F.linear(x, head, bias).float(), labels, reduction="sum")

    x = rand(64, 768) * 0.004
    head = rand(256, 768) * 0.004
    x[:, :2] = head[7, :2] = torch.tensor([64.0, 4.0])
    args = x.to(BF16), head.to(BF16), rand(256, dtype=BF16) * 0.001, torch.full((64,), 7, device=DEVICE)
    assert step(compiled(fn, AMD, candidate=candidate), args)[1].abs().max() < 0.1


@slow
@pytest.mark.skipif(DEVICE == "cpu" and torch.__version__ < "2.12", reason="Inductor's CPU code skips every cast")
def test_a_value_that_inductor_computes_in_one_pass_and_we_in_the_other():
    """The partitioner saves the product and the maximum. A kernel of the backward pass computes the weights again."""

    def fn(x, head, scale, shift, values):
        scores = F.linear(x, head) * scale + shift
        return (scores - scores.amax(1, keepdim=True).detach()).exp() @ values

    def gradient(run, x, head, scale, *rest):
        x, scale = (tensor.detach().requires_grad_() for tensor in (x, scale))
        return torch.autograd.grad(run(x, head, scale, *rest).sum(), (x, scale))[0]

    x, head, _ = confident()
    args = x, head, rand(WORDS, dtype=BF16).abs() / 8 + 1, rand(WORDS, dtype=BF16), rand(WORDS, 16, dtype=BF16)
    with launches() as kernels:
        got = gradient(compiled(fn, NVIDIA), *args)
    assert_same(got, gradient(fn, *args))
    assert any(op.kind == "exp" for kernel in kernels for op in kernel.context.region.ops())


@slow
def test_logits_that_the_program_itself_rounds_are_saved():
    def fn(x, head, labels):
        return F.cross_entropy(F.linear(x, head).bfloat16().float(), labels)

    x, head, labels = confident()
    kernels = assert_certain_tokens_have_no_gradient(fn, (x.float(), head.float(), labels))
    assert kernels[0].context.region.outputs[0].shape == (len(x), WORDS)


@pytest.mark.parametrize("classes", [False, pytest.param(True, marks=slow)])
def test_label_smoothing_on_masked_rows(classes):
    def fn(x, head, mask, labels, weights):
        logits = F.linear(x, head).masked_fill(mask, torch.finfo(torch.float32).min)
        return F.cross_entropy(logits, labels, weights, label_smoothing=0.1, reduction="none")

    mask = torch.zeros(6, WORDS, dtype=torch.bool, device=DEVICE)
    mask[0] = True
    mask[1, 5] = True
    mask[2, 128:256] = True
    labels = whole(6, dtype=torch.int64, low=0, high=4)
    weights = rand(WORDS).abs() / 4 if classes else None
    args = rand(6, 32), rand(WORDS, 32), mask, labels, weights
    with launches() as kernels:
        assert_same(compiled(fn)(*args), fn(*args))
    assert any(op.reduction for op in kernels[0].context.region.ops())


@pytest.mark.full
def test_label_smoothing_with_weights_and_a_dynamic_vocabulary():
    def fn(x, head, labels):
        return F.cross_entropy(F.linear(x, head), labels, head[:, 0].detach().abs(), label_smoothing=0.1)

    check_step(fn, (rand(6, 32), rand(WORDS, 32), whole(6, dtype=torch.int64, low=0)), compiled(fn, dynamic=True))
