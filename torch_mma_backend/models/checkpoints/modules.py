"""Makes a module hold a weight packed. The weight's name stays, as a property that unpacks it where it is used.

So a module's own `forward` runs unchanged, and `torch.compile` sees the unpacking as plain PyTorch beside the matmul.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ...errors import MmaError
from .formats import TABLES
from .methods import Scheme

LIKE = "like"  # the role of an empty tensor that has the wide weight's type and device, and follows the model's casts

_WEIGHTS_AT_ONCE = 2**26  # outside a compiled graph, where each step of the unpacking writes a tensor of this size


@dataclass(frozen=True)
class Packing:
    """How a parameter is packed. Its tensors may stack several weights of [n, k], such as experts or gate and up."""

    scheme: Scheme
    n: int
    k: int
    shape: tuple[int, ...]  # of the parameter
    is_transposed: bool  # whether the parameter ends in [K, N]
    roles: tuple[str, ...]

    def unpack(self, tensors: dict[str, Tensor]) -> Tensor:
        weight = self.scheme.format.unpack(tensors, self.n, self.k, tensors[LIKE].dtype)
        if weight.dim() > len(self.shape):
            weight = weight.flatten(-3, -2)
        return weight.mT if self.is_transposed else weight

    def unpack_experts(self, tensors: dict[str, Tensor], which: Any) -> Tensor:
        """Unpacks only the experts that a slice or a 1-D index picks, a few at a time."""
        picked = torch.arange(self.shape[0], device=tensors[LIKE].device)[which]
        shape = (len(picked), *self.shape[1:])
        like = tensors[LIKE]
        weight = like.new_empty(shape[0], shape[2], shape[1]).mT if self.is_transposed else like.new_empty(shape)
        step = max(_WEIGHTS_AT_ONCE // math.prod(shape[1:]), 1)
        for start in range(0, len(picked), step):
            some = picked[start : start + step]
            parts = {role: part if role in (LIKE, *TABLES) else part[some] for role, part in tensors.items()}
            weight[start : start + step] = self.unpack(parts)
        return weight


class PackedModule(nn.Module):
    """This comes before a module's own class. The tensors of `weight` are frozen parameters, such as `weight_codes`."""

    packings: dict[str, Packing]
    config: Any  # of experts

    def packed_tensors(self, name: str) -> dict[str, Tensor]:
        return {role: getattr(self, f"{name}_{role}") for role in self.packings[name].roles}

    def freeze(self) -> None:
        """Freezes the packed tensors, and has a loop that would thaw every parameter stop with a clear error."""
        for name in self.packings:
            tensors = self.packed_tensors(name)
            for tensor in tensors.values():
                tensor.requires_grad = False
            tensors[LIKE].requires_grad_ = _stay_frozen  # type: ignore[assignment, method-assign]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if "weight" in self.packings and (activations := self.packings["weight"].scheme.activations):
            x, *others = args or (kwargs.pop("input"),)
            args = (activations.rounded(x, self.packed_tensors("weight")), *others)
        if torch.compiler.is_compiling():
            if self._has_no_grouped_matmul():
                from transformers.integrations.moe import batched_mm_experts_forward

                return batched_mm_experts_forward(self, *args, **kwargs)
        elif torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in (*args, *kwargs.values())):
            # Autograd would keep the wide weight until the backward pass, so that pass unpacks it again.
            return checkpoint(super().forward, *args, use_reentrant=False, **kwargs)
        return super().forward(*args, **kwargs)

    def _has_no_grouped_matmul(self) -> bool:
        """Transformers compiles experts as a grouped matmul only in bf16. Its stand-in would need the wide weights."""
        if "down_proj" not in self.packings or not hasattr(self, "has_gate"):
            return False
        is_grouped = self.config._experts_implementation in ("auto", "grouped_mm")
        return is_grouped and self.packed_tensors("down_proj")[LIKE].dtype != torch.bfloat16

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "PackedModule":
        """Moves the packed tensors with the module, but never casts them."""
        tensors = (self.packed_tensors(name).items() for name in self.packings)
        packed = {id(tensor) for items in tensors for role, tensor in items if role != LIKE}

        def without_cast(tensor: Tensor) -> Tensor:
            if id(tensor) in packed and (sample := fn(tensor.new_empty(0))).dtype != tensor.dtype:
                return tensor.to(sample.device)
            return fn(tensor)

        return super()._apply(without_cast, recurse)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        """Refuses a wide weight or an adapter's tensor, which a load that isn't strict would drop, as PEFT's does."""
        for key in state_dict:
            name, dot, _ = key.removeprefix(prefix).partition(".")
            if key.startswith(prefix) and (name in self.packings or (dot and name not in self._modules)):
                raise MmaError(
                    f"{key} can't be loaded, since it is for a packed weight. Packed experts take no adapter. "
                    "First make the weights wide with `model.dequantize()`."
                )
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.freeze()

    def __reduce__(self) -> tuple[Any, ...]:
        return _new_module, (type(self).__bases__[1], tuple(self.packings)), self.__getstate__()


def _stay_frozen(requires_grad: bool = True) -> None:
    if requires_grad:
        raise MmaError(
            "A packed weight can't be trained, so its layer can't be among PEFT's modules_to_save. Give the layer an "
            "adapter, or first make the weights wide with `model.dequantize()`."
        )


class ReadOnly(Tensor):
    """A packed weight or a view of it, such as `weight.data[0]`. What is computed from it is an ordinary tensor.

    A write is refused, since it would change a copy: merging a LoRA adapter would then seem to work, and lose the
    adapter.
    """

    _FREE = frozenset(
        {"shape", "dtype", "device", "ndim", "layout", "requires_grad", "is_cuda", "is_cpu", "is_meta", "grad"}
        | {"size", "dim", "numel", "element_size", "is_floating_point", "__len__", "__hash__"}
    )
    _WRITES = frozenset(
        {"__set__", "__setitem__"}
        | {f"__i{name}__" for name in ("add", "sub", "mul", "truediv", "div", "floordiv", "mod", "pow")}
    )

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "").partition(".")[0]  # an operator's name ends in its overload's
        attribute = getattr(func.__self__, "__name__", "") if name in ("__get__", "__set__") else name
        first = args[0] if args else kwargs.get("tensor")  # which is what `nn.init` calls it
        if isinstance(first, ReadOnly):
            if attribute.startswith("requires_grad") and name != "__get__" and args[1:] == (False,):
                return first  # it is frozen already
            if attribute in cls._FREE and name != "__set__":
                return super().__torch_function__(func, (cls,), args, kwargs)
            if attribute == "data" and name == "__get__":
                return first
        is_in_place = name in cls._WRITES or (name.endswith("_") and not name.endswith("__")) or kwargs.get("inplace")
        if _is_read_only(first if is_in_place else kwargs.get("out")):
            raise MmaError(
                "A packed weight can't be written, so no adapter can be merged into it. Keep the adapter apart, "
                "or first make the weights wide with `model.dequantize()`."
            )
        if name == "__getitem__" and isinstance(first, UnpackedOnUse) and first.picks_experts(args[1]):
            return first.experts(torch.as_tensor(args[1]))
        args = _unpacked(args)
        result = func(*args, **{key: _unpacked(value) for key, value in kwargs.items()})
        return _with_read_only_views(result, args[0]) if args and isinstance(first, ReadOnly) else result

    def unpacked(self) -> Tensor:
        return self.as_subclass(Tensor)


class UnpackedOnUse(ReadOnly):
    """What a packed weight's property gives outside a compiled graph. It is unpacked when an operator reads it.

    Its shape, type and device cost nothing, and picking experts unpacks only those.
    """

    packing: Packing
    tensors: dict[str, Tensor]
    _is_hf_initialized = True  # so Transformers draws no values for it

    def picks_experts(self, index: Any) -> bool:
        is_index = isinstance(index, Tensor) and index.dtype in (torch.int32, torch.int64)
        return self.dim() == 3 and (is_index or type(index) is int)

    def experts(self, index: Tensor) -> Tensor:
        picked = self.packing.unpack_experts(self.tensors, index.flatten()).view(*index.shape, *self.shape[1:])
        return picked if index.dim() else picked.as_subclass(ReadOnly)  # of a wide weight, one expert is a view

    def unpacked(self) -> Tensor:
        if self.dim() == 3:
            return self.packing.unpack_experts(self.tensors, slice(None))
        return self.packing.unpack(self.tensors)


def _is_read_only(value: Any) -> bool:
    return any(map(_is_read_only, value)) if type(value) in (list, tuple) else isinstance(value, ReadOnly)


def _unpacked(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_unpacked, value))
    return value.unpacked() if isinstance(value, ReadOnly) else value


def _with_read_only_views(result: Any, weight: Tensor) -> Any:
    if type(result) in (list, tuple):
        return type(result)(_with_read_only_views(part, weight) for part in result)
    try:
        is_view = type(result) is Tensor and result.untyped_storage() is weight.untyped_storage()
    except NotImplementedError:  # a sparse tensor has no storage, nor has one inside `torch.func`
        return result
    return result.as_subclass(ReadOnly) if is_view else result


def _weight(module: PackedModule, name: str) -> Tensor:
    packing = module.packings[name]
    tensors = module.packed_tensors(name)
    if torch.compiler.is_compiling() or type(element := tensors[LIKE].new_empty(())) is not Tensor:  # it is traced
        return packing.unpack(tensors)
    weight = element.expand(packing.shape).as_subclass(UnpackedOnUse)
    weight.packing = packing
    weight.tensors = tensors
    return weight


@cache
def _packed_class(wide: type, names: tuple[str, ...]) -> type[PackedModule]:
    """Equal layers get the same class, so that they can share one compiled graph."""

    def getter(name: str) -> property:
        return property(lambda module: _weight(module, name))

    return type(f"Packed{wide.__name__}", (PackedModule, wide), {name: getter(name) for name in names})


def _new_module(wide: type, names: tuple[str, ...]) -> PackedModule:
    return object.__new__(_packed_class(wide, names))


def pack(module: Any, name: str, packing: Packing, tensors: dict[str, Tensor]) -> None:
    """Replaces one of a module's parameters with these tensors."""
    is_packed = isinstance(module, PackedModule)
    wide = type(module).__bases__[1] if is_packed else type(module)
    delattr(module, name)
    for role in packing.roles:
        module.register_parameter(f"{name}_{role}", nn.Parameter(tensors[role], requires_grad=False))
    module.packings = (module.packings if is_packed else {}) | {name: packing}
    module.__class__ = _packed_class(wide, tuple(module.packings))
    module._is_hf_initialized = True


def widen(module: PackedModule, *, requires_grad: bool) -> None:
    """Gives a module its wide parameters and its own class again. Its inputs are no longer rounded."""
    weights = {name: getattr(module, name).unpacked().contiguous() for name in module.packings}
    for name, packing in module.packings.items():
        for role in packing.roles:
            delattr(module, f"{name}_{role}")
    del module.packings
    module.__class__ = type(module).__bases__[1]
    for name, weight in weights.items():
        module.register_parameter(name, nn.Parameter(weight, requires_grad))


def packed_modules(model: nn.Module) -> Iterator[PackedModule]:
    return (module for module in model.modules() if isinstance(module, PackedModule))
