"""Instructions that move data through each thread's own addresses: ld, st, ldmatrix, stmatrix and cp.async."""

import numpy as np

from tests.emulators.ptx import tma
from tests.emulators.ptx.instruction import no_effect, of_active
from tests.emulators.ptx.types import NUMPY, size_of


def load(instruction):
    (kind,) = instruction.types
    names, place = instruction.operands[:2]
    if instruction.take("param"):
        return _load_parameter(instruction, kind)
    if not (space := _take_space(instruction)):
        return None
    address = instruction.address(place)
    puts = [instruction.setter(name) for name in _as_list(names)]
    width = size_of(kind) * len(puts)

    def step(block, active):
        addresses, warps = of_active(active, address(block.registers), block.warps)
        if space == "global":
            block.touch_global(addresses, width, warps, is_store=False)
            data = block.memory.read(addresses, width)
        else:
            data = block.shared.read(block.shared.rows(addresses, width), width, warps)
        values = np.zeros((len(puts), instruction.threads), NUMPY[kind])
        values.T[slice(None) if active is None else active] = data.view(NUMPY[kind])
        for put, value in zip(puts, values, strict=True):
            put(block.registers, value, active)

    return step


def _load_parameter(instruction, kind):
    put = instruction.setter(instruction.operands[0])
    index = instruction.source.parameters.index(instruction.operands[1][1:-1])

    def step(block, active):
        value = block.arguments[index] if index < len(block.arguments) else 0  # Triton adds two scratch pointers
        dtype = f"f{size_of(kind)}" if isinstance(value, float) else NUMPY[kind]
        put(block.registers, np.array([value]).astype(dtype).repeat(instruction.threads), active)

    return step


def store(instruction):
    (kind,) = instruction.types
    place, names = instruction.operands[:2]
    if not (space := _take_space(instruction)):
        return None
    address = instruction.address(place)
    sources = [instruction.bits(name, kind) for name in _as_list(names)]
    width = size_of(kind) * len(sources)

    def step(block, active):
        data = np.stack([source(block.registers) for source in sources], 1).view(np.uint8)
        addresses, warps, data = of_active(active, address(block.registers), block.warps, data)
        if space == "global":
            block.touch_global(addresses, width, warps, is_store=True)
            block.memory.write(addresses, data)
        else:
            block.shared.write(block.shared.rows(addresses, width), data, warps)

    return step


def _take_space(instruction):
    instruction.take(r"v\d")
    return instruction.take("global|shared(::cta)?")


def _as_list(operand):
    return operand if isinstance(operand, list) else [operand]


def move_matrices(instruction):
    """Lanes 8j to 8j + 7 give the rows of matrix j. Lane i holds elements 2 (i % 4) and the next, of row i // 4."""
    if not instruction.take("m8n8") or instruction.types != ["b16"]:
        return None
    count = int(instruction.take(r"x\d")[1])
    transposes = instruction.take("trans")
    instruction.take("shared(::cta)?")
    is_load = instruction.name == "ldmatrix"
    names, place = instruction.operands if is_load else instruction.operands[::-1]
    address = instruction.address(place)
    gives_a_row = np.arange(instruction.threads) % 32 < 8 * count

    def arranged(data):
        return np.ascontiguousarray(data.view(np.uint16).reshape(-1, 8, 8).swapaxes(1, 2)) if transposes else data

    def rows_and_warps(block, active):
        if active is not None:
            raise NotImplementedError(f"{instruction.name} in some of the warps")
        return block.shared.rows(address(block.registers)[gives_a_row], 16), block.warps[gives_a_row]

    puts = [instruction.setter(name) for name in names if is_load]
    sources = [instruction.bits(name, "b32") for name in names]

    def load_step(block, active):
        rows, warps = rows_and_warps(block, active)
        data = arranged(block.shared.read(rows, 16, warps)).view(np.uint32).reshape(-1, count, 32)
        for j, put in enumerate(puts):
            put(block.registers, data[:, j].ravel(), active)

    def store_step(block, active):
        rows, warps = rows_and_warps(block, active)
        data = np.stack([source(block.registers).reshape(-1, 32) for source in sources], 1)
        block.shared.write(rows, arranged(data).view(np.uint8).reshape(-1, 16), warps)

    return load_step if is_load else store_step


def copy(instruction):
    """Every form of cp.async. The bulk ones are TMA's."""
    instruction.take("async")
    is_bulk = instruction.take("bulk")

    def groups(block):
        return block.tma_stores if is_bulk else block.copies

    if instruction.take("commit_group"):
        return lambda block, active: groups(block).commit()
    if instruction.take("wait_group"):
        instruction.take("read")
        return lambda block, active: groups(block).wait(int(instruction.operands[0], 0))
    return tma.copy_tensor(instruction) if is_bulk else _copy_to_shared(instruction)


def _copy_to_shared(instruction):
    instruction.take("shared(::cta)?")
    instruction.take("global")
    destination, source = map(instruction.address, instruction.operands[:2])
    width = int(instruction.operands[2], 0)
    length = instruction.bits(instruction.operands[-1], "b32")  # the rest is filled with zeros

    def step(block, active):
        operands = (operand(block.registers) for operand in (destination, source, length))
        destinations, sources, lengths, warps = of_active(active, *operands, block.warps)
        data = np.zeros((len(sources), width), np.uint8)
        reads = lengths > 0
        if (lengths[reads] != width).any():
            raise NotImplementedError("cp.async of a part")
        if reads.any():
            block.touch_global(sources[reads], width, warps[reads], is_store=False)
            data[reads] = block.memory.read(sources[reads], width)
        rows = block.shared.rows(destinations, width)
        block.copies.open.append(block.shared.start_copy(rows, data, warps, by_tma=False))

    return step


def prefetch(instruction):
    instruction.take("global")
    instruction.take("L2")
    return no_effect


DECODERS = {
    "ld": load,
    "st": store,
    "ldmatrix": move_matrices,
    "stmatrix": move_matrices,
    "cp": copy,
    "prefetch": prefetch,
}
