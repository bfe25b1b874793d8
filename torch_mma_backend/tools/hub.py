"""Hugging Face models, and inputs for them."""

from pathlib import Path
from typing import Any

import torch

from ..errors import MmaError


def load(name: str, dtype: torch.dtype, *, weights: bool) -> Any:
    """The model of a name on the Hub, or in a folder. Without `weights` it is on the meta device."""
    try:
        import transformers
    except ImportError as error:
        raise MmaError("This needs Transformers. Run `pip install 'torch-mma-backend[models]'`.") from error
    name = str(Path(name).expanduser()) if name.startswith("~") else name
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        config.use_cache = False
        known = (getattr(transformers, each) for each in config.architectures or () if hasattr(transformers, each))
        kind = next(known, None) or transformers.MODEL_MAPPING[type(config)]
        if weights:
            return kind.from_pretrained(name, config=config, dtype=dtype).eval()
        with torch.device("meta"):
            return kind(config).to(dtype).eval()
    except (OSError, ValueError, KeyError) as error:
        raise MmaError(f"Transformers can't load {name!r}: {error}") from error


def example_inputs(model: Any, batch: int, length: int) -> dict[str, torch.Tensor]:
    """Random ones, on the model's device."""
    config, main = model.config, model.main_input_name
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
