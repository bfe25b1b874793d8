"""The state of one thread block."""

import numpy as np

from tests.emulators.global_memory import Fault, byte_addresses
from tests.emulators.ptx.shared_memory import SharedMemory
from tests.emulators.ptx.types import bits_dtype, size_of


class Registers(dict):
    """Each is an array of bits over the threads. It is replaced and never changed, so a `mov` may share it."""

    def __init__(self, types, threads):
        self.types = types
        self.threads = threads

    def __missing__(self, name):
        kind = self.types[name]
        if kind == "pred":
            return np.zeros(self.threads, bool)
        return np.full(self.threads * size_of(kind), 0xFF, np.uint8).view(bits_dtype(kind))


class AsyncGroups:
    """Asynchronous operations, each as the function that ends it, in the groups that were committed."""

    def __init__(self):
        self.open = []
        self.committed = []

    def commit(self):
        self.committed.append(self.open)
        self.open = []

    def wait(self, left):
        while len(self.committed) > left:
            for end in self.committed.pop(0):
                end()


class Block:
    def __init__(self, kernel, arguments, memory, program, grid):
        self.kernel = kernel
        self.arguments = arguments
        self.memory = memory
        self.line = 0  # the one that is running
        self.shared = SharedMemory(kernel.shared_bytes, self.note)
        self.registers = Registers(kernel.source.register_types, kernel.threads)
        thread = np.arange(kernel.threads, dtype=np.uint32)
        self.warps = (thread // 32 + 1).astype(np.uint8)  # each thread's
        special = {
            "tid.x": thread,
            "laneid": thread % 32,
            "ntid.x": kernel.threads,
            "ctaid.x": program,
            "nctaid.x": grid,
        }
        for name, value in special.items():
            self.registers[f"%{name}"] = thread * 0 + np.uint32(value)
        self.copies = AsyncGroups()  # cp.async
        self.tma_stores = AsyncGroups()
        self.wgmmas = AsyncGroups()
        self.mbarriers = {}  # by address
        self.accumulators = {}  # of the wgmmas in flight, by the identity of their first register's array
        self.must_wait = kernel.is_dependent  # under PDL, the kernel before may still be running
        self._loads = []  # from the outputs, since the last barrier
        self._stores = []

    def note(self, race):
        self.kernel.races.add(f"{race}: {self.kernel.source.lines[self.line].opcode}")

    def touch_global(self, addresses, width, warps, *, is_store):
        if self.must_wait:
            self.note("global memory is touched before griddepcontrol.wait")
        if (addresses & (width - 1)).any():
            raise Fault("a global access is misaligned")
        if is_store or self.memory.is_output(addresses[0]):
            (self._stores if is_store else self._loads).append((addresses, width, warps))

    def barrier(self):
        self.shared.barrier()
        if self._loads and self._stores:
            loads = _tagged(self._loads)
            stores = np.sort(_tagged(self._stores))
            nearest = stores[np.minimum(stores.searchsorted(loads & -256), len(stores) - 1)]
            if ((nearest >> 8 == loads >> 8) & (nearest != loads)).any():
                self.note("one warp loads global memory that another stores to, with no barrier")
        self._loads = []
        self._stores = []

    def end(self):
        self.barrier()
        if self.tma_stores.open or any(self.tma_stores.committed):
            self.note("the block ends while TMA reads its shared memory")
        if any(mbarrier.copies for mbarrier in self.mbarriers.values()):
            self.note("the block ends while TMA writes its shared memory")
        if self.must_wait:
            self.note("the block ends without griddepcontrol.wait")


def _tagged(accesses):
    """The address of each byte, with the number of the warp that touched it as a new lowest byte."""
    tagged = (byte_addresses(at, width) * 256 + np.reshape(warps, (-1, 1)) for at, width, warps in accesses)
    return np.concatenate([array.ravel() for array in tagged])
