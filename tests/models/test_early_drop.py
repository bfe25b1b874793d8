"""The logits are dropped early only where nothing can read them afterwards."""

from dataclasses import dataclass
from functools import wraps

import pytest

from torch_mma_backend.models.loss.early_drop import dropping_logits


@dataclass
class Output:
    loss: int
    logits: int | None

    def penalised(self):
        return Output(self.loss + self.logits, self.logits)

    @classmethod
    def doubled(cls, **fields):
        return cls(**fields).penalised()


@dataclass
class Penalised(Output):
    def __post_init__(self):
        self.loss += self.logits


def returned(x):
    if not x:
        return Output(**{"loss": 0, "logits": 0})  # noqa: PIE804
    return Output(loss=sum([x for _ in range(2)]) if x else 0, logits=x)


def read_afterwards(x):
    output = Output(loss=x, logits=x)
    if output.logits is not None:
        output.loss += output.logits
    return output


def read_then_returned(x):
    return Output(loss=x + Output(loss=x, logits=x).logits, logits=x)


def method_of_the_result(x):
    return Output(loss=x, logits=x).penalised()


def method_of_the_class(x):
    return Output.doubled(loss=x, logits=x)


def passed_on(x):
    return Output.penalised(Output(loss=x, logits=x))


def read_by_the_class(x):
    return Penalised(loss=x, logits=x)


def penalising(function):
    return wraps(function)(lambda x: function(x).penalised())


@penalising
def read_by_a_decorator(x):
    return Output(loss=x, logits=x)


def test_an_output_that_is_returned_at_once_has_no_logits():
    assert [dropping_logits(returned)(x) for x in (0, 3)] == [Output(0, None), Output(6, None)]
    assert returned(3) == Output(6, 3)


@pytest.mark.parametrize(
    "function",
    [
        read_afterwards,
        read_then_returned,
        method_of_the_result,
        method_of_the_class,
        passed_on,
        read_by_the_class,
        read_by_a_decorator,
    ],
)
def test_logits_that_are_read_still_reach_the_loss(function):
    assert dropping_logits(function)(3).loss == 6
