"""A fault of ours, at any stage, sends that work to Inductor with a warning and a reason."""

from importlib import import_module
from unittest import mock

import pytest
import torch

from tests.harness.compilers import compilers
from tests.support import assert_same, compiled, forget_kernels, launches, regions, whole
from torch_mma_backend.runtime import history

pytestmark = [pytest.mark.numeric, pytest.mark.no_twin(reason="it fails before any kernel is chosen")]
WARNING = "leaves some work to Inductor, because we failed while .* ZeroDivisionError: on purpose"


def layers(x, wide, narrow):
    return ((x @ wide).relu() @ narrow).relu()


def failing(name, when=lambda *args: True):
    module, _, function = f"torch_mma_backend.{name}".rpartition(".")
    original = getattr(import_module(module), function)

    def fail(*args, **kwargs):
        if when(*args):
            raise ZeroDivisionError("on purpose")
        return original(*args, **kwargs)

    return mock.patch(f"{module}.{function}", fail)


def widths_that_ran(fn, *args, **options):
    forget_kernels()
    with compilers(machine_code=False, loops="aten"), launches() as kernels, pytest.warns(UserWarning, match=WARNING):
        assert_same(compiled(fn, candidate=0, **options)(*args), fn(*args), exact=True)
    return [kernel.context.region.n for kernel in regions(kernels)]


@pytest.mark.parametrize(
    ("name", "when"),
    [
        ("passes.fuse.form.claim", lambda region, *rest: region.n == 40),
        ("runtime.spec.plan_region", lambda region, *rest: region.n == 40),
        ("runtime.module.generate", lambda region, *rest: region.n == 40),
    ],
    ids=["forming", "planning", "code generation"],
)
def test_only_the_failed_region_goes_to_inductor(name, when):
    with failing(name, when):
        assert widths_that_ran(layers, whole(9, 16), whole(16, 40), whole(40, 24)) == [24]
    left, taken = history.findings()
    assert (left.claimed, taken.claimed) == (False, True)
    assert "ZeroDivisionError: on purpose" in left.reason


@pytest.mark.parametrize(
    "name", ["passes.decide.place_in_slices", "passes.pipeline.align", "passes.pipeline.note_results"]
)
def test_the_regions_stay_ours_where_a_pass_around_them_fails(name):
    with failing(name):
        assert widths_that_ran(layers, whole(9, 16), whole(16, 40), whole(40, 24)) == [40, 24]
    assert all("ZeroDivisionError: on purpose" in finding.notes[-1] for finding in history.findings())


def test_a_graph_whose_rewrite_fails_halfway_is_put_back_for_inductor():
    with failing("passes.pipeline.spell_out_dtype"):
        assert widths_that_ran(layers, whole(9, 16), whole(16, 40), whole(40, 24)) == []
    assert ["ZeroDivisionError: on purpose" in finding.reason for finding in history.findings()] == [True, True]


def test_a_reduction_whose_split_fails_is_left_whole():
    with failing("passes.reduce.split.run_length"):
        assert widths_that_ran(lambda x, w: (x @ w).amax(1), whole(9, 16), whole(16, 300)) == [300]


def test_the_suite_fails_on_such_a_fault():
    with failing("passes.fuse.form.claim"), pytest.raises(Exception, match=WARNING):
        torch.compile(layers, backend="mma", options={"mma.target": "sm_90"})(whole(9, 16), whole(16, 8), whole(8, 8))
