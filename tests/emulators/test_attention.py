"""Attention's machine code writes what the interpreter writes, and has no race."""

from dataclasses import replace

import pytest

from tests.emulators.cases import IN_CI
from tests.emulators.execution import emulate
from tests.emulators.recording import record_run
from tests.families.attention.running import arguments
from tests.harness.built import spec_for
from tests.programs.attention import Layer
from torch_mma_backend.ir import DType
from torch_mma_backend.runtime.check import compile_and_check
from torch_mma_backend.runtime.module import module_for

TARGETS = ("sm_90", "sm_80", "gfx942")
PREFILL = Layer(kv_heads=48, group=2, queries=300, keys=300, head_size=64, causal=True, rounds=False)
LAYERS = {
    # The first third of the rows see no key, and so come back for the tiles that they have skipped.
    "three loops": replace(PREFILL, kv_heads=1, sequences=48, padding=True, adds_mask=True),
    "split keys": replace(
        PREFILL, kv_heads=8, group=4, queries=1, keys=4096, head_size=128, from_cache=True, sinks=True
    ),
    "a window, a soft cap and a head of 256": replace(PREFILL, head_size=256, window=200, soft_cap=True, rounds=True),
    "a bias and a head of 80": replace(PREFILL, head_size=80, causal=False, bias=True, dtype=DType.F16),
    "large tiles": replace(PREFILL, queries=512, keys=512, head_size=128),
    "tf32": replace(PREFILL, dtype=DType.F32, tf32=True),
    "f32": replace(PREFILL, dtype=DType.F32, head_size=32),
}
IN_EVERY_RUN = (("three loops", "sm_90"), ("split keys", "gfx942"))


@pytest.mark.parametrize(
    ("name", "target"),
    [
        pytest.param(
            name, target, marks=IN_CI if (name, target) in IN_EVERY_RUN else [pytest.mark.slow, pytest.mark.full]
        )
        for name in LAYERS
        for target in TARGETS
    ],
)
def test_a_layer(name, target):
    layer = LAYERS[name]
    spec = spec_for(layer.region, target, interpreted=True)
    (variant,) = spec.plan.variants
    schedule = compile_and_check(spec, variant).schedule
    tensors = layer.tensors()
    if layer.padding:
        tensors["present"][:, : layer.keys // 3] = False
    args = [arg.cpu() for arg in arguments(spec.region, tensors, {})]
    launches = record_run(module_for(spec, variant, schedule).launch(schedule), args)
    assert len(launches) == (2 if name == "split keys" else 1)
    for launch in launches:
        emulate(launch)
