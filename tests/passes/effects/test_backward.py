"""What a backward pass computes again must be what the forward pass computed, whatever has changed in between."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from tests.passes.effects.running import as_shipped
from tests.support import DEVICE, assert_same, launches, whole

pytestmark = [pytest.mark.numeric, pytest.mark.seam, pytest.mark.compilers(machine_code=False)]


def check_gradients(fn, args, trained, changed=(), **options):
    """`trained` and `changed` are positions: of those that need gradients, and of those changed between the passes."""
    seen = []
    with launches() as kernels:
        for run in as_shipped(fn, **options), fn:
            own = [tensor.clone().requires_grad_(i in trained) for i, tensor in enumerate(args)]
            loss = run(*own)
            with torch.no_grad():
                for i in changed:
                    own[i].mul_(-2)
            seen.append((torch.autograd.grad(loss, [own[i] for i in trained]), own))
    assert_same(*seen)
    assert kernels, "no generated kernel ran"
    return [kernel.context.region for kernel in kernels]


def head_arguments():
    return whole(12, 16), whole(300, 16) / 4, whole(300), torch.randint(300, (12,), device=DEVICE)


def loss(x, head, prior, labels):
    return F.cross_entropy(F.linear(x, head, prior), labels)


def loss_that_counts(x, head, prior, labels):
    result = loss(x, head, prior, labels)
    prior.index_add_(0, labels, torch.full_like(labels, 3, dtype=prior.dtype))
    return result


def loss_with_a_scaled_prior(x, head, prior, labels):
    return F.cross_entropy(F.linear(x, head) + prior * 2, labels)


@pytest.mark.parametrize(
    ("fn", "trained", "changed"),
    [
        (loss_that_counts, (0, 1), ()),
        pytest.param(loss, (0, 1), (2,), marks=pytest.mark.slow),
        pytest.param(loss_with_a_scaled_prior, (0, 1), (2,), marks=pytest.mark.slow),
        (loss, (0,), (0,)),  # the input of a frozen head
        pytest.param(loss, (1,), (1,), marks=pytest.mark.slow),  # the head over frozen features
    ],
)
def test_logits_are_computed_again_from_what_the_forward_pass_had(fn, trained, changed):
    regions = check_gradients(fn, head_arguments(), trained, changed, coverage="all")
    assert not any(output.shape == (12, 300) for region in regions for output in region.outputs)


@pytest.mark.parametrize("changed", [(1,), (2,)], ids=["codes", "scales"])
def test_a_weight_is_dequantised_again_from_what_the_forward_pass_had(changed):
    def layer(x, codes, scales):
        return F.linear(x, codes.to(x.dtype) * scales).square().sum()

    regions = check_gradients(layer, (whole(5, 64), whole(32, 64, dtype=torch.int8), whole(32, 1)), (0,), changed)
    assert [any(buffer.dtype.bits == 8 for buffer in region.inputs) for region in regions] == [True, True]


def test_a_modules_own_codes_are_saved_without_a_copy():
    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("codes", whole(32, 64, dtype=torch.int8))
            self.register_buffer("scales", whole(32, 1))

        def forward(self, x):
            return F.linear(x, self.codes.to(x.dtype) * self.scales)

    layer = Layer()
    with launches() as kernels:
        result = as_shipped(layer)(whole(5, 64).requires_grad_())
    saved = {tensor.data_ptr() for tensor in result.grad_fn.saved_tensors}
    assert kernels
    assert layer.codes.data_ptr() in saved
    assert layer.scales.data_ptr() not in saved


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_copy_of_a_queue_is_saved_and_not_the_queue(when):
    """As in MoCo, whose queue changes in this step, and again in the next before the backward pass."""

    def step(x, w, queue):
        keys = queue.clone() if when == "before" else None
        queue[:4] = (x @ w).detach()
        keys = queue.clone() if when == "after" else keys
        return F.linear(x, keys).relu().sum()

    check_gradients(step, (whole(4, 16), whole(16, 16), whole(24, 16)), (0,), (2,))


def test_the_programs_own_copy_of_an_argument_is_saved_and_not_the_argument():
    check_gradients(lambda x, w: (x.clone() @ w).relu().sum(), (whole(9, 16), whole(16, 16)), (1,), (0,))


UNSAVED_BY_EAGER = {
    "scaled": lambda h, s: (h * (s * 2)).sin(),
    "a view": lambda h, s: (h + s[1]).sin() * h,
    "times one": lambda h, s: h * (s * 1),
    "a broadcast": lambda h, s: (h + s[:, :1].expand(9, 16)).sin() * h,
    "a transposed copy": lambda h, s: h * s.T.clone().T,
    "a mask": lambda h, s: h.masked_fill(s[0] > 0, 0) * h,
    "before a checkpoint": lambda h, s: checkpoint(torch.sin, h + s[1], use_reentrant=False) * h,
}


@pytest.mark.parametrize(
    "name", [name if name == "a view" else pytest.param(name, marks=pytest.mark.slow) for name in UNSAVED_BY_EAGER]
)
def test_an_argument_that_eager_does_not_save_may_change(name):
    def step(x, w, s):
        return UNSAVED_BY_EAGER[name](x @ w, s).sum()

    check_gradients(step, (whole(9, 16), whole(16, 16), whole(9, 16)), (1,), (2,))


@pytest.mark.parametrize(
    "fn",
    [lambda h: ((h * 2).sin().sum(), h), pytest.param(lambda h: (h.sin().sum(), h.clone()), marks=pytest.mark.slow)],
    ids=["itself", "a copy"],
)
def test_a_result_that_eager_does_not_save_may_change(fn):
    def step(x, w):
        return fn((x @ w).view(3, 3, 16))

    x = whole(9, 16)
    w = whole(16, 16).requires_grad_()
    gradients = []
    with launches() as kernels:
        for run in as_shipped(step, coverage="all"), step:
            total, hidden = run(x, w)
            hidden.detach().mul_(-2)
            gradients.append(torch.autograd.grad(total, w))
    assert kernels
    assert_same(*gradients)


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_logits_that_are_returned_with_their_loss_are_not_copied_and_must_not_change(dynamic):
    def step(x, head, labels):
        logits = F.linear(x.view(3, -1, 16), head)
        return F.cross_entropy(logits.flatten(0, 1), labels), logits

    x, head, _, labels = head_arguments()
    head.requires_grad_()
    ours = as_shipped(step, coverage="all", dynamic=dynamic)
    with launches() as kernels:
        gradient = torch.autograd.grad(ours(x, head, labels)[0], head)
        total, logits = ours(x, head, labels)
    assert kernels
    assert_same(gradient, torch.autograd.grad(step(x, head, labels)[0], head))
    assert logits.data_ptr() in {tensor.data_ptr() for tensor in total.grad_fn.saved_tensors}
    logits /= 2
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        total.backward()


def test_only_what_is_saved_is_copied_and_no_trained_parameter():
    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = torch.nn.Parameter(whole(16))
            self.register_buffer("shift", whole(16))

        def forward(self, x, w, residual):
            hidden = x @ w
            return (hidden + self.shift).sin() * hidden * (1 + self.gain) + residual

    layer = Layer()
    x = whole(9, 16)
    with launches() as kernels:
        result = as_shipped(layer, coverage="all")(x, whole(16, 16).requires_grad_(), whole(9, 16))
    saved = {tensor.data_ptr(): tensor.numel() for tensor in result.grad_fn.saved_tensors}
    assert kernels
    assert saved.keys() >= {x.data_ptr(), layer.gain.data_ptr()}
    assert layer.shift.data_ptr() not in saved
    assert sorted(saved.values()) == [16, 16, 9 * 16, 9 * 16]


def test_a_buffer_that_both_passes_change():
    class Counting(torch.autograd.Function):
        @staticmethod
        def forward(context, x, count):
            context.count = count.add_(1)
            return x * 2

        @staticmethod
        def backward(context, gradient):
            context.count.add_(gradient)
            return gradient * 2, None

    def step(x, w, count):
        return Counting.apply((x @ w).relu(), count).sum()

    check_gradients(step, (whole(4, 16), whole(16, 16), whole(4, 16)), (0,))
