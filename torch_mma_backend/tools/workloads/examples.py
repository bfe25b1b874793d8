"""Random inputs and labels for a Transformers model, on its device."""

import inspect
from typing import Any

import torch
from torch import Tensor

from ...errors import MmaError

_ONE_LABEL_EACH = "ForSequenceClassification", "ForImageClassification", "ForAudioClassification"


def accepted(model: Any, **inputs: Any) -> dict[str, Any]:
    """Returns the inputs that the model's `forward` names."""
    parameters = inspect.signature(model.forward).parameters
    return {name: value for name, value in inputs.items() if name in parameters}


def most_tokens(model: Any) -> int | None:
    most = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 0
    return most if most > 0 else None


def example_inputs(model: Any, batch: int, length: int) -> dict[str, Tensor]:
    config = model.config
    main = model.main_input_name
    generator = torch.Generator().manual_seed(0)

    def tokens() -> Tensor:
        if (most := most_tokens(model)) and most < length:
            raise MmaError(f"This model takes at most {most} tokens, not {length}.")
        return torch.randint(config.get_text_config().vocab_size, (batch, length), generator=generator)

    def images(config: Any) -> Tensor:
        size = getattr(config, "image_size", 224)
        sides = size if isinstance(size, list | tuple) else (size, size)
        return torch.randn(batch, getattr(config, "num_channels", 3), *sides, generator=generator)

    if _has_two_towers(model):
        vision = getattr(config, "vision_config", None)
        if not hasattr(vision, "image_size") or hasattr(vision, "num_frames"):
            raise _cant_make("the second tower's inputs", model)
        inputs = {"input_ids": tokens(), "pixel_values": images(vision)}
    elif main == "input_ids":
        inputs = {main: tokens()}
    elif main == "pixel_values":
        inputs = {main: images(config)}
    elif main == "input_features" and hasattr(config, "num_mel_bins"):
        inputs = {main: torch.randn(batch, config.num_mel_bins, 2 * config.max_source_positions, generator=generator)}
    else:
        raise _cant_make(main, model)
    if config.is_encoder_decoder:
        inputs["decoder_input_ids"] = tokens()
    return {key: x.to(model.device, model.dtype if x.is_floating_point() else None) for key, x in inputs.items()}


def _has_two_towers(model: Any) -> bool:
    """Whether it matches texts with something else, as CLIP does. Its loss then needs no labels."""
    return len(accepted(model, input_ids=None, return_loss=True)) == 2


def _cant_make(what: str, model: Any) -> MmaError:
    return MmaError(f"We can't make up {what} for {type(model).__name__}. Call mma.explain with inputs of your own.")


def example_labels(model: Any, inputs: dict[str, Tensor]) -> dict[str, Any]:
    """Returns the further inputs with which the model computes its loss, or none if we don't know its task."""
    task = type(model).__name__
    tokens = inputs.get("decoder_input_ids", inputs.get("input_ids"))
    classes = torch.zeros(len(next(iter(inputs.values()))), dtype=torch.int64, device=model.device)
    if _has_two_towers(model):
        return {"return_loss": True}
    if task.endswith(_ONE_LABEL_EACH):
        config = model.config
        if config.num_labels == 1 or config.problem_type in ("regression", "multi_label_classification"):
            return {"labels": torch.zeros(len(classes), config.num_labels, device=model.device)}
        return {"labels": classes}
    if tokens is None:
        return {}
    if task.endswith("ForTokenClassification"):
        return {"labels": torch.zeros_like(tokens)}
    if task.endswith("ForQuestionAnswering"):
        return accepted(model, start_positions=classes, end_positions=classes.clone())
    return {"labels": tokens.clone()} if model.can_generate() or task.endswith("ForMaskedLM") else {}
