"""The matrix instructions, mma.sync and wgmma.

In a warp, lane i has row i // 4 of each 8 rows, and the (i % 4)th part of each register's columns.
"""

import operator
import re
from functools import cache

import numpy as np

from tests.emulators.global_memory import Fault
from tests.emulators.ptx.instruction import no_effect
from tests.emulators.ptx.shared_memory import WARPGROUP, swizzled
from tests.emulators.ptx.types import decode, encode

_WARPGROUP_THREADS = 128


def _operand(registers, sources, kind, row_blocks):
    """[warps, 8 * row_blocks, columns], from registers that go down the rows first."""
    warps = registers.threads // 32
    values = decode(np.array([source(registers) for source in sources]), kind)
    values = values.reshape(len(sources) // row_blocks, row_blocks, warps, 8, -1)
    return values.transpose(2, 1, 3, 0, 4).reshape(warps, 8 * row_blocks, -1)


def _sums(registers, sources, kind, rows):
    """[warps, rows, columns]. A lane has two neighbours in each 8 by 8, in two registers or in one of f16."""
    warps = registers.threads // 32
    values = decode(np.array([source(registers) for source in sources]), kind)
    if kind != "f16":
        values = values.reshape(-1, 2, registers.threads).swapaxes(1, 2)
    return values.reshape(-1, rows // 8, warps, 8, 8).transpose(2, 1, 3, 0, 4).reshape(warps, rows, -1)


def _sums_as_registers(matrix, kind):
    """The inverse of `_sums`."""
    warps, rows, _ = matrix.shape
    bits = matrix.astype(np.int64).astype(np.uint32) if kind == "s32" else encode(np.ascontiguousarray(matrix), kind)
    blocks = bits.reshape(warps, rows // 8, 8, -1, 8).transpose(3, 1, 0, 2, 4)
    pairs = np.ascontiguousarray(blocks).reshape(-1, 32 * warps, 2)
    if kind == "f16":
        return pairs.view(np.uint32)[..., 0]
    return np.ascontiguousarray(pairs.swapaxes(1, 2)).reshape(-1, 32 * warps)


def mma_sync(instruction):
    if not (instruction.take("row") and instruction.take("col")) or len(instruction.operands) != 4:
        return None
    rows = int(re.match(r"m(\d+)", instruction.take(r"m\d+n8k\d+"))[1])
    result_kind, left_kind, right_kind, addend_kind = instruction.types
    instruction.take("satfinite")
    puts = [instruction.setter(name) for name in instruction.operands[0]]
    word = "b64" if result_kind == "f64" else "b32"
    left, right, addend = ([instruction.bits(name, word) for name in names] for names in instruction.operands[1:])

    def step(block, active):
        registers = block.registers
        a = _operand(registers, left, left_kind, rows // 8).astype(np.float64)
        b = _operand(registers, right, right_kind, 1).astype(np.float64)
        result = a @ b.swapaxes(1, 2) + _sums(registers, addend, addend_kind, rows)
        for put, value in zip(puts, _sums_as_registers(result, result_kind), strict=True):
            put(registers, value, active)

    return step


def wgmma(instruction):
    if instruction.take("commit_group"):
        return lambda block, active: block.wgmmas.commit()
    if instruction.take("wait_group"):
        return lambda block, active: block.wgmmas.wait(int(instruction.operands[0]))
    if instruction.take("mma_async"):
        return _Wgmma(instruction)
    return no_effect if instruction.take("fence") else None


class _Accumulator:
    """A wgmma's result while it is in flight. Its registers hold poison, and are filled in place at the wait."""

    def __init__(self, matrix, registers, threads):
        self.matrix = matrix
        self.in_flight = 0  # wgmmas
        self.bits = np.full((registers, threads), 0x7FFF7FFF, np.uint32)
        self.registers = list(self.bits)


class _Wgmma:
    """The step of one wgmma.mma_async."""

    def __init__(self, instruction):
        self.columns = int(re.search(r"n(\d+)", instruction.take(r"m64n\d+k\d+"))[1])
        self.result_kind, self.left_kind, self.right_kind = instruction.types
        self.exact = np.float64 if self.result_kind == "s32" else np.float32
        instruction.take("satfinite")
        self.names, left, right, accumulates, *flags = instruction.operands
        self.sign = int(flags[0]) * int(flags[1]) if flags else 1
        self.is_left_transposed, self.is_right_transposed = [False, False, *(flag == "1" for flag in flags[2:])][-2:]
        self.old_sums = [instruction.bits(name, "b32") for name in self.names]
        self.accumulates = instruction.bits(accumulates, "pred")
        self.right_descriptor = instruction.bits(right, "b64")
        self.left_registers = [instruction.bits(name, "b32") for name in left] if isinstance(left, list) else []
        self.left_descriptor = None if self.left_registers else instruction.bits(left, "b64")

    def __call__(self, block, active):
        if active is not None:
            raise NotImplementedError("wgmma in some of the warps")
        registers = block.registers
        held = [source(registers) for source in self.left_registers]
        product = self._product(block)
        accumulates = self.accumulates(registers)[0]
        accumulator = self._accumulator(block, accumulates)
        accumulator.matrix = product + accumulator.matrix if accumulates else product
        accumulator.in_flight += 1

        def end():
            if any(source(registers) is not value for source, value in zip(self.left_registers, held, strict=True)):
                block.note("a wgmma's operand registers are overwritten while it is in flight")
            accumulator.in_flight -= 1
            if not accumulator.in_flight:
                accumulator.bits[:] = _sums_as_registers(accumulator.matrix, self.result_kind)
                del block.accumulators[id(accumulator.registers[0])]

        block.wgmmas.open.append(end)

    def _product(self, block):
        """[warps, 16, columns]"""
        if self.left_registers:
            fragments = _operand(block.registers, self.left_registers, self.left_kind, 2)
            lefts = fragments.reshape(block.registers.threads // _WARPGROUP_THREADS, 64, -1).astype(self.exact)
        else:
            lefts = self._tiles(block, self.left_descriptor, 64, self.left_kind, self.is_left_transposed)
        rights = self._tiles(block, self.right_descriptor, self.columns, self.right_kind, self.is_right_transposed)
        product = np.array([left @ right.T for left, right in zip(lefts, rights, strict=True)])
        return (product if self.sign > 0 else -product).reshape(-1, 16, self.columns)

    def _tiles(self, block, descriptor, lines, kind, is_transposed):
        """For each warpgroup, its operand from shared memory as [lines, K]."""
        descriptors = descriptor(block.registers).reshape(-1, _WARPGROUP_THREADS)
        if (descriptors != descriptors[:, :1]).any():
            raise Fault("a warpgroup's threads give different descriptors")
        descriptors = descriptors[:, 0].tolist()
        tiles = {}
        for bits in set(descriptors):
            rows = block.shared.rows(_operand_addresses(bits, lines, is_transposed), 16)
            data, end = block.shared.start_read(rows, WARPGROUP)
            block.wgmmas.open.append(end)
            values = decode(data, kind).astype(self.exact, copy=False)
            tiles[bits] = values.reshape(16, lines).T if is_transposed else values.reshape(lines, -1)
        return [tiles[bits] for bits in descriptors]

    def _accumulator(self, block, accumulates):
        """The one that an earlier wgmma has in flight in these very registers, or else a new one."""
        registers = block.registers
        current = [registers.get(name) for name in self.names]
        found = block.accumulators.get(id(current[0]))
        if found and len(found.registers) == len(current) and all(map(operator.is_, current, found.registers)):
            return found
        matrix = _sums(registers, self.old_sums, self.result_kind, 16) if accumulates else None
        accumulator = _Accumulator(matrix, len(self.names), registers.threads)
        block.accumulators[id(accumulator.registers[0])] = accumulator
        registers.update(zip(self.names, accumulator.registers, strict=True))
        return accumulator


@cache
def _operand_addresses(descriptor, lines, is_transposed):
    """Of the 16-byte pieces of a wgmma's operand: [lines, 2] along K, or if it is transposed [16 of K, lines / 8]."""
    start, leading, stride = ((descriptor >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
    span = (16, 128, 64, 32)[descriptor >> 62]
    if descriptor >> 49 & 7:
        raise NotImplementedError("a wgmma descriptor with a base offset")
    if is_transposed:
        k, piece = np.ix_(range(16), range(lines // 8))
        along_k, across = (leading, stride) if span == 16 else (stride, leading)
        offsets = k % 8 * span + k // 8 * along_k + piece % (span // 16) * 16 + piece // (span // 16) * across
    else:
        line, half = np.ix_(range(lines), range(2))
        offsets = line % 8 * span + line // 8 * stride + half * (leading if span == 16 else 16)
    return swizzled(start + offsets, span).ravel()


DECODERS = {"mma": mma_sync, "wgmma": wgmma}
