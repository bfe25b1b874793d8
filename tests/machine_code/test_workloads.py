"""The benchmark's problems, traced and compiled."""

import pytest
import torch

from tests.harness.built import build, traced
from tests.programs.scaled import blocks, fp8_of, mx
from tests.support import slow_or_full
from torch_mma_backend.analysis.problem import Problem
from torch_mma_backend.analysis.ranges import sizes_near
from torch_mma_backend.analysis.work import summarise
from torch_mma_backend.planning.search import plan_region
from torch_mma_backend.tools.bench.problems import in_format, matmuls

QUICK = ("llama3-8b.qkv.decode.m16", "gpt2.lm_head_dgrad.train-bwd.m4096", "mixtral-8x7b.experts_down.prefill.m1024")


def problems():
    """CI takes every fourth problem for sm_90, every seventh for gfx942 and every eleventh for gfx1100."""
    for i, problem in enumerate(matmuls()):
        for target, every in ("sm_90", 4), ("gfx942", 7), ("gfx1100", 11):
            is_quick = problem.name in QUICK and target != "gfx1100"
            marks = [] if is_quick else slow_or_full(i % every == every // 2)
            yield pytest.param(problem, target, id=f"{problem.name}-{target}", marks=marks)


@pytest.mark.sampled
@pytest.mark.parametrize(("problem", "target"), list(problems()))
def test_workload(problem, target):
    program = problem.program("meta")
    region = traced(program.function, *program.tensors, target=target)
    built = build(region, target).assert_sound()
    work = summarise(region, sizes_near(region, 1))
    if all(operand.load_bytes == 16 for loop in work.loops for operand in (loop.lhs, *loop.rhs)) and work.k > 32:
        assert built.assembly.load_bytes == 16, (target, built.schedule)
    if problem.phase == "decode" and problem.weight_bytes >= 30e6:
        estimate = built.schedule.candidate(Problem(region, built.target, sizes_near(region, 1))).estimate
        assert estimate.programs >= 0.95 * built.target.units, (target, built.schedule)
    large = work.flops > 2**34 and min(work.m, work.n) >= 512 and work.k % 8 == 0 and work.operand_bytes == 2
    if target == "sm_90" and large:
        assert built.schedule.kind == "persistent", built.schedule
        assert built.assembly.uses_tma
        assert built.schedule.config.intrinsic.startswith("wgmma")


def cases(kinds, targets, quick):
    """CI has each kind on each target, with the numbers of rows by turns."""
    return [
        pytest.param(kind, target, rows, marks=[] if (kind, target, rows) in quick else slow_or_full((i + j) % 3 == k))
        for i, kind in enumerate(kinds)
        for j, target in enumerate(targets)
        for k, rows in enumerate((1, 16, 4096))
    ]


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("kind", "target", "rows"),
    cases(["w_int8", "w_int4", "int8"], ["sm_80", "sm_90", "gfx942", "gfx1201"], {("w_int4", "sm_90", 16)})
    + cases(
        ["w_fp8", "fp8"], ["sm_89", "sm_90", "sm_100", "sm_120", "gfx942", "gfx950", "gfx1201"], {("fp8", "sm_90", 16)}
    ),
)
def test_quantised(kind, target, rows):
    program = in_format(kind, kind, rows, 4096, 4096).program("meta")
    tensors = [
        tensor.to(fp8_of(target)) if tensor.dtype == torch.float8_e4m3fn else tensor for tensor in program.tensors
    ]
    built = build(traced(program.function, *tensors, target=target), target).assert_sound()
    assert built.schedule.config.intrinsic or rows == 1
    if kind == "fp8" and rows > 1:
        assert any(word in built.schedule.config.intrinsic for word in ("e4m3", "fp8", "f8f6f4"))
    if not built.schedule.config.swap or not kind.startswith("w_"):
        assert built.assembly.load_bytes == 16


def mx_region(bits, target, rows):
    (a, sa, _), (b, sb, _) = (mx(lines, 1024, bits, target) for lines in (rows, 4096))
    return traced(
        lambda a, b, sa, sb: torch._scaled_mm(a, b.T, sa, sb, out_dtype=torch.bfloat16), a, b, sa, sb, target=target
    )


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("bits", "target", "rows"),
    cases([8, 4], ["gfx950", "sm_100", "sm_120", "sm_90", "gfx942"], {(8, "gfx950", 16), (4, "sm_100", 4096)}),
)
def test_mx(bits, target, rows):
    region = mx_region(bits, target, rows)
    built = build(region, target).assert_sound()
    assert ("scale" in built.schedule.config.intrinsic) == (target in ("gfx950", "sm_100", "sm_120"))
    # Each candidate that is passed over takes seconds.
    if "scale" not in built.schedule.config.intrinsic and rows == 4096:
        assert built.schedule == plan_region(region, built.target).variants[0].schedule


@pytest.mark.parametrize(("height", "target", "rows"), cases([128], ["sm_90", "gfx942"], {(128, "sm_90", 4096)}))
def test_block_scales(height, target, rows):
    a, sa, _ = blocks(rows, 1024, fp8_of(target), 1)
    b, sb, _ = blocks(4096, 1024, fp8_of(target), height)
    tensors = a, b, sa.T.contiguous().T, sb
    region = traced(
        lambda a, b, sa, sb: torch._scaled_mm(a, b.T, sa, sb.T, out_dtype=torch.bfloat16), *tensors, target=target
    )
    assert build(region, target).assert_sound().assembly.load_bytes == 16


@pytest.mark.seam
def test_widening_mx_fp8_takes_few_instructions_for_each_element():
    """With a plain cast of E4M3 to f32, the loop has 80 for each element that a wave's lane multiplies."""
    built = build(mx_region(8, "gfx942", 16), "gfx942").assert_sound()
    rows, columns, depth = built.schedule.config.tile
    assert len(built.assembly.main_loop.splitlines()) < 40 * (rows + columns) * depth / 64
