"""Transformers' own layers of experts, at their real sizes, on the meta device."""

from functools import cache

import torch

from tests.models.zoo import transformers
from tests.support import findings, meta

# Transformers' model type, what its default config lacks, and the experts for each token.
MODELS = {
    "Qwen3-30B-A3B": ("qwen3_moe", {"hidden_size": 2048, "moe_intermediate_size": 768, "num_experts": 128}, 8),
    "gpt-oss-20b": ("gpt_oss", {"num_local_experts": 32}, 4),
}


@cache
def expert_regions(name):
    """The regions of gate and up, and of down, for a dynamic number of tokens."""
    kind, settings, chosen = MODELS[name]
    config = transformers.AutoConfig.for_model(kind, num_hidden_layers=1, **settings)
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(config, dtype=torch.bfloat16, experts_implementation="grouped_mm")
    args = meta(4096, config.hidden_size), meta(4096, chosen, dtype=torch.int64), meta(4096, chosen)
    for tensor in args:
        torch._dynamo.mark_dynamic(tensor, 0)
    with torch.no_grad():
        return [finding.spec.region for finding in findings(model.layers[0].mlp.experts, *args, target="sm_90")]
