"""Arguments that share memory in one call and not in another."""

import pytest
import torch

import torch_mma_backend as mma
from tests.passes.effects.running import as_shipped
from tests.support import NVIDIA, assert_same, launches, options_for, whole

pytestmark = [pytest.mark.numeric, pytest.mark.seam, pytest.mark.compilers(machine_code=False)]
ROWS = 128


def update(state, source, w):
    state.add_(source @ w)


def update_and_read(state, source, w):
    before = source.sum(0)
    state.add_(source @ w)
    return before, source * 2


def check_call(run, fn, state_at, source_at):
    """Both arguments are rows of one tensor, which may overlap."""
    memory = whole(3 * ROWS, 256)
    w = whole(256, 256)
    seen = []
    with torch.no_grad(), launches() as kernels:
        for function in run, fn:
            own = memory.clone()
            seen.append((function(own[state_at:][:ROWS], own[source_at:][:ROWS], w), own))
    assert_same(*seen, exact=True)
    return bool(kernels)


APART = (0, ROWS)
SAME = (0, 0)
HALF = (ROWS // 2, 0)


@pytest.mark.parametrize("calls", [(APART, SAME, HALF, (ROWS, 0)), (HALF, APART, SAME, HALF)], ids=["apart", "overlap"])
def test_a_call_that_overlaps_in_another_way_than_the_first_runs_in_eager(calls, caplog):
    run = as_shipped(update_and_read)
    assert [check_call(run, update_and_read, *call) for call in calls] == [True, False, False, True]
    assert caplog.text.count("Such calls run in eager") == 1


def accumulate(state, y):
    state.add_(y)


_LIBRARY = torch.library.Library("mma_tests", "FRAGMENT")
_LIBRARY.define("accumulate(Tensor(a!) state, Tensor y) -> ()")
_LIBRARY.impl("accumulate", accumulate, "CompositeExplicitAutograd")


@pytest.mark.parametrize(
    "add",
    [lambda s, y: s.data.add_(y), lambda s, y: torch._foreach_add_([s], [y]), torch.ops.mma_tests.accumulate],
    ids=["data", "foreach", "custom operator"],
)
def test_every_way_to_write_is_guarded(add):
    def step(state, source, w):
        add(state, (source @ w).relu())
        return source * 2

    run = as_shipped(step)
    assert [check_call(run, step, *call) for call in (APART, SAME)] == [True, False]


def test_inductors_caches_keep_the_graphs_for_each_overlap_apart():
    for call in APART, HALF, SAME, APART:
        torch.compiler.reset()
        assert check_call(as_shipped(update_and_read), update_and_read, *call)


def test_a_host_that_has_only_our_passes_gets_the_check_at_launch():
    run = torch.compile(update, dynamic=False, options=mma.inductor_options(options_for(NVIDIA, coverage="auto")))
    assert all(check_call(run, update, *call) for call in (APART, SAME, HALF))
