"""Turns a command's MODEL and --step into a step that can be called."""

import importlib.util
import inspect
import sys
from collections.abc import Callable, Mapping
from functools import partial
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any

import torch

from ...compat.dispatch import map_tensors
from ...errors import MmaError, unknown
from ..measure import Step
from ..text import counted
from . import hub

Inputs = tuple[tuple[Any, ...], dict[str, Any]]

_MODULE = "torch_mma_model"
_CONTRACT = "a model and its inputs, as in `return model, (x,)` or `return model, {'x': x}`"


def load(name: str, device: str, dtype: torch.dtype | None, hub_dtype: torch.dtype) -> tuple[Any, Inputs | None]:
    """Loads a model onto `device`, with its inputs if it came with any."""
    path, _, function = name.rpartition(":")
    if path.lower().endswith(".py"):
        return _from_function(_function_in(Path(path).expanduser(), function), name, device, dtype)
    if name.lower().endswith(".py") and not Path(name).expanduser().is_dir():
        raise MmaError(f"Name a function in the file, as in {name}:build. It should return {_CONTRACT}.")
    return hub.load(name, dtype or hub_dtype, weights=device != "meta").to(device), None


def _function_in(path: Path, name: str) -> Callable[[], Any]:
    if not path.is_file():
        raise MmaError(f"There is no file {path}.")
    spec = importlib.util.spec_from_loader(_MODULE, SourceFileLoader(_MODULE, str(path.resolve())))
    assert spec and spec.loader
    module = sys.modules[_MODULE] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.resolve().parent))  # it may import its neighbours, as a script does
    try:
        exec(compile(path.read_bytes(), str(path), "exec"), vars(module))
    except (SyntaxError, ValueError, ImportError) as error:
        raise MmaError(f"{path} can't be imported: {type(error).__name__}: {error}") from error
    own = [key for key, value in vars(module).items() if inspect.isfunction(value) and value.__module__ == _MODULE]
    if not callable(function := getattr(module, name, None)):
        raise unknown(f"function in {path}:", name, own) if own else MmaError(f"{path} defines no function.")
    try:
        inspect.signature(function).bind()
    except TypeError as error:
        raise MmaError(f"{path}:{name} must take no arguments, but is {error}.") from error
    return function


def _from_function(
    function: Callable[[], Any], name: str, device: str, dtype: torch.dtype | None
) -> tuple[Any, Inputs | None]:
    with torch.device("meta" if device == "meta" else "cpu"):
        made = function()
    model, given = made if isinstance(made, tuple | list) and len(made) == 2 else (made, None)
    if not callable(model) or (given is None and not hub.is_model(model)):
        raise MmaError(f"{name} must return {_CONTRACT}, not a {type(made).__name__}.")

    def moved(tensor: torch.Tensor) -> torch.Tensor:
        found = tensor.detach().to(device, dtype if tensor.is_floating_point() else None)
        return found.requires_grad_(tensor.requires_grad)

    if isinstance(model, torch.nn.Module):
        model = model.to(device, dtype).eval()
    if given is None:
        return model, None
    if isinstance(given, Mapping):
        return model, ((), map_tensors(moved, dict(given)))
    return model, (map_tensors(moved, tuple(given) if isinstance(given, tuple | list) else (given,)), {})


def step_of(model: Any, inputs: Inputs | None, kind: str, batch: int, length: int) -> tuple[Step, str]:
    """Makes the step of this `kind`, and says in words what it is."""
    name = getattr(model, "__name__", type(model).__name__)
    trains = kind == "train"
    if inputs is None:
        make = hub.decode_step if kind == "decode" else partial(hub.whole_step, trains=trains)
        step = make(model, batch, length)
        sizes = f"a batch of {batch}"
        if "input_ids" in step.kwargs:
            sizes += f", {'1 token after ' if kind == 'decode' else ''}{counted(length, 'token')}"
        what = f"{name} in {str(model.dtype).removeprefix('torch.')}, on random inputs ({sizes})"
    elif kind == "decode":
        raise MmaError(
            "--step decode makes a cache for a Transformers model. Return that alone, "
            "or leave --step out and put your own cache among the inputs."
        )
    else:
        step = Step(model, *inputs, backward=trains)
        what = f"{name}, on its own inputs"
    if trains:
        _set_training(model)
    return step, f"{what}: {_STEPS[kind]}"


_STEPS = {"prefill": "a forward pass", "decode": "a decode step with a static cache", "train": "a training step"}


def _set_training(model: Any) -> None:
    """Puts a model in training mode. With real weights dropout stays off, so that results can match eager's."""
    if isinstance(model, torch.nn.Module):
        model.train(all(weight.is_meta for weight in model.parameters()))
        for module in model.modules():
            if hasattr(module, "running_mean"):  # a batch norm
                module.train()
