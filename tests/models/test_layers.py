"""Whole layers: how few kernels they take."""

import pytest
import torch

from tests.models.layers import LAYERS, count
from tests.models.zoo import example, small
from tests.support import GPU, findings


@pytest.mark.parametrize(
    "name", ["llama", pytest.param("qwen2", marks=pytest.mark.slow), pytest.param("gemma", marks=pytest.mark.slow)]
)
def test_a_decoder_layer_has_four_matmul_kernels(name):
    model = small(name, torch.bfloat16)
    with torch.no_grad():
        found = findings(lambda inputs: model(**inputs).logits, example(model), coverage="auto")
    found = [finding for finding in found if finding.modules and ".layers.0." in finding.modules[0]]
    assert [finding.products for finding in found] == [3, 1, 2, 1]
    assert len(found[2].spec.region.outputs) == 1, "gate and up never reach memory"


@pytest.mark.skipif(bool(GPU), reason="it stands in for a GPU")
@pytest.mark.parametrize("name", [pytest.param(name, marks=pytest.mark.slow) for name in LAYERS])
def test_never_more_launches_or_bytes_than_inductor(name):
    ours, theirs = count(name)
    assert 0 < ours[0] <= theirs[0]
    assert 0 < ours[1] <= theirs[1]
