"""Packs the parameters of a model on the meta device, and says how each of its tensors is read from the checkpoint."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .folder import Tensors
from .formats import FLOATS, TABLES, Stored, is_same_shape
from .methods import Layer, Method, Scheme
from .modules import LIKE, Packing, pack
from .places import Place, Places, possible_places


@dataclass(frozen=True)
class Deferred:
    """A tensor that is read when Transformers takes `tensor[...]`, as it does with the slices of a safetensors file."""

    read: Callable[[], Tensor]
    is_wide: bool  # whether it takes the model's type

    def __getitem__(self, everything: Any) -> Tensor:
        return self.read()


@dataclass
class Origins:
    """What it takes to write the packed tensors again as they came. Their names are as Transformers renames them."""

    # For each parameter, the tensors of the checkpoint that it stacks, on the meta device.
    stacked: dict[str, dict[str, Tensor]] = field(default_factory=dict)
    unread: dict[str, Tensor] = field(default_factory=dict)


class Filling:
    """`state` gains an entry for each tensor of the model, once `prepare` has seen that model."""

    def __init__(self, method: Method, tensors: Tensors, key_mapping: dict[str, str] | None) -> None:
        self.method = method
        self.tensors = tensors
        self.key_mapping = key_mapping
        self.state: dict[str, Deferred] = {}
        self.origins = Origins()
        self.sources: dict[str, str] = {}  # for a wide parameter, one of the tensors that fill it
        self.has_model = False  # whether Transformers got as far as building one
        self._left = dict.fromkeys(tensors)
        self._renamed: dict[str, Layer] = {}  # each packed layer, by its key

    def prepare(self, model: Any) -> None:
        self.has_model = True
        places = Places(model, self.tensors, self.key_mapping)
        packed = self._packed_keys(places)
        for place in list(places.of(dict.fromkeys([*packed, *self.tensors]), packed)):
            if wide := [layer.key for layer in place.layers if layer.key not in packed]:
                raise self.tensors.error(wide[0], f"is wide, but is stacked with packed weights in {place.target}")
            for layer in place.layers:
                self._renamed[layer.key] = replace(
                    layer, key=places.renamed(layer.key) if place.stack else place.target
                )
            self._fill(model, place)
        for name in self._left:
            module, _, own = name.rpartition(".")
            if target := places.target(name)[0]:
                self.sources[target] = name
                if places.parameters[target].is_floating_point() and (dtype := self.tensors.dtype(name)) not in FLOATS:
                    cause = f"has the type {str(dtype).removeprefix('torch.')}, but must be a float of 16 bits or more"
                    raise self.tensors.error(name, cause)
            elif (owner := self._renamed.get(f"{module}.weight")) or _scales_an_activation(name, packed):
                # Some libraries store a bias or a zero point of zeros where there is none.
                if not owner or (tensor := self.tensors.read(name)).float().any():
                    raise self.tensors.error(name, "would change what the model computes, and we can't apply it")
                self.origins.unread[owner.name("") + own] = tensor
                continue
            is_wide = target is not None and self.tensors.dtype(name) in FLOATS
            self.state[name] = Deferred(partial(self.tensors.read, name), is_wide)

    def _packed_keys(self, places: Places) -> dict[str, None]:
        """Returns the names that the packed weights would have if they were wide."""
        keys: dict[str, None] = {}
        for name, shape in self.tensors.items():
            for end, weight in self.method.marks.items():
                if name.endswith(end) and name not in places.parameters:
                    keys[name.removesuffix(end) + weight] = None
            # Codes whose scales are missing must not pass for a wide weight.
            target = places.target(name)[0] if len(shape) > 1 else None
            if target and places.parameters[target].is_floating_point() and self.tensors.dtype(name) not in FLOATS:
                keys[name] = None
        return keys

    def _fill(self, model: Any, place: Place) -> None:
        schemes = [_for_module(self.method.scheme(layer), model, place) for layer in place.layers]
        # An expert whose groups happen to be in order can still be read through its g_idx.
        if any(getattr(scheme.format, "act_order", False) for scheme in schemes):
            schemes = [replace(scheme, format=replace(scheme.format, act_order=True)) for scheme in schemes]  # type: ignore[type-var]
        first = place.layers[0]
        for layer, scheme in zip(place.layers, schemes, strict=True):
            if scheme != schemes[0]:
                raise self.tensors.error(layer.key, f"has another scheme than {first.key}, with which it is stacked")
        empty = {}
        for role, stored in schemes[0].stored(first.n, first.k).items():
            shape = stored.shape if role in TABLES else (*place.own_stack, *stored.shape)
            empty[role] = self._stored(place, role, stored._replace(shape=shape))
        constants = [scheme.format.constants() for scheme in schemes]
        for role, value in constants[0].items():
            if role not in TABLES:
                value = torch.stack([values[role] for values in constants]).view(*place.stack, *value.shape)
            empty[role] = value.to("meta")
            self.state[f"{place.target}_{role}"] = Deferred(value.clone, is_wide=False)
            self.origins.stacked[f"{place.target}_{role}"] = {}
        self.state[f"{place.target}_{LIKE}"] = Deferred(partial(torch.empty, 0), is_wide=True)
        self.origins.stacked[f"{place.target}_{LIKE}"] = {}
        _pack(model, place, schemes[0], empty)
        for layer in place.layers:
            self._keep_spares(layer)

    def _stored(self, place: Place, role: str, stored: Stored) -> Tensor:
        """Checks one role's tensors, defers their reading, and returns their stack on the meta device."""
        names = [layer.name(stored.name) for layer in place.layers]
        for name in names:
            self._check(name, stored, names[0])
            self._left.pop(name, None)
        self.origins.stacked[f"{place.target}_{role}"] = {
            self._renamed[layer.key].name(stored.name): self.tensors.empty(name)
            for layer, name in zip(place.layers, names, strict=True)
        }
        stack = place.stack
        if role in TABLES:
            table = self.tensors.read(names[0])
            if other := next((name for name in names[1:] if not torch.equal(self.tensors.read(name), table)), None):
                raise self.tensors.error(other, f"differs from {names[0]}, with which it is stacked")
            stack = ()
        dtype = self.tensors.dtype(names[0]) if stored.dtypes else torch.uint8
        empty = torch.empty(*stack, *stored.shape, dtype=dtype, device="meta")
        read = partial(self._read_stack, names[: math.prod(stack)], empty)
        self.state[f"{place.target}_{role}"] = Deferred(read, is_wide=False)
        return empty

    def _check(self, name: str, stored: Stored, first: str) -> None:
        if name not in self.tensors:
            raise self.tensors.error(name, "is missing")
        shape = self.tensors[name]
        dtype = self.tensors.dtype(name)
        allowed = stored.dtypes if name == first else (self.tensors.dtype(first),)
        if stored.dtypes and dtype not in allowed:
            wanted = " or ".join(str(kind).removeprefix("torch.") for kind in allowed)
            raise self.tensors.error(name, f"has the type {str(dtype).removeprefix('torch.')}, but must be {wanted}")
        counted = shape if stored.dtypes else (math.prod(shape) * dtype.itemsize,)
        if not is_same_shape(counted, stored.shape):
            needs = list(stored.shape) if stored.dtypes else f"{math.prod(stored.shape)} bytes"
            raise self.tensors.error(name, f"has the shape {list(shape)}, but the config needs {needs}")

    def _read_stack(self, names: list[str], empty: Tensor) -> Tensor:
        """Reads tensors into their stack one by one, so that they are never in memory twice."""
        if len(names) == 1:
            return self.tensors.read(names[0]).flatten().view(empty.dtype).view(empty.shape)
        stack = torch.empty_like(empty, device="cpu")
        for row, name in zip(stack.view(len(names), -1), names, strict=True):
            row.copy_(self.tensors.read(name).flatten().view(empty.dtype))
        return stack

    def _keep_spares(self, layer: Layer) -> None:
        for template in self.method.spare:
            if (name := layer.name(template)) in self._left:
                del self._left[name]
                self.origins.unread[self._renamed[layer.key].name(template)] = self.tensors.read(name)


def pack_empty(model: Any, method: Method) -> list[Scheme]:
    """Packs the weights that the config says are packed, with tensors on the meta device. It returns their schemes."""
    places = [place for place in possible_places(model) if method.packs(place.layers[0])]
    schemes = [_for_module(method.scheme(place.layers[0]), model, place) for place in places]
    for place, scheme in zip(places, schemes, strict=True):
        wide = model.get_parameter(place.target)
        shapes = {role: (value.shape, value.dtype) for role, value in scheme.format.constants().items()}
        for role, stored in scheme.stored(place.layers[0].n, place.layers[0].k).items():
            shapes[role] = torch.Size(stored.shape), stored.usual_dtype(wide.dtype)
        empty = {
            role: wide.new_empty(shape if role in TABLES else (*place.stack, *shape), dtype=dtype)
            for role, (shape, dtype) in shapes.items()
        }
        _pack(model, place, scheme, empty)
    return schemes


def _for_module(scheme: Scheme, model: Any, place: Place) -> Scheme:
    """Only a linear layer has one input to round."""
    is_linear = isinstance(model.get_submodule(place.target.rpartition(".")[0]), nn.Linear)
    return scheme if is_linear else Scheme(scheme.format)


def _pack(model: Any, place: Place, scheme: Scheme, tensors: dict[str, Tensor]) -> None:
    path, _, name = place.target.rpartition(".")
    wide = model.get_parameter(place.target)
    tensors = {LIKE: wide.new_empty(0), **tensors}
    layer = place.layers[0]
    packing = Packing(scheme, layer.n, layer.k, tuple(wide.shape), place.is_transposed, tuple(tensors))
    pack(model.get_submodule(path), name, packing, tensors)
    if model.all_tied_weights_keys.pop(place.target, None):  # a packed head no longer shares the embedding
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False


def _scales_an_activation(name: str, packed: dict[str, None]) -> bool:
    """AWQ divides the activation of a few models, such as Falcon, by scales that belong to no weight."""
    return name.endswith(".scales") and name.removesuffix("scales") + "weight" not in packed
