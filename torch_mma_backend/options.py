"""The `mma.` options of `torch.compile`."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from .errors import OptionError, unknown
from .targets import lookup

PREFIX = "mma."

_CHOICES = {"coverage": ("auto", "all"), "data_tiling": ("auto", "off", "weights", "full")}
_FLAGS = {"true": True, "false": False}


@dataclass(frozen=True)
class Options:
    target: str | None = None
    coverage: str = "auto"
    data_tiling: str = "auto"
    batch_invariant: bool = False
    candidate: str | int = "auto"  # or "vendor", or a rank
    cross_region: bool = True


KEYS = tuple(PREFIX + name for name in Options.__dataclass_fields__)


def split_options(options: Mapping[str, Any] | None) -> tuple[Options, dict[str, Any]]:
    """Return our options, checked, and the rest, which are Inductor's."""
    ours, theirs = {}, {}
    for key, value in (options or {}).items():
        if not str(key).lower().startswith("mma"):
            theirs[key] = value
        elif (spelled := key.replace("-", "_")) in KEYS:
            name = spelled.removeprefix(PREFIX)
            ours[name] = _value(name, value)
        else:
            raise unknown("option", key, KEYS)
    checked = Options(**ours)
    if checked.batch_invariant and checked.candidate == "vendor":
        raise OptionError(
            'mma.candidate="vendor" contradicts mma.batch_invariant: the vendor picks its own order of summation.'
        )
    return checked, theirs


def with_target(options: Mapping[str, Any] | None, target: str | None) -> dict[str, Any]:
    """Return `options`, with a target that was given as an argument of its own."""
    merged = dict(options or {})
    if target is not None:
        named = merged.get("mma.target")
        if named is not None and _value("target", named) != _value("target", target):
            raise OptionError(f"target={target!r} contradicts the option mma.target={named!r}.")
        merged["mma.target"] = target
    return merged


def _value(name: str, value: object) -> Any:
    if name == "target":
        return None if value is None else lookup(str(value)).name
    text = str(value).lower()
    if name == "candidate":
        return _candidate(text, value)
    valid = _CHOICES.get(name) or _FLAGS
    if text not in valid:
        raise unknown(f"value of {PREFIX}{name}:", value, _CHOICES.get(name, ("False", "True")))
    return text if name in _CHOICES else _FLAGS[text]


def _candidate(text: str, value: object) -> str | int:
    if re.fullmatch(r"[0-9]{1,9}", text):
        return int(text)
    if text not in ("auto", "vendor"):
        error = unknown(f"value of {PREFIX}candidate:", value, ("auto", "vendor"), listed=False)
        raise OptionError(f"{error} Valid: auto, vendor, or a rank of 0 or more.")
    return text
