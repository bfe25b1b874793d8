"""Finds what the interpreter hides by running one program after another, each as a single thread.

Nothing is compiled. It reports accesses that nothing orders, reads of what nobody wrote, accesses outside a tensor's
own elements, and outputs that are left unwritten.
"""

from collections import defaultdict
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
from triton.tools.tensor_descriptor import TensorDescriptor

from tests.emulators.global_memory import byte_addresses
from tests.emulators.launches import interpret, one_of_each_kind, run_launches
from tests.emulators.watching import storage_address, storage_bytes, watching

POISON = 0x7F  # every byte of fresh memory
_NOBODY, _SEVERAL = -1, -2  # in place of a program's number


def find_races(fn, args, targets, pick=one_of_each_kind, **how):
    """A sentence for each finding, in every launch of `fn`. `how` goes to `run_launches`."""
    detector = _Detector()
    guards = torch._C._dynamo.guards  # through which Inductor's wrapper allocates
    allocate = guards._empty_strided_cpu
    with mock.patch.object(guards, "_empty_strided_cpu", lambda *sizes: detector.poisoned(allocate(*sizes))):
        run_launches(fn, args, targets, detector.run_kernel, pick=pick, on_region=detector.run_region, **how)
    assert detector.launches, "no kernel of ours ran"
    return sorted(detector.findings)


class _Fresh(NamedTuple):
    """A storage that began as poison."""

    tensor: torch.Tensor
    is_unwritten: np.ndarray  # for each byte, whether no kernel has written it


class _Storage(NamedTuple):
    """A storage that a kernel takes."""

    parameter: str
    data: np.ndarray
    is_own: np.ndarray  # for each byte, whether it is of one of the kernel's tensors


def _part(array, tensor):
    """The tensor's part of an array that has an entry for each byte of its storage. The last axis is an element's."""
    size = tensor.itemsize
    strides = [stride * size for stride in tensor.stride()]
    return np.lib.stride_tricks.as_strided(
        array[tensor.storage_offset() * size :], (*tensor.shape, size), (*strides, 1)
    )


class _Detector:
    def __init__(self):
        self.findings = set()
        self.launches = 0
        self._fresh = {}  # by the storage's address
        self._tensors = []  # of the region that is running

    def poisoned(self, tensor):
        data = storage_bytes(tensor)
        data[:] = POISON
        self._fresh[storage_address(tensor)] = _Fresh(tensor, np.ones(len(data), bool))
        return tensor

    def run_region(self, region, args, run):
        """Each schedule starts from poisoned outputs, and must write the whole of those that it doesn't update."""
        self._tensors = args[: len(region.buffers)]
        outputs = {
            buffer.name: (tensor, self._fresh[storage_address(tensor)].is_unwritten)
            for buffer, tensor in zip(region.outputs, self._tensors[len(region.inputs) :], strict=True)
            if not buffer.mutated and tensor.numel() and storage_address(tensor) in self._fresh
        }
        for tensor, is_unwritten in outputs.values():
            _part(storage_bytes(tensor), tensor)[:] = POISON
            _part(is_unwritten, tensor)[:] = True

        def workspace(like, *sizes, new_empty=torch.Tensor.new_empty, **options):
            made = new_empty(like, *sizes, **options)
            return self.poisoned(made) if any(like is tensor for tensor in self._tensors) else made

        with mock.patch.object(torch.Tensor, "new_empty", workspace):
            run(*args)
        for name, (tensor, is_unwritten) in outputs.items():
            # What the vendor's library writes is not watched, but is no longer poison.
            missed = (_part(is_unwritten, tensor) & (_part(storage_bytes(tensor), tensor) == POISON)).all(-1)
            if missed.any():
                self.findings.add(
                    f"{run.__name__}: {missed.sum()} of {missed.size} elements of {name} are never written"
                )

    def run_kernel(self, kernel, grid, args):
        storages = self._storages(kernel, args)
        accesses = defaultdict(list)  # for each storage: each access, with its offsets
        context = kernel.kernel.context

        def report(start, finding):
            where = f"{kernel.kernel.name} on {context.target.name} ({context.config})"
            self.findings.add(f"{where}: {storages[start].parameter} {finding}")

        def see(access):
            for start, storage in storages.items():
                offsets = access.addresses - start
                offsets = offsets[(offsets >= 0) & (offsets < len(storage.data))]
                if len(offsets):
                    accesses[start].append((access, offsets))
                    for finding in _strays(access, offsets, storage, self._fresh.get(start)):
                        report(start, finding)

        with watching(see):
            interpret(kernel, grid, *args)
        for start, touches in accesses.items():
            if any(access.stored is not None for access, _ in touches):
                for finding in conflicts(touches, len(storages[start].data)):
                    report(start, finding)
        self.launches += 1

    def _storages(self, kernel, args):
        storages = {}
        for parameter, arg in zip(kernel.kernel.parameters, args, strict=True):
            tensor = arg.base if isinstance(arg, TensorDescriptor) else arg
            if not (torch.is_tensor(tensor) and tensor.numel()):
                continue
            start = storage_address(tensor)
            data = storage_bytes(tensor)
            storage = storages.setdefault(start, _Storage(parameter.name, data, np.zeros(len(data), bool)))
            owners = [tensor]
            if tensor is not arg:  # a descriptor's base is only a pointer, so its extent is the region's tensor's
                owners = [whole for whole in self._tensors if storage_address(whole) == start]
            for owner in owners or [self._fresh[start].tensor]:
                _part(storage.is_own, owner)[:] = True
        return storages


def _strays(access, offsets, storage, fresh):
    touched = byte_addresses(offsets, access.width)
    if not storage.is_own[touched].all():
        yield f"is {_verb(access)} outside its own elements"
    if fresh and access.stored is not None:
        fresh.is_unwritten[touched] = False
    elif fresh and (fresh.is_unwritten[touched] & (storage.data[touched] == POISON)).all(1).any():
        yield "is read where nobody wrote"


def _verb(access):
    return "read" if access.stored is None else "written"


def conflicts(accesses, size):
    """The races among one launch's accesses to a storage of `size` bytes. Each access comes with its offsets.

    Nothing orders two programs. Within one, a barrier orders its warps, and so does their wait for a TMA load.
    """
    writer = np.full(size, _NOBODY)
    reader = np.full(size, _NOBODY)
    # How many barriers the launch had passed at each byte's last access.
    written_after = np.full(size, -1)
    read_after = np.full(size, -1)
    for access, offsets in accesses:
        touched = byte_addresses(offsets, access.width).ravel()
        program = access.program
        writers = writer[touched]
        readers = reader[touched]
        if ((writers != _NOBODY) & (writers != program)).any():
            yield f"is written by one program and {_verb(access)} by another"
        if ((writers == program) & (written_after[touched] == access.barriers)).any():
            yield f"is {_verb(access)} again by the program that wrote it, with no barrier"
        if access.stored is None:
            reader[touched] = np.where((readers == _NOBODY) | (readers == program), program, _SEVERAL)
            if not access.by_tma:
                read_after[touched] = access.barriers
            continue
        if ((readers != _NOBODY) & (readers != program)).any():
            yield "is read by one program and written by another"
        if ((readers == program) & (read_after[touched] == access.barriers)).any():
            yield "is overwritten by the program that read it, with no barrier"
        elements = len(np.unique(offsets))
        if elements < len(offsets) and elements < len(set(zip(offsets.tolist(), access.stored.tolist(), strict=True))):
            yield "gets two values for one element from one store"
        writer[touched] = program
        written_after[touched] = access.barriers
