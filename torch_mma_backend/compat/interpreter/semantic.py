"""Triton's typing rules. They take most of an interpreted operation's time, so their answers are remembered."""

from collections.abc import Callable, Hashable
from typing import Any

import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from torch_mma_backend.compat.interpreter.builder import BUILDER, Operations, broadcast

Conversion = Callable[[Any], tl.tensor]

_FORMATS_ARE_CONSTEXPRS = not hasattr(InterpreterBuilder, "create_dot_scaled")  # Triton 3.6


def _identity(operand: Any) -> str:
    """Return all that the rules read: a tensor's type, whose name spells out its shape, or a literal's value."""
    return operand.type.name if isinstance(operand, tl.tensor) else f"{type(operand).__name__} {operand!r}"


class Semantic(TritonSemantic):
    """Triton judges each combination of operands once. Later ones are converted as that one was."""

    def __init__(self, builder: Operations) -> None:
        super().__init__(builder)
        self._conversions: dict[Hashable, tuple[Conversion, Conversion]] = {}

    def binary_op_type_checking_impl(self, lhs: Any, rhs: Any, *flags: bool, **named: bool) -> tuple[Any, Any]:
        key = (_identity(lhs), _identity(rhs), flags, *named.items())
        if key not in self._conversions:
            self._remember(key, lhs, rhs, *super().binary_op_type_checking_impl(lhs, rhs, *flags, **named))
        left, right = self._conversions[key]
        return left(lhs), right(rhs)

    def broadcast_impl_value(self, lhs: tl.tensor, rhs: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
        if lhs.shape is rhs.shape:  # Interpreted tensors of one shape share the object.
            return lhs, rhs
        key = (lhs.type.name, rhs.type.name)
        if key not in self._conversions:
            self._remember(key, lhs, rhs, *super().broadcast_impl_value(lhs, rhs))
        left, right = self._conversions[key]
        return left(lhs), right(rhs)

    def _remember(self, key: Hashable, lhs: Any, rhs: Any, left: tl.tensor, right: tl.tensor) -> None:
        self._conversions[key] = self._conversion(lhs, left), self._conversion(rhs, right)

    def _conversion(self, operand: Any, converted: tl.tensor) -> Conversion:
        if not isinstance(operand, tl.tensor):
            return lambda _: converted
        if operand.type.name == converted.type.name:
            return lambda x: x
        kind, dtype, shape = converted.type, converted.dtype, converted.handle.data.shape

        def convert(x: tl.tensor) -> tl.tensor:
            data = self.cast(x, dtype).handle.data
            if data.shape != shape:
                data = broadcast(data[(None,) * (len(shape) - data.ndim)], shape)
            return tl.tensor(TensorHandle(data, dtype), kind)

        return convert

    def cast(self, input: tl.tensor, dst_ty: tl.dtype, fp_downcast_rounding: str | None = None) -> tl.tensor:
        return input if input.dtype is dst_ty else super().cast(input, dst_ty, fp_downcast_rounding)

    def dot_scaled(
        self, a: Any, a_scale: Any, a_format: Any, b: Any, b_scale: Any, b_format: Any, *rest: Any
    ) -> tl.tensor:
        if _FORMATS_ARE_CONSTEXPRS:
            a_format, b_format = tl.constexpr(a_format), tl.constexpr(b_format)
        return super().dot_scaled(a, a_scale, a_format, b, b_scale, b_format, *rest)

    def device_assert(self, condition: Any, message: str, mask: Any = None) -> None:
        super().device_assert(self.to_tensor(condition), message, mask)


SEMANTIC = Semantic(BUILDER)
