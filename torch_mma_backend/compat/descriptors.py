"""TMA descriptors that are made and encoded once, and not for each launch.

A descriptor follows from an address and a layout alone. So one that is kept holds no tensor, and is still right for
another tensor that the allocator later puts at that address.
"""

import inspect
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from triton.backends.nvidia import driver as nvidia
from triton.tools.tensor_descriptor import TensorDescriptor

from torch_mma_backend.compat import triton_release

Encoder = Callable[[Sequence[Any]], list[Any]]  # from a kernel's arguments to those of Triton's C launcher

_KEPT = 8192  # several for each matmul of a large model's training step


@dataclass(frozen=True, slots=True)
class _Address:
    """What Triton asks of a descriptor's tensor."""

    address: int
    dtype: torch.dtype

    def data_ptr(self) -> int:
        return self.address


class _KeptDescriptor(TensorDescriptor):
    def __post_init__(self) -> None:
        super().__post_init__()
        self.encoded: dict[str, list[Any]] = {}  # by the layout in shared memory, which is the kernel's choice


def describe(
    base: torch.Tensor, shape: list[int], strides: list[int], block: list[int], round_f32_to_tf32: bool = False
) -> TensorDescriptor:
    """Stand in for `TensorDescriptor` in a generated launch."""
    return kept_descriptor(base.data_ptr(), base.dtype, round_f32_to_tf32, *shape, *strides, *block)


@lru_cache(maxsize=_KEPT)
def kept_descriptor(address: int, dtype: torch.dtype, rounds: bool, *layout: int) -> TensorDescriptor:
    """`layout` is the shape, the strides and the block in a row, which is quicker to hash than three tuples."""
    rank = len(layout) // 3
    shape, strides, block = (list(layout[start : start + rank]) for start in (0, rank, 2 * rank))
    rounding = {"round_f32_to_tf32": True} if rounds else {}  # Triton 3.6 has no such field
    return _KeptDescriptor(_Address(address, dtype), shape, strides, block, **rounding)


def unwrap(launch: Callable[..., None], compiled: Any) -> tuple[Callable[..., None], Encoder | None]:
    """Split NVIDIA's launch function into the C function and an encoder that uses what descriptors have kept.

    Triton wraps that function in one which encodes every descriptor anew. Without descriptors, there is no encoder.
    """
    layouts = getattr(compiled.metadata, "tensordesc_meta", None)
    bare = inspect.getclosurevars(launch).nonlocals.get("launcher") if inspect.isfunction(launch) else None
    if not layouts or bare is None:
        return launch, None
    places = [i for i, kind in enumerate(compiled.src.signature.values()) if str(kind).startswith("tensordesc")]
    # From the last, since each descriptor becomes several arguments.
    slots = [(place, sys.intern(repr(layout)), layout) for place, layout in zip(places, layouts, strict=True)][::-1]
    unused = () if triton_release() == (3, 6) else (None,)

    def encode(args: Sequence[Any]) -> list[Any]:
        values = list(args)
        for place, name, layout in slots:
            descriptor = args[place]
            encoded = descriptor.encoded if type(descriptor) is _KeptDescriptor else {}
            if name not in encoded:
                encoded[name] = nvidia.make_tensordesc_arg(descriptor, layout, *unused)
            values[place : place + 1] = encoded[name]
        return values

    return bare, encode
