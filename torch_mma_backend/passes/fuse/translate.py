"""ATen's pointwise operators as programs, with eager's promotion, rounding and NaNs.

Like eager, every operator computes 16-bit floats in f32 and rounds its result once.

An ATen operator that has a row of the same name in `ir/operators.py` needs nothing here.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch.fx import Node

from ...analysis.activations import FUNCTIONS
from ...ir import Access, Builder, DType, IndexMap, Memory, Op, Takes
from ...ir.operators import OPERATORS
from ..graph.nodes import (
    EXACT,
    argument,
    aten_name,
    dtype_of,
    fake,
    is_data_dependent,
    known_dtype,
    positional,
    static_float,
)
from ..graph.scope import Scope

_BITWISE = {f"{prefix}_{kind}": kind for prefix in ("bitwise", "logical") for kind in ("and", "or", "xor", "not")}
SHIFTS = {"bitwise_left_shift": "shl", "__lshift__": "shl", "bitwise_right_shift": "shr", "__rshift__": "shr"}
_EXTREMES = {"maximum": "maximum", "minimum": "minimum", "clamp_min": "maximum", "clamp_max": "minimum"}
_ROUND_SCALARS = ("fmod", "remainder", "pow")  # in eager, `x % 0.1` divides by 0.1 as x's type holds it
_QUANTISED_FROM = (DType.F16, DType.BF16, DType.F32)
SOURCES = ("full", "scalar_tensor", "iota")
# The operators that are written here in terms of the table's, and the result types for which that is right.
_COMPOSED = {
    **dict.fromkeys(("round", "reciprocal", "sigmoid", "remainder"), Takes.FLOATS),
    **dict.fromkeys(("neg", "relu", "sign", "fma", "clamp", *SHIFTS), Takes.NUMBERS),
    **dict.fromkeys((*_BITWISE, *_EXTREMES, *SOURCES), Takes.ANY),
    **dict.fromkeys(("add", "mul", "isnan", "isinf", "clone", "copy", "convert_element_type"), Takes.ANY),
}


def compute_type(dtype: DType) -> DType:
    return DType.F32 if dtype.is_float and dtype.bits < 32 else dtype


def can_translate(node: Node) -> bool:
    """Whether `Translation` can take the node."""
    name, dtype = aten_name(node), dtype_of(node)
    if dtype is None or (dtype.is_fp8 and name != "clone") or "unbacked_bindings" in node.meta:
        return False
    takes = _COMPOSED.get(name) or (OPERATORS[name].takes if name in OPERATORS else None)
    if not takes or not takes.includes(dtype) or argument(node, "rounding_mode") or argument(node, "decimals"):
        return False
    if name == "copy" and not isinstance(fake(node.args[1]) if isinstance(node.args[1], Node) else None, torch.Tensor):
        return False
    if name == "iota":
        return all(isinstance(argument(node, parameter), int) for parameter in ("start", "step"))
    arguments = node.args[1:] if name == "full" else (*node.args, node.kwargs.get("alpha"))
    return all(map(_is_operand, arguments))


def is_fp8_cast(node: Node, scope: Scope) -> bool:
    """Whether it quantises to an fp8 type that the target converts. `Translation` takes those that have no infinity."""
    dtype = dtype_of(node)
    if aten_name(node) != "convert_element_type" or dtype not in (DType.E4M3, DType.E4M3FNUZ):
        return False
    target = scope.settings.targets.get(fake(node).device)
    return bool(dtype and target and target.arch.converts(dtype)) and dtype_of(node.args[0]) in _QUANTISED_FROM


@cache
def _least_nan(dtype: DType) -> float | None:
    """Return the least size that eager converts to an fp8 NaN, if there is one. Triton's conversion saturates."""
    largest = torch.finfo(dtype.torch).max
    halfway = torch.tensor(largest + 2 ** (math.floor(math.log2(largest)) - 4), dtype=torch.float32, device="cpu")
    sizes = halfway, halfway.nextafter(2 * halfway)
    return next((size.item() for size in sizes if size.to(dtype.torch).float().isnan()), None)


def literal(given: Any) -> Any:
    """Return the number that an argument is, if it is a float made of sizes that are all static by now."""
    is_float = isinstance(given, Node) and isinstance(fake(given), torch.SymFloat)
    return number if is_float and (number := static_float(fake(given))) is not None else given


def _is_operand(given: object) -> bool:
    if not isinstance(given := literal(given), Node):
        return not isinstance(given, complex) and not (isinstance(given, int) and abs(given) >= 2**63)
    if isinstance(fake(given), torch.SymInt):
        return not is_data_dependent(given)
    return dtype_of(given) is not None


class Translation:
    """Turns one pointwise node into operations of a program. `read` gives the value of a tensor argument."""

    def __init__(self, node: Node, scope: Scope, builder: Builder, read: Callable[[Node], int]) -> None:
        self.node = node
        self.scope = scope
        self.builder = builder
        self.read = read
        self.dtype = known_dtype(node)
        self.apply = builder.apply

    def result(self, index_map: IndexMap) -> int:
        return self.builder.cast(self._compute(aten_name(self.node), index_map), self.dtype)

    def _operand(self, given: Any, dtype: DType | None = None, *, rounded: bool = False) -> int:
        """Read an argument, promoted to `dtype`. Arithmetic takes a scalar at full precision; the rest round it."""
        builder, dtype = self.builder, dtype or self.dtype
        given = literal(given)
        is_scalar = not isinstance(given, Node) or isinstance(fake(given), torch.SymInt) or fake(given).dim() == 0
        via = compute_type(dtype) if is_scalar and not rounded else dtype
        if not isinstance(given, Node):
            found = builder.constant(given, via)
        elif isinstance(fake(given), torch.SymInt):
            found = builder.add(Op("size", DType.I64, size=self.scope.symbols.size(fake(given))))
        else:
            found = self.read(given)
        found = builder.cast(builder.cast(found, via), compute_type(dtype))
        if builder.ops[found].kind == "constant" and builder.ops[found].literal == "-0.0":
            return self.apply("mul", self._like(0, found), self._like(-1, found))  # Triton reads the literal as 0
        return found

    def _bounded(self, kind: str, x: int, limit: Any) -> int:
        """Apply a bound. A size beyond an integer type, on the side where it can't bind, must not wrap into it."""
        if limit is None:
            return x
        is_size = isinstance(limit, Node) and isinstance(fake(limit), torch.SymInt)
        if not is_size or self.dtype.is_float or (self.dtype, kind) == (DType.U8, "maximum"):
            return self.apply(kind, x, self._operand(limit))
        wide = self.apply(kind, self.builder.cast(x, DType.I64), self._operand(limit, DType.I64))
        return self.builder.cast(wide, self.dtype)

    def _compute(self, name: str, index_map: IndexMap) -> int:
        args = positional(self.node)
        if name in ("clone", "convert_element_type", "copy"):
            source = self.read(args[1 if name == "copy" else 0])  # a copy takes only its layout from its first argument
            return self._quantised(source) if self.dtype.is_fp8 and name != "clone" else source
        if name == "iota":
            return self._iota(index_map)
        if name in SOURCES:
            return self._operand(args[1 if name == "full" else 0], rounded=True)
        if (result := self._logical(name, args)) is not None:
            return result
        if name == "pow" and isinstance(args[1], int | float):
            return self._power(self._operand(args[0]), args[1])
        arity = OPERATORS[name].arity if name in OPERATORS else len(args)
        return self._arithmetic(name, *(self._operand(arg, rounded=name in _ROUND_SCALARS) for arg in args[:arity]))

    def _logical(self, name: str, args: tuple[Any, ...]) -> int | None:
        """Translate a comparison, a selection, a clamp, or an operator on bits or bools. Any other gives None."""
        apply, operand = self.apply, self._operand
        if name in OPERATORS and OPERATORS[name].is_test:
            return self._test(name, *(operand(arg, self._promoted(args), rounded=True) for arg in args))
        if name in ("isnan", "isinf"):
            x = operand(args[0], DType.F64 if dtype_of(args[0]) is DType.F64 else DType.F32)
            if name == "isnan":
                return self._test("ne", x, x)
            return self._test("eq", apply("abs", x), self._like(math.inf, x))
        if name in _BITWISE:
            return apply(_BITWISE[name], *map(operand, args))
        if name == "where":
            return apply("where", operand(args[0], DType.BOOL), *(operand(arg, rounded=True) for arg in args[1:]))
        if name == "clamp" or (name in ("clamp_min", "clamp_max") and self.dtype is not DType.BOOL):
            above = self._bounded("maximum", operand(args[0]), argument(self.node, "min"))
            return self._bounded("minimum", above, argument(self.node, "max"))
        if self.dtype is not DType.BOOL:
            return None
        if (alpha := argument(self.node, "alpha")) not in (None, 1):
            return apply("or", operand(args[0]), apply("and", operand(args[1]), operand(alpha)))
        return apply("or" if _EXTREMES.get(name, name) in ("add", "maximum") else "and", *map(operand, args))

    def _arithmetic(self, name: str, x: int, *rest: int) -> int:
        apply = self.apply
        like = self._like
        test = self._test
        match name:
            case "add" | "sub":
                alpha = argument(self.node, "alpha")
                return apply(name, x, rest[0] if alpha in (None, 1) else apply("mul", rest[0], self._operand(alpha)))
            case "neg":
                return apply("mul", x, like(-1, x))  # unlike 0 - x, this turns 0 into -0
            case "relu":
                return apply("maximum", x, like(0, x))
            case "reciprocal":
                return apply("div", like(1, x), x)
            case "sigmoid":
                exponential = self._function("exp", apply("mul", x, like(-1, x)))
                return apply("div", like(1, x), apply("add", exponential, like(1, x)))
            case "sign":
                above, below = (
                    self.builder.cast(test(kind, x, like(0, x)), self.builder.dtype(x)) for kind in ("gt", "lt")
                )
                return apply("sub", above, below)
            case "round":
                # Adding a number whose last bit is worth 1 rounds to even. Not every libdevice has rint.
                big, size = like(2.0 ** (52 if self.dtype is DType.F64 else 23), x), apply("abs", x)
                whole = apply("where", test("lt", size, big), apply("sub", apply("add", size, big), big), size)
                otherwise = apply("where", test("gt", x, like(0, x)), whole, x)  # a zero keeps its sign
                return apply("where", test("lt", x, like(0, x)), apply("mul", whole, like(-1, x)), otherwise)
            case "fma":
                return apply("add", apply("mul", x, rest[0]), rest[1])
            case "remainder":
                left, zero = apply("fmod", x, rest[0]), like(0, x)
                is_inexact = test("ne", left, zero)
                wrong = apply("and", is_inexact, apply("xor", test("lt", left, zero), test("lt", rest[0], zero)))
                return apply("where", wrong, apply("add", left, rest[0]), left)
        if name in SHIFTS:
            return self._shift(SHIFTS[name], x, rest[0])
        return self._function(name, x) if name in FUNCTIONS else apply(_EXTREMES.get(name, name), x, *rest)

    def _function(self, kind: str, x: int) -> int:
        """Apply a function that activations are built around, and note whether it must keep Inductor's bits."""
        exact = EXACT in self.node.meta or self.scope.settings.rounds_as_eager
        return self.builder.add(Op(kind, self.builder.dtype(x), (x,), exact=exact))

    def _quantised(self, x: int) -> int:
        x = self.builder.cast(x, DType.F32)
        if (least := _least_nan(self.dtype)) is None:
            return x
        too_large = self._test("ge", self.apply("abs", x), self._like(least, x))
        return self.apply("where", too_large, self._like(math.nan, x), x)

    def _shift(self, kind: str, x: int, by: int) -> int:
        """Shift as eager does, where a shift past the width leaves 0 or the sign."""
        apply = self.apply
        width = self.dtype.bits
        amount = self.builder.ops[by]
        if amount.kind == "constant" and 0 <= int(str(amount.literal)) < width:
            return apply(kind, x, by)
        valid = apply("and", self._test("ge", by, self._like(0, x)), self._test("lt", by, self._like(width, x)))
        shifted = apply(kind, x, apply("where", valid, by, self._like(width - 1, x)))
        leaves_sign = kind == "shr" and self.dtype is not DType.U8
        return shifted if leaves_sign else apply("where", valid, shifted, self._like(0, x))

    def _power(self, x: int, exponent: float) -> int:
        """Raise to a constant power, with the special cases that eager has."""
        apply = self.apply
        if exponent in (0.5, -0.5):
            return apply("sqrt" if exponent > 0 else "rsqrt", x)
        if exponent not in (1, 2, 3, -1, -2):
            return apply("pow", x, self._operand(exponent, rounded=True))
        power = x
        for _ in range(int(abs(exponent)) - 1):
            power = apply("mul", power, x)
        return power if exponent > 0 else apply("div", self._like(1, x), power)

    def _iota(self, index_map: IndexMap) -> int:
        start, step = (argument(self.node, name) for name in ("start", "step"))
        index = position(self.builder, index_map, DType.I64)
        index = index if step == 1 else self.apply("mul", index, self._like(step, index))
        return index if start == 0 else self.apply("add", index, self._like(start, index))

    def _like(self, number: float, other: int) -> int:
        return self.builder.constant(number, self.builder.dtype(other))

    def _test(self, kind: str, left: int, right: int) -> int:
        return self.apply(kind, left, right, dtype=DType.BOOL)

    @staticmethod
    def _promoted(args: tuple[Any, ...]) -> DType:
        values = (fake(arg) if isinstance(arg, Node) else arg for arg in args)
        dtype = DType.of(torch.result_type(*(1 if isinstance(value, torch.SymInt) else value for value in values)))
        assert dtype
        return DType.I8 if dtype is DType.BOOL else dtype


def position(builder: Builder, index_map: IndexMap, dtype: DType) -> int:
    """Return the index along an index map's one dimension."""
    access = Access.of(index_map, (1,))
    if not access.terms:
        return builder.constant(access.offset, dtype)
    return builder.add(Op("position", dtype, memory=Memory("", access)))
