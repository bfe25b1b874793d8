"""Attention's kernels are as close to float64 as eager is."""

from dataclasses import replace

import pytest
import torch

from tests.families.attention.running import assert_as_close_as_eager, run, small_tiles
from tests.programs.attention import Layer
from tests.support import AMD, NVIDIA, both_vendors, runnable, slow_or_full
from torch_mma_backend.ir import Builder, DType, Symbol
from torch_mma_backend.ir.attention import parts_of

pytestmark = [
    pytest.mark.numeric,
    pytest.mark.no_twin("the region is made by hand"),
    pytest.mark.compilers(machine_code=False),
]

SMALL = Layer(kv_heads=1, queries=37, keys=70, head_size=16)
CAUSAL = replace(SMALL, causal=True)
SQUARE = replace(CAUSAL, queries=50, keys=50)
LAYERS = {
    "no mask": replace(SMALL, rounds=False),
    "whole tiles": replace(SMALL, queries=32, keys=32, rounds=False, dtype=DType.F16),
    "causal": replace(CAUSAL, rounds=False, dtype=DType.F32),
    "more queries than keys": replace(CAUSAL, keys=20),
    "a window with sinks": replace(CAUSAL, window=40, group=2, sinks=True, adds_mask=True),
    "a soft cap and a bias": replace(CAUSAL, soft_cap=True, bias=True, value_size=24, keys_last=True),
    "an unrounded soft cap": replace(CAUSAL, soft_cap=True, rounds=False, dtype=DType.F16, head_size=40),
    "a cache": replace(CAUSAL, sequences=2, kv_heads=2, group=4, queries=1, from_cache=True, padding=True),
    "masked rows are NaN": replace(SQUARE, padding=True),
    "masked rows are 0": replace(SQUARE, padding=True, is_safe=True),
    "masked rows go to their sink": replace(SQUARE, padding=True, sinks=True),
    "masked rows see every key": replace(SQUARE, padding=True, adds_mask=True),
    "masked rows in a window see every key": replace(SQUARE, padding=True, adds_mask=True, window=9, dtype=DType.F16),
    "one key": replace(SMALL, keys=1, value_size=1),
}
SCHEDULES = {
    "fused": small_tiles(),
    "one loop, split": small_tiles(splits=4, has_interior=False),
    "split": small_tiles(splits=2),
}
every_schedule = pytest.mark.parametrize("schedule", SCHEDULES.values(), ids=SCHEDULES)


@pytest.mark.parametrize(
    "schedule",
    [
        pytest.param(SCHEDULES["fused"], id="fused"),
        pytest.param(SCHEDULES["one loop, split"], id="one loop, split", marks=pytest.mark.slow),
        pytest.param(SCHEDULES["split"], id="split", marks=slow_or_full(False)),
    ],
)
@pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)
def test_a_layer(layer, schedule):
    tensors = layer.tensors()
    assert_as_close_as_eager(layer, tensors, run(layer.region, tensors, schedule))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("head_size", "value_size", "target"),
    [(8, 8, NVIDIA), (80, 80, AMD), (96, 96, *runnable("sm_100")), (192, 128, NVIDIA), (256, 256, AMD)],
)
def test_a_head_size_as_planned(head_size, value_size, target):
    layer = replace(CAUSAL, head_size=head_size, value_size=value_size, group=2)
    tensors = layer.tensors()
    assert_as_close_as_eager(layer, tensors, run(layer.region, tensors, target=target))


@pytest.mark.slow
@both_vendors
def test_dynamic_sizes_as_planned(target):
    sequences, queries, keys = (Symbol(name, 1) for name in ("s0", "s1", "s2"))
    layer = replace(CAUSAL, sequences=sequences, queries=queries, keys=keys, group=2, window=100, padding=True)
    for symbols in {"s0": 2, "s1": 1, "s2": 300}, {"s0": 1, "s1": 70, "s2": 131}:
        tensors = layer.tensors(**symbols)
        assert_as_close_as_eager(layer, tensors, run(layer.region, tensors, target=target, **symbols))


@pytest.mark.parametrize("size", [30.0, 2.0**40])
@pytest.mark.parametrize("schedule", [small_tiles(), small_tiles(splits=2)], ids=["fused", "split"])
def test_large_scores(schedule, size):
    layer = replace(CAUSAL, queries=16, head_size=24, rounds=False, adds_mask=True)
    tensors = layer.tensors()
    tensors["q"] *= size
    tensors["k"] *= size
    assert_as_close_as_eager(layer, tensors, run(layer.region, tensors, schedule))


@every_schedule
def test_nan_and_infinities_among_scores_and_sinks(schedule):
    layer = replace(SMALL, group=4, queries=4, bias=True, sinks=True, is_safe=True)
    tensors = layer.tensors()
    tensors["bias"][0, 0, 0, 3] = float("nan")
    tensors["bias"][0, 0, 1, 40] = float("inf")
    tensors["bias"][0, 0, 2, :40] = float("-inf")
    tensors["bias"][0, :, 3] = float("-inf")
    tensors["sinks"][0, 1:] = torch.tensor([float("-inf"), float("inf"), float("nan")])
    ours = run(layer.region, tensors, schedule)
    assert_as_close_as_eager(layer, tensors, ours)
    assert not ours[0, 3, 0, :2].any()


def test_a_mask_that_is_scaled_with_the_scores_ties_across_loops():
    layer = replace(SMALL, queries=4, dtype=DType.F32, padding=True, adds_mask=True)
    region = layer.region
    parts = parts_of(region)
    builder = Builder()
    scores = builder.splice(parts.scores)[-1]
    for divisor in 3.0, 7.0, 11.0:
        scores = builder.apply("div", scores, builder.constant(divisor, DType.F32))
    parts = replace(parts, scores=builder.finish([scores])[0])
    region = parts.region(region.batch, region.m, region.types, region.inputs, region.outputs)
    tensors = layer.tensors()
    tensors["present"][:] = False
    ours = run(region, tensors, small_tiles())
    torch.testing.assert_close(ours, tensors["v"][0, 0].mean(0).expand_as(ours))


@pytest.mark.parametrize(("adds_mask", "splits"), [(False, 1), (True, 1), (True, 8)])
def test_tiles_outside_a_window_are_never_read(adds_mask, splits):
    layer = replace(CAUSAL, queries=4, keys=128, window=20, from_cache=True, adds_mask=adds_mask)
    tensors = layer.tensors()  # the queries stand at 64 to 67
    poisoned = {name: tensor.clone() for name, tensor in tensors.items()}
    for name in "kv":
        poisoned[name][:, :, :32] = poisoned[name][:, :, 80:] = float("nan")
    assert_as_close_as_eager(layer, tensors, run(layer.region, poisoned, small_tiles(splits=splits)))


@pytest.mark.parametrize("present", [slice(0), slice(3), slice(40, None)], ids=["none", "the first", "the last"])
def test_splits_of_an_almost_empty_cache_come_back_unless_the_last_tiles_hold_a_key(present):
    layer = replace(CAUSAL, queries=2, keys=128, from_cache=True, padding=True, adds_mask=True)
    tensors = layer.tensors() | {"positions": torch.tensor([47, 48])}
    tensors["present"].fill_(False)[:, present] = True
    given = tensors | {"v": tensors["v"].clone()}
    if present.start:
        given["v"][:, :, 64:] = float("nan")
    assert_as_close_as_eager(layer, tensors, run(layer.region, given, small_tiles(splits=8)))


@pytest.mark.slow
def test_a_batch_invariant_row_has_the_same_bits_alone():
    layer = replace(SQUARE, queries=200, keys=200, dtype=DType.F32, window=70, padding=True, adds_mask=True)
    layer = replace(layer, from_cache=True)
    tensors = layer.tensors() | {"positions": torch.arange(200)}
    tensors["present"][0, :150] = False
    together = run(layer.region, tensors, batch_invariant=True)
    assert_as_close_as_eager(layer, tensors, together)
    for row in 140, 199:  # the first sees no key
        alone = tensors | {"q": tensors["q"][..., row : row + 1, :], "positions": torch.tensor([row])}
        assert torch.equal(run(replace(layer, queries=1).region, alone, batch_invariant=True)[0, 0], together[0, row])
