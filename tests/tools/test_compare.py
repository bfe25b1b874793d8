"""`compare`, against counts worked out by hand and against the text of Inductor's wrapper."""

import pytest
import torch
import torch.nn.functional as F

import torch_mma_backend as mma

pytestmark = pytest.mark.seam


def empty(*shape, grad=False, device="meta"):
    return torch.empty(shape, dtype=torch.bfloat16, device=device, requires_grad=grad)


def counts(fn, *args, target="sm_90", **kwargs):
    found = mma.compare(fn, *args, target=target, **kwargs).to_dict()
    return found["mma"], found["inductor"]


def test_a_fused_epilogue_saves_a_launch_and_a_round_trip():
    m, n, k = 2048, 3072, 768
    ours, theirs = counts(lambda x, w, b: F.gelu(F.linear(x, w, b)), empty(m, k), empty(n, k), empty(n))
    operands, result = 2 * (m * k + n * k + n), 2 * m * n
    assert (ours["launches"], ours["second_passes"], ours["bytes"]) == (1, 0, operands + result)
    assert (theirs["launches"], theirs["second_passes"], theirs["bytes"]) == (2, 0, operands + 3 * result)
    assert ours["peak_bytes"] == result <= theirs["peak_bytes"]
