"""No machine code serves a user after it has failed, or unchecked once it could be checked."""

from contextlib import contextmanager
from itertools import pairwise
from threading import current_thread
from unittest import mock

import pytest
import torch

import torch_mma_backend as mma
from tests.harness.built import loaded, spec_for
from tests.programs.attention import Layer
from tests.programs.regions import ROWS, product
from tests.runtime.test_launch import tensors
from tests.support import GPU, forget_kernels
from torch_mma_backend.ir import Symbol, codec
from torch_mma_backend.runtime import autotune, history, loader, numeric_check, passed, worker
from torch_mma_backend.runtime.check import choices
from torch_mma_backend.runtime.examples import Example
from torch_mma_backend.runtime.numeric_check import NumericCheck
from torch_mma_backend.strategies.vendor import VENDOR
from torch_mma_backend.testing import autotuning

pytestmark = [
    pytest.mark.skipif(bool(GPU), reason="it stands in for a GPU"),
    pytest.mark.filterwarnings("ignore:An mma kernel failed its check"),
]

SHAPE = 16, 64, 64
DEFAULT = {"tuned": True, "autotune_vendor": True}


@contextmanager
def judging(is_wrong=lambda check, schedule: False):
    """Under the stand-in driver, on a GPU that has no passes yet. Yields the arguments of each check."""
    judged, marks, judge = [], set(), NumericCheck._judge

    def judge_and_note(check, schedule, launch):
        judge(check, schedule, launch)
        judged.append(check.args)
        return "its numbers are wrong" if is_wrong(check, schedule) else None

    with (
        mock.patch.multiple(passed, has=marks.__contains__, add=marks.add),
        mock.patch.object(NumericCheck, "_judge", judge_and_note),
    ):
        yield judged


def no_memory():
    return mock.patch.object(numeric_check, "Scratch", side_effect=torch.OutOfMemoryError)


def served():
    (choice,) = choices.values()
    return choice


@pytest.fixture
def ours_is_faster(monkeypatch):
    monkeypatch.setattr(autotune, "device_clock", lambda call: 9.0 if call.schedule == VENDOR else 5.0)


@pytest.mark.slow
def test_code_that_failed_in_one_range_is_not_taken_on_trust_by_another_that_shares_it():
    region = product(ROWS, 256, 256)
    variants = spec_for(region, "sm_90", candidate=0).plan.variants
    first, second = next((a, b) for a, b in pairwise(variants) if a.schedule == b.schedule)

    def is_wrong(check, schedule):
        return schedule == first.schedule and check.args[0].data_ptr() % 16

    with loaded(region, "sm_90", candidate=0) as (run, driver), judging(is_wrong):
        rows = first.sizes.m, second.sizes.m
        for m in rows:
            run(*tensors(m, 256, 256), m)
        planned = driver.launches[-1].name
        for m in rows:
            run(*(args := tensors(m, 256, 256, skew=1)), m)
            assert driver.launches[-1].args[0] == args[0].data_ptr()
            assert driver.launches[-1].name != planned


@pytest.mark.seam
@pytest.mark.parametrize("obstacle", [lambda: mock.patch.object(loader, "_is_captured", return_value=True), no_memory])
def test_code_that_could_not_be_checked_at_first_is_checked_at_its_next_call_and_then_no_more(obstacle):
    with loaded(product(*SHAPE), "sm_90") as (run, _), judging() as judged:
        run(*tensors(*SHAPE))
        with obstacle():
            run(*tensors(*SHAPE, skew=1))
        assert len(judged) == 1
        run(*tensors(*SHAPE, skew=1))
        assert [args[0].data_ptr() % 16 for args in judged] == [0, 2]
        with mock.patch.object(loader, "Checks", side_effect=AssertionError("it asked again")):
            for skew in 0, 1:
                run(*tensors(*SHAPE, skew))


@pytest.mark.usefixtures("ours_is_faster")
@pytest.mark.parametrize("has_times", [False, True])
def test_the_vendor_serves_while_there_is_no_memory_for_a_check(has_times):
    if has_times:
        with loaded(product(*SHAPE), "sm_90", **DEFAULT) as (run, _):
            run(*tensors(*SHAPE))
    with loaded(product(*SHAPE), "sm_90", **DEFAULT) as (run, driver), judging():
        with no_memory():
            run(*tensors(*SHAPE))
        assert (served().schedule, served().checked, driver.launches) == (VENDOR, False, [])
        with mock.patch.object(loader, "_is_captured", return_value=True):
            run(*tensors(*SHAPE))
        assert not driver.launches
        run(*tensors(*SHAPE))
        assert (served().schedule != VENDOR, served().checked) == (True, True)


@pytest.mark.usefixtures("ours_is_faster")
def test_a_vendor_that_has_failed_does_not_step_in_for_an_unchecked_kernel():
    def is_wrong(check, schedule):
        if schedule != VENDOR:
            raise torch.OutOfMemoryError
        return True

    with loaded(product(*SHAPE), "sm_90", **DEFAULT) as (run, _), judging(is_wrong) as judged:
        for _ in range(3):
            run(*tensors(*SHAPE))
            assert (served().schedule != VENDOR, served().checked) == (True, False)
    assert judged


def test_a_pass_gives_back_the_tries_for_memory():
    with loaded(product(*SHAPE), "sm_90") as (run, _), judging() as judged:
        for skew in 0, 1:
            with no_memory():
                for _ in range(3):
                    run(*tensors(*SHAPE, skew))
            run(*tensors(*SHAPE, skew))
    assert [args[0].data_ptr() % 16 for args in judged] == [0, 2]


def test_memory_that_stays_short_is_asked_for_only_a_few_times_and_changes_no_deterministic_kernel():
    with loaded(product(*SHAPE), "sm_90", autotune_vendor=True) as (run, driver), judging(), no_memory() as allocating:
        for _ in range(10):
            run(*tensors(*SHAPE))
    assert (allocating.call_count, len(driver.launches)) == (4, 10)


@pytest.mark.slow
def test_a_warm_up_has_the_vendors_library_set_itself_up_on_the_calling_thread(monkeypatch):
    monkeypatch.setattr(autotune, "device_clock", lambda call: 1.0 if call.schedule == VENDOR else 5.0)
    with loaded(product(Symbol("s0", low=17, high=128), 64, 64), "sm_90", **DEFAULT) as (run, _):
        spec = next(spec for spec, region in loader.loaded.items() if region.run is run)
        monkeypatch.setattr(history, "findings", lambda: [history.Finding("mm", 1, 1, 1, 1, "", True, "", spec=spec)])
        run(*tensors(20, 64, 64), 20)
        calls = []
        monkeypatch.setattr(torch, "mm", lambda *_, out: calls.append((current_thread(), worker.is_autotuning())))
        count = mma.warm_up()
    assert calls.count((current_thread(), True)) == count > 0
    assert not worker.is_autotuning()


@pytest.mark.compilers(machine_code=False)
@pytest.mark.parametrize("tuned", [True, False], ids=["timed", "deterministic"])
@pytest.mark.parametrize("wrong_at", [20, 512])
def test_a_decode_kernel_must_pass_with_a_full_cache_and_with_the_calls_own(tuned, wrong_at):
    sdpa = {"rounds": False, "is_safe": True, "from_sdpa": True}
    layer = Layer(kv_heads=1, group=4, queries=1, keys=Symbol("s0", low=2), head_size=16, **sdpa)
    spec = spec_for(layer.region, "sm_90", interpreted=True, tuned=tuned)
    allocated_on, arguments = [], Example.arguments

    def judge(check, schedule, launch):
        return "its numbers are wrong" if schedule != VENDOR and check.args[-1] == wrong_at else None

    forget_kernels()
    inputs = layer.tensors(s0=20)
    exact = layer.eager(inputs, torch.float64)
    out = torch.empty(exact.shape, dtype=torch.bfloat16)
    with (
        autotuning(),
        mock.patch.object(NumericCheck, "_judge", judge),
        mock.patch.object(
            Example, "arguments", lambda *args: allocated_on.append(current_thread()) or arguments(*args)
        ),
    ):
        loader.load(codec.dumps(spec))(*inputs.values(), out, 20)
    assert (served().schedule, served().checked) == (VENDOR, True)
    assert (out - exact).norm() <= 2**-7 * exact.norm()
    assert allocated_on and current_thread() not in allocated_on, "a CUDA graph's pool would keep the full cache"
