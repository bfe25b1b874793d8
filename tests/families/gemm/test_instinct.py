"""Large products on gfx942 and gfx950 get the tiles that AMD's own tuning picks, and those don't spill."""

import pytest
import torch
import torch.nn.functional as F

from tests.harness.built import build, loaded, spec_for
from tests.programs.regions import BF16, F16, ROWS, product
from tests.runtime.test_launch import tensors
from tests.support import GPU, assert_same, slow_or_full, whole
from torch_mma_backend.compat import triton_release
from torch_mma_backend.runtime.module import module_for
from torch_mma_backend.targets.hazards import PING_PONG_READS

GELU = ("bias", "gelu")
REGIONS = {
    "GELU": product(8192, 8192, 8192, epilogue=GELU),
    "plain": product(4096, 4096, 4096, F16),
    "residual": product(4096, 4096, 14336, epilogue=("residual",)),
    "GELU and residual": product(4096, 4096, 4096, epilogue=(*GELU, "residual")),
    "GELU and its input": product(4096, 4096, 1024, epilogue=("bias", "output", "gelu")),
    "few tiles": product(1024, 6144, 4096),
    "input's gradient": product(4096, 4096, 4096, layout="nn"),
    "weight's gradient": product(4096, 4096, 4096, layout="tn"),
    "dynamic rows": product(ROWS, 4096, 4096, epilogue=GELU),
    "ragged": product(4100, 4104, 4096, epilogue=GELU),
}


def cases():
    for target in "gfx942", "gfx950":
        for i, name in enumerate(REGIONS):
            marks = slow_or_full(target == "gfx942" or i % 3 == 0)
            yield pytest.param(target, name, marks=pytest.mark.seam if name == "GELU" else marks)


@pytest.mark.sampled
@pytest.mark.parametrize(("target", "name"), list(cases()))
def test_the_planned_kernel(target, name):
    """The planned one, since at run time another would step in and hide a spill."""
    schedule = spec_for(REGIONS[name], target).plan.variants[-1].schedule
    built = build(REGIONS[name], target, schedule, -1).assert_sound()
    assert schedule.config.warps == 8
    assert schedule.config.tile[2] >= 64
    assert built.code.registers <= 256, "two waves share each SIMD"
    assert built.assembly.load_bytes == 16
    would_race = schedule.config.tile == (256, 128, 64) and triton_release() < PING_PONG_READS.fixed_in
    if target == "gfx942":
        assert ("s_setprio" in built.assembly.main_loop) != would_race, "Triton's ping-pong schedule"


@pytest.mark.seam
@pytest.mark.numeric
@pytest.mark.parametrize("target", ["gfx942", pytest.param("gfx950", marks=pytest.mark.slow)])
def test_the_numbers_of_an_epilogue_in_quarters(target):
    if GPU and GPU.name != target:
        pytest.skip("for another GPU")
    schedule = spec_for(REGIONS["GELU"], target).plan.variants[0].schedule
    assert (schedule.config.tile, schedule.config.subtiles) == ((256, 256, 64), 4)
    m = 130
    n = 256 + 72
    k = 200
    spec = spec_for(product(m, n, k, epilogue=(*GELU, "residual")), target, interpreted=not GPU)
    x, w, bias, residual = (whole(*shape, dtype=BF16.torch) for shape in [(m, k), (n, k), (n,), (m, n)])
    out = torch.empty_like(residual)
    module_for(spec, spec.plan.variants[0], schedule).launch(schedule)(x, w, bias, residual, out)
    assert_same(out, (F.gelu(F.linear(x.double(), w.double(), bias.double())) + residual).to(out.dtype))


@pytest.mark.seam
def test_the_launch_passes_the_length_of_k():
    with loaded(product(4096, 4096, 1024), "gfx942") as (run, driver):
        run(*tensors(4096, 4096, 1024, device="meta"))
    (launch,) = driver.launches
    assert (launch.arguments["k_length_1024"], launch.metadata.num_warps) == (1024, 8)
