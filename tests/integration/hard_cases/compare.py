"""Runs a hard case, and compares all that a caller could see with eager's."""

import torch
from torch.utils._pytree import tree_leaves

from tests.support import DEVICE, TOLERANCE


def observe(case, wrap):
    """Everything that a caller could see."""
    fn, calls = case(DEVICE)
    state = list(fn.parameters()) if isinstance(fn, torch.nn.Module) else []
    fn = wrap(fn)
    seen = {}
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


def assert_agrees(case, results):
    for what, want in observe(case, lambda fn: fn).items():
        got = results[what]
        assert (got.dtype, got.shape, got.stride()) == (want.dtype, want.shape, want.stride()), what
        exact = "storage" in what and want.dtype != torch.float32
        tolerance = 0 if exact else TOLERANCE.get(want.real.dtype, 0)
        if want.dtype == torch.float8_e4m3fn:
            got = got.float()
            want = want.float()
        torch.testing.assert_close(
            got, want, rtol=tolerance, atol=tolerance, equal_nan=True, msg=lambda text, what=what: f"{what}: {text}"
        )
