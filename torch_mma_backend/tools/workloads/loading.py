"""Loads a command's MODEL, from a Python file or from Hugging Face."""

import importlib.util
import inspect
import os
import sys
from collections.abc import Callable, Mapping
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any

import torch

from ...compat.dispatch import map_tensors
from ...errors import MmaError, unknown
from ...models.checkpoints import load_quantised, model_class, read_config, why_not_loaded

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
    return from_hub(name, dtype or hub_dtype, weights=device != "meta").to(device), None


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
    if not callable(model) or (given is None and not is_model(model)):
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


def from_hub(name: str, dtype: torch.dtype, *, weights: bool) -> Any:
    """Loads the model of a name on the Hub, or in a folder. Without `weights` it is on the meta device."""
    config = read_config(name)
    config.use_cache = False
    if weights and getattr(config, "quantization_config", None):
        return load_quantised(name, config=config, dtype=dtype).eval()
    kind = model_class(config)
    try:
        if weights:
            return kind.from_pretrained(os.path.expanduser(name), config=config, dtype=dtype).eval()
        with torch.device("meta"):
            return kind._from_config(config, dtype=dtype).eval()  # as from a checkpoint, some buffers stay float32
    except (OSError, ValueError, KeyError, ImportError) as error:
        raise MmaError(why_not_loaded(name, error)) from error


def is_model(model: object) -> bool:
    return hasattr(model, "config") and hasattr(model, "main_input_name")


def is_decoder(model: Any) -> bool:
    return not model.config.is_encoder_decoder and model.can_generate() and model.main_input_name == "input_ids"
