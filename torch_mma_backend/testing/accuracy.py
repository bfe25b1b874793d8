"""Compares a compiled model with a float64 run, and holds it to eager's own error."""

import copy
import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ..backend import backend
from ..compat import dynamo
from ..compat.dispatch import GroupsInFloat64, map_tensors, named_tensors
from ..errors import OptionError
from ..options import split_options, with_target
from ..tools.distance import random_signs, rms
from ..tools.measure import compile_apart
from .counting import MatmulCount, count_matmuls

_WORST_SHOWN = 8


@dataclass(frozen=True)
class Error:
    """Root-mean-square distances from the float64 run, in the tensor's own units."""

    compiled: float
    eager: float
    allowed: float

    def __str__(self) -> str:
        return f"compiled {self.compiled:.3g}, eager {self.eager:.3g}, allowed {self.allowed:.3g}"


@dataclass(frozen=True)
class Accuracy:
    errors: dict[str, Error]  # for each floating-point output and gradient
    matmuls: MatmulCount
    output: Any = field(repr=False)  # of the compiled model

    def __str__(self) -> str:
        share = f"{self.matmuls.share:.1%} of matmul FLOPs ran in {self.matmuls.launches} launches of our kernels"
        return "\n".join([share, *_worst(self.errors)])


def assert_accurate(
    model: Callable[..., Any],
    *args: Any,
    target: str | None = None,
    dynamic: bool | None = None,
    options: Mapping[str, Any] | None = None,
    backward: bool = False,
    factor: float = 1.5,
    **kwargs: Any,
) -> Accuracy:
    """Asserts that our kernels run `model(*args, **kwargs)`, with at most `factor` times eager's error.

    The model runs three times, on copies of itself and of its inputs: in eager, in float64 and compiled. With
    `backward`, the gradients of its parameters, and of the inputs that require one, are checked too.
    """
    __tracebackhide__ = True
    if not 0 < factor < math.inf:
        raise OptionError(f"factor must be a positive number, not {factor!r}.")
    options = with_target(options, target)
    model = dynamo.uncompiled(model)
    inputs = args, kwargs
    given = [*named_tensors(inputs, "").values(), *(model.parameters() if isinstance(model, Module) else ())]
    gpus = {tensor.device for tensor in given if tensor.is_cuda}
    if not split_options(options)[0].target and not gpus:
        raise OptionError('The tensors are not on a GPU, so name a target to interpret, such as target="gfx942".')
    compile_ = partial(compile_apart, backend=backend, dynamic=dynamic, options=options)
    with torch.random.fork_rng(devices=gpus):
        before = _random_state(gpus)
        _, eager = _run(model, inputs, backward)
        if _random_state(gpus) != before:
            raise OptionError("The model draws random numbers, so its runs can't be compared. Turn dropout off.")
        _, exact = _run(model, inputs, backward, in_float64=True)
        with count_matmuls() as matmuls:
            output, got = _run(model, inputs, backward, compile_)
    if not matmuls.flops and not matmuls.delegated_flops:
        raise AssertionError(
            'No matmul ran in our kernels. mma.explain says why, and options={"mma.coverage": "all"} takes all we can.'
        )
    accuracy = Accuracy(_errors(got, eager, exact, factor, _epsilon([*given, *eager.values()])), matmuls, output)
    if failed := {name: error for name, error in accuracy.errors.items() if not error.compiled <= error.allowed}:
        raise AssertionError("\n".join(["The compiled model is too far from a float64 run:", *_worst(failed)]))
    return accuracy


def _random_state(gpus: Iterable[torch.device]) -> list[list[int]]:
    return [state.tolist() for state in (torch.get_rng_state(), *map(torch.cuda.get_rng_state, gpus))]


def _run(
    model: Callable[..., Any],
    inputs: Any,
    backward: bool,
    wrap: Callable[..., Any] = lambda model: model,
    in_float64: bool = False,
) -> tuple[Any, dict[str, Tensor]]:
    """Runs a copy of the model, and returns its output, and its tensors and gradients by name."""

    def prepare(tensor: Tensor) -> Tensor:
        wide = in_float64 and tensor.is_floating_point()
        return (tensor.double() if wide else tensor).requires_grad_(tensor.requires_grad)

    # One deep copy keeps strides, and the storage that inputs share.
    inputs = map_tensors(lambda tensor: tensor.detach().requires_grad_(tensor.requires_grad), inputs)
    model, inputs = copy.deepcopy((model, inputs))
    with torch.no_grad():
        args, kwargs = map_tensors(prepare, inputs)
    leaves = named_tensors(args, "args") | named_tensors(kwargs, "kwargs")
    if isinstance(model, Module):
        leaves |= (model.double() if in_float64 else model).named_parameters()
    with torch.set_grad_enabled(backward), GroupsInFloat64() if in_float64 else nullcontext():
        output = wrap(model)(*args, **kwargs)
    tensors = named_tensors(output, "output")
    if not tensors:
        raise OptionError(f"The model returned no tensor that we can find, but a {type(output).__name__}.")
    if backward:
        tensors |= _gradients(list(tensors.values()), {name: t for name, t in leaves.items() if t.requires_grad})
    return output, {name: tensor.detach() for name, tensor in tensors.items()}


def _gradients(outputs: list[Tensor], leaves: dict[str, Tensor]) -> dict[str, Tensor]:
    outputs = [output for output in outputs if output.requires_grad]
    if not outputs or not leaves:
        raise OptionError("backward=True needs an output that depends on a parameter or input that requires grad.")
    with torch.autocast(outputs[0].device.type, enabled=False) if _autocast(outputs[0]) else nullcontext():
        gradients = torch.autograd.grad(outputs, list(leaves.values()), random_signs(outputs), materialize_grads=True)
    return {f"{name}.grad": gradient for name, gradient in zip(leaves, gradients, strict=True)}


def _autocast(tensor: Tensor) -> torch.dtype | None:
    kind = tensor.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


def _epsilon(tensors: list[Tensor]) -> float:
    """Returns the epsilon of the coarsest format in which the model computes. Narrower ones only store weights."""
    dtypes = [dtype for tensor in tensors for dtype in (tensor.dtype, _autocast(tensor)) if dtype]
    return max((torch.finfo(kind).eps for kind in dtypes if kind.is_floating_point and kind.itemsize > 1), default=0)


def _errors(
    got: dict[str, Tensor], eager: dict[str, Tensor], exact: dict[str, Tensor], factor: float, epsilon: float
) -> dict[str, Error]:
    __tracebackhide__ = True
    if got.keys() != eager.keys():
        raise AssertionError(f"The compiled model returned {list(got)}, and eager {list(eager)}.")
    errors = {}
    for name, ours in got.items():
        theirs = eager[name]
        truth = exact[name]
        if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
            raise AssertionError(f"{name} is {ours.dtype} {ours.shape}, and in eager {theirs.dtype} {theirs.shape}.")
        if truth.shape != ours.shape:
            raise OptionError(f"The shape of {name} depends on precision, so it can't be compared with float64.")
        if not (ours.is_floating_point() or ours.is_complex()):
            if wrong := int(((ours != theirs) & (ours != truth)).sum()):
                raise AssertionError(f"{wrong} elements of {name} are neither eager's nor the float64 run's.")
            continue
        ours, theirs, truth = (_widened(tensor) for tensor in (ours, theirs, truth))
        finite = theirs.isfinite() & truth.isfinite()
        # Eager may overflow between operators, where a fused kernel keeps float32.
        agrees = ours.isclose(theirs, 0, 0, equal_nan=True) | ours.isclose(truth, epsilon**0.5, 0, equal_nan=True)
        if wrong := int(torch.where(finite, ~ours.isfinite(), ~agrees).sum()):
            raise AssertionError(f"{name} has infinities or NaNs that differ from eager's, in {wrong} elements.")
        ours, theirs, truth = (tensor[finite] for tensor in (ours, theirs, truth))
        # Eager can be lucky with a few numbers, such as a loss, so one rounding of one element is let off.
        luck = epsilon * rms(truth) / math.sqrt(max(truth.numel(), 1))
        errors[name] = Error(rms(ours - truth), rms(theirs - truth), factor * rms(theirs - truth) + luck)
    return errors


def _widened(tensor: Tensor) -> Tensor:
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).to_dense().double()


def _worst(errors: Mapping[str, Error]) -> list[str]:
    names = sorted(errors, key=lambda name: -errors[name].compiled / (errors[name].allowed or math.ulp(0)))
    more = [f"  and {len(names) - _WORST_SHOWN} more"] if len(names) > _WORST_SHOWN else []
    return [*(f"  {name}: {errors[name]}" for name in names[:_WORST_SHOWN]), *more]
