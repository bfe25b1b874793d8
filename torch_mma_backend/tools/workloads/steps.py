"""A model's prefill, decode and training steps, called as `generate()` and Trainer call them."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ...compat.dispatch import copy_all, map_tensors, named_tensors
from ...errors import MmaError
from ...models.loss import loss_only
from ..measure import Step
from ..text import Subject, counted
from .examples import accepted, example_inputs, example_labels, most_tokens
from .loading import Inputs, is_decoder
from .training import set_training

_STEPS = {"prefill": "a prefill", "decode": "a decode step", "train": "a training step", "forward": "a forward pass"}
_FOR_A_LOSS = "labels", "start_positions", "return_loss"


@dataclass(frozen=True)
class Job:
    """What a command's flags ask a model to do."""

    kind: str  # "prefill", "decode", "train" or "forward"
    batch: int
    length: int
    autocast: torch.dtype | None = None
    loss_only: bool = False
    tf32: bool = False  # whoever compiles the step does so in `training.with_tf32`


def step_of(model: Any, inputs: Inputs | None, job: Job, device: str) -> tuple[Step, Subject]:
    """Makes the job's step, and says in words what it is."""
    kind = "forward" if job.kind == "prefill" and (inputs or not is_decoder(model)) else job.kind
    if inputs and kind == "decode":
        raise MmaError(
            "--step decode makes a cache for a Transformers model. Return that alone, "
            "or leave --step out and put your own cache among the inputs."
        )
    if inputs:
        step = Step(_calling(model, job.autocast, device), *inputs, backward=kind == "train")
    elif kind in ("prefill", "decode"):
        step = (decode_step if kind == "decode" else prefill_step)(model, job.batch, job.length, job.autocast)
    else:
        step = whole_step(model, job.batch, job.length, kind == "train", job.autocast)
    notes = _train(model, step, job, has_own_inputs=bool(inputs), dropout=device == "meta") if kind == "train" else []
    details = "It has its own inputs" if inputs else _sizes(model, step, job)
    details += f", under autocast to {_name(job.autocast)}." if job.autocast else "."
    sentences = details, _how_it_runs(step, kind, job), *notes
    return step, Subject.of(model, _STEPS[kind], " ".join(filter(None, sentences)))


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _sizes(model: Any, step: Step, job: Job) -> str:
    words = f"In {_name(model.dtype)}, on a random batch of {job.batch:,}"
    tokens = f"{'1 token after ' if job.kind == 'decode' else ''}{counted(job.length, 'token')}"
    return f"{words}, with {tokens}" if "input_ids" in step.kwargs else words


def _how_it_runs(step: Step, kind: str, job: Job) -> str:
    if kind == "decode":
        return "As in generate(), it has a static cache and a mask."
    if kind == "prefill":
        padding = ", masks padding" if "attention_mask" in step.kwargs else ""
        return (
            f"As in generate(), it fills a cache{padding} and gives the last token's logits. "
            "generate() runs this step eagerly unless model.forward is compiled."
        )
    if kind == "train" and not step.kwargs.keys().isdisjoint(_FOR_A_LOSS):
        mask = "has a mask and " if "attention_mask" in step.kwargs else ""
        results = "only its loss, by mma.loss_only" if job.loss_only else "its logits with its loss"
        return f"As under Trainer, it {mask}returns {results}. The optimizer is left out."
    return ""


def _train(model: Any, step: Step, job: Job, *, has_own_inputs: bool, dropout: bool) -> list[str]:
    """Readies a model for its training step, and returns sentences on how that differs from a plain one."""
    if isinstance(model, torch.nn.Module):
        set_training(model, dropout=dropout)
    if job.loss_only:
        positional = list(inspect.signature(getattr(model, "forward", model)).parameters)[: len(step.args)]
        if "labels" not in (*positional, *step.kwargs):
            raise MmaError(f"--loss-only needs a step with labels, and that of {type(model).__name__} has none.")
        loss_only(model).training = True  # it acts only in that mode, which a model of one's own has left
    notes = []
    if not has_own_inputs and step.kwargs.keys().isdisjoint(_FOR_A_LOSS):
        notes.append("We have no labels for it, so the backward pass starts from its first result, with no loss.")
    if job.tf32 and model.dtype is torch.float32:
        notes.append("It uses tf32, which Trainer turns on with torch_compile=True.")
    if not dropout:
        notes.append("Any dropout is off, so that results can match eager's.")
    return notes


def _calling(
    model: Any, autocast: torch.dtype | None, device: str, finish: Callable[[Any], Any] | None = None, **fixed: Any
) -> Any:
    """Returns a function that calls the model, with `fixed` among its arguments, and gives `finish` of the result."""
    if not (autocast or finish or fixed):
        return model
    device_type = "cpu" if device == "meta" else device  # a report applies the CPU's autocast to meta tensors

    def call(*args: Any, **kwargs: Any) -> Any:
        with torch.autocast(device_type, autocast) if autocast else nullcontext():
            output = model(*args, **kwargs, **fixed)
        return finish(output) if finish else output

    return call


def whole_step(model: Any, batch: int, length: int, trains: bool, autocast: torch.dtype | None = None) -> Step:
    """Makes a forward pass over whole inputs. A model that trains, and has a loss, is called as Trainer calls it."""
    inputs: dict[str, Any] = example_inputs(model, batch, length)
    device = model.device.type
    inputs |= accepted(model, use_cache=False)
    if not trains:
        return Step(_calling(model, autocast, device), (), inputs)
    if not (labels := example_labels(model, inputs)):
        return Step(_calling(model, autocast, device, lambda output: output[0]), (), inputs, backward=True)
    inputs |= labels
    if (tokens := inputs.get("input_ids")) is not None:
        inputs |= accepted(model, attention_mask=torch.ones_like(tokens), token_type_ids=torch.zeros_like(tokens))
    if not hasattr(model.config, "vision_config"):  # only those models' processors always give token types
        inputs.pop("token_type_ids", None)
    takes_any = inspect.getfullargspec(inspect.unwrap(model.forward)).varkw is not None
    if "labels" in inputs and getattr(model, "accepts_loss_kwargs", takes_any):
        inputs["num_items_in_batch"] = torch.full((), inputs["labels"].numel(), device=model.device)
    return Step(_calling(model, autocast, device, _in_float32 if autocast else None), (), inputs, backward=True)


def _in_float32(output: Any) -> dict[str, torch.Tensor]:
    """Widens a model's results, as Trainer does within the compiled step under mixed precision."""
    return {name: value.float() for name, value in output.items() if isinstance(value, torch.Tensor)}


def prefill_step(model: Any, batch: int, length: int, autocast: torch.dtype | None = None) -> Step:
    """Makes `generate()`'s pass over the prompts. Several prompts are padded to one length, so they have a mask."""
    inputs = example_inputs(model, batch, length)
    mask = torch.ones_like(inputs["input_ids"])
    inputs |= accepted(model, position_ids=mask.cumsum(-1) - 1, use_cache=True, logits_to_keep=1)
    inputs |= accepted(model, attention_mask=mask) if batch > 1 else {}
    return Step(_calling(model, autocast, model.device.type), (), inputs)


def decode_step(model: Any, batch: int, length: int, autocast: torch.dtype | None = None) -> Step:
    """Makes one new token for each sequence, after `length` in a static cache, as `generate()` compiles it."""
    import transformers

    if not is_decoder(model):
        raise MmaError(f"--step decode needs a decoder-only language model, and {type(model).__name__} is not one.")
    if (most := most_tokens(model)) and most <= length:
        raise MmaError(
            f"This model takes at most {most} tokens with the new one, so --length can be {most - 1} at most."
        )
    tokens = example_inputs(model, batch, length + 1)["input_ids"]
    positions = torch.ones_like(tokens).cumsum(-1) - 1
    cache = transformers.StaticCache(config=model.config, max_cache_len=length + 1)
    keyword = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    shared = {keyword: cache, "use_cache": True, **accepted(model, logits_to_keep=1)}
    device = model.device.type
    with torch.no_grad(), _AsOnGpu(autocast) if device == "meta" else nullcontext():
        prompt = accepted(model, input_ids=tokens[:, :length], position_ids=positions[:, :length])
        _calling(model, autocast, device, **shared)(**prompt)
        # This makes the mask, outside the compiled step.
        given = accepted(model, position_ids=positions)
        inputs = model.prepare_inputs_for_generation(tokens, next_sequence_length=1, **given, **shared)
    inputs = {name: value for name, value in inputs.items() if name not in shared}
    # A step writes its own row of a plain cache again each time, so only the counters need rewinding.
    rewind = _remembering(cache.layers, "cumulative_length")
    restore = _remembering([layer for layer in cache.layers if type(layer) is not transformers.StaticLayer], "")
    logits = _calling(model, autocast, device, lambda output: {"logits": output.logits}, **shared)
    return Step(logits, (), inputs, rewind=rewind, restore=restore)


def _remembering(layers: Sequence[Any], prefix: str) -> Callable[[], None]:
    """Returns what resets the attributes of a cache's layers whose names start with `prefix` to what they are now."""
    state = [(layer, name, value) for layer in layers for name, value in vars(layer).items() if name.startswith(prefix)]
    tensors = list(named_tensors([value for _, _, value in state], "").values())
    copies = [tensor.clone() for tensor in tensors]

    def reset() -> None:
        if tensors:
            copy_all(tensors, copies)
        for layer, name, value in state:
            setattr(layer, name, value)

    return reset


class _AsOnGpu(TorchFunctionMode):
    """Gives products of meta tensors the types that they have on a GPU. A cache takes its type from them.

    Autocast leaves meta tensors alone, and the meta kernel of `grouped_mm` takes only bfloat16.
    """

    PRODUCTS = ("linear", "addmm", "matmul", "bmm", "baddbmm", "einsum", "conv1d", "scaled_dot_product_attention")

    def __init__(self, autocast: torch.dtype | None) -> None:
        super().__init__()
        self.autocast = autocast

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in ("grouped_mm", "_grouped_mm") and [operand.dim() for operand in args[:2]] == [2, 3]:
            rows, weights = args[:2]
            return rows.new_empty(len(rows), weights.shape[-1])
        if self.autocast and name in self.PRODUCTS:
            args, kwargs = map_tensors(lambda x: x.to(self.autocast) if x.is_floating_point() else x, (args, kwargs))
        return func(*args, **kwargs or {})
