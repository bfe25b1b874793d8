"""Hugging Face models, and inputs for them."""

import inspect
from pathlib import Path
from typing import Any

import torch

from ...compat.dispatch import copy_all
from ...errors import MmaError
from ..measure import Step


def load(name: str, dtype: torch.dtype, *, weights: bool) -> Any:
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
    # A step writes its own row of the cache again count time, so it is the counters that need rewinding.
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
