"""The generated files. `EXPECTTEST_ACCEPT=1 pytest tests/codegen` rewrites the golden ones."""

import ast
import os
import runpy
from pathlib import Path

import pytest

from tests.harness.built import spec_for
from tests.harness.schedules import changed, persistent, tiled, vector
from tests.harness.stand_in import stand_in_driver
from tests.programs.regions import F16, ROWS, product
from torch_mma_backend.analysis.ranges import Sizes
from torch_mma_backend.planning.launches import generate
from torch_mma_backend.planning.plan import Plan, Variant
from torch_mma_backend.targets import TARGETS

GOLDEN = Path(__file__).with_name("golden")
TILED = tiled((64, 64, 32), stages=3)
CASES = {
    "persistent": (
        product(4096, 4096, 1024, epilogue=("bias", "gelu", "residual")),
        "sm_90",
        persistent((128, 256, 64), 8, 3),
    ),
    "ragged_dynamic": (product(ROWS, 50257, 100), "gfx942", changed(TILED, stages=2, mfma_size=16)),
    "vector": (product(1, 4096, 4096, weights=2), "sm_90", vector((1, 4, 1024))),
    "split_k": (product(16, 256, 8192, epilogue=("bias",)), "sm_80", tiled((16, 64, 128), stages=4, split_k=4)),
    "packed": (
        product(16, 256, 512, F16, tiling="weights", target=TARGETS["gfx942"]),
        "gfx942",
        tiled((16, 64, 128), stages=2, mfma_size=16),
    ),
    "grouped": (product(512, 256, 512, groups=8), "sm_90", TILED),
}


def source(region, target, schedule=TILED):
    variant = Variant((), Sizes(1, 16, 16, 16), schedule, unaligned=TILED, reason="chosen by the test")
    return generate(region, Plan(None, schedule.config.accumulator, (variant,), ()), TARGETS[target]).source


@pytest.mark.parametrize("name", CASES)
def test_golden(name):
    text = source(*CASES[name])
    file = GOLDEN / f"{name}.txt"
    if os.environ.get("EXPECTTEST_ACCEPT"):
        file.write_text(text)
    assert text == file.read_text()
    imports = (node for node in ast.parse(text).body if isinstance(node, ast.Import | ast.ImportFrom))
    assert {ast.unparse(node).split()[1].split(".")[0] for node in imports} == {"torch", "triton"}


@pytest.mark.seam
@pytest.mark.parametrize("name", CASES)
def test_a_file_runs_by_itself_under_tritons_own_launcher(name, tmp_path):
    region, target, schedule = CASES[name]
    file = tmp_path / "kernel.py"
    file.write_text(source(region, target, schedule))
    with stand_in_driver(target, TARGETS[target].arch.shared_bytes) as driver:
        module = runpy.run_path(str(file))
        module["run"](*module["example"]("cpu"))
    assert len(driver.launches) == 1 + (schedule.config.split_k > 1)


def test_masks_only_where_sizes_may_not_divide():
    assert "mask" not in source(product(128, 64, 96), "sm_80")
    text = source(product(64 * ROWS, 65, 96), "sm_80")
    assert "n_mask" in text
    assert "m_mask" not in text
    assert "k_mask" not in text


def test_64_bit_offsets_only_where_needed():
    assert "int64" not in source(product(2**15, 2**15, 64), "sm_80")
    assert "tl.int64" in source(product(2**16, 2**15 + 64, 64), "sm_80")
    assert "tl.int64 if" in source(product(ROWS, 64, 64), "sm_80"), "each launch chooses"


def test_a_kernel_is_named_for_the_profiler():
    spec = spec_for(product(8, 512, 512, epilogue=("bias", "gelu")), "sm_90")
    assert generate(spec.region, spec.plan, spec.target).name == "mma_bf16_narrow_m_add_erf"
