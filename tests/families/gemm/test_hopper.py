"""What only an H100 would show: a wait after every wgmma, and a TMA store that overwrites its neighbours."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from tests.harness.built import build, spec_for, traced
from tests.harness.schedules import changed, tiled
from tests.programs.regions import product
from tests.support import GPU, assert_same, launches, meta, whole
from torch_mma_backend.ir.dtype import DType
from torch_mma_backend.ir.sizes import Symbol
from torch_mma_backend.runtime.module import module_for

pytestmark = pytest.mark.seam


def gated(y):
    gate, up = y.chunk(2, -1)
    return F.silu(gate) * up


ENDS = meta(8, dtype=torch.int32)
REGIONS = {
    "gate and up": lambda: traced(
        lambda x, gate, up: F.silu(F.linear(x, gate)) * F.linear(x, up),
        meta(2048, 4096), meta(14336, 4096), meta(14336, 4096),
    ),
    "experts' gate and up": lambda: traced(
        lambda x, w, ends: gated(torch._grouped_mm(x, w.mT, ends)), meta(4096, 1024), meta(8, 2048, 1024), ENDS
    ),
    "gathered experts": lambda: traced(
        lambda x, rows, w, ends: torch._grouped_mm(x[rows], w.mT, ends),
        meta(2048, 1024), meta(4096, dtype=torch.int64), meta(8, 2048, 1024), ENDS,
    ),
    "dynamic K": lambda: product(1024, 1024, Symbol("s1"), layout="tn"),
    "fp8": lambda: product(4096, 4096, 4096, DType.E4M3),
}  # fmt: skip


@pytest.mark.parametrize("name", REGIONS)
def test_the_planned_kernel_never_waits_after_each_wgmma(name):
    """The planned one, since at run time another would step in and hide the fault."""
    region = REGIONS[name]()
    built = build(region, "sm_90", spec_for(region, "sm_90").plan.variants[-1].schedule, -1).assert_sound()
    assert built.schedule.config.intrinsic.startswith("wgmma")


SPLIT = tiled((128, 128, 128), 8, 3, "wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16", split_k=2)
UNEVEN = {
    "dynamic K": (product(1024, 1024, Symbol("s1"), layout="tn"), SPLIT),
    "a shorter last split": (product(1024, 1024, 33 * 128, layout="tn"), SPLIT),
    "an empty last split": (product(1024, 1024, 33 * 128, layout="tn"), changed(SPLIT, split_k=8)),
    "K may be 0": (product(1024, 1024, Symbol("s1"), layout="tn"), changed(SPLIT, split_k=1)),
}


@pytest.mark.parametrize("name", UNEVEN)
def test_nor_does_one_whose_share_of_k_is_only_known_on_the_device(name):
    region, schedule = UNEVEN[name]
    build(region, "sm_90", schedule, -1).assert_sound()


@pytest.mark.numeric
@pytest.mark.skipif(bool(GPU) and GPU.name != "sm_90", reason="for another GPU")
@pytest.mark.parametrize(("k", "passed"), [(9 * 32, ()), (Symbol("s1"), (32,)), (Symbol("s1"), (72,))])
def test_an_empty_split_adds_nothing(k, passed):
    schedule = changed(SPLIT, tile=(64, 128, 32), warps=4, split_k=4)
    spec = spec_for(product(64, 128, k), "sm_90", interpreted=not GPU)
    a, b = (whole(rows, *(passed or [k]), dtype=torch.bfloat16) for rows in (64, 128))
    out = a.new_empty(64, 128)
    module_for(spec, spec.plan.variants[0], schedule).launch(schedule)(a, b, out, *passed)
    assert torch.equal(out, (a.double() @ b.double().T).to(out.dtype))


@pytest.mark.skipif(bool(GPU), reason="gpu-check has this case")
def test_a_tma_store_never_ends_inside_16_bytes():
    """Each half of `y` has rows of 2,728 bytes. A store of the first by TMA would zero four columns of the second."""

    def mlp(x, w):
        y = F.linear(x, w)
        return y, gated(y)

    (large,) = spec_for(traced(mlp, meta(4096, 512), meta(2 * 1364, 512)), "sm_90").plan.variants
    schedule = large.schedule
    assert schedule.kind == "persistent"
    x = whole(130, 64, dtype=torch.bfloat16)
    w = whole(2 * 1364, 64, dtype=torch.bfloat16, low=-1, high=1)
    region = traced(mlp, x, w)
    spec = spec_for(region, "sm_90", interpreted=True)
    outputs = [torch.empty_strided(output.shape, output.strides, dtype=output.dtype.torch) for output in region.outputs]
    inputs = [next(tensor for tensor in (x, w) if tensor.numel() == buffer.span) for buffer in region.inputs]
    module = module_for(spec, replace(spec.plan.variants[0], unaligned=large.unaligned), schedule)
    with launches() as kernels:
        module.launch(schedule)(*inputs, *outputs)
    assert [kernel.context.config for kernel in kernels] == [schedule.config]
    assert_same(sorted(outputs, key=torch.numel, reverse=True), mlp(x, w))
