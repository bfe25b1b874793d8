"""Reads a `quantization_config`. Each library's method gives a layer its scheme, or refuses what we can't compute."""

from .base import Layer, Method, Scheme, Settings
from .compressed_tensors import CompressedTensorsMethod
from .floats import BitsandbytesMethod, Fp8Method, Mxfp4Method
from .integers import AutoRoundMethod, AwqMethod, GptqMethod

__all__ = ["Layer", "Method", "Scheme", "Settings", "method_of"]

_METHODS: dict[str, type[Method]] = {
    "gptq": GptqMethod,
    "awq": AwqMethod,
    "auto-round": AutoRoundMethod,
    "compressed-tensors": CompressedTensorsMethod,
    "bitsandbytes": BitsandbytesMethod,
    "mxfp4": Mxfp4Method,
    "fp8": Fp8Method,
}


def method_of(settings: Settings) -> Method:
    unnamed = "bitsandbytes" if settings.values.keys() & {"load_in_4bit", "bnb_4bit_quant_type"} else None
    return _METHODS[settings.word("quant_method", _METHODS, unnamed)](settings)
