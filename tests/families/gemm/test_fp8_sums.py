"""On sm_89 and sm_90 the fp8 instruction truncates its sum, so kernels add it to an f32 one every so often."""

import re
from dataclasses import replace

import pytest
import torch

from tests.harness.built import build
from tests.programs.regions import BF16, F16, F32, product, types_of
from torch_mma_backend.analysis.accumulator import promotion_interval
from torch_mma_backend.ir.dtype import DType
from torch_mma_backend.targets import TARGETS

FP8 = types_of(DType.E4M3)
KEPT_BITS, DEPTH = 14, 32  # of the instruction's sum, and its K


@pytest.mark.seam
@pytest.mark.parametrize("target", ["sm_89", "sm_90"])
@pytest.mark.parametrize(
    ("result", "fast"), [(BF16, False), (BF16, True), pytest.param(F32, False, marks=pytest.mark.slow)]
)
def test_the_main_loop_adds_in_f32_unless_fast_accumulation_is_asked_for(target, result, fast):
    types = replace(FP8, result=result, fast_accumulation=fast)
    built = build(product(1024, 1024, 2048, types), target).assert_sound()
    assert "e4m3" in built.schedule.config.intrinsic
    # The epilogue is one cast, so any f32 addition is a promotion.
    additions = len(re.findall(r"\badd\.(?:rn\.)?f32\b", built.code.assembly))
    rows, columns, _ = built.schedule.config.tile
    assert additions == 0 if fast else additions >= rows * columns // (32 * built.schedule.config.warps)


def test_only_those_targets_promote():
    assert [name for name, target in TARGETS.items() if promotion_interval(FP8, target)] == ["sm_89", "sm_90"]


def truncating_sum(terms, interval):
    """A model of the instruction, over the last dimension.

    It aligns 32 products and the sum so far to the largest of their exponents, and drops all but 14 bits of each.
    After every `interval` terms, the sum is added to one in f32 and starts again.
    """
    total = torch.zeros(terms.shape[:-1], dtype=torch.float32)
    for run in terms.split(interval, -1):
        partial = torch.zeros_like(run[..., :1])
        for products in run.split(DEPTH, -1):
            addends = torch.cat((partial, products), -1)
            unit = torch.exp2(torch.frexp(addends.abs().amax(-1, keepdim=True)).exponent - KEPT_BITS)
            partial = ((addends / unit).trunc() * unit).sum(-1, keepdim=True)
        total += partial[..., 0].float()
    return total


@pytest.mark.parametrize("draw", [torch.randn, torch.rand], ids=["centred", "positive"])
@pytest.mark.parametrize("result", [BF16, F16, F32])
def test_the_interval_bounds_the_error_at_any_k(result, draw):
    """Positive terms are the worst case, since all of them are cut the same way."""
    interval = promotion_interval(replace(FP8, result=result), TARGETS["sm_90"])
    for k in 1024, 16384:
        a, b = (draw(128, k).to(torch.float8_e4m3fn).double() for _ in range(2))
        exact = (a * b).sum(-1)

        def error(sums, exact=exact):
            return ((sums - exact).norm() / exact.norm()).item()

        ours, cublas, never = (error(truncating_sum(a * b, depth)) for depth in (interval, 128, k))
        # bf16 gets the longer interval, which may cost one of its roundings. The others get what cuBLAS gives.
        assert ours <= (2**-9 if result is BF16 else 2**-10)
        assert result is BF16 or ours <= cublas
        assert never > 2 * ours
