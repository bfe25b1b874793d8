"""What Transformers' own attention moves and holds on an H100, at real sizes. Run as a module, it prints the tables."""

from functools import partial

import torch

import torch_mma_backend as mma
from tests.models.zoo import transformers
from tests.passes.attention.running import attention_in
from tests.support import meta
from torch_mma_backend.analysis.ranges import sizes_at
from torch_mma_backend.codegen.steps import KernelStep
from torch_mma_backend.ir.sizes import cdiv
from torch_mma_backend.tools.workloads.steps import decode_step

TOKENS = 4096
CACHE_BYTES = 2 * 16 * 8 * TOKENS * 128 * 2  # of one layer's keys and values, for 16 sequences
_ONE_LAYER = {
    "num_hidden_layers": 1,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": TOKENS,
}
DECODERS = {
    "Llama 8B": ("llama", _ONE_LAYER | {"intermediate_size": 14336}),
    "Qwen3-8B": ("qwen3", _ONE_LAYER | {"intermediate_size": 12288}),
}
_TWO_LAYERS = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"], "vocab_size": 256}
# The model type, its heads, and its config. Narrow feed-forward layers keep attention's share of the peak in sight.
PREFILLS = {
    "gpt-oss": ("gpt_oss", 64, _TWO_LAYERS | {"num_local_experts": 4, "pad_token_id": 0}),
    "Gemma 2": ("gemma2", 8, _TWO_LAYERS | {"sliding_window": 1024, "intermediate_size": 1024}),
    "T5": ("t5", 8, {"num_layers": 2, "num_decoder_layers": 2, "vocab_size": 256, "attn_implementation": "eager"}),
}


def _on_meta(task, kind, settings):
    with torch.device("meta"):
        return task.from_config(transformers.AutoConfig.for_model(kind, **settings), dtype=torch.bfloat16).eval()


def _step(name, sequences):
    step = decode_step(_on_meta(transformers.AutoModelForCausalLM, *DECODERS[name]), sequences, TOKENS - 1)
    return partial(step.fn, **step.kwargs)


def decode_bytes(name):
    """Ours and Inductor's: the bytes of attention and of all Inductor's loops, which would copy keys or write masks."""
    with torch.no_grad():
        found = mma.compare(_step(name, 16), target="sm_90").to_dict()
    return [
        sum(call["bytes"] for call in found[side]["calls"] if "attention" in call["name"] or "triton_" in call["name"])
        for side in ("mma", "inductor")
    ]


def programs_for_one_sequence(name):
    with torch.no_grad():
        (finding,) = attention_in(_step(name, 1), coverage="auto")
    spec = finding.spec
    variant = spec.plan.variant_at(sizes_at(spec.region, {}))
    config = next(step.config for step in variant.schedule.steps(spec.problem(variant)) if isinstance(step, KernelStep))
    return spec.region.batch * cdiv(spec.region.m, config.tile[0]) * config.split_k


def score_bytes(name):
    return PREFILLS[name][1] * TOKENS * TOKENS * 2


def prefill(name):
    """Our counts and Inductor's, for one padded sequence."""
    kind, _, settings = PREFILLS[name]
    model = _on_meta(transformers.AutoModel, kind, settings)
    tokens = meta(1, TOKENS, dtype=torch.int64)
    inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "use_cache": False}
    inputs |= {"decoder_input_ids": tokens.clone()} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        found = mma.compare(lambda: model(**inputs)[0], target="sm_90").to_dict()
    return found["mma"], found["inductor"]


def _row(name, *counts):
    print(f"| {name} |", " | ".join(f"{round(count):,}" for count in counts), "|", flush=True)


if __name__ == "__main__":
    for name in DECODERS:
        _row(name, *(size / 1e6 for size in (CACHE_BYTES, *decode_bytes(name))), programs_for_one_sequence(name))
    for name in PREFILLS:
        sides = prefill(name)
        _row(name, score_bytes(name) / 1e6, *(side[key] / 1e6 for key in ("peak_bytes", "bytes") for side in sides))
