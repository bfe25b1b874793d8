"""The state of one wave: its registers, its mask of active lanes, and its memory operations in flight."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from tests.emulators.amdgcn.syntax import SCALAR_REGISTERS, VECTOR_REGISTERS, Operand
from tests.emulators.amdgcn.types import NUMPY, WORD

_EXEC = Operand("exec")
# The first bit and the length of each part of a register that SDWA can name.
_PARTS = {"DWORD": (0, 32), "WORD_0": (0, 16), "WORD_1": (16, 16), **{f"BYTE_{i}": (8 * i, 8) for i in range(4)}}


class InFlight(NamedTuple):
    """A memory operation that no wait has covered."""

    destinations: set
    lds_access: tuple[np.ndarray, bool] | None = None  # its addresses, and whether it writes them
    is_unordered: bool = False  # scalar loads return in any order


class Wave:
    def __init__(self, kernel, workgroup, number):
        self.kernel = kernel
        self.workgroup = workgroup
        self.number = number
        self.size = kernel.wave_size
        self.lanes = np.arange(self.size)
        self.vcc = Operand("vcc" if self.size == 64 else "vcc_lo")
        self.exec = Operand("exec" if self.size == 64 else "exec_lo")
        self.sgprs = [0xDEADBEEF] * SCALAR_REGISTERS
        self.vgprs = np.full((VECTOR_REGISTERS, self.size), 0x7FC17FC1, np.uint32)  # NaN in every float type
        self.vgprs[0] = number * self.size + self.lanes
        self.scc = False
        self.active = None  # the lanes that `exec` enables
        self.set_scalar(_EXEC, (1 << self.size) - 1)
        self.scratch = np.zeros((self.size, kernel.descriptor["private_segment_fixed_size"] + 16), np.uint8)
        self.in_flight = defaultdict(list)  # for each counter of s_waitcnt, the oldest first
        self.awaited = {}  # the counter of each register that a load has yet to write

    # Scalars are Python integers.

    def scalar(self, operand):
        if operand.kind == "constant":
            return operand.constant_bits()
        return sum(self.sgprs[operand.first + i] << 32 * i for i in range(operand.count))

    def set_scalar(self, operand, value):
        for i in range(operand.count):
            self.sgprs[operand.first + i] = value >> 32 * i & WORD
        if operand.registers & _EXEC.registers:
            self.active = self.lane_mask(_EXEC)

    def lane_mask(self, operand):
        """A scalar's bits, as a boolean for each lane."""
        bits = np.uint64(self.scalar(operand) & ((1 << self.size) - 1))
        return (bits >> self.lanes.astype(np.uint64) & np.uint64(1)).astype(bool)

    def set_lane_mask(self, operand, mask):
        """The bits of inactive lanes are cleared."""
        self.set_scalar(operand, int.from_bytes(np.packbits(mask & self.active, bitorder="little").tobytes(), "little"))

    # Vectors

    def words(self, operand, index=0, kind="b32"):
        """Word `index` of any operand, for each lane."""
        if operand.kind == "vector":
            return self.vgprs[operand.first + index]
        if operand.kind == "scalar":
            return np.full(self.size, self.sgprs[operand.first + index], np.uint32)
        return np.full(self.size, operand.constant_bits(kind) >> 32 * index & WORD, np.uint32)

    def rows(self, operand):
        """All of an operand's words, with a row for each lane."""
        if operand.kind != "vector":
            return self.words(operand)[:, None]
        return np.ascontiguousarray(self.vgprs[operand.first : operand.first + operand.count].T)

    def set_rows(self, operand, rows):
        np.copyto(self.vgprs[operand.first : operand.first + operand.count], rows.T, where=self.active)

    def read(self, operand, kind, modifiers=None, position=0):
        """The values of an instruction's source number `position`, after its modifiers."""
        modifiers = modifiers or {}
        if kind.endswith("64"):
            return (self.words(operand) | self.words(operand, 1).astype(np.uint64) << np.uint64(32)).view(NUMPY[kind])
        bits = self.words(operand, kind=kind)
        if "sdwa" in modifiers:
            first, length = _PARTS[modifiers.get(f"src{position}_sel", "DWORD")]
            at_the_top = (bits << (32 - first - length)).view(np.int32 if operand.is_sign_extended else np.uint32)
            bits = (at_the_top >> (32 - length)).view(np.uint32)
        if position == 0 and "row_mask" in modifiers:
            sources, is_valid = _dpp_sources(self.lanes, modifiers)
            bits = np.where(is_valid, bits[sources % self.size], np.uint32(0))
        if kind.endswith("16"):
            is_high = operand.is_high_half or ("op_sel" in modifiers and modifiers["op_sel"][position])
            bits = (bits >> 16 if is_high else bits).astype(np.uint16)
        values = bits.view(NUMPY[kind])
        if operand.is_absolute:
            values = abs(values) if kind[0] == "f" else values & 0x7FFFFFFF
        if operand.is_negated:
            values = -values if kind[0] == "f" else values ^ np.uint32(1 << 31)
        return values

    def write(self, operand, values, kind="b32", modifiers=None, keeps_other_half=False):
        """Set the active lanes of a destination. RDNA keeps the other half of a register when it writes 16 bits."""
        modifiers = modifiers or {}
        values = np.asarray(values).astype(NUMPY[kind])
        if kind.endswith("64"):
            self.set_rows(operand, values.view(np.uint32).reshape(-1, 2))
            return
        bits = values.view(np.uint16).astype(np.uint32) if kind.endswith("16") else values.view(np.uint32)
        if operand.kind == "scalar":
            self.set_scalar(operand, int(bits[0]))
            return
        old = self.vgprs[operand.first]
        if modifiers.get("dst_sel", "DWORD") != "DWORD":
            bits = _into_part(bits, modifiers["dst_sel"], old if modifiers["dst_unused"] == "UNUSED_PRESERVE" else 0)
        elif kind.endswith("16") and (self.size == 32 or keeps_other_half):
            is_high = operand.is_high_half or modifiers.get("op_sel", [0])[-1]
            bits = _into_part(bits, "WORD_1" if is_high else "WORD_0", old)
        np.copyto(old, bits, where=self.active & _dpp_enabled(self.lanes, modifiers))

    # Memory operations

    def issue(self, counter, operation):
        self.in_flight[counter].append(operation)
        self.awaited.update(dict.fromkeys(operation.destinations, counter))

    def wait(self, counter, left):
        operations = self.in_flight[counter]
        if left and any(operation.is_unordered for operation in operations):
            return
        del operations[: max(len(operations) - left, 0)]
        self.awaited = {
            register: counter
            for counter, operations in self.in_flight.items()
            for operation in operations
            for register in operation.destinations
        }


def _into_part(bits, part, rest):
    first, length = _PARTS[part]
    mask = np.uint32(((1 << length) - 1) << first)
    return (bits << first & mask) | (rest & ~mask)


def _dpp_sources(lanes, modifiers):
    """Under DPP, the lane from which each takes its first source, and whether that exists. A row is 16 lanes."""
    row = lanes & ~15
    always = np.ones(len(lanes), bool)
    if "quad_perm" in modifiers:
        return (lanes & ~3) | np.array(modifiers["quad_perm"])[lanes & 3], always
    if "row_shr" in modifiers or "row_shl" in modifiers:
        sources = lanes - modifiers.get("row_shr", 0) + modifiers.get("row_shl", 0)
        return sources, sources & ~15 == row
    if "row_ror" in modifiers:
        return row | ((lanes - modifiers["row_ror"]) & 15), always
    if "row_bcast" in modifiers:
        return (row - 1 if modifiers["row_bcast"] == 15 else np.full_like(lanes, 31)), lanes > modifiers["row_bcast"]
    for name, flipped in ("row_xmask", modifiers.get("row_xmask")), ("row_half_mirror", 7), ("row_mirror", 15):
        if name in modifiers:
            return lanes ^ flipped, always
    raise NotImplementedError(modifiers)


def _dpp_enabled(lanes, modifiers):
    """The lanes that an instruction's DPP modifiers let it write."""
    if "row_mask" not in modifiers:
        return True
    enabled = (modifiers["row_mask"] >> (lanes >> 4)) & (modifiers["bank_mask"] >> (lanes >> 2 & 3)) & 1
    return enabled.astype(bool) & (_dpp_sources(lanes, modifiers)[1] | ("bound_ctrl" in modifiers))
