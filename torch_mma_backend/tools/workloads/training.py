"""The state in which a model trains: its mode, its dropout, and torch's switch for tf32."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from ...targets import Target

_RATE = re.compile("drop|jitter")  # as in attention_dropout, layerdrop and router_jitter_noise


def set_training(model: nn.Module, *, dropout: bool) -> None:
    """Puts a model in training mode, with or without what is random in it.

    Transformers' modules have their rates as attributes, so they stay in training mode, on which `loss_only` and
    checkpointing depend. Other modules may have theirs in their code, so they leave it, but for batch norms.
    """
    model.train()
    if dropout:
        return
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0  # attention reads it
        elif type(module).__module__.startswith("transformers."):
            _zero_rates(module)
            _zero_rates(getattr(module, "config", module))
        elif not hasattr(module, "running_mean"):
            module.training = False


def _zero_rates(holder: object) -> None:
    for name, value in list(vars(holder).items()):
        if isinstance(value, float) and _RATE.search(name):
            setattr(holder, name, 0.0)


def trainer_uses_tf32(target: Target, autocast: torch.dtype | None) -> bool:
    """Whether Trainer turns tf32 on for `torch_compile=True`. It doesn't under ROCm, nor with `fp16=True`."""
    return target.arch.vendor == "nvidia" and autocast is not torch.float16


@contextmanager
def with_tf32() -> Iterator[None]:
    matmul = torch.backends.cuda.matmul
    before = matmul.fp32_precision
    matmul.fp32_precision = "tf32"
    try:
        yield
    finally:
        matmul.fp32_precision = before
