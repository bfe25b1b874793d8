"""Whole layers: how few kernels they take."""

from functools import partial

import pytest
import torch

from tests.models.layers import LAYERS, count
from tests.models.zoo import example, small, transformers
from tests.support import DEVICE, GPU, NVIDIA, findings, launches, meta, options_for, rand
from torch_mma_backend.testing import assert_accurate
from torch_mma_backend.tools.workloads import steps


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


@pytest.mark.slow
@pytest.mark.parametrize("rows", [1, 16, pytest.param("dynamic", marks=pytest.mark.full)])
def test_a_llama_8b_decode_layer_is_four_kernels_with_its_norms_and_second_passes(rows):
    config = transformers.AutoConfig.for_model("llama", num_hidden_layers=2, **LAYERS["Llama 8B, 1 token"][1])
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    if rows == "dynamic":
        x = meta(7, 1, 4096)
        torch._dynamo.mark_dynamic(x, 0)
        function = partial(model.model.layers[0], x, position_embeddings=(meta(1, 1, 128), meta(1, 1, 128)))
    else:
        step = steps.decode_step(model, rows, 63)
        function = partial(step.fn, **step.kwargs)
    with torch.no_grad():
        specs = [finding.spec for finding in findings(function, target="sm_90", coverage="auto") if finding.spec]
    specs = specs if rows == "dynamic" else specs[4:8]  # the first layer's norm may go with the embedding
    assert [len(spec.region.products) >= 3 for spec in specs] == [True, False, False, False]
    assert [bool(spec.region.statistics) for spec in specs] == [True, False, True, False]
    for spec in specs:
        variant = spec.variant_covering((("m", 16),))
        (step,) = variant.schedule.steps(spec.problem(variant))
        assert step.region.sums_in_main_loop or not step.region.statistics


@pytest.mark.skipif(bool(GPU), reason="it stands in for a GPU")
@pytest.mark.parametrize("name", [pytest.param(name, marks=pytest.mark.slow) for name in LAYERS])
@pytest.mark.sampled
def test_never_more_launches_or_bytes_than_inductor(name):
    ours, theirs = count(name)
    assert 0 < ours[0] <= theirs[0]
    assert 0 < ours[1] <= theirs[1]


@pytest.mark.slow
@pytest.mark.numeric
@pytest.mark.no_twin("it asks for the planned kernels")
@pytest.mark.compilers(machine_code=False)
@pytest.mark.parametrize("rows", [pytest.param(1, marks=pytest.mark.full), 16])
def test_a_decode_layer_with_late_scales_is_as_close_to_float64_as_eager(rows):
    sizes = {"hidden_size": 256, "intermediate_size": 384, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model("llama", num_hidden_layers=1, initializer_range=0.06, **sizes)
    (layer,) = transformers.AutoModel.from_config(config).to(DEVICE, torch.bfloat16).eval().layers
    for norm in layer.input_layernorm, layer.post_attention_layernorm:
        torch.nn.init.normal_(norm.weight)
    x = rand(rows, 1, 256, dtype=torch.bfloat16)
    angles = rand(1, 1, 64, dtype=torch.bfloat16)
    options = options_for(NVIDIA, candidate=0)
    with launches() as kernels:
        assert_accurate(layer, x, position_embeddings=(angles.cos(), angles.sin()), options=options, factor=1.1)
    assert [kernel.context.region.sums_in_main_loop for kernel in kernels] == [True, False, True, False]
