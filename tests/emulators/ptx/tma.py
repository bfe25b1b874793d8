"""TMA's copies between a tensor and shared memory, and the mbarriers through which a block waits for them."""

import operator
import re
from dataclasses import dataclass
from functools import reduce

import numpy as np

from tests.emulators.floats import to_tf32
from tests.emulators.global_memory import Fault
from tests.emulators.ptx.instruction import PARAMETERS, of_active
from tests.emulators.ptx.shared_memory import swizzled


@dataclass(frozen=True)
class TensorMap:
    """What the host gives the driver for one descriptor. Sizes and strides count elements, the outermost first."""

    base: int
    shape: list[int]
    strides: list[int]
    box: list[int]
    element_bytes: int
    swizzle_bytes: int  # 16 for none
    rounds_to_tf32: bool

    def locate(self, corner):
        """For each 16 bytes of the box at `corner`, in order: its address, and how many are inside the tensor."""
        self._check(corner)
        steps = [1] * (len(self.box) - 1) + [16 // self.element_bytes]
        sides = zip(corner, self.box, steps, strict=True)
        indices = np.ix_(*(first + np.arange(0, length, step) for first, length, step in sides))
        within = ((index >= 0) & (index < extent) for index, extent in zip(indices, self.shape, strict=True))
        lengths = reduce(operator.and_, within) * np.minimum((self.shape[-1] - indices[-1]) * self.element_bytes, 16)
        offsets = sum(index * stride for index, stride in zip(indices, self.strides, strict=True))
        return (self.base + self.element_bytes * offsets).ravel(), lengths.ravel()

    def _check(self, corner):
        row_bytes = self.box[-1] * self.element_bytes
        is_swizzled = self.swizzle_bytes > 16
        is_aligned = self.base % 16 == 0 and all(stride * self.element_bytes % 16 == 0 for stride in self.strides[:-1])
        if not is_aligned or self.strides[-1] != 1 or min(self.shape) < 1:
            raise Fault("the driver would refuse this tensor map's address, shape or strides")
        if max(self.box) > 256 or row_bytes % 16 or (is_swizzled and row_bytes > self.swizzle_bytes):
            raise Fault("the driver would refuse this tensor map's box")
        if is_swizzled and row_bytes != self.swizzle_bytes:
            raise NotImplementedError("a padded TMA box")
        if corner[-1] * self.element_bytes % 16:
            raise Fault("a TMA box starts at a misaligned address")


def copy_tensor(instruction):
    if not instruction.take("tensor"):
        return None
    is_load = bool(instruction.take("mbarrier::complete_tx::bytes"))
    for suffix in r"\dd", "shared::c.*", "global", "bulk_group", "tile":
        instruction.take(suffix)
    place, tensor = instruction.operands[:2] if is_load else instruction.operands[1::-1]
    handle, *coordinates = re.findall(r"[^\[\]{},]+", tensor)
    handle = instruction.bits(handle, "b64")
    coordinates = [instruction.value(coordinate, "s32") for coordinate in reversed(coordinates)]
    address = instruction.address(place)
    mbarrier = is_load and instruction.address(instruction.operands[2])

    def step(block, active):
        registers = block.registers
        for thread in range(instruction.threads) if active is None else np.flatnonzero(active):
            tensor_map = block.arguments[int(handle(registers)[thread]) - PARAMETERS]
            addresses, lengths = tensor_map.locate([int(coordinate(registers)[thread]) for coordinate in coordinates])
            start = address(registers)[thread]
            if start % 128:
                raise Fault("TMA's shared address is misaligned")
            rows = block.shared.rows(swizzled(start + 16 * np.arange(len(addresses)), tensor_map.swizzle_bytes), 16)
            warp = block.warps[thread]
            inside = lengths > 0
            if inside.any():
                block.touch_global(addresses[inside], 16, warp, is_store=not is_load)
            if is_load:
                data = _read_box(block.memory, addresses, lengths, tensor_map)
                end = block.shared.start_copy(rows, data, warp, by_tma=True)
                block.mbarriers[mbarrier(registers)[thread]].copies.append((end, data.size))
            else:  # a row's last 16 bytes are written whole
                data, end = block.shared.start_read(rows, warp)
                block.memory.write(addresses[inside], data[inside])
                block.tma_stores.open.append(end)

    return step


def _read_box(memory, addresses, lengths, tensor_map):
    """What lies outside the tensor reads as zeros."""
    data = np.zeros((len(addresses), 16), np.uint8)
    for length in np.unique(lengths[lengths > 0]):
        data[lengths == length, :length] = memory.read(addresses[lengths == length], length)
    return to_tf32(data.view(np.uint32)).view(np.uint8) if tensor_map.rounds_to_tf32 else data


class Mbarrier:
    """A phase ends when all its arrivals, and all the bytes that they announced, have come."""

    def __init__(self, arrivals):
        self._arrivals = self._missing_arrivals = arrivals
        self._missing_bytes = 0
        self._phase = 0
        self.copies = []  # in flight: the function that ends each, and its bytes

    def arrive(self, arrivals, expected_bytes):
        self._missing_arrivals -= arrivals
        self._missing_bytes += expected_bytes
        if not self._missing_arrivals and not self._missing_bytes:
            self._missing_arrivals = self._arrivals
            self._phase ^= 1

    def wait(self, parity):
        while self._phase == parity:
            if not self.copies:  # all threads are here, so nobody else could arrive
                raise Fault("it would wait for ever")
            end, length = self.copies.pop(0)
            end()
            self.arrive(0, -length)


def use_mbarrier(instruction):
    action = instruction.take("init|inval|arrive|try_wait")
    expects_bytes = instruction.take("expect_tx")
    instruction.take("shared(::cta)?")
    waits = action == "try_wait"
    if not action or (waits and not instruction.take("parity")):
        return None
    place = next(i for i, operand in enumerate(instruction.operands) if operand[0] == "[")
    address = instruction.address(instruction.operands[place])
    number = instruction.bits(next(iter(instruction.operands[place + 1 :]), "1"), "b32")
    put = waits and instruction.setter(instruction.operands[0])

    def step(block, active):
        addresses, numbers = of_active(active, address(block.registers), number(block.registers))
        uses = list(zip(addresses.tolist(), numbers.tolist(), strict=True))
        for at, value in set(uses) if waits else uses:
            if action == "init":
                block.mbarriers[at] = Mbarrier(value)
            elif at not in block.mbarriers:
                raise Fault("an mbarrier is used without init")
            elif action == "arrive":
                block.mbarriers[at].arrive(*((1, value) if expects_bytes else (value, 0)))
            elif waits:
                block.mbarriers[at].wait(value & 1)
                put(block.registers, np.ones(instruction.threads, bool), active)
            elif block.mbarriers.pop(at).copies:
                block.note("an mbarrier is dropped while TMA writes through it")

    return step


DECODERS = {"mbarrier": use_mbarrier}
