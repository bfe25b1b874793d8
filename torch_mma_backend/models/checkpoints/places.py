"""Finds which parameter of a model each weight of a checkpoint stands for.

Transformers renames many of a checkpoint's tensors, and stacks the experts that it stores apart. Its rules are written
for wide weights, so they are asked about the name that a packed weight would have if it were wide.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn

from .folder import Tensors
from .methods import Layer

# Some libraries store experts apart though the model's own checkpoints don't, so Transformers has no rule for them.
_APART = re.compile(r"(.*\.experts)\.\d+\.(gate|up|down)_proj\.weight")
_EXPERT = re.compile(r"(.*\.)(\d+)(\..*)")
# The steps of Transformers' rules that we can take on packed weights
_STACK = "MergeModulelist(dim=0)"
_JOIN = "Concatenate(dim=1)"
_MAY_TRANSPOSE = "Transpose(dim0=1, dim1=2, check_dims=True)"  # only if the shape is not the parameter's
_PARTS = {"gate_up_proj": ("gate_proj", "up_proj"), "up_proj": ("up_proj",), "down_proj": ("down_proj",)}


@dataclass(frozen=True)
class Place:
    """A parameter, and the weights of the checkpoint that fill it. With gate and up, `stack` is (experts, 2)."""

    target: str
    layers: list[Layer]  # in the order of the stack
    stack: tuple[int, ...] = ()
    own_stack: tuple[int, ...] = ()  # the dimensions that the checkpoint's tensors have in front themselves
    is_transposed: bool = False


class Places:
    def __init__(self, model: Any, tensors: Tensors, key_mapping: dict[str, str] | None = None) -> None:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightConverter, WeightRenaming

        self.model = model
        self.tensors = tensors
        self.parameters = model.state_dict()
        rules = get_model_conversion_mapping(model, key_mapping)
        self._renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        self._converters = [rule for rule in rules if isinstance(rule, WeightConverter)]

    def target(self, key: str) -> tuple[str | None, list[str], tuple[int, int]]:
        """Returns a weight's parameter or None, the steps that lead there, and which part of how many."""
        from transformers.core_model_loading import rename_source_key

        prefix = self.model.base_model_prefix
        name, pattern = rename_source_key(key, self._renamings, self._converters, prefix, self.parameters)
        if name in self.parameters and pattern:
            rule = next(rule for rule in self._converters if pattern in rule.source_patterns)
            steps = list(map(_described, rule.operations))
            return name, steps, (rule.source_patterns.index(pattern), len(rule.source_patterns))
        if found := next((found for found in (name, key) if found in self.parameters), None):
            return found, [], (0, 1)
        if apart := _APART.fullmatch(name):
            part = (0, 1) if apart[2] == "down" else (int(apart[2] == "up"), 2)
            stacked = f"{apart[1]}.{'down_proj' if apart[2] == 'down' else 'gate_up_proj'}"
            name, _ = rename_source_key(stacked, [], [], prefix, self.parameters)
            if name in self.parameters and getattr(_owner(self.model, name), "is_concatenated", True):
                return name, [_STACK, _JOIN][: part[1]], part
        return None, [], (0, 1)

    def renamed(self, key: str) -> str:
        """Returns a name after the renamings alone, which are all that `save_pretrained` undoes for a packed tensor."""
        from transformers.core_model_loading import rename_source_key

        return rename_source_key(key, self._renamings, [])[0]

    def of(self, keys: Collection[str], packed: Collection[str]) -> Iterator[Place]:
        """Yields the places of the packed weights. Transformers loads the others, so their stacks are only checked."""
        stacks: dict[str, dict[tuple[int, int], str]] = defaultdict(dict)
        parts = {}
        for key in keys:
            target, steps, (part, count) = self.target(key)
            expert = _EXPERT.fullmatch(key)
            is_stacked = steps in ([_STACK], [_STACK, _JOIN])
            if target and expert and is_stacked and self.parameters[target].dim() == 3:
                stacks[target][int(expert[2]), part] = key
                parts[target] = count
            elif target and key in packed:
                yield self._single(key, target, steps)
        for target, members in stacks.items():
            place = self._stacked(target, members, parts[target])
            if any(layer.key in packed for layer in place.layers):
                yield place
            else:
                self._check_wide(place)

    def _check_wide(self, place: Place) -> None:
        for layer in place.layers:
            shape = self.tensors[layer.key]
            if shape != (layer.n, layer.k) and not (place.is_transposed and shape == (layer.k, layer.n)):
                cause = f"has the shape {list(shape)}, but the config needs {[layer.n, layer.k]}"
                raise self.tensors.error(layer.key, cause)

    def _single(self, key: str, target: str, steps: list[str]) -> Place:
        shape = tuple(self.parameters[target].shape)
        module = _owner(self.model, target)
        if steps and (steps != [_MAY_TRANSPOSE] or key not in self.tensors):
            raise self.tensors.error(key, f"is packed, but Transformers must rearrange it ({', '.join(steps)})")
        if len(shape) not in (2, 3) or isinstance(module, nn.Embedding | nn.Conv1d):
            raise self.tensors.error(key, f"is packed, which we can't read for a {type(module).__name__}")
        is_transposed = _is_transposed(module, target)
        if len(shape) == 3 and key in self.tensors:  # a byte for each weight, in the order in which it was saved
            is_transposed = bool(steps) and self.tensors[key] != shape
        n, k = shape[:-3:-1] if is_transposed else shape[-2:]
        layer = Layer(key, target, n, k, self.tensors)
        return Place(target, [layer], own_stack=shape[:-2], is_transposed=is_transposed)

    def _stacked(self, target: str, members: dict[tuple[int, int], str], parts: int) -> Place:
        place = _stack(self.model, target, parts)
        layers = []
        for expert in range(place.stack[0]):
            for part in range(parts):
                if (expert, part) not in members:
                    sample = next((key for (_, other), key in members.items() if other == part), None)
                    name = _EXPERT.sub(rf"\g<1>{expert}\3", sample) if sample else f"A part of {target}"
                    raise self.tensors.error(name, "is missing")
                sizes = place.layers[0]
                layers.append(Layer(members.pop((expert, part)), target, sizes.n, sizes.k, self.tensors))
        if members:
            raise self.tensors.error(min(members.values()), f"is of an expert that the model's {place.stack[0]} lack")
        return Place(target, layers, place.stack, is_transposed=place.is_transposed)


def possible_places(model: Any) -> Iterator[Place]:
    """Yields every weight that a config might pack: those of linear layers and of experts. A stack has one expert."""
    from transformers.pytorch_utils import Conv1D

    for path, module in model.named_modules():
        for name, parameter in module.named_parameters(recurse=False):
            target = f"{path}.{name}"
            if name == "weight" and isinstance(module, nn.Linear | Conv1D):
                is_transposed = _is_transposed(module, target)
                n, k = (parameter.T if is_transposed else parameter).shape
                layer = Layer(target, target, n, k, is_head=module is model.get_output_embeddings())
                yield Place(target, [layer], is_transposed=is_transposed)
            elif name in _PARTS and parameter.dim() == 3:
                is_apart = getattr(module, "is_concatenated", True)  # gpt-oss interleaves gate and up
                yield _stack(model, target, len(_PARTS[name]) if is_apart else 1)


def _stack(model: Any, target: str, parts: int) -> Place:
    """Returns the place of a stack of experts, whose one layer stands for all."""
    path, _, name = target.rpartition(".")
    parameter = model.get_parameter(target)
    is_transposed = _is_transposed(_owner(model, target), target)
    experts, n, k = (parameter.mT if is_transposed else parameter).shape
    layer = Layer(f"{path}.0.{_PARTS.get(name, (name,))[0]}.weight", target, n // parts, k, is_expert=True)
    return Place(target, [layer], (experts, parts) if parts > 1 else (experts,), is_transposed=is_transposed)


def _described(step: Any) -> str:
    settings = (f"{name}={value}" for name, value in vars(step).items() if isinstance(value, int))
    return f"{type(step).__name__}({', '.join(settings)})"


def _owner(model: Any, target: str) -> nn.Module:
    return model.get_submodule(target.rpartition(".")[0])


def _is_transposed(module: Any, target: str) -> bool:
    """Says whether a parameter ends in [K, N], as those of GPT-2's layers and of Llama 4's experts do."""
    from transformers.pytorch_utils import Conv1D

    if target.endswith(".weight"):
        return isinstance(module, Conv1D)
    return getattr(module, "is_transposed", type(module).__name__.endswith("Llama4TextExperts"))
