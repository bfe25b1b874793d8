"""Reads a kernel's final machine code, AMDGCN or the SASS that ptxas makes, for the hazards of `targets/hazards.py`."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from ..codegen.kernel import Kernel
from ..codegen.rewrites.hazards import masks_k
from ..targets.hazards import PACKED_ADD, PING_PONG_MASK, PING_PONG_READS, WGMMA_ACCUMULATOR, WGMMA_OPERAND, Hazard
from .assembly import Assembly

# A wgmma whose left operand is in registers (a vector in braces after the accumulator), or packed 16-bit integers.
_OPERAND_OR_PACKED = re.compile(r"wgmma\.mma_async\S*\s*\{[^}]*\},\s*\{|\.[su]16x2")
_LEAVES_WGMMA_IN_FLIGHT = re.compile(r"wgmma\.wait_group\S* [1-7]")
_SINGLE_CONVERSION = re.compile(r"cvt\.rn\.b?f16\.f32")
_LINE = re.compile(r"^(\.L\w+):|\*/\s+(@\S+ +)?([A-Z][\w.]*)(.*?);", re.MULTILINE)
_REGISTER = re.compile(r"R(\d+)(?:\.reuse)?")
_ANY_REGISTER = re.compile(r"\bR(\d+)")
_WGMMA_SHAPE = re.compile(r"GMMA\.64x(\d+)x\d+\.[FS](16|32)")
_OPERAND_REGISTERS = 4  # of each lane, for a wgmma's left operand
_MOST_GROUPS = 8  # that are told apart; a wait can leave at most 7 in flight
# Instructions whose first operand is a register that they only read.
_NO_RESULT = re.compile(r"BAR|BRX|JMX|WARPSYNC|NANOSLEEP|RET|CALL")
# Instructions whose result takes several registers, and how many.
_WIDE_RESULTS = (
    (re.compile(r"\.128|^LDSM.*\.4$|^[HID]MMA"), 4),
    (re.compile(r"\.64|\.WIDE|^LDSM.*\.2$|^CS2R$|^D(ADD|MUL|FMA)|^[FI]2[FI]\.[FSU]64"), 2),
)

# The wgmmas in flight, by their places in the code, in the groups in which they were committed. The last group is
# still open.
_Groups = tuple[frozenset[int], ...]


def find_hazards(kernel: Kernel, assembly: Assembly, disassemble: Callable[[], str]) -> Iterator[tuple[Hazard, str]]:
    """Yields each hazard with its evidence.

    `disassemble` gives the SASS. That takes a second, so it is called only if the PTX has an instruction at risk.
    """
    yield from nvidia_hazards(assembly.text, disassemble)
    for loop in assembly.loops:
        if "s_setprio" not in loop:  # with which the waves of a ping-pong schedule take turns
            continue
        if count := reads_in_flight_at_a_barrier(loop):
            yield PING_PONG_READS, f"{count} of them"
        if PING_PONG_MASK.affects(kernel.context.target) and masks_k(kernel.body):
            yield PING_PONG_MASK, "s_setprio"


def is_at_risk(ptx: str) -> bool:
    """Says whether PTX has the instructions that a known hazard takes. Only then is its SASS read."""
    converts_beside_wgmma = _LEAVES_WGMMA_IN_FLIGHT.search(ptx) and _SINGLE_CONVERSION.search(ptx)
    return bool(converts_beside_wgmma or _OPERAND_OR_PACKED.search(ptx))


def nvidia_hazards(ptx: str, disassemble: Callable[[], str]) -> Iterator[tuple[Hazard, str]]:
    if is_at_risk(ptx):
        sass = Sass(disassemble())
        yield from ((WGMMA_OPERAND, evidence) for evidence in sass.writes_under_a_wgmma())
        yield from ((WGMMA_ACCUMULATOR, evidence) for evidence in sass.reads_of_unfinished_sums())
        yield from ((PACKED_ADD, evidence) for evidence in sass.packed_additions_of_zero())


def reads_in_flight_at_a_barrier(loop: str) -> int:
    """Counts the most LDS reads that nothing has waited for at a barrier of an AMDGCN loop which also writes LDS.

    Once a wave is past the barrier, the other waves may write the next tile over what it is still reading.
    """
    if "ds_write" not in loop:
        return 0
    most = 0
    in_flight: list[str] = []
    for line in map(str.strip, 2 * loop.splitlines()):  # twice, for what one round leaves to the next
        if line.startswith("ds_"):
            in_flight.append(line)
        elif wait := re.match(r"s_waitcnt.*lgkmcnt\((\d+)\)", line):
            in_flight = in_flight[max(len(in_flight) - int(wait[1]), 0) :]
        elif line.startswith("s_barrier"):
            most = max(most, sum(access.startswith("ds_read") for access in in_flight))
    return most


@dataclass(frozen=True)
class Instruction:
    guard: str
    opcode: str
    operands: tuple[str, ...]

    def __str__(self) -> str:
        return f"{self.opcode} {', '.join(self.operands)}"

    @property
    def written(self) -> range:
        """The numbers of the registers that it writes. A predicate may stand before them, as in `SHFL PT, R4, ...`."""
        has_two_results = self.opcode.startswith(("LOP3", "SHFL", "ATOM")) and self.operands[0].startswith("P")
        first = _REGISTER.fullmatch(self.operands[has_two_results])
        if not first or _NO_RESULT.match(self.opcode):
            return range(0)
        width = next((width for pattern, width in _WIDE_RESULTS if pattern.search(self.opcode)), 1)
        return range(int(first[1]), int(first[1]) + width)

    @property
    def held(self) -> range:
        """The registers that a wgmma goes on reading until a wait covers it."""
        first = _REGISTER.fullmatch(self.operands[1])
        return range(int(first[1]), int(first[1]) + _OPERAND_REGISTERS) if first else range(0)

    @property
    def sums(self) -> range:
        """The registers of a wgmma's accumulator, which it goes on writing until a wait covers it."""
        first = _REGISTER.fullmatch(self.operands[0])
        shape = _WGMMA_SHAPE.search(self.opcode)
        if not (first and shape):
            return range(0)
        columns, bits = map(int, shape.groups())
        return range(int(first[1]), int(first[1]) + columns // 2 * bits // 32)


class Sass:
    """One kernel's instructions, from nvdisasm's listing."""

    def __init__(self, listing: str) -> None:
        self.code: list[Instruction] = []
        self.labels: dict[str, int] = {}
        for label, guard, opcode, operands in _LINE.findall(listing):
            if label:
                self.labels[label] = len(self.code)
            else:
                self.code.append(Instruction(guard, opcode, tuple(part.strip() for part in operands.split(","))))

    def writes_under_a_wgmma(self) -> Iterator[str]:
        """Yields each write to a register that a wgmma may still be reading, on any path through the kernel."""
        for instruction, wgmma in self._beside_wgmmas(lambda wgmma: wgmma.held):
            if any(register in wgmma.held for register in instruction.written):
                yield f"{instruction} during {wgmma}"

    def reads_of_unfinished_sums(self) -> Iterator[str]:
        """Yields each instruction but a wgmma that takes a register which a wgmma may still be summing into."""
        for instruction, wgmma in self._beside_wgmmas(lambda wgmma: wgmma.sums):
            sources = map(int, _ANY_REGISTER.findall(" ".join(instruction.operands[1:])))
            if "GMMA" not in instruction.opcode and any(register in wgmma.sums for register in sources):
                yield f"{instruction} during {wgmma}"

    def _beside_wgmmas(self, registers: Callable[[Instruction], range]) -> Iterator[tuple[Instruction, Instruction]]:
        """Pairs each instruction with each wgmma that has such registers and may be in flight, on any path."""
        paths: list[tuple[int, _Groups]] = [(0, (frozenset(),))]
        seen = set()
        while paths:
            place, groups = state = paths.pop()
            if state in seen or place >= len(self.code):
                continue
            seen.add(state)
            instruction = self.code[place]
            yield from ((instruction, self.code[issued]) for group in groups for issued in group)
            groups = _in_flight_after(instruction, place, groups, registers)
            paths += [(successor, groups) for successor in self._successors(place)]

    def packed_additions_of_zero(self) -> Iterator[str]:
        """Yields each packed addition of 0. No compiler means to add 0, so it has dropped a constant there."""
        for instruction in self.code:
            if instruction.opcode.startswith("VIADD.16x2") and {"0x0", "RZ"} & set(instruction.operands[2:]):
                yield str(instruction)

    def _successors(self, place: int) -> list[int]:
        instruction = self.code[place]
        is_certain = not instruction.guard and len(instruction.operands) == 1
        following = [] if instruction.opcode in ("BRA", "EXIT") and is_certain else [place + 1]
        labels = re.findall(r"\.L\w+", " ".join(instruction.operands))
        is_branch = instruction.opcode.startswith(("BRA", "BRX", "CALL"))
        return following + [self.labels[label] for label in labels if is_branch]


def _in_flight_after(
    instruction: Instruction, place: int, groups: _Groups, registers: Callable[[Instruction], range]
) -> _Groups:
    """Tracks wgmmas: `gsb0` commits a group, and `WARPGROUP.DEPBAR.LE gsb0, N` waits until at most N are left."""
    if instruction.opcode == "WARPGROUP.DEPBAR.LE":
        return groups[-1 - int(instruction.operands[1], 0) :]
    if "GMMA" not in instruction.opcode:
        return groups
    groups = (*groups[:-1], groups[-1] | {place} if registers(instruction) else groups[-1])
    if "gsb0" not in instruction.operands:
        return groups
    if len(groups) > _MOST_GROUPS:
        groups = (groups[0] | groups[1], *groups[2:])
    return *groups, frozenset()
