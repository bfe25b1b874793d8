"""Gives a model on the meta device the packed weights that its config's `quantization_config` describes."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn

from .formats import FORMATS, Format

_EXCLUDING = ("modules_to_not_convert", "ignore", "llm_int8_skip_modules")
_EXPERTS = ("gate_up_proj", "down_proj")


def follow_quantization_config(model: Any) -> str:
    """Returns what it did, or that it did nothing and why. Empty for a model that isn't quantised."""
    config = getattr(model.config, "quantization_config", None)
    if not config:
        return ""
    config = config if isinstance(config, Mapping) else config.to_dict()
    method, found = config.get("quant_method", "bitsandbytes" if "load_in_4bit" in config else None), _format_of(config)
    weights = list(_weights(model, config, *found)) if found else []
    if not found or not weights:
        return f"We don't know its quantization_config (method {method!r}), so this is the model with wide weights"
    for module, name in weights:
        _pack(module, name, found[1])
    return f"{len(weights)} of its weights are {found[0]}, unpacked in plain PyTorch as in the manual's recipe"


def _format_of(config: Mapping[str, Any]) -> tuple[str, Format] | None:
    method, group, name = config.get("quant_method"), config.get("group_size"), None
    if method == "gptq" and config.get("bits") == 4:
        name = "gptq-act-order" if config.get("desc_act") else "gptq"
    elif method == "awq" and config.get("bits") == 4 and str(config.get("version", "gemm")).lower() == "gemm":
        name = "awq"
    elif method == "mxfp4":
        name = "mxfp4"
    elif config.get("load_in_4bit") and config.get("bnb_4bit_quant_type") == "nf4":
        name = "nf4"
    elif method == "compressed-tensors" and len(schemes := list((config.get("config_groups") or {}).values())) == 1:
        weights = schemes[0].get("weights") or {}
        is_plain = weights.get("symmetric", True) and weights.get("actorder") != "group"
        if weights.get("num_bits") == 4 and is_plain and not schemes[0].get("input_activations"):
            layouts = {"pack-quantized": "compressed-tensors", "nvfp4-pack-quantized": "nvfp4"}
            name, group = layouts.get(config.get("format", "")), weights.get("group_size") or -1
    return (name, replace(FORMATS[name], group=group or FORMATS[name].group)) if name else None


def _weights(model: Any, config: Mapping[str, Any], name: str, layout: Format) -> Iterator[tuple[nn.Module, str]]:
    """MXFP4 checkpoints pack their experts. The others pack each linear layer but the output head."""
    excluded = [each for key in _EXCLUDING for each in config.get(key) or ()]
    for path, module in model.named_modules():
        if any(_matches(path, each) for each in excluded) or module is model.get_output_embeddings():
            continue
        if name == "mxfp4":
            yield from ((module, each) for each in _EXPERTS if isinstance(getattr(module, each, None), Tensor))
        elif isinstance(module, nn.Linear):
            fits = module.in_features % math.lcm(layout.group, 8) == 0 and module.out_features % 8 == 0
            yield from [(module, "weight")] if fits else []


def _matches(path: str, pattern: str) -> bool:
    if pattern.startswith("re:"):
        return re.match(pattern[3:], path) is not None
    return fnmatchcase(f".{path}.", f"*.{pattern}.*")


def _pack(module: nn.Module, name: str, layout: Format) -> None:
    """Buffers take the parameter's place, and a property of that name unpacks them. Experts are [E, K, N]."""
    wide = getattr(module, name)
    is_experts, dtype = wide.dim() == 3, wide.dtype
    *lines, k = shape = (wide.mT if is_experts else wide).shape
    layout = replace(layout, group=k) if layout.group < 0 else layout
    tensors = layout.random(math.prod(lines), k, dtype, wide.device)
    delattr(module, name)
    names = [f"{name}_{i}" for i in range(len(tensors))]
    for each, tensor in zip(names, tensors, strict=True):
        module.register_buffer(each, tensor)

    def unpacked(self: nn.Module) -> Tensor:
        weight = layout.unpack(*(getattr(self, each) for each in names)).reshape(shape).to(dtype)
        return weight.mT if is_experts else weight

    module.__class__ = type(type(module).__name__, (type(module),), {name: property(unpacked)})
