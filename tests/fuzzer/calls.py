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
    values = {each.name: _values(each, call.rows, generator).to(DEVICE) for each in step.arguments}
    floats = [each for each in step.arguments if each.kind in ("data", "weight", "state")]
    values |= {each.name: values[each.name].to(dtype) for each in floats}
    movable = [each for each in floats if not each.needs_gradient]
    if call.sharing == "allocation" and movable:
        sizes = [math.ceil(values[each.name].numel() / 8) * 8 for each in movable]
        for each, part in zip(movable, torch.zeros(sum(sizes), dtype=dtype, device=DEVICE).split(sizes), strict=True):
            values[each.name] = _within(part, values[each.name]).copy_(values[each.name])
    if call.sharing == "overlap":
        states = [each.name for each in movable if each.kind == "state"]
        pairs = [
            (a, b.name) for a in states for b in movable if a != b.name and values[b.name].numel() <= values[a].numel()
        ]
        if pairs:
            state, other = random.Random(call.seed).choice(pairs)
            values[other] = _within(values[state].view(-1), values[other])
    return [values[each.name].requires_grad_(each.needs_gradient) for each in step.arguments]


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
    named = {each.name: tensor for each, tensor in zip(step.arguments, arguments, strict=True)}
    for each in step.arguments:
        if dynamic and ROWS in each.shape:
            torch._dynamo.maybe_mark_dynamic(named[each.name], each.shape.index(ROWS))
    seen = dict(zip(step.results, function(*arguments), strict=True))
    if differentiable := [result for result in seen.values() if result.requires_grad]:
        with torch.no_grad():
            for name in set(call.changed) & named.keys():
                named[name].add_(1)
        leaves = {name: tensor for name, tensor in named.items() if tensor.requires_grad}
        seeds = [
            (torch.arange(each.numel()) % 3 - 1.0 + (each.dim() == 0) * 2).view(each.shape).to(each)
            for each in differentiable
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
        got, want = ours[name], eager[name]
        if (got.shape, got.dtype) != (want.shape, want.dtype):
            return f"{name} is {got.dtype} {list(got.shape)}, not {want.dtype} {list(want.shape)}"
        if truth.numel():
            error, allowed = (float((each.double() - truth).abs().max()) for each in (got, want))
            rounding = max(torch.finfo(dtype).eps, 1e-5) * max(float(truth.abs().max()), 1)
            if not error <= 3 * allowed + rounding:
                return f"{name} is off by {error:.3g}, where eager is off by {allowed:.3g}"
    return None
