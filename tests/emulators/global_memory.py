"""The GPU's global memory, as both emulators see it, and what they report."""

import numpy as np

BASE = 0x7F12_0000_0000  # the address of its first byte
LINE = 64  # a recording keeps lines of this many bytes, and only those that the interpreter touched


class Fault(Exception):
    """The machine code did what the hardware doesn't allow, or wrote something other than the interpreter did."""


def byte_addresses(addresses, width):
    """Every byte of the accesses of `width` bytes at these addresses, with a row for each."""
    return addresses[:, None] + np.arange(width)


class GlobalMemory:
    """It starts as a recorded launch found it. Addresses are int64 arrays, and data has a row of bytes for each."""

    def __init__(self, launch):
        self._edges = np.array(launch.spans).ravel()
        size = (self._edges[-1] + 4096) & -LINE
        self.bytes = np.zeros(size, np.uint8)
        self.bytes.reshape(-1, LINE)[launch.lines] = launch.before
        self._is_recorded = np.zeros(size // LINE, bool)
        self._is_recorded[launch.lines] = True
        self.written = []  # arrays of offsets
        self.has_stray_reads = False  # of lines that the interpreter never touched
        stored = [store.offsets[0] for store in launch.stores]
        self._outputs = [(first, end) for first, end in launch.spans if any(first <= at < end for at in stored)]

    def is_output(self, address):
        """Whether the kernel writes this address's storage. Accesses to the others can't race."""
        return any(first <= address - BASE < end for first, end in self._outputs)

    def read(self, addresses, width):
        offsets = self._offsets(addresses, width)
        self.has_stray_reads |= not self._is_recorded[offsets // LINE].all()
        return self._windows(width)[offsets].view(np.uint8).reshape(-1, width)

    def write(self, addresses, data):
        width = data.shape[1]
        offsets = self._offsets(addresses, width)
        self._windows(width)[offsets] = np.ascontiguousarray(data).view(f"V{width}")[:, 0]
        self.written.append(byte_addresses(offsets, width).ravel())

    def _offsets(self, addresses, width):
        offsets = addresses - BASE
        next_edge = self._edges.searchsorted(offsets, "right")
        is_inside = next_edge % 2 == 1
        if not is_inside.all() or (offsets + width > self._edges[next_edge]).any():
            raise Fault("a global access is outside every storage")
        return offsets

    def _windows(self, width):
        """A view whose element i is the `width` bytes from offset i."""
        return np.ndarray((len(self.bytes) - width + 1,), f"V{width}", self.bytes, 0, (1,))
