"""Under `mma.batch_invariant`, the number of rows decides nothing that changes a row's bits."""

import pytest
import torch
import torch.nn.functional as F

from tests.support import NVIDIA, compiled, findings, meta, rand

# Each program, and its arguments for a number of rows.
PROGRAMS = {
    "a cat along K": (
        lambda h, x, w: F.linear(torch.cat([h, x], 1), w),
        lambda rows: (meta(rows, 61), meta(rows, 67), meta(512, 128)),
    ),
    "a reduction": (lambda x, w: (x @ w).float().logsumexp(1), lambda rows: (meta(rows, 64), meta(64, 4096))),
    "an epilogue before a scan": (
        lambda x, w, scales: F.silu((x @ w) * scales).cumsum(1),
        lambda rows: (meta(rows, 64), meta(64, 4096), meta(4096)),
    ),
    "a prologue in a batch": (
        lambda x, w: (x * 1.1).tanh() @ w,
        lambda rows: (meta(rows, 16, 512), meta(rows, 512, 1024)),
    ),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_few_rows_and_many_get_the_same_operations(name):
    def operations(rows):
        found = findings(fn, *arguments(rows), target=NVIDIA, dynamic=False, coverage="auto", batch_invariant=True)
        return [[op.kind for op in program] for finding in found for program in finding.spec.region.programs]

    fn, arguments = PROGRAMS[name]
    assert operations(2) == operations(16384)


@pytest.mark.numeric
@pytest.mark.slow
def test_a_cat_gives_a_row_the_same_bits():
    run = compiled(PROGRAMS["a cat along K"][0], NVIDIA, coverage="auto", batch_invariant=True)
    h = rand(1024, 61)
    x = rand(1024, 67)
    w = rand(512, 128)
    assert torch.equal(run(h[:8].clone(), x[:8].clone(), w), run(h, x, w)[:8])
