"""Each hard case, compiled, against eager: outputs, gradients, strides and the inputs' storage."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

from tests.hard_cases.cases import CASES
from tests.support import AMD, DEVICE, NVIDIA, TOLERANCE, compiled, launches

pytestmark = pytest.mark.numeric

SEAM = {"dynamic_batch_backward", "unbacked_m", "intermediate_also_returned", "explicit_downcast_rounds"}
PACKED = {
    "weight_replaced", "weight_updated_in_graph", "weight_updated_through_data", "sibling_projections", "dynamic_m",
    "dynamic_batch_backward", "backward_needs_preactivation",
}  # fmt: skip


def observe(case, wrap):
    """Everything that a caller could see."""
    fn, calls = case(DEVICE)
    state = list(fn.parameters()) if isinstance(fn, torch.nn.Module) else []
    fn, seen = wrap(fn), {}
    for i, args in enumerate(calls):
        with torch.set_grad_enabled(case.backward):
            outputs = tree_leaves(fn(*args))
        seen |= {f"call {i} output {j}": out for j, out in enumerate(outputs)}
        if case.backward:
            leaves = [t for t in [*args, *state] if t.requires_grad]
            seeds = [torch.arange(out.numel()).cos().view(out.shape).to(out) for out in outputs]
            seen |= {f"call {i} gradient {j}": g for j, g in enumerate(torch.autograd.grad(outputs, leaves, seeds))}
        for j, tensor in enumerate([*args, *state]):
            seen[f"call {i} storage {j}"] = tensor.new_empty(0).set_(tensor.untyped_storage()).clone()
    return seen


def runs():
    """The quick set takes each case on one vendor; the slow set takes the other too, and full tiling."""
    for i, name in enumerate(CASES):
        first, second = (AMD, NVIDIA) if i % 2 else (NVIDIA, AMD)
        yield pytest.param(name, first, "auto", marks=[pytest.mark.seam] * (name in SEAM))
        if second != first:
            yield pytest.param(name, second, "auto", marks=pytest.mark.slow)
        for target in dict.fromkeys((first, second)):
            in_ci = name in PACKED and target == first
            yield pytest.param(name, target, "full", marks=[pytest.mark.slow] + [pytest.mark.full] * (not in_ci))
        if name in PACKED:
            yield pytest.param(name, second, "weights")


@pytest.mark.parametrize(("name", "target", "data_tiling"), list(runs()))
@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True, fail_on_recompile_limit_hit=True)
def test_case(name, target, data_tiling):
    case = CASES[name]

    def wrap(fn):
        return compiled(fn, target, case.dynamic, data_tiling=data_tiling)

    if case.raises:
        for each in (lambda fn: fn, wrap):
            with launches() as kernels, pytest.raises(RuntimeError):
                observe(case, each)
            assert not kernels
        return
    with launches() as kernels:
        results = observe(case, wrap)
    assert kernels or not case.kernel, "no generated kernel ran"
    if data_tiling != "auto" and name in PACKED:
        assert any(memory.tiles for kernel in kernels for memory in kernel.context.region.memories())
    for what, want in observe(case, lambda fn: fn).items():
        got = results[what]
        assert (got.dtype, got.shape, got.stride()) == (want.dtype, want.shape, want.stride()), what
        exact = "storage" in what and want.dtype != torch.float32
        tolerance = 0 if exact else TOLERANCE.get(want.real.dtype, 0)
        if want.dtype == torch.float8_e4m3fn:
            got, want = got.float(), want.float()
        torch.testing.assert_close(
            got, want, rtol=tolerance, atol=tolerance, equal_nan=True, msg=lambda text, what=what: f"{what}: {text}"
        )
