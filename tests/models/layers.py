"""Launches and bytes of one layer, from `mma.compare`. Run as a module, it prints the table."""

import torch

import torch_mma_backend as mma
from tests.models.zoo import transformers

_LLAMA = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
# The model type, its config, and the batch and tokens of the input.
LAYERS = {
    "Llama 8B, 2,048 tokens": ("llama", _LLAMA, 1, 2048),
    "Llama 8B, 1 token": ("llama", _LLAMA, 1, 1),
    "GPT-2, 1,024 tokens": ("gpt2", {}, 1, 1024),
    "BERT base, 32 x 128 tokens": ("bert", {}, 32, 128),
    "ViT base, 8 images": ("vit", {}, 8, 197),
}


def layer_of(name):
    """The layer, its input and its other arguments."""
    kind, settings, batch, tokens = LAYERS[name]
    config = transformers.AutoConfig.for_model(kind, num_hidden_layers=1, **settings)
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(config, attn_implementation="sdpa").bfloat16().eval()
        x = torch.empty(batch, tokens, config.hidden_size, dtype=torch.bfloat16)
        angles = tuple(torch.empty(1, tokens, 128, dtype=torch.bfloat16) for _ in range(2))
    (layer,) = next(module for module in model.modules() if isinstance(module, torch.nn.ModuleList))
    return layer, x, {"position_embeddings": angles} if kind == "llama" else {}


def count(name):
    """Launches and bytes on an H100: ours, then Inductor's."""
    layer, x, extra = layer_of(name)
    found = mma.compare(layer, x, target="sm_90", **extra).to_dict()
    return [(side["launches"] + side["second_passes"], side["bytes"]) for side in (found["mma"], found["inductor"])]


if __name__ == "__main__":
    for name in LAYERS:
        (ours, our_bytes), (theirs, their_bytes) = count(name)
        print(f"| {name} | {ours} | {theirs} | {our_bytes / 1e6:.1f} | {their_bytes / 1e6:.1f} |")
