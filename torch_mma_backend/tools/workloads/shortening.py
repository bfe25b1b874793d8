"""`--layers`: drops the later layers of a Transformers model."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn

from ...errors import MmaError
from .loading import is_decoder, is_model

_COUNTS = "num_hidden_layers", "num_layers", "n_layers", "encoder_layers", "decoder_layers", "num_decoder_layers"
_ACROSS_LAYERS = "shared_layers", "per_layer_input"


@dataclass(frozen=True)
class _Stack:
    """A list of layers that is within no other list, and as long as its config says."""

    name: str
    layers: nn.ModuleList
    owner: nn.Module
    config: Any


def keep_first_layers(model: Any, count: int) -> str:
    """Drops the later layers of each stack, such as an encoder's and a decoder's, and says so."""
    stacks = list(_stacks(model, model.config)) if is_model(model) else []
    if stacks and is_decoder(model):  # its steps run no other tower
        text = type(model.config.get_text_config())
        stacks = [stack for stack in stacks if type(stack.config) is text]
    if not stacks:
        raise MmaError("--layers needs a Transformers model with a list of as many layers as its config says.")
    longer = [stack for stack in stacks if len(stack.layers) > count]
    for stack in longer:
        _check(stack, count)
    parts = [f"{count} of the {len(stack.layers)} in {stack.name}" for stack in longer]
    totals = [len(stack.layers) for stack in longer]
    for stack, total in zip(longer, totals, strict=True):
        del stack.layers[count:]
        for holder in stack.owner, stack.config, model.config:
            _recount(holder, total, count)
    if not longer:
        return ""
    if len(stacks) == 1:
        return f"It keeps only {count} of its {totals[0]} layers"
    return f"Of its layers, it keeps only {' and '.join(parts)}"


def _stacks(module: nn.Module, config: Any, prefix: str = "") -> Iterator[_Stack]:
    config = getattr(module, "config", config)
    for name, child in module.named_children():
        if not isinstance(child, nn.ModuleList):
            yield from _stacks(child, config, f"{prefix}{name}.")
        elif len(child) in (getattr(config, key, None) for key in _COUNTS):
            yield _Stack(prefix + name, child, module, config)


def _check(stack: _Stack, count: int) -> None:
    """Raises if the model wouldn't run with only so many of the stack's layers."""
    config = stack.config
    whole = f"It needs all {len(stack.layers)}, so leave --layers out."
    if tied := [name for name, value in vars(config).items() if value and name.endswith(_ACROSS_LAYERS)]:
        raise MmaError(f"--layers can't shorten this model, whose {tied[0]} ties its layers together. {whole}")
    if hasattr(config, "depths"):
        raise MmaError(f"--layers can't shorten this model, whose layers are stages of different widths. {whole}")
    kinds = getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None) or ()
    least = next((i + 1 for i, kind in enumerate(kinds) if _keeps_keys(kind)), 1)
    if count < least:
        raise MmaError(
            f"--layers {count} leaves no attention layer, and this model's cache needs one. "
            f"The least that works is --layers {least}."
        )


def _keeps_keys(kind: str) -> bool:
    return kind.startswith("hybrid") or (kind.endswith("attention") and kind != "linear_attention")


def _recount(holder: object, total: int, count: int) -> None:
    """Updates the number of layers that a config or a module has noted, and its lists with an item for each."""
    for name, value in list(vars(holder).items()):
        if isinstance(value, list) and len(value) == total and "layer" in name:
            setattr(holder, name, value[:count])
    for name in _COUNTS:
        if getattr(holder, name, None) == total:
            setattr(holder, name, count)
