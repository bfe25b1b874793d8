"""Instructions by which threads exchange values, or wait for each other."""

import numpy as np

from tests.emulators.global_memory import Fault
from tests.emulators.ptx.arithmetic import ON_INTEGERS
from tests.emulators.ptx.instruction import no_effect


def shuffle(instruction):
    mode = instruction.take("idx|up|down|bfly")
    puts = [instruction.setter(name) for name in instruction.operands[0].split("|")]
    value, which, limits = (instruction.bits(operand, "b32") for operand in instruction.operands[1:4])
    thread = np.arange(instruction.threads)
    lane = thread & 31

    def step(block, active):
        by = which(block.registers).astype(np.int64) & 31
        limit = limits(block.registers).astype(np.int64)
        segment = limit >> 8 & 31
        edge = (lane & segment) | (limit & 31 & ~segment)
        source = {"up": lane - by, "down": lane + by, "bfly": lane ^ by, "idx": (lane & segment) | (by & ~segment)}[
            mode
        ]
        is_inside = source >= edge if mode == "up" else source <= edge
        taken = value(block.registers)[thread - lane + np.where(is_inside, source, lane)]
        for put, result in zip(puts, (taken, is_inside), strict=False):
            put(block.registers, result, active)

    return step


def reduce_over_warp(instruction):
    function = ON_INTEGERS[instruction.take("add|min|max|and|or|xor")]
    lanes = np.arange(32, dtype=np.uint32)

    def compute(values, members):
        warps = values.reshape(-1, 32)
        if (members == 2**32 - 1).all():
            return function.reduce(warps, 1, values.dtype).repeat(32)
        masks = (members[:, None] >> lanes & 1).astype(bool)
        return np.array([function.reduce(warps[i // 32][mask], 0, values.dtype) for i, mask in enumerate(masks)])

    return instruction.computing(compute, instruction.types[0], "b32")


def elect(instruction):
    put = instruction.setter(instruction.operands[0].split("|")[1])
    is_first = np.arange(instruction.threads) % 32 == 0
    return lambda block, active: put(block.registers, is_first, active)


def barrier(instruction):
    if instruction.take("warp"):
        return no_effect
    instruction.take("cta")
    return (lambda block, active: block.barrier()) if instruction.operands == ["0"] else None


def fence(instruction):
    if not (instruction.take("proxy") and instruction.take("async")):
        return None
    instruction.take("shared::cta")
    return lambda block, active: block.shared.fence()


def grid_dependency(instruction):
    def wait(block, active):
        block.must_wait = False

    return wait if instruction.take("wait|launch_dependents") == "wait" else no_effect


def trap(instruction):
    def step(block, active):
        raise Fault("it traps")

    return step


DECODERS = {
    "shfl": shuffle,
    "redux": reduce_over_warp,
    "elect": elect,
    "bar": barrier,
    "barrier": barrier,
    "fence": fence,
    "griddepcontrol": grid_dependency,
    "trap": trap,
}
