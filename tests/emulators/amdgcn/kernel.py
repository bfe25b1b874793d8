"""Starts a kernel's waves as the hardware does, and runs them one after another from each barrier to the next."""

import re
import struct
from collections import defaultdict

from tests.emulators.amdgcn.memory import memory_function
from tests.emulators.amdgcn.scalar import run_scalar
from tests.emulators.amdgcn.syntax import Operand, parse
from tests.emulators.amdgcn.types import WORD
from tests.emulators.amdgcn.vector import run_vector
from tests.emulators.amdgcn.wave import Wave
from tests.emulators.amdgcn.workgroup import Workgroup
from tests.emulators.global_memory import Fault

_ARGUMENTS = 0x7E12_0000_0000  # their address
# What a kernel's descriptor may ask to find in its first scalar registers, in order, and how many each takes.
_USER_SGPRS = {
    "private_segment_buffer": 4,
    "dispatch_ptr": 2,
    "queue_ptr": 2,
    "kernarg_segment_ptr": 2,
    "dispatch_id": 2,
}
_RDNA4_COUNTERS = {"loadcnt": "vm", "storecnt": "vs", "dscnt": "lgkm", "kmcnt": "km"}
_NO_EFFECT = (
    "s_nop", "s_setprio", "s_clause", "s_delay", "s_sendmsg", "s_wait_alu", "s_barrier_signal", "s_setreg",
    "s_set_inst", "global_inv", "buffer_gl0_inv", "v_nop",
)  # fmt: skip
_BRANCHES = {
    "s_branch": lambda wave: True,
    "s_cbranch_scc0": lambda wave: not wave.scc,
    "s_cbranch_scc1": lambda wave: wave.scc,
    "s_cbranch_execz": lambda wave: not wave.active.any(),
    "s_cbranch_execnz": lambda wave: wave.active.any(),
    "s_cbranch_vccz": lambda wave: not wave.scalar(wave.vcc),
    "s_cbranch_vccnz": lambda wave: wave.scalar(wave.vcc),
}


class Kernel:
    """`races` gains a sentence for each race that a launch meets."""

    def __init__(self, text, warps, shared_bytes):
        self._text = text
        self._code, self._labels = parse(text)
        self._waves = warps
        self._lds_bytes = shared_bytes
        self._arguments = b""
        self.races = set()
        self.target = re.search(r"amdgcn_target .*-(gfx[0-9a-f]+)", text)[1]
        self.wave_size = 64 if self.target.startswith("gfx9") else 32
        self.fp8 = "e4m3fnuz" if self.target == "gfx942" else "e4m3"
        self.descriptor = defaultdict(
            int, {key: int(value) for key, value in re.findall(r"\.amdhsa_(\w+) (\d+)", text)}
        )

    def launch(self, grid, arguments, memory, programs):
        """Run these programs of the grid. An argument is a number or an address."""
        self._arguments = self._packed(arguments, grid)
        for program in programs:
            workgroup = Workgroup(self._lds_bytes, memory, self.races)
            running = [self._run(self._started(workgroup, number, program)) for number in range(self._waves)]
            while running:
                running = [wave for wave in running if next(wave, False)]
                workgroup.barrier()

    def read_arguments(self, address, width):
        """Their bytes at an address, or None if that lies elsewhere. A wide load may run past their end."""
        offset = address - _ARGUMENTS
        return self._arguments[offset:].ljust(width, b"\0")[:width] if 0 <= offset < 4096 else None

    def _packed(self, arguments, grid):
        """As the metadata lays them out. The hidden ones give the grid, and Triton adds two scratch pointers."""
        packed = bytearray(self.descriptor["kernarg_size"])
        given = iter(arguments)
        hidden = {"hidden_block_count_x": grid, "hidden_block_count_y": 1, "hidden_block_count_z": 1}
        for offset, size, kind in re.findall(
            r"\.offset:\s+(\d+)\s+\.size:\s+(\d+)\s+\.value_kind:\s+(\w+)", self._text
        ):
            value = hidden.get(kind, 0) if kind.startswith("hidden") else next(given, 0)
            if isinstance(value, float):
                struct.pack_into("<d" if size == "8" else "<f", packed, int(offset), value)
            else:
                packed[int(offset) : int(offset) + int(size)] = (value % 256 ** int(size)).to_bytes(int(size), "little")
        return bytes(packed)

    def _started(self, workgroup, number, program):
        """A wave with the registers that the hardware fills in."""
        wave = Wave(self, workgroup, number)
        filled = []
        for name, count in _USER_SGPRS.items():
            if self.descriptor[f"user_sgpr_{name}"]:
                filled += [_ARGUMENTS & WORD, _ARGUMENTS >> 32] if name == "kernarg_segment_ptr" else [0] * count
        filled += struct.unpack_from(f"<{self.descriptor['user_sgpr_kernarg_preload_length']}I", self._arguments)
        wave.sgprs[: len(filled)] = filled
        if self.target.startswith("gfx12"):
            for name, value in ("ttmp9", program), ("ttmp7", 0), ("ttmp8", number << 25):
                wave.set_scalar(Operand(name), value)
        else:
            first = self.descriptor["user_sgpr_count"]
            wave.sgprs[first : first + 3] = program, 0, 0
        return wave

    def _run(self, wave):
        """Yields True at each barrier."""
        place = 0
        if self.descriptor["user_sgpr_kernarg_preload_length"]:  # firmware that preloads skips the code that would
            place = 1 + next(i for i, instruction in enumerate(self._code) if instruction.name == "s_branch")
        while (instruction := self._code[place]).name != "s_endpgm":
            place += 1
            if instruction.name in ("s_barrier", "s_barrier_wait"):
                yield True
                for operation in (operation for queue in wave.in_flight.values() for operation in queue):
                    if operation.lds_access:  # it may happen on either side of the barrier
                        wave.workgroup.touch_lds(wave.number, *operation.lds_access)
            elif instruction.name in _BRANCHES:
                place = self._labels[instruction.operands[0].text] if _BRANCHES[instruction.name](wave) else place
            else:
                try:
                    _execute(wave, instruction)
                except Fault as fault:
                    raise Fault(f"{fault}: {instruction.text}") from None


def _execute(wave, instruction):
    name = instruction.name
    if wave.awaited and _is_too_early(wave, instruction):
        raise Fault("a register is used before s_waitcnt has covered its load")
    if function := memory_function(name):
        function(wave, name, instruction.operands, instruction.modifiers)
    elif name.startswith(_NO_EFFECT):
        pass
    elif name.startswith("v_"):
        run_vector(wave, instruction)
    elif name.startswith("s_waitcnt"):
        for counter, left in instruction.modifiers.items():
            wave.wait(counter.removesuffix("cnt"), left)
    elif name.startswith("s_wait_"):  # it names one counter or two, and has a byte for each
        for i, counter in enumerate(reversed(name.split("_")[2:])):
            wave.wait(_RDNA4_COUNTERS[counter], instruction.operands[0].value >> 8 * i & 63)
    elif name == "s_trap":
        raise Fault("it traps")
    else:
        run_scalar(wave, instruction)


def _is_too_early(wave, instruction):
    """Loads on one counter land in order, so a later one may name the same destination."""
    awaited = instruction.registers & wave.awaited.keys()
    if not awaited or not (memory_function(instruction.name) and re.search("load|read", instruction.name)):
        return bool(awaited)
    counter = "lgkm" if instruction.name.startswith("ds_") else "vm"
    is_source = any(awaited & operand.registers for operand in instruction.operands[1:])
    return is_source or any(wave.awaited[register] != counter for register in awaited)
