"""torch's own samples and error inputs for its matmul operators."""

from functools import partial

import pytest
import torch

from tests.support import AMD, DEVICE, NVIDIA, assert_raises_as_eager, compiled, launches, under_other_candidates

pytestmark = [pytest.mark.numeric, pytest.mark.slow]
NAMES = "mm addmm bmm baddbmm addbmm mv addmv dot matmul einsum tensordot nn.functional.linear".split()  # noqa: SIM905
VENDORS = [(AMD, torch.float32), (NVIDIA, torch.float16)]
IN_CI = {("addmm", torch.float16), ("baddbmm", torch.float32), ("mv", torch.float16)}


def infos(name):
    from torch.testing._internal.common_methods_invocations import op_db

    return [info for info in op_db if info.name == name]


def samples_of(name, dtype):
    return [
        (info.op, sample.input, sample.args, sample.kwargs)
        for info in infos(name)
        for sample in info.sample_inputs(DEVICE, dtype)
    ]


def everything(samples):
    return [op(first, *args, **kwargs) for op, first, args, kwargs in samples]


def assert_agree(got, samples, dtype):
    for ours, eager in zip(got, everything(samples), strict=True):
        # Samples reach 9 in size, so their sums cancel from far above a result.
        scale = max([9.0, *eager.abs().flatten().tolist()]) * torch.finfo(dtype).eps
        torch.testing.assert_close(ours, eager, rtol=0, atol=8 * scale, equal_nan=True)


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("name", "target", "dtype"),
    [
        pytest.param(name, target, dtype, marks=[pytest.mark.full] * ((i + j) % 2))  # CI takes the vendors by turns
        for i, name in enumerate(NAMES)
        for j, (target, dtype) in enumerate(VENDORS)
    ],
)
def test_samples(name, target, dtype, record_property):
    samples = samples_of(name, dtype)
    with launches() as kernels:
        got = compiled(everything, target)(samples)
    assert kernels
    assert_agree(got, samples, dtype)
    record_property("samples", len(samples))


@pytest.mark.parametrize(
    ("name", "target", "dtype"),
    [
        pytest.param(name, target, dtype, marks=[] if (name, dtype) in IN_CI else pytest.mark.full)
        for name in NAMES
        for target, dtype in VENDORS
    ],
)
def test_samples_under_other_candidates(name, target, dtype):
    samples = samples_of(name, dtype)
    for got in under_other_candidates(lambda candidate: compiled(everything, target, candidate=candidate)(samples)):
        assert_agree(got, samples, dtype)


def test_error_inputs(record_property):
    errors = [
        (info.op, sample.sample_input)
        for name in NAMES
        for info in infos(name)
        if info.error_inputs_func
        for sample in info.error_inputs(DEVICE)
    ]
    assert errors
    for i, (op, sample) in enumerate(errors):
        samples = [(op, sample.input, sample.args, sample.kwargs)]
        target = (AMD, NVIDIA)[i % 2]
        assert_raises_as_eager(
            lambda wrap, samples=samples: wrap(everything)(samples), partial(compiled, target=target)
        )
    record_property("errors", len(errors))
