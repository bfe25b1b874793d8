"""Runs a hand-made attention region under a schedule, and holds its result to float64."""

import torch

from tests.harness.built import spec_for
from tests.support import DEVICE, GPU, NVIDIA
from torch_mma_backend.families.attention import FlashAttention
from torch_mma_backend.ir.sizes import evaluate
from torch_mma_backend.runtime.module import module_for
from torch_mma_backend.strategies.schedule import Fused
from torch_mma_backend.strategies.split_keys import SplitKeys


def small_tiles(*, splits=1, has_interior=True):
    """A schedule under which a few dozen keys take every loop. A head of more than 16 takes a K loop."""
    config = FlashAttention((16, 16, 16), split_k=splits, has_interior=has_interior)
    return SplitKeys(config) if splits > 1 else Fused(config)


def arguments(region, tensors, symbols):
    (out,) = region.outputs
    result = torch.full([evaluate(size, symbols) for size in out.shape], 7.0, dtype=out.dtype.torch, device=DEVICE)
    inputs = [tensors[buffer.name].to(DEVICE) for buffer in region.inputs]
    return [*inputs, result, *(symbols[symbol.name] for symbol in region.symbols)]


def run(region, tensors, schedule=None, target=NVIDIA, batch_invariant=False, **symbols):
    """Runs the schedule, or else the planned one."""
    spec = spec_for(region, target, interpreted=not GPU, batch_invariant=batch_invariant)
    args = arguments(region, tensors, symbols)
    if schedule:
        module_for(spec, spec.plan.variants[0], schedule).launch(schedule)(*args)
    else:
        module_for(spec).namespace["run"](*args)
    return args[len(region.inputs)].cpu()


def assert_as_close_as_eager(layer, tensors, ours):
    """NaN stands where eager has it. Elsewhere the error is eager's or less, give or take a fraction of a rounding."""
    eager = layer.eager(tensors)
    exact = layer.eager(tensors, torch.float64)
    assert torch.equal(ours.isnan(), eager.isnan())
    is_number = eager.isfinite() & exact.isfinite()
    assert is_number.any()
    our_error, eager_error = ((result - exact)[is_number].norm() for result in (ours, eager))
    assert our_error <= eager_error + torch.finfo(ours.dtype).eps / 4 * exact[is_number].norm()
