"""A Triton driver without a GPU. It checks each launch as strictly as hardware would, and records it."""

import re
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from triton.compiler import compiler
from triton.runtime.driver import driver
from triton.runtime.jit import mangle_type
from triton.tools.tensor_descriptor import TensorDescriptor

from torch_mma_backend.compat.compiler import gpu_target
from torch_mma_backend.runtime import numeric_check, passed


@dataclass(frozen=True)
class Launch:
    name: str
    grid: tuple[int, int, int]
    stream: int
    device: int
    args: tuple
    metadata: Any  # Triton's record: num_warps, num_stages, shared, launch_pdl, ...
    attrs: dict[str, dict[str, int]]  # by parameter: {"a": {"tt.divisibility": 16}}
    signature: dict[str, str]

    @property
    def arguments(self):
        return dict(zip(self.signature, self.args, strict=True))


class StandInDriver:
    """Set `device` and `stream` to change the current ones. `loads` holds (kernel name, device) pairs."""

    def __init__(self, target, shared_bytes, record):
        self.target = gpu_target(target)
        self.shared_bytes = shared_bytes
        self.device = self.stream = 0
        self.launches = []
        self.loads = []
        self.launcher_cls = CheckingLauncher if record else lambda source, metadata: _do_nothing
        self.utils = self

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return self.device

    def set_current_device(self, device):
        self.device = device

    def get_current_stream(self, device=None):
        return self.stream

    def get_active_torch_device(self):
        return torch.device("cpu")

    def get_device_properties(self, device):
        return {"max_shared_mem": self.shared_bytes, "warpSize": self.target.warp_size}

    def load_binary(self, name, binary, shared_bytes, device):
        """The module, the function, its registers and spills, and the most threads in a block."""
        self.loads.append((name, device))
        return len(self.loads), len(self.loads), 0, 0, 1024

    def unload_module(self, module):
        pass


def _do_nothing(*args, **options):
    pass


class CheckingLauncher:
    def __init__(self, source, metadata):
        names = list(source.signature)
        self.signature = dict(source.signature)
        self.metadata = metadata
        self.device = driver.active.device
        self.attrs = {names[path[0]]: dict(pairs) for path, pairs in source.attrs.items() if pairs}
        self.constants = {names[path[0]]: value for path, value in source.constants.items()}
        self.annotated = {parameter.name for parameter in source.fn.params if parameter.is_constexpr}

    def __call__(self, x, y, z, stream, function, packed_metadata, details, enter_hook, exit_hook, *args):
        # A launcher that was cached under an earlier stand-in reports to the present one.
        active = driver.active
        name = self.metadata.name
        _check(active.target == self.metadata.target, f"{name} was compiled for {self.metadata.target}")
        _check(active.device == self.device, f"{name} is loaded on device {self.device}, not {active.device}")
        _check(type(stream) is int, f"{name}: the stream {stream!r} is not an int")
        self._check_grid((x, y, z))
        count = len(self.signature)
        _check(len(args) == count, f"{name} takes {count} arguments, not {len(args)}")
        for (parameter, kind), value in zip(self.signature.items(), args, strict=True):
            self._check_argument(parameter, kind, value)
        if enter_hook is not None:
            enter_hook(details)
        launch = Launch(name, (x, y, z), stream, self.device, args, self.metadata, self.attrs, self.signature)
        active.launches.append(launch)
        if exit_hook is not None:
            exit_hook(details)

    def _check_grid(self, grid):
        target = self.metadata.target
        what = f"{self.metadata.name}: the grid {grid}"
        widest = 2**31 - 1
        if target.backend == "hip":  # AMD counts threads, in 32 bits.
            widest = (2**32 - 1) // (self.metadata.num_warps * target.warp_size)
        _check(all(type(size) is int for size in grid), f"{what} must hold ints")
        fits = all(0 <= size <= most for size, most in zip(grid, (widest, 65535, 65535), strict=True))
        _check(fits, f"{what} exceeds the limits")
        # Triton's launcher multiplies the sizes as C ints, and skips a launch whose product is not positive.
        _check(grid[0] * grid[1] * grid[2] < 2**31, f"{what} has too many programs")

    def _check_argument(self, parameter, kind, value):
        what = f"{self.metadata.name}: {parameter}"
        promises = self.attrs.get(parameter, {})
        number = None
        if kind == "constexpr":
            # A real launcher ignores these, so only a number that the kernel was specialised on must match.
            if parameter not in self.annotated:
                constant = self.constants.get(parameter)
                _check(value == constant, f"{what} was compiled as {constant!r}, not {value!r}")
        elif kind.startswith("tensordesc"):
            _check(isinstance(value, TensorDescriptor), f"{what} must be a TensorDescriptor")
            element, block = re.match(r"tensordesc<(\w+)\[([^]]*)\]", kind).groups()
            given = (mangle_type(value.base)[1:], list(value.block_shape))
            _check(given == (element, [int(size) for size in block.split(",")]), f"{what} is not a {kind}")
            value.__post_init__()  # Alignment and strides, in case the fields were changed.
        elif kind.startswith("*"):
            number = value or 0 if value is None or type(value) is int else None
            if hasattr(value, "data_ptr"):
                _check(mangle_type(value) == kind.replace("*k", "*"), f"{what} is not a {kind}")
                number = value.data_ptr()
                if "tt.pointer_range" in promises:
                    span = sum((n - 1) * step for n, step in zip(value.shape, value.stride(), strict=True))
                    _check(span * value.element_size() < 2**31, f"{what} spans more than 2 GB")
            _check(number is not None and 0 <= number < 2**64, f"{what} must be a tensor or an address")
        elif kind[0] in "iu":
            bits = int(kind[1:])
            number = value
            low = -(2 ** (bits - 1)) if kind[0] == "i" and bits > 1 else 0
            _check(isinstance(value, int), f"{what} must be an int, not {type(value).__name__}")
            _check(low <= value < low + 2**bits, f"{what} = {value} does not fit {kind}")
        else:
            _check(isinstance(value, int | float), f"{what} must be a float, not {type(value).__name__}")
        if number is not None and (step := promises.get("tt.divisibility")):
            _check(number % step == 0, f"{what} was promised to be a multiple of {step}")


def _check(condition, message):
    if not condition:
        raise AssertionError(message)


@contextmanager
def stand_in_driver(target, shared_bytes, record=True):
    """Make a StandInDriver the active one. With `record=False`, kernels loaded under it launch as no-ops."""
    stand_in = StandInDriver(target, shared_bytes, record)
    previous = driver._active
    loaded = []
    load = compiler.CompiledKernel._init_handles

    def load_and_remember(kernel):
        if kernel.module is None:
            loaded.append(kernel)
            load(kernel)

    compiler.max_shared_mem.cache_clear()
    driver.set_active(stand_in)
    try:
        with (
            mock.patch.object(compiler.CompiledKernel, "_init_handles", load_and_remember),
            # Nothing is computed, so every kernel counts as checked.
            mock.patch.multiple(passed, has=lambda mark: True, add=_do_nothing),
            mock.patch.object(numeric_check, "_difference", _do_nothing),
        ):
            yield stand_in
    finally:
        # Triton would hand our modules to the next driver to unload, and reuse this target for the device.
        for kernel in loaded:
            kernel.module = kernel.function = kernel._run = None
            kernel.src.fn.device_caches.clear()
        driver.set_active(previous)
        compiler.max_shared_mem.cache_clear()
