"""Indices and groups that come from the data: a bad one traps, and none reads out of bounds."""

import re

import pytest
import torch
import torch.nn.functional as F

import torch_mma_backend as mma
from tests.support import DEVICE, GPU, both_vendors, check, compiled, entries, whole


def lookup(table, rows, weight):
    return table[rows] @ weight


@pytest.mark.skipif(bool(GPU), reason="a trap ends the process's use of the GPU")
@both_vendors
@pytest.mark.parametrize("candidate", ["auto", "vendor"])
def test_one_bad_index_traps_and_nothing_outside_the_table_is_read(target, candidate):
    """The interpreter has another message for a load outside the arguments."""
    table = whole(50, 32)
    rows = torch.arange(-35, 35)
    weight = whole(32, 16)
    run = compiled(lookup, target, candidate=candidate)
    assert torch.equal(run(table, rows, weight), lookup(table, rows, weight))
    for position, bad in (0, 50), (69, -51), (33, 2**32 + 1):
        with pytest.raises(mma.MmaError, match="trapped: index out of bounds"):
            run(table, rows.index_fill(0, torch.tensor(position), bad), weight)


@pytest.mark.seam
@pytest.mark.parametrize(("target", "trap"), [("sm_90", r"\btrap;"), ("gfx942", r"\bs_trap 2")])
def test_the_trap_is_one_instruction_and_no_call(target, trap):
    """A call serialises wgmma, and on AMD needs a hostcall buffer."""
    table, weight = (torch.empty(size, 256, dtype=torch.float16, device="meta") for size in (999, 256))
    (entry,) = entries(lookup, table, torch.empty(512, dtype=torch.int64, device="meta"), weight, target=target)
    (kernel,) = entry["kernels"]
    assert re.search(trap, kernel["assembly"])
    assert not re.search(r"__assertfail|hidden_hostcall_buffer|s_swappc", kernel["assembly"])


@pytest.mark.numeric
@both_vendors
def test_spare_programs_read_no_scale_past_the_last_expert(target):
    def experts(x, codes, scales, ends):
        return F.grouped_mm(x, (codes.to(x.dtype) * scales).mT, offs=ends)

    x = whole(24, 32, dtype=torch.bfloat16)
    scales = whole(3, 16, 1, dtype=torch.bfloat16)
    ends = torch.tensor([8, 16, 24], dtype=torch.int32, device=DEVICE)
    check(experts, x, whole(3, 16, 32, dtype=torch.int8), scales, ends, target=target, exact=True)
