"""Dynamic sizes get a guard only where a kernel runs, and never one that fails at each new length."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from tests.passes.attention.running import ran, tensors
from tests.passes.attention.spellings import plain, sink_after
from tests.support import DEVICE
from torch_mma_backend.passes.attention import form
from torch_mma_backend.runtime import history

pytestmark = pytest.mark.slow


def random(*shapes):
    return [torch.randn(shape).to(DEVICE) for shape in shapes]


def capped(q, k, v):
    """Inductor has no pattern for this, and so adds no guard of its own."""
    return (q @ k.mT * 0.125).tanh().softmax(-1) @ v


@pytest.mark.parametrize(
    ("fn", "shape", "lengths"),
    [
        (lambda x: capped(x, x, x), lambda n: (2, 16, n), (20, 30, 40)),
        pytest.param(lambda x: capped(x.mT, x.mT, x.mT), lambda n: (2, n, 12), (32, 40, 48), marks=pytest.mark.full),
        pytest.param(lambda x: capped(*[x[:, :6]] * 3), lambda n: (2, 12, n), (32, 40, 48), marks=pytest.mark.full),
    ],
    ids=["no usual head size", "no last dimension", "static channels"],
)
def test_attention_between_channels_compiles_once(fn, shape, lengths):
    result = ran(fn, *(random(shape(n)) for n in lengths), dynamic=True)
    assert result.graphs == 1
    assert ["may change" in finding.reason for finding in result.findings] == [True]


@pytest.mark.full
@pytest.mark.parametrize("dynamic", [True, None])
def test_a_head_size_that_has_changed_gets_no_guard(dynamic):
    result = ran(capped, *(tensors(head_size=size) for size in (16, 24, 32, 40)), dynamic=dynamic)
    assert result.graphs == 2
    assert [finding.claimed for finding in result.findings] == [True, False]


@pytest.mark.full
def test_attention_that_is_left_gets_no_guard():
    def attend(q, k, v):
        probabilities = (q @ k.mT * 0.25).softmax(-1)
        return probabilities @ v, probabilities

    result = ran(attend, tensors(), tensors(head_size=24), dynamic=True)
    assert result.graphs == 1
    assert "elsewhere" in result.findings[0].reason


def test_a_batch_that_is_read_from_the_scores_does_not_keep_them():
    def windows(q, k, v, mask):
        scores = (q @ k.mT * 0.25).view(-1, 2, 3, 9, 9) + mask[None, :, None]
        return scores.view(-1, 3, 9, 9).softmax(-1) @ v

    calls = [random(*[(batch, 3, 9, 16)] * 3, (2, 9, 9)) for batch in (4, 6)]
    for tensor in calls[0][:3]:
        torch._dynamo.maybe_mark_dynamic(tensor, 0)
    result = ran(windows, *calls, dynamic=None)
    assert result.region
    assert (result.graphs, result.products) == (1, 0)


@pytest.mark.full
def test_the_batch_may_equal_the_head_count():
    result = ran(plain, *(random((n, n, 19, 16), *[(n, n, 37, 16)] * 2) for n in (2, 3)), dynamic=True)
    assert result.region
    assert (result.graphs, result.products) == (1, 0)


@pytest.mark.full
def test_a_slice_of_the_keys_may_have_a_dynamic_end():
    def attend(q, k, v, n):
        return (q @ k[:, :, 1:n].mT * 0.25).softmax(-1) @ v[:, :, 1:n] + plain(q, k, v)

    result = ran(attend, *([*tensors(3), n] for n in (9, 12)), dynamic=True)
    assert [finding.claimed for finding in result.findings] == [True, True]
    assert (result.graphs, result.products) == (1, 0)


def test_a_decode_step_takes_the_filled_part_of_a_cache():
    def attend(q, k, v, n):
        return F.scaled_dot_product_attention(q, k[:, :, :n], v[:, :, :n])

    result = ran(attend, *([*tensors(1), n] for n in (9, 10, 30, 0)), dynamic=None)
    assert [finding.claimed for finding in result.findings] == [True, True]
    assert result.graphs == 3  # the last call has no keys, and fails the guard
    assert not isinstance(result.findings[1].spec.region.keys, int)


@pytest.mark.full
def test_a_failure_to_find_one_attention_costs_only_that_one():
    find_products = form.find_products
    seen = []

    def fails_first(total, scope):
        seen.append(total)
        if len(seen) == 1:
            raise ZeroDivisionError("on purpose")
        return find_products(total, scope)

    with mock.patch.object(form, "find_products", fails_first), pytest.warns(UserWarning, match="on purpose"):
        assert ran(lambda q, k, v: sink_after(capped(q, k, v), k, v), tensors()).region
    assert sum("on purpose" in note for finding in history.findings() for note in finding.notes) == 1
