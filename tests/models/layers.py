"""Launches and bytes of one layer, counted from Inductor's CUDA wrapper. Run as a module, it prints the table."""

import re
from unittest import mock

import torch

from tests.fake_cuda import launch_count, wrapper
from tests.models.zoo import transformers
from torch_mma_backend.backend import register
from torch_mma_backend.ir import codec
from torch_mma_backend.planning.fission import split_k
from torch_mma_backend.runtime.spec import Spec

_LLAMA = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
# The model type, its config, and the batch and tokens of the input.
LAYERS = {
    "Llama 8B, 2,048 tokens": ("llama", _LLAMA, 1, 2048),
    "Llama 8B, 1 token": ("llama", _LLAMA, 1, 1),
    "GPT-2, 1,024 tokens": ("gpt2", {}, 1, 1024),
    "BERT base, 32 x 128 tokens": ("bert", {}, 32, 128),
    "ViT base, 8 images": ("vit", {}, 8, 197),
}


def flash_attention(query, key, value, is_causal=False, **unused):
    """What an H100 would choose. With no GPU to ask, torch takes attention apart."""
    return torch.ops.aten._scaled_dot_product_flash_attention(query, key, value, is_causal=is_causal)[0]


def count(name, backend):
    kind, settings, batch, tokens = LAYERS[name]
    config = transformers.AutoConfig.for_model(kind, num_hidden_layers=1, **settings)
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(config, attn_implementation="sdpa").eval()
    (layer,) = next(each for each in model.modules() if isinstance(each, torch.nn.ModuleList))

    def build():
        def empty(*shape):
            return torch.empty(shape, dtype=torch.bfloat16, device="cuda")

        for module in layer.modules():
            for key, parameter in list(module.named_parameters(recurse=False)):
                setattr(module, key, torch.nn.Parameter(empty(*parameter.shape), requires_grad=False))
        x = empty(batch, tokens, config.hidden_size)
        if kind == "llama":
            return lambda x, *angles: layer(x, position_embeddings=angles), (
                x,
                empty(1, tokens, 128),
                empty(1, tokens, 128),
            )
        return lambda x: layer(x), (x,)

    with mock.patch("torch.nn.functional.scaled_dot_product_attention", flash_attention):
        text, moved = wrapper(build, backend=backend, dynamic=False)
    # One line of the wrapper hides split-K's second launch, and the partial sums that it writes and reads.
    specs = {
        name: codec.loads(Spec, spec)
        for name, spec in re.findall(r"(mma_region_\d+) = mma_loader.load\('(.*)'\)", text)
    }
    called = [specs[name] for name in re.findall(r"^ +(mma_region_\d+)\(", text, re.M)]
    splits = [split_k(spec.region, ways)[2] for spec in called if (ways := spec.plan.variants[0].schedule.split_k) > 1]
    return launch_count(text) + len(splits), moved + sum(2 * each.span * each.dtype.bytes for each in splits)


if __name__ == "__main__":
    register()
    for name in LAYERS:
        (ours, our_bytes), (theirs, their_bytes) = (count(name, backend) for backend in ("mma", "inductor"))
        print(f"| {name} | {ours} | {theirs} | {our_bytes / 1e6:.1f} | {their_bytes / 1e6:.1f} |")
