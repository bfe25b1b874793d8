"""The public assertion must fail when it should."""

from unittest import mock

import pytest
import torch
from torch import nn

from tests.support import AMD, DEVICE, GPU, options_for, rand
from torch_mma_backend import OptionError
from torch_mma_backend.testing import accuracy, assert_accurate

pytestmark = pytest.mark.numeric


def test_it_counts_flops_and_checks_gradients():
    result = assert_accurate(nn.Linear(32, 24).to(DEVICE), rand(8, 32), backward=True, options=options_for(AMD))
    assert result.matmuls.flops == 2 * 2 * 8 * 32 * 24
    assert set(result.errors) == {"output", "weight.grad", "bias.grad"}
    assert "100.0% of matmul FLOPs" in str(result)


def test_it_fails_for_a_wrong_result():
    compile_ = torch.compile

    def slightly_off(fn, **arguments):
        return lambda *args: compile_(fn, **arguments)(*args) * 1.001

    with mock.patch.object(accuracy.torch, "compile", slightly_off), pytest.raises(AssertionError, match="too far"):
        assert_accurate(torch.mm, rand(8, 32), rand(32, 8), target=AMD)


def test_it_fails_if_no_kernel_of_ours_ran():
    with pytest.raises(AssertionError, match="No matmul ran"):
        assert_accurate(lambda x: x, rand(8), target=AMD)


def test_it_refuses_what_it_cannot_compare():
    with pytest.raises(OptionError, match="dropout"):
        assert_accurate(nn.Dropout(), rand(8), target=AMD)
    if not GPU:
        with pytest.raises(OptionError, match="name a target"):
            assert_accurate(torch.mm, rand(8, 8), rand(8, 8))
