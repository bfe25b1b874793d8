"""`loss_only`: a model that trains without returning its logits, so that a compiled step needn't hold them.

early_drop.py   drops them in the function that computes them, which a graph break makes the end of a graph
"""

import inspect
from collections.abc import Callable, Mapping
from functools import cache, partial, update_wrapper
from typing import Any, TypeVar

from torch import nn

from ...compat import dynamo
from ...errors import MmaError
from .early_drop import dropping_logits

Model = TypeVar("Model", bound=nn.Module)
Forward = Callable[..., Any]

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


def loss_only(model: Model) -> Model:
    """Returns the same model, which in training mode, given labels, returns its loss and no logits.

    Its other results stay, such as an auxiliary loss. In evaluation mode, or without labels, nothing changes. The model
    may be wrapped by PEFT, `DistributedDataParallel` or `torch.compile`, before or afterwards.
    """
    if not isinstance(model, nn.Module):
        raise MmaError(f"mma.loss_only needs a model, and was given a {type(model).__name__}.")
    inner = _unwrapped(model)
    if hasattr(type(inner), "_mma_labels_position"):
        return model
    # A new class, and not a new attribute, so that copies and DataParallel's replicas each use their own weights.
    original: type = type(inner)
    inner.__class__ = _loss_only_class(original)
    if patched := vars(inner).get("forward"):  # accelerate's hooks and its autocast hide the class's method
        inner.forward = update_wrapper(partial(_call_patched, inner, patched), patched)
    if getattr(inner, "loss_type", "") is None and hasattr(original, "loss_function"):
        # As for GPT-2, each lookup of the default loss logs, which breaks the graph between the head and the loss.
        inner.loss_function = inner.loss_function
    return model


def _unwrapped(model: nn.Module) -> nn.Module:
    """Returns the model that computes the loss."""
    model = dynamo.uncompiled(model)
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _unwrapped(model.module)
    if get_base_model := getattr(type(model), "get_base_model", None):  # PEFT
        return get_base_model(model)
    return model


@cache
def _loss_only_class(original: Any) -> type[nn.Module]:
    """Returns a subclass that passes for the original, since Transformers knows a model by its name and signature."""
    signature = inspect.signature(original.forward)
    parameters = list(signature.parameters.values())[1:]
    if not any(parameter.name == "labels" or parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        raise MmaError(f"mma.loss_only needs a model that computes its loss, and {original.__name__} takes no labels.")
    positional = [parameter.name for parameter in parameters if parameter.kind in _POSITIONAL]
    without_logits = dropping_logits(original.forward)

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if _is_training_call(self, args, kwargs):
            return _call_for_loss(self, without_logits, (self, *args), kwargs)
        return original.forward(self, *args, **kwargs)

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _empty_model, (original,), self.__getstate__()

    # With `functools.wraps`, accelerate would take this for its own wrapper, and remove it in `unwrap_model`.
    forward.__signature__ = signature  # type: ignore[attr-defined]
    forward.__doc__ = original.forward.__doc__
    members = {name: getattr(original, name) for name in ("__module__", "__qualname__", "__doc__")}
    position = positional.index("labels") if "labels" in positional else None
    members |= {"forward": forward, "__reduce_ex__": reduce, "_mma_labels_position": position}
    return type(original.__name__, (original,), members)


def _empty_model(original: type) -> nn.Module:
    """Returns the object that `pickle` and `deepcopy` fill. They can't find its class by name."""
    return object.__new__(_loss_only_class(original))


def _call_patched(model: nn.Module, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    if _is_training_call(model, args, kwargs):
        return _call_for_loss(model, forward, args, kwargs)
    return forward(*args, **kwargs)


def _is_training_call(model: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> bool:
    position = model._mma_labels_position
    labels = args[position] if position is not None and position < len(args) else kwargs.get("labels")
    return model.training and labels is not None


def _call_for_loss(model: nn.Module, forward: Forward, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    """Calls `forward`, and returns its results without the logits. A tuple is made last, since it has no names."""
    return_dict = kwargs.get("return_dict")
    if return_dict is None:
        return_dict = getattr(getattr(model, "config", None), "return_dict", True)
    output = forward(*args, **(kwargs if return_dict else {**kwargs, "return_dict": True}))
    if not isinstance(output, Mapping):
        return output
    if "logits" in output and output.get("loss") is not None:
        output = type(output)(**{name: value for name, value in output.items() if name != "logits"})
    return output if return_dict else tuple(output.values())
