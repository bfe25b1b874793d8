"""Gives a model on the meta device the packed weights that its config's `quantization_config` describes."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn

from .formats import FORMATS, Format
from .program import Draw

_EXCLUDING = ("modules_to_not_convert", "ignore", "llm_int8_skip_modules")
_EXPERTS = ("gate_up_proj", "down_proj")
_COMPRESSED = {"pack-quantized": "compressed-tensors", "nvfp4-pack-quantized": "nvfp4"}


def follow_quantization_config(model: Any) -> str:
    """Packs the weights, and says what it did, or why it did nothing. It says nothing if the model isn't quantised."""
    config = getattr(model.config, "quantization_config", None)
    if not config:
        return ""
    config = config if isinstance(config, Mapping) else config.to_dict()
    name, group = _compressed_format(config) if config.get("quant_method") == "compressed-tensors" else _format(config)
    layout = replace(FORMATS[name], group=group or FORMATS[name].group) if name else None
    if not layout or not (weights := list(_weights(model, config, name, layout))):
        method = config.get("quant_method", "bitsandbytes" if "load_in_4bit" in config else None)
        return f"We don't know its quantization_config (method {method!r}), so this is the model with wide weights"
    for module, attribute in weights:
        _pack(module, attribute, layout)
    return f"{len(weights)} of its weights are {name}, unpacked in plain PyTorch as in the manual's recipe"


def _format(config: Mapping[str, Any]) -> tuple[str, int | None]:
    """Returns the format's name, which is empty if we don't know it, and the config's group size."""
    method = config.get("quant_method")
    name = ""
    if method == "gptq" and config.get("bits") == 4:
        name = "gptq-act-order" if config.get("desc_act") else "gptq"
    elif method == "awq" and config.get("bits") == 4 and str(config.get("version", "gemm")).lower() == "gemm":
        name = "awq"
    elif method == "mxfp4":
        name = "mxfp4"
    elif config.get("load_in_4bit") and config.get("bnb_4bit_quant_type") == "nf4":
        name = "nf4"
    return name, config.get("group_size")


def _compressed_format(config: Mapping[str, Any]) -> tuple[str, int | None]:
    """Returns the name and the group size of a compressed-tensors checkpoint that has one W4A16 scheme."""
    scheme, *others = list((config.get("config_groups") or {}).values()) or [{}]
    weights = scheme.get("weights") or {}
    is_plain = weights.get("num_bits") == 4 and weights.get("symmetric", True) and weights.get("actorder") != "group"
    if others or not is_plain or scheme.get("input_activations"):
        return "", None
    return _COMPRESSED.get(config.get("format", ""), ""), weights.get("group_size") or -1


def _weights(model: Any, config: Mapping[str, Any], name: str, layout: Format) -> Iterator[tuple[nn.Module, str]]:
    """Yields the weights that are packed: the experts in MXFP4, and otherwise each linear layer but the output head."""
    excluded = [pattern for key in _EXCLUDING for pattern in config.get(key) or ()]
    for path, module in model.named_modules():
        if any(_matches(path, pattern) for pattern in excluded) or module is model.get_output_embeddings():
            continue
        if name == "mxfp4":
            yield from ((module, key) for key in _EXPERTS if isinstance(getattr(module, key, None), Tensor))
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
    is_experts = wide.dim() == 3
    dtype = wide.dtype
    *lines, k = shape = (wide.mT if is_experts else wide).shape
    layout = replace(layout, group=k) if layout.group < 0 else layout
    tensors = layout.random(Draw(wide.device, dtype), math.prod(lines), k)
    delattr(module, name)
    names = [f"{name}_{i}" for i in range(len(tensors))]
    for buffer_name, tensor in zip(names, tensors, strict=True):
        module.register_buffer(buffer_name, tensor)

    def unpacked(self: nn.Module) -> Tensor:
        weight = layout.unpack(*(getattr(self, key) for key in names)).reshape(shape).to(dtype)
        return weight.mT if is_experts else weight

    module.__class__ = type(type(module).__name__, (type(module),), {name: property(unpacked)})
