"""A mask may be applied by assigning to the scores."""

import math

import pytest
import torch

from tests.passes.attention.running import ran, tensors
from tests.support import DEVICE, slow_or_full


def by_mask(scores, hidden, bias):
    scores[:, :, hidden] = -math.inf


def by_whole_mask(scores, hidden, bias):
    scores[hidden.expand_as(scores)] = -1e4


def to_the_last_keys(scores, hidden, bias):
    scores[..., -bias.shape[1] :] += bias


def to_a_corner_and_a_column(scores, hidden, bias):
    scores[:, :, 2:, 3:8] = -math.inf
    scores[..., 0] = 1.5
    scores[:, 1:, :, 9:28] -= bias.T


def shifted(scores, hidden, bias):
    scores[..., :5] = scores[..., 5:10]


def attention_with(assign):
    def attend(q, k, v, hidden, bias):
        scores = q @ k.mT * 0.25
        assign(scores, hidden, bias)
        return scores.softmax(-1) @ v

    return attend


def call(queries=19, keys=37, dtype=torch.float32):
    hidden = torch.rand(queries, keys) > 0.7
    return [*tensors(queries, keys, dtype=dtype), hidden.to(DEVICE), torch.randn(queries, queries).to(DEVICE, dtype)]


@pytest.mark.parametrize(
    "assign",
    [
        pytest.param(assign, marks=slow_or_full(assign in (by_mask, to_the_last_keys)))
        for assign in (by_mask, by_whole_mask, to_the_last_keys, to_a_corner_and_a_column)
    ],
)
def test_the_scores_are_not_stored(assign):
    result = ran(attention_with(assign), call(dtype=torch.bfloat16))
    assert (result.region.keys, result.products) == (37, 0)


@pytest.mark.slow
@pytest.mark.full
@pytest.mark.parametrize("candidate", [0, "vendor"])
def test_both_kinds_take_dynamic_lengths(candidate):
    def both(*args):
        by_mask(*args)
        to_the_last_keys(*args)

    result = ran(attention_with(both), call(), call(7, 70), dynamic=True, candidate=candidate)
    assert result.region
    assert (result.graphs, result.products) == (1, 0)


@pytest.mark.slow
@pytest.mark.full
def test_scores_that_move_are_left():
    (finding,) = ran(attention_with(shifted), call()).findings
    assert not finding.claimed
    assert "other places" in finding.reason
