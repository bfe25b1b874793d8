"""`compare`: what a program launches, moves and holds under our backend, beside plain Inductor."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch

from ...compat import inductor, require_triton
from ...compat.dispatch import named_tensors
from ...options import KEYS, Options, split_options, with_target
from ...targets import Target, from_device
from ..measure import Step, measure
from .comparison import Comparison
from .counts import Recording
from .tracing import resolve_target, trace


def compare(
    fn: Callable[..., Any],
    *args: Any,
    target: str | None = None,
    options: Mapping[str, Any] | None = None,
    backward: bool = False,
    **kwargs: Any,
) -> Comparison:
    """Launches, bytes and peak memory of `fn(*args, **kwargs)` on `target`, ours beside Inductor's.

    They are counted in the wrappers that Inductor writes for a GPU, so meta or CPU tensors will do. Without
    `backward` it is inference. With it, it is the forward and the backward pass of a training step.

    With tensors on the target's GPU it also runs `fn`, many times, to measure its time and its results.
    """
    require_triton()
    merged = with_target(options, target)
    ours, theirs = split_options(merged)
    gpu = _gpu_of(fn, args, kwargs)
    chosen = gpu if gpu and not ours.target else resolve_target(ours)
    patches, recording = inductor.patches_for(None, theirs, KEYS), Recording()
    with torch.inference_mode(False), torch.set_grad_enabled(backward):
        broken = trace(fn, args, kwargs, False, recording.add)
    runs_here = gpu is not None and gpu.arch is chosen.arch
    counted = count_both(recording, gpu if gpu and runs_here else chosen, patches, ours, backward, broken)
    return replace(counted, measured=measure(Step(fn, args, kwargs, backward), merged)) if runs_here else counted


def count_both(
    recording: Recording, target: Target, patches: Mapping[str, Any], options: Options, backward: bool, broken: bool
) -> Comparison:
    ours, theirs = (recording.count(target, patches, each, backward) for each in (options, None))
    return Comparison(target.name, ours, theirs, backward, broken)


def _gpu_of(fn: Callable[..., Any], args: Any, kwargs: Any) -> Target | None:
    weights = list(fn.parameters()) if isinstance(fn, torch.nn.Module) else []
    devices = (each.device for each in named_tensors([args, kwargs, weights], "").values() if each.is_cuda)
    return next((from_device(torch.cuda.get_device_properties(each)) for each in devices), None)
