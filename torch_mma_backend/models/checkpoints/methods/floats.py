"""The methods whose codes stand for floats: bitsandbytes' NF4 and FP4, gpt-oss's MXFP4, and fp8."""

import json
from collections.abc import Mapping
from typing import ClassVar

import torch

from ..folder import Tensors
from ..formats import WHOLE, Bitsandbytes, Bytes, Mxfp4, is_same_shape
from .base import Layer, Method, Scheme, Settings

_KINDS = ("nf4", "fp4")
_STATE = "{}.quant_state.bitsandbytes__"


class BitsandbytesMethod(Method):
    marks: ClassVar[Mapping[str, str]] = {".absmax": "", ".quant_map": ""}
    spare = tuple(_STATE + kind for kind in _KINDS)

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        is_8_bit = settings.get("load_in_8bit", bool, settings.get("_load_in_8bit", bool, False))
        if not settings.get("load_in_4bit", bool, settings.get("_load_in_4bit", bool, not is_8_bit)):
            raise settings.error("we read only bitsandbytes' 4-bit checkpoints, and it says that this is none")
        self.kind = settings.word("bnb_4bit_quant_type", _KINDS, "fp4")

    def scheme(self, layer: Layer) -> Scheme:
        if layer.tensors:
            return Scheme(self._from_state(layer, layer.tensors))
        is_nested = self.settings.get("bnb_4bit_use_double_quant", bool, False)
        return Scheme(Bitsandbytes(self.kind, 64, 256 if is_nested else None))

    def _from_state(self, layer: Layer, tensors: Tensors) -> Bitsandbytes:
        """Reads the layer's own settings, which are JSON in a tensor of bytes."""
        kind = next((kind for kind in _KINDS if layer.dtype(_STATE + kind)), self.kind)
        name = layer.name(_STATE + kind)
        if name not in tensors:
            raise tensors.error(name, "is missing")
        try:
            state = json.loads(tensors.read(name).numpy().tobytes())
            shape = list(state["shape"])
            block = int(state["blocksize"])
            scale_block = int(state["nested_blocksize"]) if "nested_blocksize" in state else None
            offset = float(state["nested_offset"]) if scale_block else 0.0
        except (ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
            raise tensors.error(name, f"is damaged ({type(error).__name__}: {error})") from error
        if shape != [layer.n, layer.k]:
            raise tensors.error(name, f"gives the shape {shape}, but the model needs {[layer.n, layer.k]}")
        if block < 1 or (scale_block is not None and scale_block < 1):
            raise tensors.error(name, "gives a block size that is not positive")
        return Bitsandbytes(kind, block, scale_block, offset)


class Mxfp4Method(Method):
    marks: ClassVar[Mapping[str, str]] = {"_blocks": "", "_scales": ""}

    def scheme(self, layer: Layer) -> Scheme:
        return Scheme(Mxfp4())

    def packs(self, layer: Layer) -> bool:
        return layer.is_expert and super().packs(layer)


class Fp8Method(Method):
    """The weights are e4m3, in blocks as in DeepSeek-V3, or with a scale for the tensor or for each channel."""

    marks: ClassVar[Mapping[str, str]] = {"_scale_inv": "", ".weight_scale": ".weight"}
    spare = ("activation_scale", "input_scale", "{}_activation_scale")

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        settings.word("fmt", ("e4m3", "e4m3fn", "float8_e4m3", "float8_e4m3fn", "torch.float8_e4m3fn"), "e4m3")
        settings.word("expert_dtype", ("fp8",), "fp8")
        settings.refuse("weight_scale_semantics")
        has_one_scale = settings.values.get("weight_block_size", ()) is None
        self.block = (WHOLE, WHOLE) if has_one_scale else settings.block("weight_block_size", [128, 128])

    def scheme(self, layer: Layer) -> Scheme:
        name = "{}_scale" if layer.dtype("{}_scale") else "{}_scale_inv"  # the first is AutoFP8's
        blocks = [self.block]
        if not self.settings.values.get("weight_block_size"):  # the shape of the scales settles it
            blocks = [self.block if name == "{}_scale_inv" else (WHOLE, WHOLE), (WHOLE, WHOLE), (1, WHOLE)]
        formats = [Bytes(torch.float8_e4m3fn, block, name) for block in blocks]
        return Scheme(next((found for found in formats if _has_scales_of(layer, found)), formats[0]))


def _has_scales_of(layer: Layer, layout: Bytes) -> bool:
    scales = layout.stored(layer.n, layer.k)["scales"]
    if not layer.tensors or layer.name(scales.name) not in layer.tensors:
        return False
    experts = layer.tensors.get(layer.key, ())[:-2]
    return is_same_shape(layer.tensors[layer.name(scales.name)], (*experts, *scales.shape))
