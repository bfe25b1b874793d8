"""The methods that store `qweight`, `qzeros` and `scales`: GPTQ, AWQ and auto-round."""

import re
import warnings
from collections.abc import Mapping
from functools import cached_property
from typing import ClassVar

import torch

from ..formats import Awq, Gptq, LessOne, fields
from .base import Layer, Method, Scheme, Settings, has_act_order

_LAYER = re.compile(r"[\w.]+\.\d+\.[\w.]*(_proj|\.w\d|\.gate)")


class GptqMethod(Method):
    marks: ClassVar[Mapping[str, str]] = {".qweight": ".weight", ".qzeros": ".weight"}
    spare = ("g_idx",)

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._has_warned = False
        settings.refuse("rotation", "rotation_config", "spinquant_config", "activation", "adapter")
        if settings.values.get("is_marlin_format"):
            raise settings.error("we can't read the checkpoint_format 'marlin', only gptq, gptq_v2")
        self._scheme(settings, Layer("", "", 1, 1))  # refuses settings that we can't read before any download

    def scheme(self, layer: Layer) -> Scheme:
        return self._scheme(self._overridden(layer) or self.settings, layer)

    def packs(self, layer: Layer) -> bool:
        only = self.settings.names("modules_in_block_to_quantize")
        blocks = self.settings.values.get("block_name_to_quantize") or []
        blocks = blocks.split(",") if isinstance(blocks, str) else self.settings.names("block_name_to_quantize")
        is_chosen = layer.is_head or all(layer.is_among(names) for names in (only, blocks) if names)
        return super().packs(layer) and is_chosen and self._overridden(layer) is not None

    def _scheme(self, settings: Settings, layer: Layer) -> Scheme:
        key = "checkpoint_format" if settings.values.get("checkpoint_format") else "format"
        return self._gptq(settings, layer, settings.word(key, ("gptq", "gptq_v2"), "gptq") == "gptq")

    def _gptq(self, settings: Settings, layer: Layer, stores_zero_less_one: bool) -> Scheme:
        settings.word("pack_dtype", ("int32",), "int32")
        bits = settings.number("bits", (2, 3, 4, 8))
        group = settings.group("group_size", 128)
        less_one: LessOne = None
        if stores_zero_less_one:
            less_one = "word" if self._writer and bits != 3 else "field"
            if self._writer != "gptqmodel" and bits != 3 and not settings.values.get("sym"):
                self._warn_of_lost_zeros(layer, bits)
            if self._writer == "gptqmodel" and bits == 3:
                _check_3_bit_zeros(settings, layer)
        declared = settings.get("desc_act", bool, False) and not settings.get("static_groups", bool, False)
        return Scheme(Gptq(bits, group, less_one, has_act_order(layer, "g_idx", group, declared)))

    @cached_property
    def _writer(self) -> str | None:
        """This names the library that wrote the checkpoint, if it is one of the two that subtract from whole words."""
        if "gptqmodel" in str(self.settings.get("meta", dict, {}).get("quantizer")).lower():
            return "gptqmodel"
        is_auto_round = isinstance(self, AutoRoundMethod) or "autoround_version" in self.settings.values
        return "auto-round" if is_auto_round else None

    def _warn_of_lost_zeros(self, layer: Layer, bits: int) -> None:
        """AutoGPTQ ORs a zero point of 0 into its word as -1, which overwrites all the later fields with ones."""
        if self._has_warned or not layer.tensors or layer.dtype("qzeros") != torch.int32:
            return
        name = layer.name("qzeros")
        is_full = fields(layer.tensors.read(name).reshape(-1, 1), bits, 32 // bits) == 2**bits - 1
        if is_full[:, -2].any() and (is_full[:, :-1] <= is_full[:, 1:]).all():
            self._has_warned = True
            cause = (
                "seems to have lost zero points when it was saved, as AutoGPTQ overwrites those that follow a 0. "
                "No reader can restore them, so quantise the model again, with GPTQModel or with sym=True"
            )
            warnings.warn(str(layer.tensors.error(name, cause)), stacklevel=2)

    def _overridden(self, layer: Layer) -> Settings | None:
        """Applies the first of GPTQModel's `dynamic` rules that matches. One that begins with `-:` leaves it wide."""
        rules = self.settings.part("dynamic", {})
        for rule in rules.values:
            pattern = rules.pattern(rule[2:] if rule.startswith(("+:", "-:")) else rule)
            if any(map(pattern.match, layer.modules)):
                return None if rule.startswith("-:") else self.settings.with_values(rules.get(rule, dict, {}))
        return self.settings


class AwqMethod(GptqMethod):
    def _scheme(self, settings: Settings, layer: Layer) -> Scheme:
        for key in "version", "format", "checkpoint_format":
            settings.word(key, ("gemm",), "gemm")
        if str(settings.values.get("backend")).lower() == "llm-awq":
            raise settings.error("we can't read the layout of the backend 'llm-awq', only the version gemm")
        return _awq(settings)


class AutoRoundMethod(GptqMethod):
    """auto-round borrows the others' layouts. Its own is GPTQ's with the zero points as they are."""

    _AS_GPTQ = ("auto_round:auto_gptq", "auto_round:gptq", "auto")
    _AS_GPTQ_V2 = ("auto_round", "auto_round:gptqmodel")
    _AS_AWQ = ("auto_round:auto_awq", "auto_round:awq")

    @cached_property
    def _patterns(self) -> list[str]:
        """These are the keys of `extra_config` but for single layers' names, of which there may be thousands."""
        return [key for key in self.settings.get("extra_config", dict, {}) if not _LAYER.fullmatch(key)]

    def packs(self, layer: Layer) -> bool:
        is_listed = any(module in self.settings.get("extra_config", dict, {}) for module in layer.modules)
        return self._overridden(layer) is not None if is_listed else super().packs(layer)

    def _scheme(self, settings: Settings, layer: Layer) -> Scheme:
        settings.word("data_type", ("int", "int_sym", "int_asym"), "int")
        settings.number("act_bits", (16, 32), 16)
        key = "packing_format" if settings.values.get("packing_format") else "backend"
        packing = settings.word(key, self._AS_GPTQ + self._AS_GPTQ_V2 + self._AS_AWQ, "auto")
        return _awq(settings) if packing in self._AS_AWQ else self._gptq(settings, layer, packing in self._AS_GPTQ)

    def _overridden(self, layer: Layer) -> Settings | None:
        """Applies the layer's entry in `extra_config`: the one with its name, or else the first that matches it."""
        entries = self.settings.part("extra_config", {})
        named = [module for module in layer.modules if module in entries.values]
        matching = (key for key in self._patterns if any(map(entries.pattern(key).search, layer.modules)))
        key = named[0] if named else next(matching, None)
        settings = self.settings.with_values(entries.get(key, dict)) if key else self.settings
        return settings if settings.get("bits", int) < 16 else None


def _check_3_bit_zeros(settings: Settings, layer: Layer) -> None:
    """GPTQModel once took constants off these words that are not a 1 in each field.

    With symmetric codes that left the first word 0. With others, only the release that wrote them can tell.
    """
    if not settings.values.get("sym"):
        release = re.search(r"gptqmodel:(\d{1,4})\.(\d{1,4})", str(settings.values.get("meta")).lower())
        if not release or (int(release[1]), int(release[2])) < (7, 7):
            raise settings.error(
                "a GPTQModel before 7.7 may have its own spelling of asymmetric 3-bit zero points. "
                "Convert the checkpoint to gptq_v2 with the release that wrote it"
            )
        return
    name = layer.name("qzeros")
    if layer.tensors and layer.dtype("qzeros") == torch.int32 and (layer.tensors.read(name).flatten()[:1] == 0).any():
        raise layer.tensors.error(
            name, "has an older GPTQModel's own spelling of 3-bit zero points, which we can't read"
        )


def _awq(settings: Settings) -> Scheme:
    settings.number("bits", (4,), settings.get("w_bit", int, 4))
    return Scheme(Awq(settings.group("group_size", settings.get("q_group_size", int, 128))))
