"""What a workgroup's waves share, with a note of each race between them."""

from collections import defaultdict

import numpy as np

from tests.emulators.global_memory import Fault, byte_addresses


class Workgroup:
    def __init__(self, lds_bytes, memory, races):
        self.memory = memory
        self.lds = np.full(lds_bytes, 0xFF, np.uint8)
        self._races = races
        # Since the last barrier: a bit for each wave that has read or written a byte of LDS.
        self._readers = np.zeros(lds_bytes, np.uint16)
        self._writers = np.zeros(lds_bytes, np.uint16)
        # Since the last barrier: the bytes of the outputs that each wave has loaded or stored.
        self._loads = defaultdict(list)
        self._stores = defaultdict(list)

    def touch_lds(self, wave, addresses, is_write):
        if (addresses >= len(self.lds)).any():
            raise Fault("an LDS access is out of bounds")
        bit = np.uint16(1 << wave)
        alike, opposite = (self._writers, self._readers) if is_write else (self._readers, self._writers)
        if (opposite[addresses] & ~bit).any():
            self._races.add("one wave reads LDS that another writes, with no barrier")
        alike[addresses] |= bit

    def load(self, wave, addresses, width):
        if len(addresses) and self.memory.is_output(addresses[0]):
            self._loads[wave].append(byte_addresses(addresses, width).ravel())
        return self.memory.read(addresses, width)

    def store(self, wave, addresses, data):
        self._stores[wave].append(byte_addresses(addresses, data.shape[1]).ravel())
        self.memory.write(addresses, data)

    def barrier(self):
        for loader, loads in self._loads.items():
            others = [addresses for storer, stores in self._stores.items() if storer != loader for addresses in stores]
            if others and np.isin(np.concatenate(loads), np.concatenate(others)).any():
                self._races.add("one wave loads global memory that another stores to, with no barrier")
        self._readers.fill(0)
        self._writers.fill(0)
        self._loads.clear()
        self._stores.clear()
