"""Runs a kernel's blocks, one after another, and follows their threads through branches."""

from enum import IntEnum

import numpy as np

from tests.emulators.global_memory import Fault
from tests.emulators.ptx import arithmetic, cooperation, loads, matrix, tma
from tests.emulators.ptx.block import Block
from tests.emulators.ptx.instruction import Instruction
from tests.emulators.ptx.syntax import parse

_DECODERS = arithmetic.DECODERS | cooperation.DECODERS | loads.DECODERS | matrix.DECODERS | tma.DECODERS
_EXIT = -1  # in place of a line's number


class _Meeting(IntEnum):
    """Which threads must reach a line together."""

    NONE = 0
    WARP = 1
    BLOCK = 2


class Kernel:
    """`races` gains a sentence for each race that a launch meets."""

    def __init__(self, text, warps, shared_bytes):
        self.source = parse(text)
        self.threads = 32 * warps
        self.shared_bytes = shared_bytes
        self.is_dependent = "griddepcontrol" in text
        self.races = set()
        self._steps = [None] * len(self.source.lines)
        self._meetings = [
            _Meeting.BLOCK if line.opcode.startswith(("bar.sync", "barrier")) else _Meeting(".sync" in line.opcode)
            for line in self.source.lines
        ]

    def launch(self, grid, arguments, memory, programs):
        """Run these programs of the grid. An argument is a number, an address or a `TensorMap`."""
        for program in programs:
            block = Block(self, arguments, memory, program, grid)
            try:
                self._run(block)
            except Fault as fault:
                line = self.source.lines[block.line]
                raise Fault(f"{fault}: {line.opcode} {line.operands[:100]}") from None

    def _run(self, block):
        """Threads that have branched apart run in turn, the earliest first, until they meet again."""
        waiting = {0: np.ones(self.threads, bool)}  # the threads at each line
        while waiting:
            line = min(waiting, key=lambda line: (self._meetings[line], line))
            if self._meetings[line] is _Meeting.BLOCK and len(waiting) > 1:
                raise Fault("threads wait at different barriers")
            threads = waiting.pop(line)
            running = None if threads.all() else threads
            while line != _EXIT:
                line, running = self._advance(block, line, running, waiting)
                if line != _EXIT and waiting and (self._meetings[line] or line >= min(waiting)):
                    waiting[line] = waiting.get(line, False) | running
                    break
        block.end()

    def _advance(self, block, line, running, waiting):
        """Run one line. Returns the next, and the threads that go on to it. Those that branch off join `waiting`."""
        block.line = line
        step = self._steps[line]
        if step is None:
            step = self._steps[line] = self._decode(self.source.lines[line])
        active = running
        if guard := self.source.lines[line].guard:
            active = ~block.registers[guard[1:]] if guard[0] == "!" else block.registers[guard]
            active = active if running is None else active & running
            count = np.count_nonzero(active)
            if not count:
                return line + 1, running
            active = None if count == self.threads else active
        if callable(step):
            step(block, active)
            return line + 1, running
        if active is None or (running is not None and np.array_equal(active, running)):
            return step, running
        if step != _EXIT:
            waiting[step] = waiting.get(step, False) | active
        return line + 1, ~active if running is None else running & ~active

    def _decode(self, line):
        """A branch's step is the number of the line that it goes to."""
        instruction = Instruction(line, self.source, self.threads)
        if instruction.name == "bra":
            return self.source.labels[line.operands.strip()]
        if instruction.name in ("ret", "exit"):
            return _EXIT
        step = _DECODERS[instruction.name](instruction) if instruction.name in _DECODERS else None
        if step is None or instruction.untaken:
            raise NotImplementedError(line.opcode)
        return step
