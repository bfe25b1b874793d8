"""Calls a step as a program would, and collects all that the caller can then see."""

import math
import random
from dataclasses import dataclass

import torch

from tests.fuzzer.steps import ROWS, SLOTS
from tests.support import DEVICE


@dataclass(frozen=True)
class Call:
    seed: int
    rows: int
    sharing: str = "none"  # or "allocation", where all arguments are parts of one, or "overlap"
    changed: tuple = ()  # the arguments that are changed between the forward and the backward pass


def arguments_for(step, call, dtype):
    generator = torch.Generator().manual_seed(call.seed)
    values = {argument.name: _values(argument, call.rows, generator).to(DEVICE) for argument in step.arguments}
    floats = [argument for argument in step.arguments if argument.kind in ("data", "weight", "state")]
    values |= {argument.name: values[argument.name].to(dtype) for argument in floats}
    movable = [argument for argument in floats if not argument.needs_gradient]
    if call.sharing == "allocation" and movable:
        sizes = [math.ceil(values[argument.name].numel() / 8) * 8 for argument in movable]
        for argument, part in zip(
            movable, torch.zeros(sum(sizes), dtype=dtype, device=DEVICE).split(sizes), strict=True
        ):
            values[argument.name] = _within(part, values[argument.name]).copy_(values[argument.name])
    if call.sharing == "overlap":
        states = [argument.name for argument in movable if argument.kind == "state"]
        pairs = [
            (a, b.name) for a in states for b in movable if a != b.name and values[b.name].numel() <= values[a].numel()
        ]
        if pairs:
            state, other = random.Random(call.seed).choice(pairs)
            values[other] = _within(values[state].view(-1), values[other])
    return [values[argument.name].requires_grad_(argument.needs_gradient) for argument in step.arguments]


def _within(flat, like):
    return flat[: like.numel()].view(like.shape)


def _values(argument, rows, generator):
    shape = [rows if size == ROWS else size for size in argument.shape]
    if argument.kind == "slots":
        return torch.randperm(SLOTS, generator=generator)[:rows].clone()
    if argument.kind == "bounds":
        return torch.randperm(rows + 1, generator=generator)[:2].sort().values
    if argument.kind == "labels":
        return torch.randint(128, shape, generator=generator)
    values = torch.randint(-2, 3, shape, generator=generator)
    if argument.kind in ("weight", "codes"):  # about three signs to a row, so that few sums are clamped
        values = values.sign() * (torch.rand(shape, generator=generator) < 4 / min(shape))
    return values.to(torch.int8) if argument.kind == "codes" else values


def observe(function, step, call, dtype, *, dynamic=False):
    """The results, the gradients and the arguments' storages, by name.

    They are taken twice: after the call, and again once the caller has changed every argument. That shows a result
    which shares memory with an argument and shouldn't.
    """
    arguments = arguments_for(step, call, dtype)
    named = {argument.name: tensor for argument, tensor in zip(step.arguments, arguments, strict=True)}
    for argument in step.arguments:
        if dynamic and ROWS in argument.shape:
            torch._dynamo.maybe_mark_dynamic(named[argument.name], argument.shape.index(ROWS))
    seen = dict(zip(step.results, function(*arguments), strict=True))
    if differentiable := [result for result in seen.values() if result.requires_grad]:
        with torch.no_grad():
            for name in set(call.changed) & named.keys():
                named[name].add_(1)
        leaves = {name: tensor for name, tensor in named.items() if tensor.requires_grad}
        seeds = [
            (torch.arange(tensor.numel()) % 3 - 1.0 + (tensor.dim() == 0) * 2).view(tensor.shape).to(tensor)
            for tensor in differentiable
        ]
        gradients = torch.autograd.grad(differentiable, list(leaves.values()), seeds, materialize_grads=True)
        seen |= {f"the gradient of {name}": gradient for name, gradient in zip(leaves, gradients, strict=True)}
    storages = {f"the storage of {name}": _storage(tensor) for name, tensor in named.items()}
    found = {name: tensor.detach().clone() for name, tensor in (seen | storages).items()}
    for storage in storages.values():
        storage.add_(3)
    return found | {f"{name}, once the arguments have changed": seen[name].detach().clone() for name in step.results}


def _storage(tensor):
    return tensor.detach().as_strided([tensor.untyped_storage().nbytes() // tensor.itemsize], [1], 0)


def difference(ours, eager, exact, dtype):
    """None if all that we show is about as close to float64 as eager's. A fault of memory is off by whole numbers."""
    for name, truth in exact.items():
        got = ours[name]
        want = eager[name]
        if (got.shape, got.dtype) != (want.shape, want.dtype):
            return f"{name} is {got.dtype} {list(got.shape)}, not {want.dtype} {list(want.shape)}"
        if truth.numel():
            error, allowed = (float((tensor.double() - truth).abs().max()) for tensor in (got, want))
            rounding = max(torch.finfo(dtype).eps, 1e-5) * max(float(truth.abs().max()), 1)
            if not error <= 3 * allowed + rounding:
                return f"{name} is off by {error:.3g}, where eager is off by {allowed:.3g}"
    return None
