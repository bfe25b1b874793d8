"""After `warm_up`, no call compiles or times anything."""

import random
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import triton.compiler
from hypothesis import given
from hypothesis import strategies as st

import torch_mma_backend as mma
from tests.harness.built import loaded
from tests.programs.regions import product
from tests.runtime.test_launch import ROWS, tensors
from tests.support import GPU, assert_same, compiled, forget_kernels, launches, rand
from torch_mma_backend.analysis.ranges import Sizes
from torch_mma_backend.compat import compiler
from torch_mma_backend.ir.sizes import Symbol, evaluate
from torch_mma_backend.runtime import autotune, history, loader
from torch_mma_backend.runtime.examples import Example
from torch_mma_backend.strategies.vendor import VENDOR


@contextmanager
def nothing_compiles_or_is_timed():
    with (
        mock.patch.object(compiler, "compile_kernel", side_effect=AssertionError("it compiled")),
        mock.patch.object(triton.compiler, "compile", side_effect=AssertionError("it compiled")),
        mock.patch.object(autotune, "decide", side_effect=AssertionError("it chose")),
    ):
        yield


@pytest.mark.numeric
@pytest.mark.parametrize(
    "fn",
    [
        lambda x, w: (x @ w).relu(),
        pytest.param(lambda x, w: (w @ x.T).relu(), id="the rows are a stride", marks=pytest.mark.slow),
        pytest.param(lambda x, w: x[: len(x) // 2] @ w, id="half of the rows", marks=pytest.mark.slow),
    ],
)
def test_a_hundred_new_row_counts_compile_nothing(fn):
    forget_kernels()
    run = compiled(fn, dynamic=None)
    w = rand(16, 16, dtype=torch.float16)
    torch._dynamo.mark_dynamic(x := rand(32, 16, dtype=torch.float16), 0)
    run(x, w)
    state = torch.get_rng_state()
    assert mma.warm_up() > 0
    assert torch.equal(state, torch.get_rng_state())
    with nothing_compiles_or_is_timed(), torch.compiler.set_stance("fail_on_recompile"), launches() as kernels:
        assert mma.warm_up() == 0
        for rows in [*random.Random(0).sample(range(4, 200), 96), 256, 257, 1024, 1025]:
            x = rand(rows, 16, dtype=torch.float16)
            assert_same(run(x, w), fn(x, w))
    assert len(kernels) >= 100


@pytest.mark.seam
@pytest.mark.skipif(bool(GPU), reason="it stands in for a GPU")
def test_each_range_is_timed_at_its_own_size_and_loaded(monkeypatch, capsys):
    timed = []
    time_candidates = autotune.time_candidates
    monkeypatch.setattr(autotune, "device_clock", lambda call: 9.0 if call.schedule == VENDOR else 5.0)
    monkeypatch.setattr(
        autotune,
        "time_candidates",
        lambda check, *a, **k: timed.append(len(check.output)) or time_candidates(check, *a, **k),
    )
    with loaded(product(ROWS, 128, 64), "sm_80", tuned=True, autotune_vendor=True) as (run, driver):
        spec = next(spec for spec, region in loader.loaded.items() if region.run is run)
        monkeypatch.setattr(history, "findings", lambda: [history.Finding("mm", 1, 1, 1, 1, "", True, "", spec=spec)])
        run(*tensors(40, 128, 64), 40)
        with mock.patch.dict("os.environ", FORCE_COLOR="1", TERM="xterm"):
            mma.warm_up()
        assert "Warming up" in capsys.readouterr().err
        called = next(variant for variant in spec.plan.variants if variant.covers((("m", 40),)))
        assert timed == [40, *(variant.sizes.m for variant in spec.plan.variants if variant is not called)]
        assert sorted(timed)[-3:] == [256, 1024, spec.plan.variants[-1].sizes.m]
        loads = len(driver.loads)
        driver.launches = []
        with nothing_compiles_or_is_timed():
            for rows in [*range(1, 2000, 20), 2**24]:
                run(*tensors(rows, 128, 64, device="meta"), rows)
        assert (len(driver.loads), len(driver.launches) >= 101) == (loads, True)


def test_with_nothing_to_warm_it_is_silent(capsys):
    assert mma.warm_up() == 0
    assert capsys.readouterr() == ("", "")


@given(st.integers(1, 64), st.integers(1, 512), st.sampled_from([1, 2, 8]), st.sampled_from([16, 64, 256, 1024, 4096]))
def test_a_product_of_symbols_is_resized_to_the_top_of_a_range(batch, length, multiple, limit):
    rows = Symbol("s0", 1) * Symbol("s1", 1, multiple_of=multiple)
    example = Example(product(rows, 32, 32), torch.device("cpu"), {"s0": batch, "s1": length * multiple})
    resized = example.resized(Sizes(1, limit, 32, 32))
    assert limit // 2 < evaluate(rows, resized.values) <= limit
    assert resized.values["s1"] % multiple == 0
    assert resized.is_within_its_tensors()
