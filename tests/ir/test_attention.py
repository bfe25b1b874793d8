"""The form of an attention region."""

from dataclasses import replace

import pytest

from tests.programs.attention import Layer
from torch_mma_backend.ir import DType, MalformedIR, Op, Region, Symbol, codec
from torch_mma_backend.ir.attention import parts_of
from torch_mma_backend.ir.printing import format_region
from torch_mma_backend.ir.verify import verify_region

EVERYTHING = Layer(
    sequences=Symbol("s0", 2), group=4, queries=Symbol("s1", 2), keys=Symbol("s2", 2), value_size=96, causal=True,
    window=8, padding=True, adds_mask=True, bias=True, soft_cap=True, sinks=True, is_safe=True, from_sdpa=True,
)  # fmt: skip


def _rebuilt(region, **changes):
    parts = replace(parts_of(region), **changes)
    return parts.region(region.batch, region.m, region.types, region.inputs, region.outputs)


@pytest.mark.parametrize("layer", [Layer(), Layer(queries=1, keys=1, dtype=DType.F32), EVERYTHING])
def test_a_region_survives_its_parts_and_its_text(layer):
    region = layer.region
    assert region.softmax and region.is_chain and not region.carried
    assert _rebuilt(region) == region
    assert codec.loads(Region, codec.dumps(region)) == region


def test_it_prints_its_softmax_and_its_sink():
    text = format_region(Layer(rounds=False, sinks=True, is_safe=True).region)
    assert "safe_softmax(mul(acc0, 0.125), sink sinks[b])" in text


def test_the_verifier_refuses_what_no_kernel_carries():
    region = EVERYTHING.region
    with pytest.raises(MalformedIR, match="a sink is one number for each row"):
        verify_region(_rebuilt(region, sink=(Op("product", DType.F32, index=0),)))
    with pytest.raises(MalformedIR, match="must take and give f32"):
        verify_region(_rebuilt(region, scores=parts_of(region).epilogue))
    with pytest.raises(MalformedIR, match="stay on chip"):
        verify_region(replace(region, outputs=(*region.outputs, *region.intermediates)))
