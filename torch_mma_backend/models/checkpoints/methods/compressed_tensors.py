"""compressed-tensors, which llm-compressor writes. Each of its config groups gives some layers a scheme."""

from collections.abc import Mapping
from itertools import chain
from typing import ClassVar

import torch

from ..activations import Activations
from ..formats import WHOLE, Block, Bytes, Format, Mxfp4, Nvfp4, PackedIntegers, Zeros
from .base import Layer, Method, Scheme, Settings, has_act_order

_IN_BYTES = ("int-quantized", "float-quantized", "naive-quantized", "mxfp8-quantized")
_FORMATS = ("pack-quantized", "nvfp4-pack-quantized", "mxfp4-pack-quantized", *_IN_BYTES, "mixed-precision")
_CLASSES = ("Linear", "Module")  # as a target, the name of a class stands for all its instances


class CompressedTensorsMethod(Method):
    marks: ClassVar[Mapping[str, str]] = {"_packed": "", ".weight_scale": ".weight"}
    # Transformers rounds no input of a stack of experts, and nor do we.
    spare = ("{}_shape", "{}_g_idx", "input_scale", "input_zero_point", "input_global_scale")

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        settings.refuse("transform_config", "kv_cache_scheme")
        if (sparsity := settings.part("sparsity_config", {}).get("format", str, "dense")).lower() != "dense":
            raise settings.error(f"we can't read the sparsity {sparsity!r} of its sparsity_config")
        groups = settings.part("config_groups")
        self.groups: dict[str, Settings] = {}  # by target
        for name in groups.values:
            group = Settings({"format": settings.values.get("format")}, settings.file).with_values(
                groups.get(name, dict)
            )
            _scheme(group, Layer("", "", 1, 1))  # refuses settings that we can't read before any download
            self.groups |= dict.fromkeys(group.names("targets"), group)
        self.patterns = sorted(target for target in self.groups if target.startswith("re:"))

    def scheme(self, layer: Layer) -> Scheme:
        if not (group := self._group(layer)):
            raise self.settings.error(f"{layer.modules[0]} is packed, but is the target of none of the config_groups")
        name = layer.name("{}_shape")
        if layer.tensors and name in layer.tensors:
            shape = layer.tensors.read(name).flatten().tolist()
            if shape[-2:] != [layer.n, layer.k]:
                raise layer.tensors.error(name, f"gives the shape {shape}, but the model needs {[layer.n, layer.k]}")
        return _scheme(group, layer)

    def packs(self, layer: Layer) -> bool:
        is_ignored = any(self._names(name, layer) for name in self.settings.names("ignore"))
        return not is_ignored and self._group(layer) is not None

    def _group(self, layer: Layer) -> Settings | None:
        """A layer's own name comes first, then a regular expression, and then its class."""
        matching = (target for target in self.patterns if self._names(target, layer))
        targets = chain(layer.modules, matching, _CLASSES)
        return next((self.groups[target] for target in targets if target in self.groups), None)

    def _names(self, target: str, layer: Layer) -> bool:
        if target.startswith("re:"):
            return any(map(self.settings.pattern(target[3:]).match, layer.modules))
        return target in layer.modules


def _scheme(group: Settings, layer: Layer) -> Scheme:
    group.refuse("output_activations")
    storage = group.word("format", _FORMATS, "mixed-precision")
    inputs = group.part("input_activations", {})
    return Scheme(_format(group.part("weights"), storage, layer), _activations(inputs) if inputs.values else None)


def _format(weights: Settings, storage: str, layer: Layer) -> Format:
    is_float, bits, symmetric = _numbers(weights)
    block = _block(weights)
    if is_float and bits == 4:
        return Nvfp4() if weights.number("group_size", (16, 32)) == 16 else Mxfp4(in_blocks=False)
    declared = str(weights.values.get("actorder")).lower() in ("group", "dynamic", "true")
    act_order = has_act_order(layer, "{}_g_idx", block[1], declared)
    if is_float or storage in _IN_BYTES or (storage == "mixed-precision" and layer.dtype("{}") == torch.int8):
        code = torch.float8_e4m3fn if is_float else torch.int8
        return Bytes(code, block, has_zeros=not symmetric, act_order=act_order)
    is_plain = layer.dtype("{}_zero_point") == torch.int8 or block[0] != 1
    zeros: Zeros = None if symmetric else "plain" if is_plain else "packed"
    return PackedIntegers(bits, block, zeros, act_order)


def _numbers(arguments: Settings) -> tuple[bool, int, bool]:
    """Returns whether the codes are floats, their bits, and whether they are symmetric about zero."""
    is_float = arguments.word("type", ("int", "float"), "int") == "float"
    bits = arguments.number("num_bits", (4, 8) if is_float else range(2, 9), 8)
    symmetric = arguments.get("symmetric", bool, True)
    if is_float and not symmetric:
        raise arguments.error("we can't read float codes that are not symmetric")
    return is_float, bits, symmetric


def _strategy(arguments: Settings, *choices: str) -> str:
    size = arguments.get("group_size", int, 0)
    return arguments.word("strategy", choices, "tensor" if not size else "channel" if size == WHOLE else "group")


def _block(weights: Settings) -> Block:
    match _strategy(weights, "tensor", "channel", "group", "tensor_group", "block"):
        case "tensor":
            return WHOLE, WHOLE
        case "channel":
            return 1, WHOLE
        case "block":
            return weights.block("block_structure")
    return 1, weights.group("group_size")


def _activations(inputs: Settings) -> Activations:
    numbers = is_float, bits, symmetric = _numbers(inputs)
    if not inputs.values.get("dynamic"):
        _strategy(inputs, "tensor")
        return Activations(*numbers, "static", None)
    strategy = _strategy(inputs, "tensor", "token", "group", "tensor_group")
    group = {"tensor": None, "token": WHOLE}[strategy] if "group" not in strategy else inputs.group("group_size")
    if strategy == "tensor_group" and symmetric:
        return Activations(*numbers, "nvfp4", group)
    if is_float and group == 32 and (bits == 4 or inputs.values.get("scale_dtype") == "torch.uint8"):
        return Activations(*numbers, "mx", group)
    inputs.word("scale_dtype", ("torch.float32", "torch.bfloat16", "torch.float16"), "torch.float32")
    return Activations(*numbers, "dynamic", group)
