"""Reads a kernel's final machine code for the hazards of `targets/hazards.py`."""

import re
from collections.abc import Callable, Iterator

from ..codegen.kernel import Kernel
from ..codegen.rewrites.ping_pong import masks_k
from ..targets.hazards import PACKED_ADD, PING_PONG_MASK, PING_PONG_READS, WGMMA_OPERAND, Hazard
from .assembly import Assembly
from .sass import Sass

# A wgmma whose left operand is in registers (a vector in braces after the accumulator), or packed 16-bit integers.
PTX_AT_RISK = re.compile(r"wgmma\.mma_async\S*\s*\{[^}]*\},\s*\{|\.[su]16x2")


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


def nvidia_hazards(ptx: str, disassemble: Callable[[], str]) -> Iterator[tuple[Hazard, str]]:
    if PTX_AT_RISK.search(ptx):
        sass = Sass(disassemble())
        yield from ((WGMMA_OPERAND, evidence) for evidence in sass.writes_under_a_wgmma())
        yield from ((PACKED_ADD, evidence) for evidence in sass.packed_additions_of_zero())


def reads_in_flight_at_a_barrier(loop: str) -> int:
    """The most LDS reads that nothing has waited for at a barrier of an AMDGCN loop which also writes LDS.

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
