"""The reference in blocks, and its bounds: wide enough for every correct kernel."""

from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.programs.regions import types_of
from tests.support import GPU, NVIDIA
from torch_mma_backend.ir.dtype import DType
from torch_mma_backend.ir.operators import OPERATORS, Takes
from torch_mma_backend.ir.program import Op
from torch_mma_backend.runtime import loader, reference
from torch_mma_backend.runtime.bounds import Bounded, distance, of_operation, of_product, product_sums
from torch_mma_backend.runtime.oracle import Oracle
from torch_mma_backend.runtime.scratch import Scratch, Values
from torch_mma_backend.targets import lookup
from torch_mma_backend.tools.gpu_check.cases import CASES
from torch_mma_backend.tools.gpu_check.judge import options_of

ON_FLOATS = [name for name, row in OPERATORS.items() if row.takes is not Takes.BITS and name != "where"]
IN_BLOCKS = "experts.unsorted", "norm.between-products", "rotary.decode", "reduce.top-k", "reduce.both-axes", "batch"


def assert_bounds(op, function, error, seed):
    """Arguments that are anywhere within their errors give a result that is within its own."""
    generator = torch.Generator().manual_seed(seed)
    count = OPERATORS[op.kind].arity if op.kind in OPERATORS else 1
    values = (torch.randn(count, 2000, generator=generator) * 12).round() / 4
    errors = error * (values.abs() + 1) * (torch.rand(values.shape, generator=generator) < 0.8)
    moved = values + 0.9 * errors * (torch.rand(values.shape, generator=generator) * 2 - 1)
    result = of_operation(op, list(map(Bounded, values, errors)), function(*values))
    is_known = distance(result.value, result.value) == 0
    assert (distance(function(*moved), result.value) <= result.margin)[is_known].all()
    assert (result.margin.isfinite() & is_known).float().mean() > 0.3


@pytest.mark.parametrize("kind", ON_FLOATS)
@settings(max_examples=4)
@given(error=st.sampled_from([2**-12, 2**-7]), seed=st.integers(0, 999))
def test_an_operators_bound_holds(kind, error, seed):
    row = OPERATORS[kind]
    assert_bounds(Op(kind, DType.BOOL if row.is_test else DType.F32), row.reference, error, seed)


@pytest.mark.parametrize("dtype", [DType.BF16, DType.F16, DType.E4M3, DType.I32, DType.BOOL])
def test_a_casts_bound_holds(dtype):
    assert_bounds(Op("cast", dtype), lambda value: value.to(dtype.torch), 2**-7, 0)


@pytest.mark.skipif(bool(GPU), reason="the reduced sizes are the CPU's")
@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, id=case.name, marks=pytest.mark.slow if case.name in IN_BLOCKS else pytest.mark.full)
        for case in CASES
    ],
)
@pytest.mark.compilers(machine_code=False)
def test_the_size_of_the_blocks_changes_nothing(case):
    target = lookup(NVIDIA)
    calls = []
    call = case.programs(target, "cpu", reduced=True)[0]

    def record(region, variant, failures, *args):
        calls.append((region.spec.region, args))
        reference.run_reference(region.spec.region, *args)

    with mock.patch.object(loader.LoadedRegion, "_first_call", record), torch.no_grad():
        torch.compile(call.function, backend="mma", options=options_of(case, 0, target))(*call.tensors)
    assert calls
    for region, args in calls:
        whole = Scratch(region, args)
        in_blocks = Scratch(region, args)
        for scratch in whole, in_blocks:
            scratch.fill(Values.WHOLE)
        oracle = Oracle(region, whole.args)
        oracle.run()
        with mock.patch.object(reference, "_SIDE", 16):
            reference.run_reference(region, *in_blocks.args)
        assert all(oracle.shares)
        for name in whole.outputs:
            assert (distance(whole.flat(name), in_blocks.flat(name)) <= oracle.errors.get(name, 0)).all()


@pytest.mark.parametrize(("alpha", "is_exact"), [(0.2, False), (0.5, True), (3.0, True)])
def test_a_library_may_apply_alpha_to_each_term_of_an_exact_sum(alpha, is_exact):
    terms = torch.tensor([[3.0, 6.0, -9.0]])
    sums = product_sums(Bounded(terms), Bounded(torch.ones(3, 1)))
    total = of_product(sums, types_of(DType.F32), sums[0])
    scaled = of_operation(Op("mul", DType.F32), [total, Bounded(torch.tensor(alpha))], total.value * alpha)
    assert total.error is None
    assert (scaled.error is None) == is_exact
    assert (terms * alpha).sum().abs() <= scaled.margin < 1e-5
