"""Which attention is ours, how its dynamic sizes are cut, and what is planned for each range."""

from dataclasses import replace

import pytest
import torch

from tests.programs.attention import Layer
from torch_mma_backend.analysis.problem import Problem
from torch_mma_backend.analysis.ranges import size_ranges, sizes_at, sizes_near
from torch_mma_backend.errors import Cause
from torch_mma_backend.ir import Buffer, Symbol
from torch_mma_backend.ir.relayout import with_buffer
from torch_mma_backend.options import Options
from torch_mma_backend.planning.coverage import claim
from torch_mma_backend.planning.search import plan_region
from torch_mma_backend.runtime.examples import Example
from torch_mma_backend.runtime.tuning.keys import problem_name
from torch_mma_backend.targets import lookup

H100 = lookup("sm_90")
SEQUENCES, QUERIES, KEYS = (Symbol(f"s{i}", low=2) for i in range(3))
SDPA = {"rounds": False, "is_safe": True, "from_sdpa": True}
DECODE = Layer(kv_heads=8, group=4, queries=1, keys=4096, head_size=128, padding=True, **SDPA)
PREFILL = Layer(kv_heads=8, group=8, queries=4096, keys=4096, causal=True, sinks=True)


@pytest.mark.parametrize(
    ("layer", "cause"),
    [
        (PREFILL, None),
        (replace(PREFILL, queries=QUERIES, keys=QUERIES), None),
        (DECODE, None),
        (replace(DECODE, sequences=SEQUENCES, keys=KEYS), None),
        (replace(DECODE, queries=8), None),
        (replace(DECODE, queries=512), Cause.COST),
        (replace(DECODE, queries=QUERIES), Cause.COST),
        (Layer(sequences=2**16, queries=3, keys=3, head_size=8), Cause.COST),
        (replace(PREFILL, head_size=512), Cause.SIZES),
        (replace(PREFILL, keys=Symbol("u0")), Cause.SIZES),
    ],
)
def test_what_default_options_claim(layer, cause):
    assert getattr(claim(layer.region, H100, Options()), "cause", None) is cause


def test_the_work_is_the_cache_and_not_the_scores():
    region = replace(DECODE, sequences=16, padding=False).region
    work = Problem(region, H100, sizes_near(region, 1)).work
    assert work.flops == region.flops
    assert work.bytes == pytest.approx(2 * 16 * 8 * 4096 * 128 * 2, rel=0.01)


@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_a_growing_cache_fills_the_chip_at_any_batch(target):
    target = lookup(target)
    region = replace(DECODE, sequences=SEQUENCES, keys=KEYS).region
    plan = plan_region(region, target)
    for sequences in 2, 3, 8, 9, 32, 33, 100:
        for keys in 2048, 5000, 100_000:
            config = plan.variant_at(sizes_at(region, {"s0": sequences, "s2": keys})).schedule.config
            programs = 8 * sequences * config.split_k
            assert programs >= target.units / 2, (sequences, keys)
            assert config.split_k == 1 or programs <= 16 * target.units, (sequences, keys)


def test_decoding_and_prefill_have_tiles_of_their_own():
    region = replace(PREFILL, queries=QUERIES, keys=KEYS).region
    plan = plan_region(region, H100)
    decode, prefill = (plan.variant_at(sizes_at(region, {"s1": count, "s2": 4096})).schedule for count in (2, 4096))
    assert decode.config.split_k > 1 == prefill.config.split_k
    assert decode.config.tile[0] <= 64 <= prefill.config.tile[0]


@pytest.mark.parametrize(
    ("layer", "count"),
    [
        (DECODE, 1),
        (replace(DECODE, keys=KEYS), 3),
        (replace(DECODE, sequences=SEQUENCES, keys=KEYS), 12),
        (replace(PREFILL, queries=QUERIES, keys=QUERIES), 4),
        (replace(PREFILL, queries=QUERIES, keys=QUERIES + KEYS), 6),
        (replace(PREFILL, sequences=SEQUENCES, queries=QUERIES, keys=KEYS), 10),
    ],
)
def test_a_warm_up_reaches_every_range(layer, count):
    region = layer.region
    assert len(size_ranges(region)) == count
    plan = plan_region(region, H100)
    for variant in plan.variants:
        assert Example(region, torch.device("meta"), {}).resized(variant.sizes).variant_of(plan) == variant


def test_values_whose_length_has_a_symbol_of_its_own_grow_with_the_keys():
    region = replace(DECODE, sequences=SEQUENCES, keys=KEYS).region
    values = Buffer.dense("v", region.buffer("v").dtype, SEQUENCES, 8, QUERIES, 128)
    region = with_buffer(region, values, lambda memory: memory)
    grown = Example(region, torch.device("meta"), {"s0": 20, "s1": 20, "s2": 20}).with_keys(512)
    assert grown.values == {"s0": 20, "s1": 512, "s2": 512}
    assert grown.is_within_its_tensors()


def test_batch_invariance_has_one_unsplit_kernel_for_all_sizes():
    layers = DECODE, replace(DECODE, sequences=64, keys=20), replace(DECODE, sequences=SEQUENCES, queries=9, keys=KEYS)
    (schedule,) = {variant.schedule for layer in layers for variant in plan_region(layer.region, H100, True).variants}
    assert schedule.config.split_k == 1


def test_the_tuning_key_tells_apart_what_runs_differently():
    changes = {}, {"from_sdpa": False}, {"keys": 2048}, {"window": 128}, {"window": 1024}, {"sinks": True}
    assert len({problem_name(replace(DECODE, **change).region, ()) for change in changes}) == len(changes)
    renamed = (problem_name(replace(DECODE, keys=symbol).region, (("keys", 512),)) for symbol in (KEYS, QUERIES))
    assert len(set(renamed)) == 1
