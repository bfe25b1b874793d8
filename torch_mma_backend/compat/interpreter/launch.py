"""One interpreted launch, for which Triton is patched, and the order in which its programs run."""

import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter as upstream
from triton.runtime.errors import InterpreterError
from triton.runtime.jit import JITFunction, mangle_type
from triton.tools.tensor_descriptor import TensorDescriptor

from torch_mma_backend.compat.frames import with_stack_room
from torch_mma_backend.compat.gate import interpreting
from torch_mma_backend.compat.interpreter.builder import BUILDER, CheckedMemory
from torch_mma_backend.compat.interpreter.language import as_python, patches, scalar
from torch_mma_backend.errors import MmaError

_ABSENT = object()
_start_program = type(BUILDER).set_grid_idx  # Triton's own, so that one shuffle can be nested in another


def interpret(
    kernel: JITFunction, grid: tuple[int, ...], args: Sequence[Any], signature: Mapping[str, str] | None = None
) -> None:
    """Run `kernel` in place on `args`, which are positional and include the constexprs.

    An argument's type comes from `signature` (as for `compile_kernel`), else from the parameter's
    annotation, else from its value as in a plain launch: int32 where it fits, and fp32 for a float.
    A failed `tl.device_assert`, and an access outside the arguments' storages, raise MmaError.
    """
    if len(args) > len(kernel.params):
        raise TypeError(f"{kernel.__name__} takes {len(kernel.params)} arguments, not {len(args)}.")
    with interpreting(), _patched(), np.errstate(all="ignore"):
        BUILDER.memory = CheckedMemory()
        try:
            with_stack_room(lambda: _Executor(kernel, tuple(grid), signature or {})(*args))
        except InterpreterError as error:
            if isinstance(error.__cause__, MmaError):
                raise error.__cause__ from None
            raise


@contextmanager
def _patched() -> Iterator[None]:
    replacements = _replacements()
    originals = [vars(owner).get(name, _ABSENT) for (owner, name), _ in replacements]
    try:
        for (owner, name), value in replacements:
            setattr(owner, name, value)
        yield
    finally:
        for ((owner, name), _), original in zip(replacements, originals, strict=True):
            if original is not _ABSENT:
                setattr(owner, name, original)
            elif name in vars(owner):
                delattr(owner, name)


@cache
def _replacements() -> list[tuple[tuple[object, str], object]]:
    # Triton would search the language for what to patch at each launch; ours is in place by then.
    nothing_to_restore = SimpleNamespace(restore=lambda: None)
    ours = [(upstream, "_patch_lang", lambda _: nothing_to_restore), (upstream, "interpreter_builder", BUILDER)]
    return list({(owner, name): value for owner, name, value in [*patches(), *ours]}.items())


class _Executor(upstream.GridExecutor):
    """Hands the kernel the tensors' own memory, where Triton would copy it in and out."""

    def __init__(self, kernel: JITFunction, grid: tuple[int, ...], signature: Mapping[str, str]) -> None:
        super().__init__(as_python(kernel), kernel.arg_names, grid)
        self.constexprs = set(kernel.arg_names)  # Triton converts the others, and we convert them all.
        self._types = [
            "constexpr" if parameter.is_constexpr else signature.get(parameter.name, parameter.annotation_type)
            for parameter in kernel.params
        ]

    def _init_args_hst(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        return [_argument(value, kind) for value, kind in zip(args, self._types, strict=False)], kwargs

    def _restore_args_dev(self, *_: object) -> None:
        pass


def _argument(value: Any, kind: str) -> Any:
    if kind == "constexpr" or value is None:
        return value
    if isinstance(value, TensorDescriptor):
        BUILDER.memory.add(value.base)
        descriptor = upstream._implicit_cvt(value)
        descriptor.handle.rounds_to_tf32 = getattr(value, "round_f32_to_tf32", False)  # from Triton 3.8
        return descriptor
    if isinstance(value, tuple):
        return tuple(_argument(item, "") for item in value)
    dtype = _dtype(kind or mangle_type(value))
    if isinstance(value, torch.Tensor):
        BUILDER.memory.add(value)
        value = value.data_ptr()
    return scalar(value, dtype)


@cache
def _dtype(kind: str) -> tl.dtype:
    return tl.str_to_ty(kind, None)


def shuffled_programs() -> AbstractContextManager[Any]:
    """Run each launch's programs in a random order, as a GPU may. The orders are the same in every run."""
    generator = random.Random(0)
    order: list[int] = []

    def start_another(builder: Any, x: int, y: int, z: int) -> None:
        if x == y == z == 0:
            order[:] = generator.sample(range(builder.grid_dim[0]), builder.grid_dim[0])
        _start_program(builder, order[x], y, z)

    return mock.patch.object(type(BUILDER), "set_grid_idx", start_another)
