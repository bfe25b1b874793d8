"""Shows a test each load and store that the interpreter makes, those through descriptors too."""

from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

import numpy as np
import torch

from torch_mma_backend.compat.interpreter.builder import BUILDER, Operations


@dataclass
class Access:
    program: int
    barriers: int  # how many the launch has passed
    addresses: np.ndarray  # of the elements that the mask leaves
    width: int
    dtype: str
    stored: np.ndarray | None  # the values, if it is a store
    by_tma: bool


@contextmanager
def watching(see):
    """Calls `see(access)` before each."""
    barriers = 0
    by_tma = False

    def count_barrier():
        nonlocal barriers
        barriers += 1

    def show(pointer, mask=None, value=None):
        lanes = np.ones(pointer.data.shape, bool) if mask is None else np.asarray(mask.data)
        if lanes.any():
            element = pointer.dtype.element_ty
            width = max(element.primitive_bitwidth // 8, 1)
            stored = None if value is None else value.data[lanes]
            addresses = pointer.data[lanes].view(np.int64)
            see(Access(BUILDER.grid_idx[0], barriers, addresses, width, element.name, stored, by_tma))

    def show_masked_load(pointer, mask, *_):
        if not np.all(mask.data):  # or else it becomes a plain load
            show(pointer, mask)

    def descriptor_load(*args, original=Operations.create_descriptor_load):
        nonlocal by_tma
        by_tma = True
        try:
            return original(*args)
        finally:
            by_tma = False

    with (
        _preceded("create_barrier", count_barrier),
        _preceded("create_load", lambda pointer, *_: show(pointer)),
        _preceded("create_masked_load", show_masked_load),
        _preceded("create_store", lambda pointer, value, *_: show(pointer, None, value)),
        _preceded("create_masked_store", lambda pointer, value, mask, *_: show(pointer, mask, value)),
        mock.patch.object(Operations, "create_descriptor_load", descriptor_load),
    ):
        yield


def _preceded(name, function):
    original = getattr(Operations, name)

    def method(builder, *args, **keywords):
        function(*args)
        return original(builder, *args, **keywords)

    return mock.patch.object(Operations, name, method)


def storage_bytes(tensor):
    """The bytes of a tensor's whole storage, in place."""
    return torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).numpy()


def storage_address(tensor):
    return tensor.untyped_storage().data_ptr()
