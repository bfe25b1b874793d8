"""One instruction's operands, for the function that decodes it.

A decoder takes an `Instruction` and returns its step, or None for a form that it lacks. A step is called as
`step(block, active)`, where `active` is a mask of the threads that run it, or None for all of them.
"""

import operator
import re

import numpy as np

from tests.emulators.ptx import shared_memory
from tests.emulators.ptx.syntax import literal_bits, split_operands
from tests.emulators.ptx.types import NARROW_FLOATS, NUMPY, TYPES, bits_dtype, decode, element_of, size_of

PARAMETERS = 1 << 30  # parameter i has this address plus i, which a kernel may hold in 32 bits
_HINTS = re.compile(r"sync|aligned|approx|full|nc|ca|cg|cs|wb|weak|L[12]::.*")


class Instruction:
    """Each suffix of the opcode must be a type or a hint, or be taken by the decoder. So none is ever ignored."""

    def __init__(self, line, source, threads):
        self.name, *suffixes = line.opcode.split(".")
        self.operands = split_operands(line.operands)
        self.source = source
        self.threads = threads
        self.types = [suffix for suffix in suffixes if suffix in TYPES]
        self.untaken = [suffix for suffix in suffixes if suffix not in TYPES and not _HINTS.fullmatch(suffix)]

    def take(self, pattern):
        """The first suffix that matches, or None."""
        found = next((suffix for suffix in self.untaken if re.fullmatch(pattern, suffix)), None)
        if found:
            self.untaken.remove(found)
        return found

    def bits(self, operand, kind):
        """A function from the registers to an operand's bits. A wider register is cut."""
        dtype = bits_dtype(kind)
        if operand[0] == "!":
            return lambda registers: ~registers[operand[1:]]
        if operand[0] == "%":
            if size_of(self.source.register_types.get(operand, "b32")) == size_of(kind):
                return operator.itemgetter(operand)
            return lambda registers: registers[operand].astype(dtype)
        if operand in self.source.parameters:
            value = PARAMETERS + self.source.parameters.index(operand)
        else:
            value = shared_memory.START if operand == "global_smem" else literal_bits(operand, kind)
        constant = np.full(self.threads, value % 2 ** (8 * size_of(kind)), dtype)
        return lambda registers: constant

    def value(self, operand, kind):
        """A function from the registers to an operand's values."""
        bits = self.bits(operand, kind)
        element = element_of(kind)
        if element in NARROW_FLOATS:
            return lambda registers: decode(bits(registers), element)
        return lambda registers: bits(registers).view(NUMPY[element])

    def address(self, operand):
        """A function from the registers to the addresses that `[base+offset]` names."""
        base, offset = re.fullmatch(r"\[([^+]+)(?:\+(.+))?\]", operand).groups()
        kind = self.source.register_types.get(base, "b32")
        bits = self.bits(base, kind)
        offset = int(offset or "0", 0)
        if kind == "b64":
            return lambda registers: bits(registers).view(np.int64) + offset
        return lambda registers: (bits(registers) + np.uint32(offset % 2**32)).astype(np.int64)

    def setter(self, name):
        """The function `put(registers, value, active)`. A narrower integer is extended by its own sign."""
        if name == "_":
            return lambda registers, value, active: None
        dtype = bits_dtype(self.source.register_types[name])

        def put(registers, value, active):
            if value.dtype != dtype:
                fills_it = value.nbytes == self.threads * dtype.itemsize
                value = value.view(dtype) if fills_it else value.astype(dtype)
            registers[name] = value if active is None else np.where(active, value, registers[name])

        return put

    def computing(self, function, *kinds, as_bits=False):
        """The step that sets the first operand to a function of the others, which have these types."""
        put = self.setter(self.operands[0])
        read = self.bits if as_bits else self.value
        sources = [read(operand, kind) for operand, kind in zip(self.operands[1:], kinds, strict=False)]

        def step(block, active):
            put(block.registers, function(*[source(block.registers) for source in sources]), active)

        return step


def no_effect(block, active):
    """The step of an instruction that changes nothing that is modelled."""


def of_active(active, *arrays):
    """The active threads' entries of each array."""
    return arrays if active is None else [array[active] for array in arrays]
