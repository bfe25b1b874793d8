"""Records interpreted launches: each one's assembly, the memory that it read, and what it wrote.

Only a few programs of each grid run, so the sizes, and with them the kernels, can be those of a real model.
"""

from collections import defaultdict
from dataclasses import dataclass
from functools import wraps
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
from triton.tools.tensor_descriptor import TensorDescriptor

from tests.emulators.global_memory import BASE, LINE
from tests.emulators.launches import interpret, run_launches
from tests.emulators.ptx.tma import TensorMap
from tests.emulators.watching import storage_address, storage_bytes, watching
from torch_mma_backend.codegen.kernel import Kernel
from torch_mma_backend.compat.compiler import assembly_of
from torch_mma_backend.compat.interpreter import launch as interpreter
from torch_mma_backend.compat.interpreter.builder import BUILDER
from torch_mma_backend.runtime.kernels import InterpretedKernel

_PAGE = 4096  # at least one lies between two storages, so that an overrun is seen


class Stored(NamedTuple):
    """All that the interpreter wrote to one storage in one type."""

    name: str
    dtype: str
    offsets: np.ndarray
    bits: np.ndarray


@dataclass
class Launch:
    """Offsets count from `BASE`."""

    kernel: Kernel
    assembly: str
    warps: int
    shared_bytes: int
    grid: int
    programs: list[int]  # those that ran
    arguments: list  # numbers, addresses and tensor maps
    spans: list[tuple[int, int]]  # where each storage starts and ends
    lines: np.ndarray  # the numbers of those that were touched
    before: np.ndarray  # their bytes
    stores: list[Stored]

    def __str__(self):
        return f"{self.kernel.name} on {self.kernel.context.target.name} ({self.kernel.context.config})"


def record(fn, args, targets, **how):
    """A `Launch` for each different kernel that `fn` launches. `how` goes to `run_launches`."""
    launches = {}

    def on_kernel(loaded, grid, values):
        kernel = loaded.kernel
        key = kernel.context.target.name, kernel.source, str(kernel.options)
        if key not in launches:
            launches[key] = _capture(loaded, grid[0], values)

    run_launches(fn, args, targets, on_kernel, **how)
    assert launches, "no kernel of ours ran"
    return list(launches.values())


def record_run(run, args):
    """A `Launch` for each kernel that a region's launch function runs."""
    launches = []

    def on_kernel(loaded, grid, *values, **options):
        launches.append(_capture(loaded, grid[0], values))

    with mock.patch.object(InterpretedKernel, "_launch", on_kernel):
        run(*args)
    return launches


def fill(tensor, draw):
    """Repeats a short random run, which is far quicker than drawing every element. Its length is a prime."""
    flat = tensor.view(-1)
    run = draw(min(len(flat), 65521)).to(tensor.dtype)
    whole = len(flat) // len(run) * len(run)
    flat[:whole].view(-1, len(run)).copy_(run)
    flat[whole:] = run[: len(flat) - whole]
    return tensor


def _capture(loaded, grid, args):
    compiled = loaded.compile_for(args)
    recorder = _Recorder(loaded.kernel, args, getattr(compiled.metadata, "tensordesc_meta", None) or ())
    programs = sorted({grid // 3, grid - 1})  # the last has the ragged edges

    def only_some(function, as_python=interpreter.as_python):
        program = as_python(function)
        return wraps(program)(lambda **named: BUILDER.grid_idx[0] in programs and program(**named))

    with watching(recorder.see), mock.patch.object(interpreter, "as_python", only_some):
        interpret(loaded, (grid,), *args)
    lines = np.flatnonzero(recorder.is_touched)
    return Launch(
        loaded.kernel,
        assembly_of(compiled),
        compiled.metadata.num_warps,
        compiled.metadata.shared,
        grid,
        programs,
        recorder.arguments,
        [(storage.offset, storage.offset + len(storage.data)) for storage in recorder.storages.values()],
        lines,
        recorder.memory[lines],
        [Stored(*key, *map(np.concatenate, zip(*parts, strict=True))) for key, parts in recorder.stores.items()],
    )


class _Storage(NamedTuple):
    name: str
    data: np.ndarray
    offset: int


class _Recorder:
    """Places a launch's storages in the emulated memory, and copies each line there when it is first touched."""

    def __init__(self, kernel, args, descriptor_layouts):
        self.storages = {}  # by their addresses on the host
        self.arguments = []
        self._end = _PAGE
        layouts = iter(descriptor_layouts)
        outputs = {buffer.name for buffer in kernel.context.region.outputs if not buffer.mutated}
        for parameter, arg in zip(kernel.parameters, args, strict=True):
            tensor = arg.base if isinstance(arg, TensorDescriptor) else arg
            if not torch.is_tensor(tensor):
                self.arguments += [arg] if isinstance(arg, int | float) else []
                continue
            if parameter.name.partition("_desc")[0] in outputs and tensor.is_contiguous() and tensor.numel():
                # The next kernel reads what the programs that don't run would have written.
                fill(tensor, torch.rand if tensor.is_floating_point() else lambda count: torch.randint(2**30, (count,)))
            address = self._place(parameter.name, tensor)
            if tensor is arg:
                self.arguments.append(address)
            else:
                self.arguments += [_tensor_map(arg, address, next(layouts)), *arg.shape, *arg.strides]
        self.memory = np.zeros(self._end, np.uint8).reshape(-1, LINE)
        self.is_touched = np.zeros(len(self.memory), bool)
        self.stores = defaultdict(list)

    def _place(self, name, tensor):
        """The tensor's emulated address, which is as aligned as its real one."""
        start = storage_address(tensor)
        if start not in self.storages:
            data = storage_bytes(tensor)
            self.storages[start] = _Storage(name, data, self._end + start % LINE)
            self._end += (len(data) // _PAGE + 3) * _PAGE
        return BASE + self.storages[start].offset + tensor.data_ptr() - start

    def see(self, access):
        for start, storage in self.storages.items():
            is_here = (access.addresses >= start) & (access.addresses < start + len(storage.data))
            if not is_here.any():
                continue
            offsets = access.addresses[is_here] - start + storage.offset
            lines = offsets // LINE
            new = np.unique(lines[~self.is_touched[lines]])
            self.memory[new] = storage.data.take(new[:, None] * LINE + np.arange(LINE) - storage.offset, mode="clip")
            self.is_touched[new] = True
            if access.stored is not None:
                self.stores[storage.name, access.dtype].append(
                    (offsets, access.stored[is_here].view(f"u{access.width}"))
                )


def _tensor_map(descriptor, address, layout):
    """`layout` is what Triton's launcher would give the driver."""
    if layout["fp4_padded"]:
        raise NotImplementedError("a padded TMA box")
    return TensorMap(
        address,
        list(descriptor.shape),
        list(descriptor.strides),
        list(layout["block_size"]),
        layout["elem_size"],
        16 << layout["swizzle"],
        getattr(descriptor, "round_f32_to_tf32", False),
    )
