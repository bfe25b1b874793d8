"""Loads and stores of interpreted kernels, made in place and checked against the arguments' storages."""

from collections.abc import Iterator
from types import SimpleNamespace

import numpy as np
import torch

from torch_mma_backend.errors import MmaError


class CheckedMemory:
    """The storages that one launch may touch."""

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
        """For each storage that is touched: its elements, the indices, and which lanes (None for all)."""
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
