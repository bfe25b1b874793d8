"""The approximate activations: their accuracy on every 16-bit input, their instructions, and where they stand down."""

import re
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from benchmarks.epilogues import ACTIVATIONS, count_activation
from tests.programs.activations import SPELLINGS
from tests.support import AMD, DEVICE, NVIDIA, assert_same, compiled, launches, rand, slow_or_full
from torch_mma_backend.compat.interpreter.builder import Operations
from torch_mma_backend.compat.interpreter.numerics import LIBDEVICE
from torch_mma_backend.runtime.bounds import distance
from torch_mma_backend.runtime.oracle import Oracle

BF16 = torch.bfloat16
F16 = torch.float16
interpreted = pytest.mark.compilers(machine_code=False, loops="aten")


@contextmanager
def worst_hardware(sign):
    """PTX allows `ex2.approx` and `div.approx` 2 ulps each, and AMD less. These err so that a quotient gets both."""

    def erring(values, ulps):
        return np.where(abs(values) < 2.0**-126, 0 * values, values * (1 + ulps * 2.0**-23))

    def exp2(builder, x):
        return builder.unary_op(x, lambda values: erring(np.exp2(values.astype(np.float64)), 2 * sign))

    def divide(dividend, divisor):
        return erring(dividend * erring(1 / divisor, -2 * sign), 0)

    with mock.patch.object(Operations, "create_exp2", exp2), mock.patch.dict(LIBDEVICE, fast_dividef=divide):
        yield


def assert_within_a_step(got, exact, name):
    limits = torch.finfo(got.dtype)
    step = exact.abs().clamp(min=limits.tiny).log2().floor().exp2() * limits.eps
    is_finite = exact.isfinite()
    assert ((got.double() - exact).abs() <= step.clamp(min=2e-7))[is_finite].all(), name
    torch.testing.assert_close(got.double()[~is_finite], exact[~is_finite], equal_nan=True)
    is_usual = is_finite & (exact.abs() > 1e-3)
    assert (got != exact.to(got.dtype))[is_usual].float().mean() < 0.01, name


def oracle_for(region, inputs):
    """What the numeric check expects, and within what errors."""
    by_shape = {tensor.shape: tensor for tensor in inputs}
    want = torch.empty_like(inputs[0])
    oracle = Oracle(region, [*(by_shape[buffer.shape] for buffer in region.inputs), want])
    oracle.run()
    (errors,) = oracle.errors.values()
    return want, errors.view(want.shape)


@interpreted
@pytest.mark.slow
@pytest.mark.numeric
@pytest.mark.no_twin("it consults the numeric check's oracle by itself")
@pytest.mark.parametrize(("dtype", "target"), [(BF16, NVIDIA), (F16, AMD)])
def test_every_16_bit_input(dtype, target):
    def fn(inputs):
        return [spelling(torch.addmm(*args)) for spelling, args in zip(SPELLINGS.values(), inputs, strict=True)]

    values = torch.arange(2**16, device=DEVICE).to(torch.int16).view(dtype).view(256, 256)
    inputs = [(values.clone(), values.new_zeros(256, 16), values.new_zeros(16, 256)) for _ in SPELLINGS]
    run = compiled(fn, target)
    with launches() as kernels:
        results = [run(inputs)]
    for sign in 1, -1:
        with worst_hardware(sign):
            results.append(run(inputs))
    for (name, spelling), kernel, *outputs in zip(SPELLINGS.items(), kernels, *results, strict=True):
        assert not re.search(r"tl\.erf|libdevice\.(exp|tanh)", kernel.source), name
        exact = spelling(values.double())
        want, errors = oracle_for(kernel.context.region, inputs[0])
        for got in outputs:
            assert_within_a_step(got, exact, name)
            assert ((distance(got, want) <= errors) | want.isnan()).all(), name


@pytest.mark.seam
@pytest.mark.parametrize(
    ("name", "dtype", "target", "most"),
    [
        pytest.param(*case, marks=slow_or_full(i < 3))
        for i, case in enumerate(
            [
                ("gelu", BF16, "sm_90", 13.5),
                ("new-gelu", BF16, "sm_90", 8.5),
                ("silu", BF16, "sm_90", 6.5),
                ("gelu", F16, "sm_90", 13),
                ("gelu-tanh", F16, "sm_90", 9),
                ("quick-gelu", F16, "sm_90", 7),
                ("gelu", BF16, "gfx942", 18.5),
                ("silu", BF16, "gfx942", 12),
            ]
        )
    ],
)
def test_instructions_for_each_element(name, dtype, target, most):
    assert 4 < count_activation(ACTIVATIONS[name], dtype, target) <= most


def mlp(x, up, down):
    return F.gelu(x @ up) @ down


def swiglu(x, up, down):
    return (F.silu(x @ up) * (x @ down.T)) @ down


TRAINING = {
    "saved for a matmul": (mlp, {}, True),
    "checkpointed": (lambda *args: checkpoint(mlp, *args, use_reentrant=False), {}, False),
    "read by the backward pass": (swiglu, {}, False),
    "batch invariant": (mlp, {"batch_invariant": True}, False),
    "eager's roundings": (mlp, {"inductor": {"emulate_precision_casts": True}}, False),
}


@interpreted
@pytest.mark.numeric
@pytest.mark.parametrize("name", [pytest.param(name, marks=slow_or_full(i < 3)) for i, name in enumerate(TRAINING)])
def test_a_value_that_inductor_may_compute_too_is_not_approximated(name):
    fn, options, is_approximated = TRAINING[name]
    args = [(rand(*shape, dtype=BF16) / 4).requires_grad_() for shape in ((8, 16), (16, 32), (32, 16))]
    with launches() as kernels:
        got = torch.autograd.grad(compiled(fn, NVIDIA, **options)(*args).sum(), args)
    assert_same(got, torch.autograd.grad(fn(*args).sum(), args))
    assert any(op.kind in ("erf", "exp") for op in kernels[0].context.region.ops())
    assert any("activation = " in kernel.source for kernel in kernels) == is_approximated
