"""Recognises activations by their values, so that it doesn't matter how a program spells one.

`x / (1 + exp(-x))`, `x * sigmoid(x)` and `x / 2 * (1 + tanh(x / 2))` agree at every sample, so all three are SiLU.
"""

from collections.abc import Callable, Iterator
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from ...ir import Op, Program
from ...ir.operators import OPERATORS
from ...ir.program import needed, number

_SAMPLES = (-6.0, -3.1, -1.3, -0.4, 0.3, 0.9, 2.2, 4.5, 7.5, 40.0, 1e4)
_TOLERANCE = 4e-3  # enough for constants in bf16 and for GELU's tanh form, and a fifth of QuickGELU's distance from it
_CURVES: dict[str, Callable[[Tensor], Tensor]] = {
    "ReLU": F.relu,
    "ReLU6": F.relu6,
    "squared ReLU": lambda x: F.relu(x) ** 2,
    "SiLU": F.silu,
    "GELU": F.gelu,
    "QuickGELU": lambda x: x * torch.sigmoid(1.702 * x),
    "Mish": F.mish,
    "hardswish": F.hardswish,
    "ELU": F.elu,
    "softplus": F.softplus,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}


def find_curves(program: Program, *, is_gradient: bool) -> Iterator[tuple[str, int, set[int]]]:
    """Yields each activation's name, its result, and the values that compute it from its input."""
    taken: set[int] = set()
    for x, op in enumerate(program):
        if x in taken or op.kind == "constant" or not op.dtype.is_float:
            continue
        values = _values(program, x, is_gradient)
        names = {value: name for value, y in values.items() if value != x and (name := _name(y, is_gradient))}
        parts = {value: {part for part in needed(program, [value]) if part in values} - {x} for value in names}
        for value, name in names.items():
            if not any(value in parts[other] for other in names if other != value):
                taken |= parts[value] - {value}
                yield name, value, parts[value]


@cache
def _samples() -> Tensor:
    return torch.tensor(_SAMPLES, dtype=torch.float64, device="cpu")


def _values(program: Program, x: int, is_gradient: bool) -> dict[int, Tensor]:
    """Computes all that follows from `x` and constants alone, at the samples. An incoming gradient counts as 1."""
    known = {x: _samples()}

    def argument(op: Op, place: int) -> Tensor | None:
        source = program[op.args[place]]
        if source.kind == "constant":
            return torch.full_like(
                _samples(), number(source), dtype=None if source.dtype.is_float else source.dtype.torch
            )
        is_scaled = is_gradient and (op.kind == "mul" or (op.kind == "where" and place > 0))
        return known.get(op.args[place], torch.ones_like(_samples()) if is_scaled else None)

    for value, op in list(enumerate(program))[x + 1 :]:
        if known.keys().isdisjoint(op.args):
            continue
        args = [argument(op, place) for place in range(len(op.args))]
        if op.kind == "cast" and op.dtype.is_float and not op.dtype.is_fp8:
            known[value] = known[op.args[0]].double()
        elif op.kind in OPERATORS and all(arg is not None for arg in args):
            known[value] = OPERATORS[op.kind].reference(*args)
    return known


def _name(y: Tensor, is_gradient: bool) -> str | None:
    x = _samples()
    if not y.is_floating_point():
        return None
    candidates = [*_known_values(is_gradient)]
    if 0 < (slope := float(y[0] / x[0])) < 0.5:
        candidates.append(("leaky ReLU", F.leaky_relu(x, slope)))
    if 1 < (cap := float(y[-1])) < 1000:
        candidates.append(("soft cap", cap * torch.tanh(x / cap)))
    return next((name for name, want in candidates if torch.allclose(y, want, _TOLERANCE, _TOLERANCE)), None)


@cache
def _known_values(with_gradients: bool) -> list[tuple[str, Tensor]]:
    x = _samples()
    found = [(name, curve(x)) for name, curve in _CURVES.items()]
    if with_gradients:
        found += [(f"{name}'s gradient", (curve(x + 1e-5) - curve(x - 1e-5)) / 2e-5) for name, curve in _CURVES.items()]
        found += [("sigmoid's gradient", x * (1 - x)), ("tanh's gradient", 1 - x * x)]  # autograd saves their results
    return found
