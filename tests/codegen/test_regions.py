"""Regions built by hand, whose kernels must agree with the reference evaluator under every kind of schedule."""

from dataclasses import replace

import pytest
import torch

from tests.harness.built import spec_for
from tests.harness.schedules import changed, persistent, tiled
from tests.programs.regions import BF16, F32, product
from tests.support import DEVICE, GPU, runnable
from torch_mma_backend.analysis.ranges import Sizes
from torch_mma_backend.codegen.config import Loads, Scheduler
from torch_mma_backend.errors import MmaError
from torch_mma_backend.ir.dtype import DType
from torch_mma_backend.ir.indexing import Access, SubAxis, Term
from torch_mma_backend.ir.program import Builder, Combine, IndexedDim, Memory, Op, Reduction
from torch_mma_backend.ir.region import Buffer, Statistic, Store
from torch_mma_backend.ir.sizes import cdiv
from torch_mma_backend.planning.plan import Plan, Variant
from torch_mma_backend.runtime.module import LoadedModule
from torch_mma_backend.runtime.reference import run_reference

pytestmark = pytest.mark.numeric
M = 20
N = 200
K = 136
TILED = tiled((16, 128, 32), stages=2)
SCHEDULES = [
    *((target, TILED) for target in runnable("gfx942")),
    *((target, changed(TILED, swap=True, split_k=2)) for target in runnable("sm_80")),
    *((target, persistent((128, 128, 32), stages=2)) for target in runnable("sm_90") if target == "sm_90"),
    # The tile scheduler and the loads are independent choices.
    *((target, changed(TILED, scheduler=Scheduler.PERSISTENT)) for target in runnable("gfx942")),
    *((target, changed(TILED, loads=Loads.TMA)) for target in runnable("sm_90") if target == "sm_90"),
    *((target, changed(TILED, loads=Loads.TMA, split_k=2)) for target in runnable("sm_90") if target == "sm_90"),
]
every_schedule = pytest.mark.parametrize(("target", "schedule"), SCHEDULES, ids=str)


def run_both(region, target, schedule, *inputs):
    """The outputs of the kernels, which are exactly the reference's."""
    variant = Variant((), Sizes(1, M, N, K), schedule, unaligned=TILED)
    module = LoadedModule(spec_for(region, target, interpreted=not GPU), Plan(None, F32, (variant,), ()))
    operands = [torch.randint(-2, 3, buffer.shape).to(DEVICE, buffer.dtype.torch) for buffer in region.inputs[:2]]
    ours, theirs = ([torch.ones(b.shape, dtype=b.dtype.torch, device=DEVICE) for b in region.outputs] for _ in range(2))
    module.launch(schedule)(*operands, *inputs, *ours)
    run_reference(region, *operands, *inputs, *theirs)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    return operands, ours


def with_epilogue(region, builder, stores, *outputs):
    section = replace(region.sections[0], epilogue=tuple(builder.ops), stores=stores)
    return replace(region, sections=(section,), outputs=outputs)


def access(**strides):
    return Access(tuple(Term(SubAxis(axis, 1, {"m": M, "n": N}[axis]), stride) for axis, stride in strides.items()))


@every_schedule
def test_reductions_within_a_tile(target, schedule):
    builder = Builder()
    sums = builder.add(Op("product", F32, index=0))
    shifted = builder.apply("sub", sums, builder.constant(1000, F32))  # so that masked lanes would win
    greatest = builder.add(Op("reduce", F32, (shifted,), reduction=Reduction(Combine.MAX, "n", 64)))
    total = builder.add(Op("reduce", F32, (shifted,), reduction=Reduction(Combine.SUM, "m", 16)))
    runs = cdiv(N, 64)
    bands = cdiv(M, 16)
    stores = (
        Store(greatest, Memory("maxima", Access((*access(m=runs).terms, Term(SubAxis("n", 64, runs), 1))))),
        Store(total, Memory("totals", Access((Term(SubAxis("m", 16, bands), N), *access(n=1).terms)))),
        Store(builder.apply("sub", shifted, greatest), Memory("out", access(m=N, n=1))),
    )
    outputs = (
        Buffer.dense("maxima", F32, M, runs),
        Buffer.dense("totals", F32, bands, N),
        Buffer.dense("out", F32, M, N),
    )
    (a, b), (maxima, totals, _) = run_both(with_epilogue(product(M, N, K), builder, stores, *outputs), target, schedule)
    want = a.float() @ b.float().T - 1000
    assert torch.equal(maxima.amax(1), want.amax(1))
    assert torch.equal(totals.sum(0), want.sum(0))


@every_schedule
def test_row_statistics(target, schedule):
    region = product(M, N, K)
    builder = Builder()
    row = builder.cast(builder.splice(region.products[0].lhs)[-1], F32)
    mean = builder.add(Op("statistic", F32, index=0))
    first = Statistic(
        builder.finish([builder.apply("add", row, builder.constant(1, F32))])[0], Reduction(Combine.SUM, "k", K)
    )
    second = Statistic(builder.finish([builder.apply("sub", row, mean)])[0], Reduction(Combine.MAX, "k", K))
    builder = Builder()
    value = builder.apply("mul", builder.add(Op("product", F32, index=0)), builder.add(Op("statistic", F32, index=1)))
    region = with_epilogue(
        region, builder, (Store(value, Memory("out", access(m=N, n=1))),), Buffer.dense("out", F32, M, N)
    )
    (a, b), (out,) = run_both(replace(region, statistics=(first, second)), target, schedule)
    a = a.float()
    assert torch.equal(out, a @ b.float().T * (a - (a + 1).sum(1, keepdim=True)).amax(1, keepdim=True))


def cache_write():
    region = product(M, N, K)
    builder = Builder()
    value = builder.cast(builder.add(Op("product", F32, index=0)), BF16)
    index = builder.add(Op("load", DType.I64, memory=Memory("rows", access(m=1))))
    store = Store(value, Memory("cache", access(n=1), gather=IndexedDim(50, N, wraps=True)), index)
    region = with_epilogue(region, builder, (store,), replace(Buffer.dense("cache", BF16, 50, N), mutated=True))
    return replace(region, inputs=(*region.inputs, Buffer.dense("rows", DType.I64, M)))


@every_schedule
def test_an_indexed_store(target, schedule):
    rows = torch.randperm(50, device=DEVICE)[:M] - 25
    (a, b), (cache,) = run_both(cache_write(), target, schedule, rows)
    assert torch.equal(cache, torch.ones_like(cache).index_put((rows,), a @ b.T))


@pytest.mark.skipif(GPU, reason="a trap ends the GPU's context")
def test_an_indexed_store_out_of_range_is_an_error():
    with pytest.raises(MmaError, match="index out of bounds"):
        run_both(cache_write(), "gfx942", TILED, torch.arange(M) + 31)
