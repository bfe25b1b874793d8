"""The kernels that reduce: their machine code, their launches, and the vendor's path in bands."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.epilogues import count_top_k
from tests.harness.built import build, loaded, spec_for
from tests.programs.reductions import FORWARD
from tests.programs.regions import ROWS, product, reducing
from tests.support import NVIDIA, check, findings, launches, slow_or_full, whole
from torch_mma_backend.errors import Cause
from torch_mma_backend.ir import Follows
from torch_mma_backend.planning.payoffs import band_width
from torch_mma_backend.runtime.check import ranked_schedules
from torch_mma_backend.runtime.module import module_for
from torch_mma_backend.runtime.reference import run_reference
from torch_mma_backend.strategies.vendor import VENDOR
from torch_mma_backend.strategies.vendor.bands import cut_into_bands

SLOW = pytest.mark.slow


def region_of(name, target):
    fn, args = FORWARD[name]
    (found,) = findings(fn, *args, target=target, coverage="auto")
    return found.spec.region


def grid():
    for name in FORWARD:
        for target in "sm_90", "gfx942", "sm_80", "sm_100", "gfx950", "gfx1100":
            is_in_ci = target == ("gfx942" if name == "k-means" else "sm_90") or (name, target) == ("top-32", "gfx942")
            yield pytest.param(name, target, marks=slow_or_full(is_in_ci))


@pytest.mark.sampled
@pytest.mark.seam
@pytest.mark.parametrize(("name", "target"), list(grid()))
def test_machine_code_at_real_sizes(name, target):
    built = build(region_of(name, target), target).assert_sound()
    assert built.assembly.uses_tma or built.assembly.load_bytes == 16


@SLOW
@pytest.mark.seam
@pytest.mark.parametrize(("name", "target"), [("top-32", "gfx942"), ("loss", "sm_90")])
def test_other_candidates_compile(name, target):
    spec = spec_for(region_of(name, target), target)
    (variant,) = spec.plan.variants
    others = [ranked_schedules(spec, variant)[1]] if spec.region.carried else [VENDOR]
    for schedule in others:
        codes = module_for(spec, variant, schedule).machine_code(schedule)
        assert [bool(code.assembly) for code in codes] == [True] * (2 if spec.region.carried else 1)
        assert codes[-1].spills == 0


@SLOW
@pytest.mark.seam
def test_a_tile_below_every_threshold_takes_few_instructions():
    passed_over, merged = count_top_k(torch.bfloat16, "sm_90")
    assert 1 < passed_over < 4 < merged


def meta_arguments(region):
    return [torch.empty_strided(b.shape, b.strides, dtype=b.dtype.torch, device="meta") for b in region.buffers]


@pytest.mark.seam
@pytest.mark.parametrize("target", ["gfx942", pytest.param("sm_90", marks=SLOW)])
def test_a_top_k_launches_its_sweeps_and_then_one_merge(target):
    q, docs = (torch.empty(rows, 32, dtype=torch.bfloat16, device="meta") for rows in (8, 8192))
    (found,) = findings(lambda q, docs: (q @ docs.T).topk(4), q, docs, target=target)
    args = [torch.empty_like(tensor, device="cpu") for tensor in meta_arguments(found.spec.region)]
    with loaded(found.spec.region, target) as (run, driver):
        run(*args)
    sweeps, merge = driver.launches
    assert (sweeps.grid[0], merge.grid[0]) == (16, 1)
    assert sweeps.args[:2] == tuple(tensor.data_ptr() for tensor in args[:2])
    assert merge.args == (sweeps.args[2], *(tensor.data_ptr() for tensor in args[2:]))


@SLOW
@pytest.mark.seam
def test_the_vendors_path_launches_one_kernel_for_each_band():
    region = reducing(product(64, 1000, 16), n=128)
    args = [torch.zeros_like(tensor, device="cpu") for tensor in meta_arguments(region)]
    with in_small_bands(), loaded(region, "sm_90", candidate="vendor") as (run, driver):
        run(*args)
    *bands, rest = driver.launches
    assert [launch.args[-1] for launch in bands] == list(range(7))
    assert len({launch.name for launch in bands}) == 1
    assert rest.name.endswith("_rest")


def in_small_bands():
    return mock.patch.multiple("torch_mma_backend.strategies.vendor.bands", _BAND_BYTES=1, LEAST_BANDED_BYTES=1)


@pytest.mark.numeric
@pytest.mark.compilers(machine_code=False, loops="aten")
@pytest.mark.parametrize(("m", "n"), [(130, 420), (300, 130)])
def test_the_vendors_bands_give_eagers_numbers(m, n):
    def fn(x, w, bias, labels):
        y = torch.addmm(bias, x, w)
        return *y.max(1), y.gather(1, labels), y.sum(0)

    labels = whole(m, 1, dtype=torch.int64, low=0, high=n - 1)
    with in_small_bands(), launches() as kernels:
        assert not check(
            fn, whole(m, 16), whole(16, n), whole(n), labels, target=NVIDIA, candidate="vendor", exact=True
        )
    assert len(kernels) == -(-max(m, n) // 128)


def test_the_vendor_stands_down_only_where_it_would_hold_a_product_that_is_computed_again():
    region = reducing(product(ROWS, ROWS, 64), n=128)
    assert not spec_for(region, "sm_90").vendor_refusal
    assert not spec_for(region_of("top-32", "sm_90"), "sm_90").vendor_refusal
    recomputed = replace(region, types=replace(region.types, follows=Follows.FORWARD_PASS))
    refusal = spec_for(recomputed, "sm_90").vendor_refusal
    assert refusal.cause is Cause.SIZES and "whole product" in refusal.reason


@settings(max_examples=20)
@given(st.integers(1, 700), st.integers(256, 900), st.sampled_from([{"n": 128}, {"m": 64}, {"m": 16, "n": 32}]))
def test_bands_compute_what_the_whole_region_does(m, n, runs):
    region = reducing(product(m, n, 8, epilogue=("bias",)), **runs)
    inputs = [torch.randint(-9, 9, buffer.shape).to(buffer.dtype.torch) for buffer in region.inputs]
    want, got = ([torch.full(output.shape, torch.nan) for output in region.outputs] for _ in range(2))
    run_reference(region, *inputs, *want)
    with in_small_bands():
        bands = cut_into_bands(region)
    for band in range(bands.symbol.high + 1):
        run_reference(bands.band, *inputs, *got, band)
    if bands.rest:
        run_reference(bands.rest, *inputs, *got)
    torch.testing.assert_close(got, want, rtol=0, atol=0)


@given(st.integers(2048, 10**6), st.sampled_from([8, 16]))
def test_a_band_is_aligned_and_within_its_share(n, count):
    width = band_width(n, count)
    assert width % 128 == 0
    assert n / count / 2 < width <= n / count


def test_the_reference_ranks_as_the_kernels_do():
    q = whole(5, 16).cpu()
    docs = whole(200, 16).cpu()
    (found,) = findings(lambda q, docs: (docs @ q.T).topk(3, 0, largest=False), q.to("meta"), docs.to("meta"))
    got = torch.empty(3, 5), torch.empty(3, 5, dtype=torch.int64)
    run_reference(found.spec.region, docs, q, *got)
    torch.testing.assert_close(got, tuple(tensor[:3] for tensor in (docs @ q.T).sort(dim=0, stable=True)))
