"""torch's own samples and error inputs for its matmul operators."""

import pytest
import torch

from tests.support import AMD, DEVICE, NVIDIA, compiled, launches

pytestmark = [pytest.mark.numeric, pytest.mark.slow]
NAMES = "mm addmm bmm baddbmm addbmm mv addmv dot matmul einsum tensordot nn.functional.linear".split()  # noqa: SIM905


def infos(name):
    from torch.testing._internal.common_methods_invocations import op_db

    return [info for info in op_db if info.name == name]


@pytest.mark.parametrize(("target", "dtype"), [(AMD, torch.float32), (NVIDIA, torch.float16)])
@pytest.mark.parametrize("name", NAMES)
def test_samples(name, target, dtype, record_property):
    samples = [
        (info.op, each.input, each.args, each.kwargs)
        for info in infos(name)
        for each in info.sample_inputs(DEVICE, dtype)
    ]

    def everything(samples):
        return [op(first, *args, **kwargs) for op, first, args, kwargs in samples]

    with launches() as kernels:
        got = compiled(everything, target)(samples)
    assert kernels
    for ours, eager in zip(got, everything(samples), strict=True):
        # Samples reach 9 in size, so their sums cancel from far above a result.
        scale = max([9.0, *eager.abs().flatten().tolist()]) * torch.finfo(dtype).eps
        torch.testing.assert_close(ours, eager, rtol=0, atol=8 * scale, equal_nan=True)
    record_property("samples", len(samples))


def test_error_inputs(record_property):
    errors = [
        (info.op, each)
        for name in NAMES
        for info in infos(name)
        if info.error_inputs_func
        for each in info.error_inputs(DEVICE)
    ]
    assert errors
    for i, (op, error) in enumerate(errors):
        sample = error.sample_input
        torch.compiler.reset()
        with launches() as kernels, pytest.raises((error.error_type, RuntimeError)):
            compiled(lambda op, first, args, kwargs: op(first, *args, **kwargs), (AMD, NVIDIA)[i % 2])(
                op, sample.input, sample.args, sample.kwargs
            )
        assert not kernels
    record_property("errors", len(errors))
