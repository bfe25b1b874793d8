"""The calls of one decode layer of Transformers' models, at real width. Run as a module, it prints the table."""

import torch

import torch_mma_backend as mma
from tests.models.zoo import transformers
from torch_mma_backend.tools.workloads import steps

_KV = {"num_attention_heads": 32, "num_key_value_heads": 8}
_QWEN_MOE = {"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128}
_GEMMA = {"hidden_size": 3840, "intermediate_size": 15360, "num_attention_heads": 16, "num_key_value_heads": 8}
MODELS = {
    "Llama 8B": ("llama", _KV | {"intermediate_size": 14336}),
    "Qwen3-8B": ("qwen3", _KV | {"intermediate_size": 12288}),
    "Gemma 3 12B": ("gemma3_text", _GEMMA),
    "Qwen3-30B-A3B": ("qwen3_moe", _QWEN_MOE),
    "gpt-oss-20b": ("gpt_oss", {"num_local_experts": 32}),
    "DeepSeek-V3": ("deepseek_v3", {"first_k_dense_replace": 0}),
}


def calls(name, layers):
    """For 16 sequences on an H100: the names of our calls, and of Inductor's."""
    kind, settings = MODELS[name]
    if kind in ("gemma3_text", "gpt_oss"):
        settings = settings | {"layer_types": ["full_attention"] * layers}
    config = transformers.AutoConfig.for_model(kind, num_hidden_layers=layers, **settings)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    step = steps.decode_step(model, 16, 511)
    found = mma.compare(step.fn, target="sm_90", **step.kwargs).to_dict()
    return [[call["name"] for call in found[side]["calls"]] for side in ("mma", "inductor")]


def count(name):
    """What a second layer adds: our regions, all the calls beside them, and Inductor's calls."""
    totals = []
    for layers in 1, 2:
        ours, theirs = calls(name, layers)
        regions = sum(call.startswith("mma_") for call in ours)
        totals.append((regions, len(ours) - regions, len(theirs)))
    return tuple(two - one for one, two in zip(*totals, strict=True))


if __name__ == "__main__":
    for name in MODELS:
        print(f"| {name} |", " | ".join(map(str, count(name))), "|", flush=True)
