"""What every method shares: its settings, the layer that it is asked about, and the scheme that it answers with."""

import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache
from typing import Any, ClassVar

import torch

from ....errors import MmaError
from ..activations import Activations
from ..folder import Tensors
from ..formats import WHOLE, Format, Stored

_KINDS = {int: "a whole number", bool: "true or false", str: "text", list: "a list", dict: "an object"}
_compiled = cache(re.compile)  # a config may have more patterns than `re` itself keeps


@dataclass(frozen=True)
class Settings:
    """An object of a JSON file. A value that is null counts as absent, and one with no default must be there."""

    values: Mapping[str, Any]
    file: str

    def error(self, cause: str) -> MmaError:
        return MmaError(f"{self.file}: {cause}.")

    def get(self, key: str, kind: type, default: Any = None) -> Any:
        value = default if self.values.get(key) is None else self.values[key]
        if value is None:
            raise self.error(f"its quantisation has no {key}")
        if not isinstance(value, kind) or (kind is int and isinstance(value, bool)):
            raise self.error(f"{key} must be {_KINDS[kind]}, not {value!r}")
        return value

    def among(self, key: str, choices: Collection[Any], value: Any) -> Any:
        if value not in choices:
            raise self.error(f"we can't read the {key} {value!r}, only {', '.join(map(str, choices))}")
        return value

    def number(self, key: str, choices: Collection[int], default: int | None = None) -> int:
        return self.among(key, choices, self.get(key, int, default))

    def word(self, key: str, choices: Collection[str], default: str | None = None) -> str:
        """Returns one of the choices, which the file may have in any letter case, and with `_` for `-`."""
        given = self.get(key, str, default)
        spelled = {choice.replace("_", "-"): choice for choice in choices}
        return self.among(key, choices, spelled.get(given.strip().lower().replace("_", "-"), given))

    def group(self, key: str, default: int | None = None) -> int:
        if (size := self.get(key, int, default)) < 1 and size != WHOLE:
            raise self.error(f"{key} must be positive or -1, not {size}")
        return size

    def block(self, key: str, default: list[int] | None = None) -> tuple[int, int]:
        sides = self.get(key, list, default)
        if len(sides) != 2 or not all(isinstance(side, int) and side > 0 for side in sides):
            raise self.error(f"{key} must be two positive whole numbers, not {sides!r}")
        return sides[0], sides[1]

    def names(self, *keys: str) -> list[str]:
        """Returns the names in some lists, which may hold lists of names."""
        items = [item for key in keys for item in self.get(key, list, [])]
        return [str(name) for item in items for name in (item if isinstance(item, list) else [item])]

    def part(self, key: str, default: dict[str, Any] | None = None) -> "Settings":
        return Settings(self.get(key, dict, default), self.file)

    def with_values(self, values: Mapping[str, Any]) -> "Settings":
        return Settings(
            {**self.values, **{key: value for key, value in values.items() if value is not None}}, self.file
        )

    def refuse(self, *keys: str) -> None:
        """Refuses settings that would change the model's numbers, and that we don't follow."""
        for key in keys:
            if self.values.get(key):
                raise self.error(f"its {key} changes what the model computes, and we can't apply that")

    def pattern(self, text: str) -> re.Pattern[str]:
        try:
            return _compiled(text)
        except re.error as error:
            raise self.error(f"{text!r} is not a regular expression: {error}") from error


@dataclass(frozen=True)
class Layer:
    """One weight of a checkpoint. With no `tensors`, only its config is known."""

    key: str  # the name that the wide weight would have in the checkpoint
    target: str  # the name of the model's parameter, which may be another, or may stack several weights
    n: int
    k: int
    tensors: Tensors | None = None
    is_expert: bool = False
    is_head: bool = False

    @property
    def modules(self) -> tuple[str, ...]:
        """These are the names by which a config may refer to the layer."""
        return tuple(dict.fromkeys(name.removesuffix(".weight") for name in (self.key, self.target)))

    def name(self, template: str) -> str:
        module, dot, weight = self.key.rpartition(".")
        return module + dot + template.format(weight)

    def dtype(self, template: str) -> torch.dtype | None:
        """Returns the type of one of the layer's tensors, or None if it has none such."""
        name = self.name(template)
        return self.tensors.dtype(name) if self.tensors and name in self.tensors else None

    def is_among(self, names: Collection[str]) -> bool:
        """Says whether a name is that of the layer or of a module around it. `*` stands for anything."""
        return any(fnmatchcase(f".{module}.", f"*.{name}.*") for module in self.modules for name in names)


@dataclass(frozen=True)
class Scheme:
    format: Format
    activations: Activations | None = None

    def stored(self, n: int, k: int) -> dict[str, Stored]:
        return self.format.stored(n, k) | (self.activations.stored() if self.activations else {})


class Method(ABC):
    # A tensor whose name has such an end shows that a weight is packed. The other end gives that weight's name.
    marks: ClassVar[Mapping[str, str]]
    spare: ClassVar[tuple[str, ...]] = ()  # tensors that a layer may have, though its scheme doesn't read them

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    @abstractmethod
    def scheme(self, layer: Layer) -> Scheme:
        """Returns how a layer that is packed is stored."""

    def packs(self, layer: Layer) -> bool:
        """Says from the config alone whether a layer is packed. Where there are tensors, they decide."""
        wide = self.settings.names("modules_to_not_convert", "llm_int8_skip_modules", "ignored_layers")
        return not layer.is_among(wide) and (not layer.is_head or self.settings.get("lm_head", bool, False))


def has_act_order(layer: Layer, template: str, group: int, declared: bool) -> bool:
    """Says whether a layer's groups are scattered along K. Most checkpoints store a `g_idx` though they are not."""
    group = layer.k if group == WHOLE else group
    name = layer.name(template)
    if not layer.tensors or name not in layer.tensors:
        return declared and group < layer.k
    if layer.tensors[name] != (layer.k,) or layer.tensors.dtype(name) not in (torch.int32, torch.int64):
        return True  # so that it is refused with the other tensors of a wrong shape
    g_idx = layer.tensors.read(name)
    if not declared and (g_idx == -1).all():  # compressed-tensors once stored these for want of an order
        return False
    if g_idx.min() < 0 or g_idx.max() * group >= layer.k:
        raise layer.tensors.error(name, f"names a group that {layer.k} inputs in groups of {group} don't have")
    return not torch.equal(g_idx.long(), torch.arange(layer.k, device=g_idx.device) // group)
