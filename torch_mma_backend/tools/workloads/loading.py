"""Turns a command's MODEL, from a Python file or from Hugging Face, and its --step into a step that can be called."""

import importlib.util
import inspect
import sys
from collections.abc import Callable, Mapping
from functools import partial
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any

import torch

from ...compat.dispatch import copy_all, map_tensors
from ...errors import MmaError, unknown
from ..measure import Step
from ..text import counted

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


def step_of(model: Any, inputs: Inputs | None, kind: str, batch: int, length: int) -> tuple[Step, str]:
    """Makes the step of this `kind`, and says in words what it is."""
    name = getattr(model, "__name__", type(model).__name__)
    trains = kind == "train"
    if inputs is None:
        make = decode_step if kind == "decode" else partial(whole_step, trains=trains)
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


def from_hub(name: str, dtype: torch.dtype, *, weights: bool) -> Any:
    """Loads the model of a name on the Hub, or in a folder. Without `weights` it is on the meta device."""
    try:
        import transformers
    except ImportError as error:
        raise MmaError("This needs Transformers. Run `pip install 'torch-mma-backend[models]'`.") from error
    name = str(Path(name).expanduser()) if name.startswith("~") else name
    if name.startswith((".", "/", "~")) and not Path(name).exists():
        raise MmaError(f"There is no folder {name}.")
    if Path(name).is_dir() and not Path(name, "config.json").exists():
        raise MmaError(f"The folder {name} has no config.json, so it holds no Transformers model.")
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        config.use_cache = False
        known = (getattr(transformers, kind) for kind in config.architectures or () if hasattr(transformers, kind))
        kind = next(known, None) or transformers.MODEL_MAPPING[type(config)]
        if weights:
            return kind.from_pretrained(name, config=config, dtype=dtype).eval()
        with torch.device("meta"):
            return kind(config).to(dtype).eval()
    except (OSError, ValueError, KeyError, ImportError) as error:
        raise MmaError(_why_not(name, error)) from error


def _why_not(name: str, error: BaseException) -> str:
    """Words the cause in one line. Transformers takes a paragraph, but the Hub's own error is behind that."""
    from huggingface_hub import errors

    causes = [error]
    while (cause := causes[-1].__cause__) is not None:
        causes.append(cause)
    if any(isinstance(cause, errors.GatedRepoError) for cause in causes):
        return f"{name} is gated. Ask for access on its page on the Hugging Face Hub, then run `hf auth login`."
    if any(isinstance(cause, errors.RepositoryNotFoundError | errors.HFValidationError) for cause in causes):
        return (
            f"{name!r} is neither a folder nor a model on the Hugging Face Hub. For a private one, run `hf auth login`."
        )
    if any(isinstance(cause, errors.LocalEntryNotFoundError) for cause in causes):
        return f"{name!r} is neither a folder nor a downloaded model, and the Hugging Face Hub didn't provide it."
    first = str(error).strip().partition("\n")[0]
    return f"Transformers can't load {name!r}: {first}"


def is_model(model: object) -> bool:
    return hasattr(model, "config") and hasattr(model, "main_input_name")


def whole_step(model: Any, batch: int, length: int, trains: bool) -> Step:
    """Makes a forward pass over whole inputs. A language model that trains computes its loss."""
    inputs = example_inputs(model, batch, length)
    if not trains:
        return Step(model, (), inputs)
    if model.can_generate() and (tokens := inputs.get("decoder_input_ids", inputs.get("input_ids"))) is not None:
        inputs["labels"] = tokens.clone()

    def loss_or_first_output(**inputs: Any) -> Any:
        return model(**inputs)[0]

    return Step(loss_or_first_output, (), inputs, backward=True)


def decode_step(model: Any, batch: int, length: int) -> Step:
    """Makes one new token for each sequence, after `length` in a static cache, as `generate()` compiles it."""
    import transformers

    if model.config.is_encoder_decoder or not model.can_generate() or model.main_input_name != "input_ids":
        raise MmaError(f"--step decode needs a decoder-only language model, and {type(model).__name__} is not one.")
    tokens = example_inputs(model, batch, length + 1)["input_ids"]
    positions = torch.arange(length + 1, device=model.device).expand(batch, -1)
    cache = transformers.StaticCache(config=model.config, max_cache_len=length + 1)
    keyword = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    shared = {keyword: cache, "use_cache": True}
    with torch.no_grad():
        model(input_ids=tokens[:, :length], position_ids=positions[:, :length], **shared)
    # A step writes its own row of the cache again each time, so it is the counters that need rewinding.
    counters = [
        (layer, name, count.clone() if isinstance(count, torch.Tensor) else count)
        for layer in cache.layers
        for name, count in vars(layer).items()
        if name.startswith("cumulative_length")
    ]

    def rewind() -> None:
        if tensors := [(getattr(layer, name), count) for layer, name, count in counters if torch.is_tensor(count)]:
            copy_all(*zip(*tensors, strict=True))
        for layer, name, count in counters:
            if not torch.is_tensor(count):
                setattr(layer, name, count)

    def logits(**inputs: Any) -> Any:
        return {"logits": model(**inputs, **shared).logits}

    inputs = {"input_ids": tokens[:, length:].clone(), "position_ids": positions[:, length:].clone()}
    return Step(logits, (), inputs, rewind=rewind)


def example_inputs(model: Any, batch: int, length: int) -> dict[str, torch.Tensor]:
    """Draws random inputs, on the model's device."""
    config = model.config
    main = model.main_input_name
    generator = torch.Generator().manual_seed(0)

    def tokens() -> torch.Tensor:
        if 0 < (most := getattr(config, "max_position_embeddings", None) or 0) < length:
            raise MmaError(f"This model takes at most {most} tokens, not {length}.")
        return torch.randint(config.get_text_config().vocab_size, (batch, length), generator=generator)

    if main == "input_ids":
        inputs = {main: tokens()}
    elif main == "pixel_values":
        size = getattr(config, "image_size", 224)
        sides = size if isinstance(size, list | tuple) else (size, size)
        inputs = {main: torch.randn(batch, getattr(config, "num_channels", 3), *sides, generator=generator)}
    elif main == "input_features" and hasattr(config, "num_mel_bins"):
        inputs = {main: torch.randn(batch, config.num_mel_bins, 2 * config.max_source_positions, generator=generator)}
    else:
        raise MmaError(f"We can't make up {main} for {type(model).__name__}. Call mma.explain with inputs of your own.")
    if config.is_encoder_decoder:
        inputs["decoder_input_ids"] = tokens()
    return {key: x.to(model.device, model.dtype if x.is_floating_point() else None) for key, x in inputs.items()}
