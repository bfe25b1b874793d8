"""Finds the activations that a kernel may approximate, because their results are rounded to 16 bits.

Spelling doesn't matter, since values are compared as polynomials. `F.gelu(x, approximate="tanh")` and
`0.5 * x * (1 + tanh(x * 0.798 * (1 + 0.0447 * x * x)))` are both `x * sigmoid(1.596 x + 0.0714 x**3)`. The roundings
between the operators of such a hand-written form are left out. Those of `x` and of the result stay.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from functools import lru_cache

from ..ir import DType, Op, Program
from ..ir.program import number

FUNCTIONS = ("erf", "exp", "tanh")  # every activation is built around one of these
_16_BITS = (DType.F16, DType.BF16)
_ALGEBRA = ("add", "sub", "mul", "div", "cast")
_MOST_STEPS = 24  # from x to the function, or from there to the result
_COEFFICIENTS = 2.0**-16, 2.0**8  # within these sizes, no step overflows f32 unless the result saturates


class Curve(Enum):
    SIGMOID = auto()
    NORMAL_CDF = auto()
    TANH = auto()


_COSTS = {Curve.SIGMOID: 4, Curve.NORMAL_CDF: 10, Curve.TANH: 9}


@dataclass(frozen=True)
class Activation:
    """`scale * curve(linear * x + cubic * x**3)`, which is also multiplied by `x` if it is `gated`."""

    curve: Curve
    x: int
    linear: float
    cubic: float
    scale: float
    gated: bool

    @property
    def cost(self) -> int:
        """The instructions for each element, roughly."""
        return _COSTS[self.curve] + 2 * bool(self.cubic) + (self.scale != 1) + self.gated


# Each term's coefficient, by its power of x and its other factor: none, the function `f`, or `1 / (1 + f)`.
_Polynomial = dict[tuple[int, str], float]
_F = "f"
_LOGISTIC = "1 / (1 + f)"
_Users = Mapping[int, set[int | None]]  # None stands for a use outside the program


@lru_cache(maxsize=256)
def find_activations(program: Program, results: frozenset[int] = frozenset()) -> Mapping[int, Activation]:
    """Returns each activation under its f32 value. `results` are the values that are used outside the program."""
    users: dict[int, set[int | None]] = defaultdict(set, {value: {None} for value in results})
    for value, op in enumerate(program):
        for arg in op.args:
            users[arg].add(value)
    found = {}
    for function, op in enumerate(program):
        if op.kind in FUNCTIONS and op.dtype is DType.F32 and not op.exact:
            readings = [reading for x in _sources(program, function) for reading in _read(program, function, x, users)]
            if readings:
                value, activation = max(readings, key=lambda reading: reading[1].gated)  # the first of equals
                found[value] = activation
    return found


def _sources(program: Program, function: int) -> Iterator[int]:
    """Yields the function's argument, and then each earlier value that the argument may be a polynomial of."""
    (value,) = program[function].args
    for _ in range(_MOST_STEPS):
        op = program[value]
        if op.dtype is DType.F32:
            yield value
        variables = [arg for arg in op.args if program[arg].kind != "constant"]
        if op.kind not in _ALGEBRA or not variables:
            return
        value = variables[0]


def _dependants(function: int, users: _Users) -> list[int]:
    """Returns the function's value, its only user, that one's only user, and so on."""
    values = [function]
    while len(values) < _MOST_STEPS and len(users[values[-1]]) == 1:
        (user,) = users[values[-1]]
        if user is None:
            break
        values.append(user)
    return values


def _read(program: Program, function: int, x: int, users: _Users) -> Iterator[tuple[int, Activation]]:
    """Yields the values after the function that are activations of `x`, up to the first gated one."""
    dependants = _dependants(function, users)
    polynomials = _polynomials(program, x, function, dependants[-1])
    argument = polynomials.get(program[function].args[0], {})
    linear = argument.get((1, ""), 0)
    cubic = argument.get((3, ""), 0)
    if not linear or linear * cubic < 0 or not argument.keys() <= {(1, ""), (3, "")}:
        return
    for value in dependants:
        activation = _activation(program[function].kind, polynomials.get(value, {}), x, linear, cubic)
        if activation and _ends_in_16_bits(program, value, users):
            yield value, activation
        if activation and activation.gated:
            return


def _activation(kind: str, terms: _Polynomial, x: int, linear: float, cubic: float) -> Activation | None:
    """Returns the activation that has these terms. A coefficient above 1 might overflow in eager, and not here."""
    size = next(iter(terms.values()), 0)
    if not 0 < abs(size) <= 1:
        return None
    if kind == "exp" and terms in ({(0, _LOGISTIC): size}, {(1, _LOGISTIC): size}):
        return Activation(Curve.SIGMOID, x, -linear, -cubic, size, gated=(1, _LOGISTIC) in terms)
    if kind == "tanh" and terms == {(0, _F): size}:
        return Activation(Curve.TANH, x, linear, cubic, size, gated=False)
    if kind == "exp" or terms != {(1, ""): size, (1, _F): size}:
        return None
    if kind == "tanh":  # 1 + tanh(u) = 2 * sigmoid(2 * u)
        return Activation(Curve.SIGMOID, x, 2 * linear, 2 * cubic, 2 * size, gated=True)
    slope = math.sqrt(2) * linear  # 1 + erf(u) = 2 * cdf(sqrt(2) * u)
    slope = 1 if math.isclose(slope, 1, rel_tol=2**-23) else slope
    return Activation(Curve.NORMAL_CDF, x, slope, math.sqrt(2) * cubic, 2 * size, gated=True)


def _ends_in_16_bits(program: Program, value: int, users: _Users) -> bool:
    """Says whether an f32 is only ever multiplied and rounded to 16 bits. A sum might magnify its relative error."""
    reached = {value}
    for later in range(value, len(program)):
        op = program[later]
        if later not in reached or (later != value and op.kind == "cast" and op.dtype in _16_BITS):
            continue
        if op.dtype is not DType.F32 or (later != value and op.kind != "mul") or None in users[later]:
            return False
        if not users[later]:
            return False
        reached |= {user for user in users[later] if user is not None}
    return True


def _polynomials(program: Program, x: int, function: int, last: int) -> dict[int, _Polynomial]:
    """Returns the values up to `last` that are polynomials of `x` and the function, but for roundings to x's type."""
    source = program[program[x].args[0]].dtype if program[x].kind == "cast" else None
    types = (DType.F32, source) if source in _16_BITS else (DType.F32,)
    known: dict[int, _Polynomial] = {x: {(1, ""): 1}, function: {(0, _F): 1}}
    least, most = _COEFFICIENTS
    for value, op in enumerate(program[: last + 1]):
        if value in known or op.dtype not in types or not all(arg in known for arg in op.args):
            continue
        terms = _polynomial(op, [known[arg] for arg in op.args])
        if terms and all(power <= 3 and least <= abs(size) <= most for (power, _), size in terms.items()):
            known[value] = terms
    return known


def _polynomial(op: Op, args: list[_Polynomial]) -> _Polynomial | None:
    """Applies an op to polynomials. No two terms may merge, since infinities would not cancel as they do."""
    if op.kind == "constant":
        return {(0, ""): number(op)}
    if op.kind not in _ALGEBRA:
        return None
    if op.kind == "cast":
        return args[0]
    left, right = args
    if op.kind == "sub":
        right = {term: -size for term, size in right.items()}
    if op.kind in ("add", "sub"):
        return None if left.keys() & right.keys() else left | right
    if op.kind == "div":
        if right == {(0, ""): 1, (0, _F): 1}:
            right = {(0, _LOGISTIC): 1}
        elif right.keys() == {(0, "")}:
            right = {(0, ""): 1 / right[0, ""]}
        else:
            return None
    product = {
        (power + other_power, factor or other_factor): size * other_size
        for (power, factor), size in left.items()
        for (other_power, other_factor), other_size in right.items()
        if not (factor and other_factor)
    }
    return product if len(product) == len(left) * len(right) else None
