"""The GPU's launch path, through a stand-in driver."""

import weakref
from unittest import mock

import pytest
import torch
import triton.language as tl

from tests.harness.built import loaded, spec_for
from tests.programs.regions import ROWS, product
from torch_mma_backend.compat import descriptors
from torch_mma_backend.ir import codec
from torch_mma_backend.runtime import check, clocks, loader
from torch_mma_backend.strategies.vendor import VENDOR
from torch_mma_backend.targets import TARGETS

pytestmark = pytest.mark.seam


def tensors(m, n, k, skew=0, device="cpu"):
    a = torch.empty(m * k + skew, dtype=torch.bfloat16, device=device)[skew:].view(m, k)
    return a, a.new_empty(n, k), a.new_empty(m, n)


@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_a_launch_follows_the_device_and_stream_and_loads_once(target):
    with loaded(product(16, 256, 256), target) as (run, driver):
        args = tensors(16, 256, 256)
        for driver.device, driver.stream in (0, 7), (1, 9), (0, 11):
            run(*args)
    assert [(launch.device, launch.stream) for launch in driver.launches] == [(0, 7), (1, 9), (0, 11)]
    assert driver.launches[0].args == tuple(tensor.data_ptr() for tensor in args)
    assert [device for _, device in driver.loads] == [0, 1]


@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_a_misaligned_pointer_gets_code_that_does_not_trust_it(target):
    with loaded(product(16, 256, 256), target) as (run, driver):
        for skew in 0, 4, 0:
            run(*tensors(16, 256, 256, skew))
    assert ["tt.divisibility" in launch.attrs.get("in0", {}) for launch in driver.launches] == [True, False, True]


def test_tma_gives_way_to_pointers_for_a_misaligned_call():
    with loaded(product(2048, 2048, 1024), "sm_90") as (run, driver):
        for skew in 0, 4:
            run(*tensors(2048, 2048, 1024, skew))
    first, second = driver.launches
    assert "persistent" in first.name
    assert first.grid[0] <= TARGETS["sm_90"].units
    assert "tiled" in second.name


def test_descriptors_are_kept_and_their_tensors_are_not():
    with loaded(product(2048, 2048, 1024), "sm_90") as (run, driver):
        args = tensors(2048, 2048, 1024)
        run(*args)
        run(*args)
    first, second = (launch.args[:3] for launch in driver.launches)
    assert list(map(id, first)) == list(map(id, second))
    assert [descriptor.base.data_ptr() for descriptor in first] == [tensor.data_ptr() for tensor in args]
    references = list(map(weakref.ref, args))
    del args
    assert not any(reference() is not None for reference in references)


def test_a_descriptor_is_kept_for_one_address_type_and_layout_and_only_so_many_are():
    base = torch.empty(64, 64, dtype=torch.bfloat16)
    same = [32, 32], [64, 1], [16, 16]
    changed = [([16, 32], *same[1:]), (same[0], [32, 1], same[2]), (*same[:2], [16, 32])]
    calls = [(base, *same), (base[1:], *same), (base.view(torch.float16), *same), *((base, *rest) for rest in changed)]
    kept = [descriptors.describe(*call) for call in calls]
    assert len(set(map(id, kept))) == len(calls)
    assert descriptors.describe(base.view(-1), *same) is kept[0]
    for rows in range(33, 33 + descriptors._KEPT):
        descriptors.describe(base, [rows, 32], *same[1:])
    assert descriptors.describe(base, *same) is not kept[0]


def test_each_range_compiles_when_first_called():
    with loaded(product(ROWS, 1024, 512), "gfx942") as (run, driver):
        run(*tensors(0, 1024, 512), 0)
        assert not driver.loads
        for m in 2, 7, 16:
            run(*tensors(m, 1024, 512), m)
        assert len(driver.loads) == len({launch.name for launch in driver.launches}) <= 2
        for m in 17, 129, 4096:
            run(*tensors(m, 1024, 512), m)
    assert len({launch.name for launch in driver.launches if not launch.name.endswith("_sum")}) >= 3


@pytest.mark.parametrize("target", ["sm_80", "gfx942"])
def test_offsets_widen_for_a_call_past_2_to_the_31(target):
    with loaded(product(ROWS, 512, 512), target) as (run, driver):
        for m in 2**12, 2**22 + 1:
            run(*tensors(m, 512, 512, device="meta"), m)
    assert [launch.arguments["INDEX"] for launch in driver.launches] == [tl.int32, tl.int64]
    assert "tt.pointer_range" not in driver.launches[1].attrs["in0"]


def test_a_grid_past_amds_limit_is_launched_in_parts():
    with loaded(product(16, 16, 16, batch=2**23 + 5), "gfx942") as (run, driver):
        run(*torch.empty(3, 2**23 + 5, 16, 16, dtype=torch.bfloat16, device="meta"))
    assert [(launch.grid[0], launch.arguments["first_program"]) for launch in driver.launches] == [
        (2**23 - 1, 0),
        (6, 2**23 - 1),
    ]


@pytest.mark.parametrize("rows", [2**33, ROWS])
def test_so_is_that_of_one_long_product(rows):
    with loaded(product(rows, 1, 8), "gfx942") as (run, driver):
        run(*tensors(2**33, 1, 8, device="meta"), *([2**33] if rows is ROWS else []))
    assert sum(launch.grid[0] for launch in driver.launches) >= 2**23
    assert len(driver.launches) > 1


def test_a_graphs_regions_compile_side_by_side():
    with loaded(product(16, 256, 256), "sm_80") as (run, _):
        other = spec_for(product(16, 128, 256), "sm_80")
        loader.load(codec.dumps(other))
        with mock.patch.object(check, "_compile_and_check", wraps=check._compile_and_check) as compiling:
            run(*tensors(16, 256, 256))
            assert check.compile_soon.cache_info().currsize == 2
            check.compile_and_check(other, other.plan.variants[0])
    assert compiling.call_count == 2


def test_the_first_call_autotunes_and_a_capture_puts_that_off(monkeypatch):
    clock = mock.Mock(side_effect=lambda call: 9.0 if call.schedule == VENDOR else 5.0)
    monkeypatch.setattr("torch_mma_backend.runtime.autotune.device_clock", clock)
    with loaded(product(16, 256, 256), "sm_90", tuned=True, autotune_vendor=True) as (run, driver):
        args = tensors(16, 256, 256)
        with (
            mock.patch.object(torch.Tensor, "is_cuda", True),
            mock.patch("torch.cuda.is_current_stream_capturing", lambda: True),
        ):
            run(*args)
        assert (clock.call_count, len(driver.launches)) == (0, 1)
        run(*args)
        run(*args)
    assert clock.call_count == 5 * clocks._ROUNDS
    assert [args[2].data_ptr() in launch.args for launch in driver.launches] == [True, *[False] * 4, True, True]
