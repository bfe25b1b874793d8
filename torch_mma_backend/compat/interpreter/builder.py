"""The operations of Triton's interpreter, corrected to give a GPU's results."""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partialmethod
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton._C.libtriton import ir
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from torch_mma_backend.compat.interpreter import numerics
from torch_mma_backend.compat.interpreter.numerics import STORAGE, decode, encode, to_float64
from torch_mma_backend.errors import MmaError

Operation = Callable[..., np.ndarray]

# Above this many multiplications OpenBLAS starts threads, which only spin on something as small as a tile.
_ONE_THREAD = 1 << 18


class CheckedMemory:
    """The storages that one launch may touch. Loads and stores are made in place, and checked against them."""

    def __init__(self) -> None:
        self._spans: list[tuple[int, int]] = []
        self._views: dict[tuple[int, int, np.dtype], np.ndarray] = {}

    def add(self, tensor: torch.Tensor) -> None:
        if not tensor.is_cpu:
            raise MmaError(f"Triton's interpreter takes CPU tensors, not one on {tensor.device}.")
        storage = tensor.untyped_storage()
        self._spans.append((storage.data_ptr(), storage.nbytes()))

    def load(self, addresses: np.ndarray, dtype: np.dtype) -> np.ndarray:
        result = np.empty(addresses.shape, dtype)
        for view, indices, lanes in self._locate(addresses, dtype, "load"):
            if lanes is None:
                return view.take(indices)
            result[lanes] = view.take(indices)
        return result

    def store(self, addresses: np.ndarray, values: np.ndarray) -> None:
        for view, indices, lanes in self._locate(addresses, values.dtype, "store"):
            view[indices] = values if lanes is None else values[lanes]

    def _locate(
        self, addresses: np.ndarray, dtype: np.dtype, access: str
    ) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray | None]]:
        """Yield, for each storage that is touched, its elements, the indices, and which lanes (None for all)."""
        width, left = dtype.itemsize, None
        while addresses.size and (left is None or left.any()):
            first = addresses.item(0 if left is None else int(left.argmax()))
            span = next((s for s in self._spans if s[0] <= first <= s[0] + s[1] - width), None)
            if span is None or (first - span[0]) % width:
                problem = "is misaligned" if span else "lies outside every argument's storage"
                raise MmaError(f"An unmasked {width}-byte {access} at {first:#x} {problem}.")
            view = self._view(*span, dtype)
            # An address below the storage wraps to a huge index, so one comparison checks both ends.
            indices = addresses - np.uint64(span[0])
            indices >>= width.bit_length() - 1
            if left is None and indices.max() < view.size:
                yield view, indices.view(np.int64), None
                return
            inside = indices < view.size
            lanes, left = (inside, ~inside) if left is None else (inside & left, left & ~inside)
            yield view, indices[lanes].view(np.int64), lanes

    def _view(self, start: int, size: int, dtype: np.dtype) -> np.ndarray:
        key = (start, size, dtype)
        if key not in self._views:
            shape = (size // dtype.itemsize,)
            interface = {"data": (start, False), "shape": shape, "typestr": dtype.str, "version": 3}
            self._views[key] = np.asarray(SimpleNamespace(__array_interface__=interface))
        return self._views[key]


def _values(handle: TensorHandle) -> np.ndarray:
    return decode(handle.data, handle.dtype.name)


def _wide(handle: TensorHandle) -> np.ndarray:
    return to_float64(handle.data, handle.dtype.name)


def _rounded(values: np.ndarray, dtype: tl.dtype) -> TensorHandle:
    return TensorHandle(encode(values, dtype.name), dtype)


def broadcast(data: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Do what np.broadcast_to does between equal ranks, at a fraction of its fixed cost."""
    if not data.flags.c_contiguous:
        return np.broadcast_to(data, shape)
    strides = [0 if size == 1 else stride for size, stride in zip(data.shape, data.strides, strict=True)]
    return np.ndarray(shape, data.dtype, data, 0, strides)


def _sizes(shape: Sequence[Any]) -> tuple[int, ...]:
    return tuple([getattr(size, "value", size) for size in shape])


class Operations(InterpreterBuilder):
    """Runs Triton's IR operations in numpy. The trailing arguments that it ignores are cache hints."""

    def __init__(self) -> None:
        super().__init__()
        precisions = ("tf32", "tf32x3", "ieee", "bf16x3", "bf16x6")
        self.options: Any = replace(
            self.options, sanitize_overflow=False, debug=True, allowed_dot_input_precisions=precisions
        )
        self.memory = CheckedMemory()

    def get_bf16(self, value: float) -> TensorHandle:
        """Triton's compiler reads a bf16 literal back from a text with six decimals, so 1e-7 becomes 0."""
        return _rounded(np.array([float(f"{value:.6f}")], np.float32), tl.bfloat16)

    def get_null_value(self, dtype: tl.dtype) -> TensorHandle:
        return TensorHandle(np.zeros(1, STORAGE[dtype.scalar.name]), dtype.scalar)

    def get_all_ones_value(self, dtype: tl.dtype) -> TensorHandle:
        return TensorHandle(~self.get_null_value(dtype).data, dtype.scalar)

    def cast_impl(self, source: TensorHandle, dtype: tl.dtype) -> TensorHandle:
        return _rounded(_values(source), dtype.scalar)

    def create_bitcast(self, source: TensorHandle, dtype: tl.dtype) -> TensorHandle:
        scalar = dtype.scalar
        return TensorHandle(source.data.view(np.uint64 if scalar.is_ptr() else STORAGE[scalar.name]), scalar)

    def create_fp_to_fp(self, source: TensorHandle, dtype: tl.dtype, rounding: object) -> TensorHandle:
        if rounding is not None and rounding == ir.ROUNDING_MODE.RTZ:
            return TensorHandle(numerics.encode_toward_zero(_values(source), dtype.scalar.name), dtype.scalar)
        return self.cast_impl(source, dtype)

    def unary_op(self, operand: TensorHandle, operation: Operation) -> TensorHandle:
        return _rounded(operation(_values(operand)), operand.dtype)

    def binary_op(self, lhs: TensorHandle, rhs: TensorHandle, operation: Operation) -> TensorHandle:
        if lhs.dtype.name == "int1" and operation in (np.add, np.subtract):
            operation = np.bitwise_xor
        result = operation(_values(lhs), _values(rhs))
        return TensorHandle(result, tl.int1) if result.dtype.kind == "b" else _rounded(result, lhs.dtype)

    create_minnumf = partialmethod(binary_op, operation=np.fmin)
    create_maxnumf = partialmethod(binary_op, operation=np.fmax)
    create_erf = partialmethod(unary_op, operation=numerics.erf)

    def create_clampf(self, x: TensorHandle, low: TensorHandle, high: TensorHandle, nan: object) -> Any:
        drops_nan = nan == ir.PROPAGATE_NAN.NONE
        above: Any = np.fmax if drops_nan else np.maximum
        below: Any = np.fmin if drops_nan else np.minimum
        return self.binary_op(self.binary_op(x, low, above), high, below)

    def create_fma(self, x: TensorHandle, y: TensorHandle, z: TensorHandle) -> TensorHandle:
        if z.dtype.name == "fp64":
            return TensorHandle(numerics.fma64(x.data, y.data, z.data), z.dtype)
        return _rounded(_wide(x) * _wide(y) + _wide(z), z.dtype)

    def create_dot(
        self, a: TensorHandle, b: TensorHandle, acc: TensorHandle, precision: object, *_: object
    ) -> TensorHandle:
        if a.dtype.name == "fp32" and precision == ir.INPUT_PRECISION.TF32:
            a, b = (TensorHandle(numerics.to_tf32(x.data), x.dtype) for x in (a, b))
        return self._accumulate(_wide(a), _wide(b), acc)

    def create_dot_scaled(
        self,
        a: TensorHandle,
        a_scale: TensorHandle | None,
        a_format: object,
        b: TensorHandle,
        b_scale: TensorHandle | None,
        b_format: object,
        fast_math: bool,
        a_packed_along_k: bool,
        b_packed_along_k: bool,
        acc: TensorHandle,
    ) -> TensorHandle:
        b = TensorHandle(b.data.swapaxes(-1, -2), b.dtype)
        lhs = self._scaled(a, a_scale, a_format, a_packed_along_k)
        rhs = self._scaled(b, b_scale, b_format, b_packed_along_k)
        return self._accumulate(lhs, rhs.swapaxes(-1, -2), acc)

    @staticmethod
    def _scaled(x: TensorHandle, scale: TensorHandle | None, kind: object, along_k: bool) -> np.ndarray:
        """Return the values of an operand whose last axis is K."""
        packed = kind == ir.ScaleDotElemTypeTY.E2M1
        values = numerics.unpack_e2m1(x.data, -1 if along_k else -2) if packed else _wide(x)
        if scale is None:
            return values
        factors = numerics.decode_e8m0(scale.data) if scale.dtype.is_int() else _wide(scale)
        return values * factors.repeat(values.shape[-1] // factors.shape[-1], axis=-1)

    @staticmethod
    def _accumulate(a: np.ndarray, b: np.ndarray, acc: TensorHandle) -> TensorHandle:
        """Sum in float64, which is exact for int8, and round once."""
        *batch, m, k = a.shape
        rows = min(m, max(4, _ONE_THREAD // (k * b.shape[-1])))
        total = np.matmul(a.reshape(*batch, -1, rows, k), b[..., None, :, :]).reshape(acc.data.shape)
        total += acc.data
        return _rounded(total.astype(np.int64) if acc.dtype.is_int() else total, acc.dtype)

    def create_splat(self, dtype: tl.block_type, scalar: TensorHandle) -> TensorHandle:
        shape = _sizes(dtype.shape)
        return TensorHandle(broadcast(scalar.data.reshape((1,) * len(shape)), shape), scalar.dtype)

    def create_broadcast(self, block: TensorHandle, shape: Sequence[int]) -> TensorHandle:
        return TensorHandle(broadcast(block.data, _sizes(shape)), block.dtype)

    def create_join(self, lhs: TensorHandle, rhs: TensorHandle) -> TensorHandle:
        pairs = np.empty((*lhs.data.shape, 2), lhs.data.dtype)
        pairs[..., 0], pairs[..., 1] = lhs.data, rhs.data
        return TensorHandle(pairs, lhs.dtype)

    def create_expand_dims(self, block: TensorHandle, axis: int) -> TensorHandle:
        return TensorHandle(block.data[(slice(None),) * axis + (None,)], block.dtype)

    def create_addptr(self, pointer: TensorHandle, offset: TensorHandle) -> TensorHandle:
        width = max(1, pointer.dtype.element_ty.primitive_bitwidth // 8)
        steps = offset.data
        if 0 in steps.strides:  # Scale a broadcast offset before it is expanded.
            steps = steps[tuple([slice(None) if stride else slice(1) for stride in steps.strides])]
        steps = steps.astype(np.int64)
        steps *= width
        return TensorHandle(pointer.data + steps.view(np.uint64), pointer.dtype)

    def create_load(self, pointer: TensorHandle, *_: object) -> TensorHandle:
        dtype = pointer.dtype.element_ty
        return TensorHandle(self.memory.load(pointer.data, STORAGE[dtype.name]), dtype)

    def create_masked_load(
        self, pointer: TensorHandle, mask: Any, other: TensorHandle | None, *_: object, **__: object
    ) -> TensorHandle:
        lanes = np.asarray(mask.data)
        if lanes.all():
            return self.create_load(pointer)
        dtype = pointer.dtype.element_ty
        result = np.zeros(lanes.shape, STORAGE[dtype.name]) if other is None else other.data.copy()
        result[lanes] = self.memory.load(pointer.data[lanes], result.dtype)
        return TensorHandle(result, dtype)

    def create_store(self, pointer: TensorHandle, value: TensorHandle, *_: object) -> None:
        self.memory.store(pointer.data, value.data)

    def create_masked_store(self, pointer: TensorHandle, value: TensorHandle, mask: Any, *_: object) -> None:
        lanes = np.asarray(mask.data)
        self.memory.store(pointer.data[lanes], value.data[lanes])

    def create_descriptor_load(self, descriptor: Any, indices: list[TensorHandle], *hints: object) -> Any:
        if descriptor.padding == ir.PADDING_OPTION.PAD_NAN:
            pointer, mask = descriptor.materialize_pointers(indices)
            padding = _rounded(np.full(pointer.data.shape, np.nan, np.float32), pointer.dtype.element_ty)
            tile = self.create_masked_load(pointer, mask, padding)
        else:
            tile = super().create_descriptor_load(descriptor, indices, *hints)
        rounds = getattr(descriptor, "rounds_to_tf32", False)  # only a descriptor from the host can
        return TensorHandle(numerics.nearest_tf32(tile.data), tile.dtype) if rounds else tile

    def create_descriptor_store(self, descriptor: Any, value: TensorHandle, indices: list[TensorHandle]) -> None:
        """TMA clips a row at the next multiple of 16 bytes, not at its last element."""
        *outer, columns = descriptor.shape
        run = 16 // value.data.itemsize
        written = copy.copy(descriptor)
        written.shape = [*outer, TensorHandle(-(-columns.data // run) * run, columns.dtype)]
        super().create_descriptor_store(written, value, indices)

    def create_inline_asm(self, text: str, constraints: str, operands: list[TensorHandle], *_: object) -> Any:
        if "trap" in text:
            raise MmaError("A kernel trapped: index out of bounds.")
        if text.startswith("prefetch"):  # it has no effect, but its addresses are checked
            data = self.memory.load(operands[0].data.astype(np.uint64), STORAGE["uint8"]).astype(np.int32)
        elif text.startswith("wgmma.wait_group"):  # here every dot has ended when it returns
            data = np.zeros(1, np.int32)
        else:
            data = numerics.execute(text, [operand.data for operand in operands])
        result = TensorHandle(data, tl.int32)
        return SimpleNamespace(get_result=lambda _: result)

    def create_extern_elementwise(
        self, library: str, path: str, symbol: str, operands: Any, *_: object
    ) -> TensorHandle:
        return TensorHandle(numerics.execute(symbol, [operand.data for operand in operands]), tl.int32)

    def create_assume(self, condition: TensorHandle) -> None:
        if not condition.data.all():
            raise MmaError("A kernel's tl.assume is false, which would give wrong results on a GPU.")

    def create_atomic_rmw(
        self, operation: object, pointer: TensorHandle, value: TensorHandle, mask: TensorHandle, *rest: object
    ) -> TensorHandle:
        old = self.create_masked_load(pointer, mask, None)  # checks the addresses
        if value.dtype.name != "bf16" or operation != ir.ATOMIC_OP.FADD:
            dense = (TensorHandle(np.ascontiguousarray(x.data), x.dtype) for x in (pointer, value, mask))
            return super().create_atomic_rmw(operation, *dense, *rest)
        for lane in zip(*mask.data.nonzero(), strict=True):
            address, term = (TensorHandle(x.data[lane].reshape(1), x.dtype) for x in (pointer, value))
            before = self.create_load(address)
            old.data[lane] = before.data[0]
            self.create_store(address, self.binary_op(before, term, np.add))
        return old

    def create_assert(self, condition: TensorHandle, message: str) -> None:
        if not condition.data.all():
            raise MmaError(f"A kernel's assertion failed: {message}")


BUILDER = Operations()
