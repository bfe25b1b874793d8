"""The public assertion must fail when it should."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support import AMD, DEVICE, GPU, options_for, rand
from torch_mma_backend import OptionError
from torch_mma_backend.testing import accuracy, assert_accurate, count_matmuls

pytestmark = pytest.mark.numeric


def test_it_counts_flops_and_checks_gradients():
    result = assert_accurate(nn.Linear(32, 24).to(DEVICE), rand(8, 32), backward=True, options=options_for(AMD))
    assert result.matmuls.flops == 2 * 2 * 8 * 32 * 24
    assert set(result.errors) == {"output", "weight.grad", "bias.grad"}
    assert "100.0% of matmul FLOPs" in str(result)


@pytest.mark.parametrize(("dtype", "k"), [(torch.float8_e4m3fn, 64), (torch.float4_e2m1fn_x2, 128)])
def test_the_count_has_both_versions_of_scaled_mm_and_two_fp4_values_in_a_byte(dtype, k):
    a = torch.empty(16, 64, dtype=dtype, device="meta")
    b = torch.empty(32, 64, dtype=dtype, device="meta").T
    scale = torch.empty((), device="meta")
    whole = F.ScalingType.TensorWise
    with count_matmuls() as count:
        torch._scaled_mm(a, b, scale, scale, out_dtype=torch.bfloat16)
        F.scaled_mm(a, b, scale, whole, scale, whole)
    assert count.vendor_flops == dict.fromkeys(["_scaled_mm", "_scaled_mm_v2"], 2 * 16 * 32 * k)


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
