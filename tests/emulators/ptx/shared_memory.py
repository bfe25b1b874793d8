"""A block's shared memory, which notes each race on it."""

import numpy as np

from tests.emulators.global_memory import Fault

START = 1024  # the address of dynamic shared memory
NOBODY, WARPGROUP, SEVERAL = 0, 254, 255  # in place of a warp's number, which counts from 1
_POISON = 0xFF


class SharedMemory:
    """It knows who has touched each byte since the last barrier.

    An access of `width` bytes is given as `rows`, which are its addresses over that width, and the `warps` that make
    them.
    """

    def __init__(self, size, note):
        self._size = size
        self._note = note
        length = (START + size + 15) & -16
        self._bytes = np.full(length, _POISON, np.uint8)
        self._writer = np.full(length, NOBODY, np.uint8)
        self._reader = np.full(length, NOBODY, np.uint8)
        self._reads = []  # not yet entered in `_reader`, since between most barriers nothing is written
        self._is_written = False  # since the last barrier
        self._arriving = np.zeros(length, bool)  # an asynchronous copy will write it
        self._unfenced = np.zeros(length, bool)  # a thread wrote it, so wgmma and TMA may not see it yet
        self._leaving = np.zeros(length // 16, np.int16)  # how many asynchronous reads are in flight

    def rows(self, addresses, width):
        if addresses.min() < START or addresses.max() + width > START + self._size:
            raise Fault("a shared access is out of bounds")
        if (addresses & (width - 1)).any():
            raise Fault("a shared access is misaligned")
        return addresses // width

    def read(self, rows, width, warps):
        if _take(self._arriving, rows, width).any():
            self._note("shared memory is read before its copy was waited for")
        if self._is_written and _is_another(_take(self._writer, rows, width), warps).any():
            self._note("shared memory is read with no barrier after another warp's write")
        self._reads.append((rows, width, warps))
        return _take(self._bytes, rows, width)

    def write(self, rows, data, warps):
        width = data.shape[1]
        self._check_write(rows, width, warps)
        if (_is_another(_take(self._writer, rows, width), warps) & (_take(self._bytes, rows, width) != data)).any():
            self._note("two warps write different values to shared memory with no barrier")
        self._bytes.reshape(-1, width)[rows] = data
        self._writer.reshape(-1, width)[rows] = _column(warps)
        self._unfenced.reshape(-1, width)[rows] = True

    def start_copy(self, rows, data, warps, *, by_tma):
        """Returns the function that ends it. TMA's copy is seen by whoever waits, and cp.async's only by its thread."""
        width = data.shape[1]
        self._check_write(rows, width, warps)
        self._bytes.reshape(-1, width)[rows] = _POISON
        self._arriving.reshape(-1, width)[rows] = True
        self._unfenced.reshape(-1, width)[rows] = False

        def end():
            self._bytes.reshape(-1, width)[rows] = data
            self._arriving.reshape(-1, width)[rows] = False
            if not by_tma:
                self._writer.reshape(-1, width)[rows] = _column(warps)
                self._is_written = True

        return end

    def start_read(self, rows, warps):
        """A read by wgmma or TMA, in rows of 16 bytes. Returns the data, and the function that ends it."""
        if _take(self._unfenced, rows, 16).any():
            self._note("wgmma or TMA reads shared memory with no fence.proxy.async after its write")
        data = self.read(rows, 16, warps)
        self._leaving[rows] += 1

        def end():
            self._leaving[rows] -= 1
            self._reads.append((rows, 16, warps))

        return data, end

    def fence(self):
        self._unfenced.fill(False)

    def barrier(self):
        self._reads.clear()
        if self._is_written:
            self._writer.fill(NOBODY)
            self._reader.fill(NOBODY)
            self._is_written = False

    def _check_write(self, rows, width, warps):
        self._enter_reads()
        self._is_written = True
        if _is_another(_take(self._reader, rows, width), warps).any():
            self._note("shared memory is written with no barrier after another warp's read")
        if self._leaving[rows * width // 16].any():
            self._note("shared memory is written while a wgmma or a TMA store reads it")
        if _take(self._arriving, rows, width).any():
            self._note("shared memory is written while a copy to it is in flight")

    def _enter_reads(self):
        for rows, width, warps in self._reads:
            reader = self._reader.reshape(-1, width)
            entered = np.where(_is_another(reader[rows], warps), SEVERAL, _column(warps))
            reader[rows] = entered
            # Where two warps read one row in the same access, only the last has been entered.
            reader[rows[(reader[rows] != entered).any(1)]] = SEVERAL
        self._reads.clear()


def swizzled(addresses, span):
    """As TMA and wgmma lay a tile out: within `span` bytes, 16 bytes move by the number of their 128-byte line."""
    return addresses ^ ((addresses >> 7) & (span // 16 - 1)) << 4


def _take(array, rows, width):
    return array.reshape(-1, width).take(rows, 0)


def _column(warps):
    return np.reshape(warps, (-1, 1))


def _is_another(recorded, warps):
    return (recorded != NOBODY) & (recorded != _column(warps))
