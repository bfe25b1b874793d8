"""Small Transformers models made from configs, with no download."""

import pytest
import torch

from tests.support import DEVICE

transformers = pytest.importorskip("transformers", reason="the model suite needs the `models` extra")

VOCABULARY = 259  # odd, as real ones are
_ENCODER = {"hidden_size": 64, "intermediate_size": 160, "num_attention_heads": 4, "num_hidden_layers": 1}
_DECODER = _ENCODER | {"num_key_value_heads": 2, "head_dim": 16, "vocab_size": VOCABULARY, "use_cache": False}
_NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
_GPT2 = {"n_embd": 64, "n_head": 4, "n_layer": 1, "vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": None}
_T5 = {"d_model": 64, "d_kv": 16, "d_ff": 160, "num_heads": 4, "num_layers": 1, "dropout_rate": 0.0}
_DEEPSEEK = {
    "num_key_value_heads": 4, "q_lora_rank": 32, "kv_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16,
    "v_head_dim": 16, "first_k_dense_replace": 0, "n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1,
    "topk_group": 1, "moe_intermediate_size": 48,
}  # fmt: skip

# Transformers' model type: its task, and its config.
CONFIGS = {
    "llama": ("CausalLM", _DECODER),
    "qwen2": ("CausalLM", _DECODER),
    "gemma": ("CausalLM", _DECODER),
    "mixtral": ("CausalLM", _DECODER | {"num_local_experts": 4}),
    "qwen3": ("CausalLM", _DECODER),
    "qwen3_moe": ("CausalLM", _DECODER | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 48}),
    "gemma3_text": ("CausalLM", _DECODER),
    "gpt_oss": ("CausalLM", _DECODER | {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "deepseek_v3": ("CausalLM", _DECODER | _DEEPSEEK),
    "gpt2": ("CausalLM", _GPT2 | {"use_cache": False, "resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}),
    "bert": ("TokenClassification", _ENCODER | _NO_DROPOUT | {"vocab_size": VOCABULARY, "num_labels": 9}),
    "t5": ("Seq2SeqLM", _T5 | {"vocab_size": VOCABULARY, "feed_forward_proj": "gated-gelu", "use_cache": False}),
    "vit": ("ImageClassification", _ENCODER | {"image_size": 32, "patch_size": 8, "num_labels": 10}),
    "resnet": ("ImageClassification", {"embedding_size": 16, "hidden_sizes": [64], "depths": [1], "num_labels": 10}),
}


def small(name, dtype=torch.float32, **changes):
    task, settings = CONFIGS[name]
    config = transformers.AutoConfig.for_model(name, **settings | changes)
    model = getattr(transformers, f"AutoModelFor{task}").from_config(config, dtype=dtype)
    # Transformers starts biases at zero, which would hide a wrong one.
    for parameter_name, parameter in model.named_parameters():
        if parameter_name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.05)
    return model.to(DEVICE).eval()


def example(model, batch=2, length=9):
    if model.main_input_name == "pixel_values":
        return {"pixel_values": torch.randn(batch, 3, 32, 32).to(DEVICE, model.dtype)}
    names = ["input_ids", "decoder_input_ids"] if model.config.is_encoder_decoder else ["input_ids"]
    return {name: torch.randint(VOCABULARY, (batch, length + i)).to(DEVICE) for i, name in enumerate(names)}


def pretrained(name, task, dtype):
    return getattr(transformers, task).from_pretrained(name, dtype=dtype).to(DEVICE).eval()


def tokenizer(name):
    return transformers.AutoTokenizer.from_pretrained(name)
