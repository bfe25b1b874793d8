"""Each hard case, compiled, against eager: outputs, gradients, strides and the inputs' storage."""

import pytest
import torch

from tests.integration.hard_cases.cases import CASES
from tests.integration.hard_cases.compare import assert_agrees, observe
from tests.support import AMD, NVIDIA, assert_raises_as_eager, compiled, launches, slow_or_full, under_other_candidates

pytestmark = pytest.mark.numeric

SEAM = {"dynamic_batch_backward", "unbacked_m", "intermediate_also_returned", "explicit_downcast_rounds"}
OUR_WORDS = {"bias_larger_than_product": "expand|broadcast"}
PACKED = {
    "weight_replaced", "weight_updated_in_graph", "weight_updated_through_data", "sibling_projections", "dynamic_m",
    "dynamic_batch_backward", "backward_needs_preactivation",
}  # fmt: skip


def runs():
    """CI takes each case on one vendor, half on the other too, and data tiling. The quick set is a third of that."""
    for i, name in enumerate(CASES):
        first, second = (AMD, NVIDIA) if i % 2 else (NVIDIA, AMD)
        marks = [pytest.mark.seam] if name in SEAM else [pytest.mark.slow] * (i % 3 > 0 or name == "dynamic_n")
        yield pytest.param(name, first, "auto", marks=marks)
        if second != first:
            yield pytest.param(name, second, "auto", marks=slow_or_full(i % 4 < 2))
        for target in dict.fromkeys((first, second)):
            yield pytest.param(name, target, "full", marks=slow_or_full(name in PACKED - SEAM and target == first))
        if name in PACKED:
            yield pytest.param(name, second, "weights", marks=pytest.mark.slow)


@pytest.mark.sampled
@pytest.mark.parametrize(("name", "target", "data_tiling"), list(runs()))
@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True, fail_on_recompile_limit_hit=True)
def test_case(name, target, data_tiling):
    case = CASES[name]

    def wrap(fn):
        return compiled(fn, target, case.dynamic, data_tiling=data_tiling)

    if case.raises:
        assert_raises_as_eager(lambda wrapper: observe(case, wrapper), wrap, OUR_WORDS.get(name))
        return
    with launches() as kernels:
        results = observe(case, wrap)
    assert kernels or not case.kernel, "no generated kernel ran"
    if data_tiling != "auto" and name in PACKED:
        assert any(memory.tiles for kernel in kernels for memory in kernel.context.region.memories())
    assert_agrees(case, results)


def candidate_runs():
    """CI takes every sixth case, on one vendor."""
    for i, name in enumerate(name for name, case in CASES.items() if case.kernel):
        for j, target in enumerate(dict.fromkeys((AMD, NVIDIA))):
            yield pytest.param(name, target, marks=pytest.mark.slow if i % 12 == 6 * j + 1 else pytest.mark.full)


@pytest.mark.sampled
@pytest.mark.parametrize(("name", "target"), list(candidate_runs()))
@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True, fail_on_recompile_limit_hit=True)
def test_other_candidates(name, target):
    case = CASES[name]

    def run(candidate):
        return observe(case, lambda fn: compiled(fn, target, case.dynamic, candidate=candidate))

    for results in under_other_candidates(run):
        assert_agrees(case, results)


@pytest.mark.parametrize("error", [KeyError, RuntimeError])
def test_a_backend_that_merely_breaks_does_not_pass_for_eagers_error(error):
    def broken(graph, inputs):
        raise error("a fault of the backend's")

    def run(wrap):
        wrap(lambda x, rows: x.index_select(0, rows))(torch.ones(2), torch.tensor([5]))

    with pytest.raises(AssertionError):
        assert_raises_as_eager(run, lambda fn: torch.compile(fn, backend=broken))
