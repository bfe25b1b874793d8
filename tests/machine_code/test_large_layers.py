"""A layer of three large models, with dynamic rows: every kernel compiles, and none serialises its wgmma."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from tests.models.zoo import transformers
from tests.support import findings
from torch_mma_backend.runtime.check import compile_and_check, compile_soon
from torch_mma_backend.runtime.module import module_for
from torch_mma_backend.targets import TARGETS

# Transformers' model type, and what its default config lacks.
MODELS = {
    "Llama-70B": ("llama", {
        "hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_key_value_heads": 8,
    }),
    "Qwen3-30B-A3B": ("qwen3_moe", {
        "hidden_size": 2048, "head_dim": 128, "num_attention_heads": 32, "num_key_value_heads": 4,
        "moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True,
    }),
    "DeepSeek-V3": ("deepseek_v3", {"first_k_dense_replace": 0}),
}  # fmt: skip


def flash_attention(query, key, value, is_causal=False, **unused):
    """With no GPU to ask, torch would take attention apart. Flash attention has one head size, so values are padded."""
    padded = F.pad(value, (0, query.shape[-1] - value.shape[-1]))
    result = torch.ops.aten._scaled_dot_product_flash_attention(query, key, padded, is_causal=is_causal)[0]
    return result[..., : value.shape[-1]]


def specs_of(name, target, training=False):
    kind, settings = MODELS[name]
    config = transformers.AutoConfig.for_model(kind, num_hidden_layers=1, **settings)
    experts = {} if kind == "llama" else {"experts_implementation": "grouped_mm"}
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(config, attn_implementation="sdpa", dtype=torch.bfloat16, **experts)
        x = torch.empty(1, 24, config.hidden_size, dtype=torch.bfloat16, requires_grad=training)
        angles = model.rotary_emb(x, torch.arange(24)[None])
    for tensor in x, *angles:
        torch._dynamo.mark_dynamic(tensor, 1)
    with (
        torch.set_grad_enabled(training),
        torch._functorch.config.patch(force_non_lazy_backward_lowering=True),
        mock.patch("torch.nn.functional.scaled_dot_product_attention", flash_attention),
    ):
        found = findings(lambda x, *angles: model.layers[0](x, position_embeddings=angles), x, *angles, target=target)
    assert [finding.reason for finding in found if not finding.claimed] == []
    specs = list(dict.fromkeys(finding.spec for finding in found))
    assert all(spec.region.symbols for spec in specs)
    assert any(spec.region.groups for spec in specs) == (kind != "llama")
    return specs


def assert_sound(specs, every):
    """Of every so many ranges of sizes, the kernels that a GPU would launch."""
    ranges = [(spec, variant) for spec in specs for variant in spec.plan.variants][::-every]
    for spec, variant in ranges:
        compile_soon(spec, variant)
    for spec, variant in ranges:
        choice = compile_and_check(spec, variant)
        assert not choice.failures
        assert choice.schedule.kind != "vendor", choice.notes
        for code in module_for(spec, variant, choice.schedule).machine_code(choice.schedule):
            assert not code.serialises_wgmma, (str(spec.region), choice)
    return len(ranges)


def sampled_and_whole(rows, in_ci):
    sampled = [pytest.param(*row, 13, marks=pytest.mark.slow) for row in in_ci]
    return sampled + [pytest.param(*row, 1, marks=pytest.mark.full) for row in rows]


@pytest.mark.parametrize(
    ("name", "target", "every"),
    sampled_and_whole(
        [(name, target) for name in MODELS for target in TARGETS],
        zip(MODELS, ("gfx942", "sm_100", "gfx1201"), strict=True),
    ),
)
def test_every_kernel_compiles(name, target, every, record_property):
    specs = specs_of(name, target)
    assert len(specs) >= 4
    record_property("ranges", assert_sound(specs, every))


@pytest.mark.parametrize(("name", "every"), sampled_and_whole([(name,) for name in MODELS], [("Qwen3-30B-A3B",)]))
def test_no_hopper_kernel_of_a_training_step_is_serialised(name, every, record_property):
    specs = specs_of(name, "sm_90", training=True)
    assert any(not isinstance(product.k, int) for spec in specs for product in spec.region.products), (
        "the weights' gradients"
    )
    record_property("ranges", assert_sound(specs, every))
