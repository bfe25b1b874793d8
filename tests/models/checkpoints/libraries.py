"""Has each format's own library quantise a model and save it. Each function returns that library's model of the folder.

All round to nearest, which needs no calibration.
"""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from tests.models.checkpoints.writers import edit_json, edit_tensors, gptq, gptq_config, write
from tests.models.zoo import tokenizer, transformers

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = (
    "A matrix multiplication reads each weight once for every batch of tokens. The capital of France is Paris, which "
    "lies on the Seine. In 1969 two people walked on the Moon, and came home with 21 kilograms of rock. Water boils "
    "at a lower temperature on a mountain, because the air presses less on it. She opened the door and said hello."
)


def load(name, dtype=torch.bfloat16, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype, use_kernels=False, **options)


def compressed_tensors(folder, preset, model=None, **changes):
    """This is llm-compressor's round-to-nearest, in the calls that it makes of compressed-tensors."""
    library = pytest.importorskip("compressed_tensors")
    from compressed_tensors import quantization
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model = model or load(NAME)
    scheme = quantization.preset_name_to_scheme(preset, ["Linear"]).model_dump()
    scheme["weights"] |= changes
    config = quantization.QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"])
    layers = [module for name, module in model.named_modules() if name.endswith("_proj")]
    ranges = {}
    if (inputs := config.config_groups["group_0"].input_activations) and inputs.dynamic is not True:
        hooks = [layer.register_forward_pre_hook(lambda at, x: ranges.update({at: x[0].aminmax()})) for layer in layers]
        with torch.no_grad():
            model.model(**tokenizer(NAME)(TEXT, return_tensors="pt"))
        for hook in hooks:
            hook.remove()
    quantization.apply_quantization_config(model, config)

    def observe(layer, name, arguments, whole, parts):
        outer = generate_gparam(*whole) if hasattr(layer, f"{name}_global_scale") else None
        scale, zero = calculate_qparams(*parts, arguments, outer)
        for key, value in ("global_scale", outer), ("scale", scale), ("zero_point", zero):
            if hasattr(layer, f"{name}_{key}"):
                getattr(layer, f"{name}_{key}").data.copy_(value.view_as(getattr(layer, f"{name}_{key}")))

    for layer in layers:
        weight = layer.weight.data
        rows, columns = layer.weight_scale.shape if layer.weight_scale.dim() == 2 else (1, 1)
        blocks = weight.view(rows, len(weight) // rows, columns, -1)
        parts = blocks.amin((1, 3)), blocks.amax((1, 3))
        observe(layer, "weight", layer.quantization_scheme.weights, weight.aminmax(), parts)
        if ranges:
            observe(layer, "input", inputs, ranges[layer], ranges[layer])
    compressor = library.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return load(folder)


def bitsandbytes(folder, kind, nested):
    pytest.importorskip("bitsandbytes")
    options = {"quant_type": kind, "use_double_quant": nested, "compute_dtype": torch.bfloat16}
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, **{f"bnb_4bit_{key}": options[key] for key in options})
    load(NAME, quantization_config=config, device_map="cpu").save_pretrained(folder)
    return load(folder, device_map="cpu")


def auto_round(folder, export, **options):
    library = pytest.importorskip("auto_round")
    rounder = library.AutoRound(
        load(NAME, torch.float16), tokenizer=tokenizer(NAME), iters=0, disable_opt_rtn=True, device_map="cpu", **options
    )
    rounder.quantize_and_save(str(folder), format=export)
    (saved,) = {path.parent for path in folder.rglob("config.json")}
    for path in list(saved.iterdir()):
        path.rename(folder / path.name)
    if export == "auto_round":
        return load(folder, torch.float16, quantization_config=transformers.AutoRoundConfig(backend="torch"))
    return read_by_gptqmodel(folder, "awq_torch" if export == "auto_awq" else "gptq_torch")


def read_by_gptqmodel(folder, backend):
    library = pytest.importorskip("gptqmodel")
    return library.GPTQModel.load(str(folder), device="cpu", backend=backend, dtype=torch.float16).model


def act_order(folder):
    """This one is written from the specification, with a random order, and only read by the library."""
    pytest.importorskip("gptqmodel")
    quantise = partial(gptq, symmetric=True, act_order=True)
    write(load(NAME, torch.float16), folder, "gptq-act-order", others={"_proj": quantise})
    edit_json(folder / "config.json", quantization_config=gptq_config(sym=True, desc_act=True))
    tokenizer(NAME).save_pretrained(folder)
    return read_by_gptqmodel(folder, "gptq_torch")


def fp8_in_blocks(folder):
    """Transformers' quantiser asks for a GPU, so its conversion is called alone. It reads the folder on a CPU."""
    pytest.importorskip("accelerate")
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    config = transformers.FineGrainedFP8Config(weight_block_size=(64, 64))  # which divide SmolLM2's sizes
    load(NAME).save_pretrained(folder)
    weights = {key: value for key, value in load_file(folder / "model.safetensors").items() if "_proj" in key}
    edit_tensors(folder, Fp8Quantize(SimpleNamespace(quantization_config=config)).convert(weights))
    edit_json(folder / "config.json", quantization_config=config.to_dict())
    return load(folder)


WRITERS = {
    "compressed-tensors W4A16": partial(compressed_tensors, preset="W4A16", group_size=64),
    "compressed-tensors W4A16_ASYM": partial(compressed_tensors, preset="W4A16_ASYM", group_size=32),
    "compressed-tensors W8A16": partial(compressed_tensors, preset="W8A16", strategy="channel", group_size=None),
    "compressed-tensors W8A8": partial(compressed_tensors, preset="W8A8"),
    "compressed-tensors FP8": partial(compressed_tensors, preset="FP8"),
    "compressed-tensors FP8_DYNAMIC": partial(compressed_tensors, preset="FP8_DYNAMIC"),
    "compressed-tensors NVFP4A16": partial(compressed_tensors, preset="NVFP4A16"),
    "compressed-tensors NVFP4": partial(compressed_tensors, preset="NVFP4"),
    "compressed-tensors MXFP4A16": partial(compressed_tensors, preset="MXFP4A16"),
    "bitsandbytes NF4": partial(bitsandbytes, kind="nf4", nested=True),
    "bitsandbytes FP4": partial(bitsandbytes, kind="fp4", nested=False),
    "Transformers fp8": fp8_in_blocks,
    "auto-round GPTQ": partial(auto_round, export="auto_gptq", group_size=128),
    "auto-round AWQ": partial(auto_round, export="auto_awq", group_size=64, sym=False),
    "auto-round own": partial(auto_round, export="auto_round", bits=3, group_size=32, sym=False),
    "GPTQModel act-order": act_order,
}
