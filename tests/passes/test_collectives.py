"""Inductor's passes over collectives get the matmuls that they would get without us."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
import torch.nn.functional as F
from torch.distributed._symmetric_memory import _test_mode
from torch.testing._internal.distributed.fake_pg import FakeStore

import torch_mma_backend as mma
from tests.support import findings, meta

pytestmark = pytest.mark.skipif(not dist.is_nccl_available(), reason="async tensor parallelism needs NCCL")
ASYNC_TP = {"_micro_pipeline_tp": True}
FP8 = torch.float8_e4m3fn


@pytest.fixture(autouse=True)
def eight_ranks():
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=8)
    with _test_mode(), torch.no_grad():
        yield
    dist.destroy_process_group()


def gather(x):
    return collectives.all_gather_tensor(x, 0, dist.group.WORLD)


def scatter(x, dim=0):
    return collectives.reduce_scatter_tensor(x, "sum", dim, dist.group.WORLD)


def gate_and_up(x, gate, up):
    rows = gather(x)
    return F.silu(F.linear(rows, gate)) * F.linear(rows, up)


def between_our_regions(x, first, second, third, fourth):
    """In three dimensions, each matmul lies between two reshapes. Only the second and the fourth are ours."""
    hidden = F.linear(F.linear(gather(x), first).tanh(), second).relu()
    return F.linear(scatter(F.linear(hidden, third), 1), fourth).relu()


def scaled(x, first, second, scale):
    def multiply(rows, weight):
        return torch._scaled_mm(rows, weight.T, scale, scale, out_dtype=torch.bfloat16)

    return scatter(multiply(multiply(gather(x), first).relu().to(FP8), second))


def biased(x, first, bias, second):
    return F.linear(F.linear(gather(x), first, bias).relu(), second).relu()


def square(count, dtype=torch.bfloat16):
    return [meta(256, 256, dtype=dtype) for _ in range(count)]


F32 = torch.float32
PROGRAMS = {
    "gate and up": (gate_and_up, square(3), 1, 0),
    "between our regions": (between_our_regions, [meta(2, 16, 256), *square(4)], 2, 2),
    "scaled": (scaled, [*square(3, FP8), meta(dtype=F32)], 2, 0),
    "biased": (biased, [meta(8, 256, dtype=F32), *square(1, F32), meta(256, dtype=F32), *square(1, F32)], 1, 1),
}


@pytest.mark.parametrize(
    "name", [name if name == "between our regions" else pytest.param(name, marks=pytest.mark.slow) for name in PROGRAMS]
)
def test_async_tp_fuses_what_it_would_without_us(name):
    fn, args, fusions, regions = PROGRAMS[name]
    found = mma.compare(fn, *args, target="sm_90", options=ASYNC_TP).to_dict()
    ours, theirs = ([call["name"] for call in found[side]["calls"]] for side in ("mma", "inductor"))
    fused = [call for call in theirs if call.startswith("fused_")]
    assert len(fused) == fusions, theirs
    assert [call for call in ours if call.startswith("fused_")] == fused
    assert sum(call.startswith("mma_") and not call.endswith("_sum") for call in ours) == regions


@pytest.mark.slow
def test_so_it_does_in_a_training_step():
    def block(x, gate, up, down):
        return (x + scatter(F.linear(gate_and_up(x * 2, gate, up), down))).float().square().mean()

    args = [tensor.requires_grad_() for tensor in (meta(16, 2, 256), *square(3))]
    with torch.enable_grad():
        found = mma.compare(block, *args, target="sm_90", options=ASYNC_TP, backward=True).to_dict()
    ours, theirs = (
        sorted(call["name"] for call in found[side]["calls"] if call["name"].startswith("fused_"))
        for side in ("mma", "inductor")
    )
    assert ours == theirs
    assert len(theirs) >= 3


def test_the_report_says_which_matmuls_it_takes():
    fn, args, *_ = PROGRAMS["between our regions"]
    found = findings(fn, *args, target="sm_90", inductor=ASYNC_TP)
    assert [finding.claimed for finding in found] == [False, True, False, True]
    assert all("async tensor parallelism" in finding.reason for finding in found[::2])


def gathered_weight(x, shard):
    return F.linear(x, gather(shard)).relu()


@pytest.mark.parametrize(
    ("fn", "count", "options"),
    [
        (gate_and_up, 3, {}),
        (gate_and_up, 3, {"inductor": ASYNC_TP, "batch_invariant": True}),
        (gathered_weight, 2, {"inductor": ASYNC_TP}),
    ],
    ids=["it is off", "batch invariance", "a gathered weight"],
)
def test_all_else_stays_ours(fn, count, options):
    (found,) = findings(fn, *square(count), target="sm_90", coverage="auto", **options)
    assert found.claimed


@pytest.mark.parametrize(
    ("fn", "coverage", "is_ours"),
    [(gathered_weight, "auto", False), (gathered_weight, "all", True), (lambda x, w: (x @ w).relu(), "auto", True)],
)
def test_the_overlap_scheduler_keeps_the_matmuls_of_a_graph_with_collectives(fn, coverage, is_ours):
    overlap = {"aten_distributed_optimizations.enable_overlap_scheduling": True}
    (found,) = findings(fn, *square(2), target="sm_90", coverage=coverage, inductor=overlap)
    assert found.claimed == is_ours
    assert is_ours or "enable_overlap_scheduling" in found.reason
