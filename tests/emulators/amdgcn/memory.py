"""The memory instructions. Each function takes a wave, the instruction's name, its operands and its modifiers.

Data moves at once. An operation then stays in flight, on one of s_waitcnt's counters, until a wait covers it.
"""

import re
from functools import cache

import numpy as np

from tests.emulators.amdgcn.syntax import Operand
from tests.emulators.amdgcn.types import WORD
from tests.emulators.amdgcn.wave import InFlight
from tests.emulators.global_memory import byte_addresses

_M0 = Operand("m0")  # where in LDS a load that passes no register lands
_NAMED_WIDTHS = {"byte": 1, "short": 2, "dword": 4}


@cache
def _width(name):
    """The bytes for each lane: 8 for both `global_load_dwordx2` and `ds_read_b64`."""
    if named := re.search(r"_[us]?(byte|short|dword)(?:x(\d+))?", name):
        return _NAMED_WIDTHS[named[1]] * int(named[2] or 1)
    return int(re.search(r"_[biu](\d+)", name)[1]) // 8


def _is_store(name):
    return "store" in name or "write" in name


def _to_registers(wave, destination, data, name, counter, lds_access=None):
    """Ends a load, whose `data` has a row of bytes for each lane. A "d16" load fills half of a register."""
    if data.shape[1] >= 4:
        wave.set_rows(destination, data.view(np.uint32))
    else:
        sign = "i" if re.search("_(sshort|sbyte|i8|i16)", name) else "u"
        values = data.view(f"{sign}{data.shape[1]}")[:, 0].astype(np.uint32)
        if "d16" in name:
            wave.write(destination, values & 0xFFFF, "b16", {"op_sel": ["_hi" in name]}, keeps_other_half=True)
        else:
            wave.write(destination, values)
    wave.issue(counter, InFlight(destination.registers, lds_access))


def _from_registers(wave, source, name):
    first = 2 if "_hi" in name else 0
    return wave.rows(source).view(np.uint8)[:, first : first + _width(name)]


def _scalar_load(wave, name, operands, modifiers):
    address = wave.scalar(operands[1]) + wave.scalar(operands[2]) + modifiers.get("offset", 0)
    data = wave.kernel.read_arguments(address, _width(name))
    if data is None:
        data = wave.workgroup.memory.read(np.array([address & ~3]), _width(name)).tobytes()
    wave.set_scalar(operands[0], int.from_bytes(data, "little"))
    counter = "km" if wave.kernel.target.startswith("gfx12") else "lgkm"
    wave.issue(counter, InFlight(operands[0].registers, is_unordered=True))


def _global(wave, name, operands, modifiers):
    """Its address is a vector of 64 bits, or a scalar base and a vector of offsets."""
    if "_lds_" in name:
        data = None
        offsets, base = operands
    elif _is_store(name):
        offsets, data, base = operands
    else:
        data, offsets, base = operands
    addresses = wave.read(offsets, "i64") if base.text == "off" else wave.scalar(base) + wave.words(offsets).astype(int)
    _access_global(wave, name, data, addresses + modifiers.get("offset", 0), wave.active, modifiers)


def _buffer(wave, name, operands, modifiers):
    """Triton masks a lane by giving it an offset beyond the buffer's length. Such a load gives zeros."""
    data, offsets, resource, start = [None, *operands] if "lds" in modifiers else operands
    resource = wave.scalar(resource)
    offsets = wave.words(offsets).astype(np.int64) if "offen" in modifiers else np.zeros(wave.size, np.int64)
    offsets += modifiers.get("offset", 0)
    is_inside = offsets + _width(name) <= (resource >> 64 & WORD)
    base = resource % 2**48 + (0 if start.text == "null" else wave.scalar(start))
    _access_global(wave, name, data, base + offsets, wave.active & is_inside, modifiers)


def _access_global(wave, name, data, addresses, lanes, modifiers):
    """With no registers for its `data`, it is a load into LDS."""
    width = _width(name)
    workgroup = wave.workgroup
    if _is_store(name):
        workgroup.store(wave.number, addresses[lanes], _from_registers(wave, data, name)[lanes])
        wave.issue("vm" if wave.size == 64 else "vs", InFlight(set()))
        return
    loaded = np.zeros((wave.size, width), np.uint8)
    loaded[lanes] = workgroup.load(wave.number, addresses[lanes], width)
    if data:
        _to_registers(wave, data, loaded, name, "vm")
        return
    places = byte_addresses(wave.scalar(_M0) + modifiers.get("offset", 0) + wave.lanes * width, width)[wave.active]
    workgroup.touch_lds(wave.number, places, True)
    workgroup.lds[places] = loaded[wave.active]
    wave.issue("vm", InFlight(set(), (places, True)))


def _lds(wave, name, operands, modifiers):
    """Some forms make two accesses, whose offsets count elements, or 64 elements."""
    width = _width(name)
    is_store = _is_store(name)
    offsets = [modifiers.get("offset", 0)]
    if re.search(r"(read|write)2|2addr", name):
        unit = width * (64 if re.search("st64|stride64", name) else 1)
        offsets = [modifiers.get("offset0", 0) * unit, modifiers.get("offset1", 0) * unit]
    base = wave.words(operands[0 if is_store else 1])
    places = np.concatenate([byte_addresses(base + np.uint32(offset), width) for offset in offsets], 1)
    access = places[wave.active], is_store
    wave.workgroup.touch_lds(wave.number, *access)
    if is_store:
        data = np.concatenate([_from_registers(wave, source, name) for source in operands[1:]], 1)
        wave.workgroup.lds[places[wave.active]] = data[wave.active]
        wave.issue("lgkm", InFlight(set(), access))
        return
    data = wave.workgroup.lds[places * wave.active[:, None]]
    if name.endswith("_tr_b16"):  # each 16 lanes transpose their 4 by 16 elements
        transposed = data.view(np.uint16).reshape(4, 4, 16).transpose(0, 2, 1)
        data = np.ascontiguousarray(transposed).reshape(64, 4).view(np.uint8)
    elif "_tr_" in name:
        raise NotImplementedError(name)
    _to_registers(wave, operands[0], data, name, "lgkm", access)


def _across_lanes(wave, name, operands, modifiers):
    """It goes through LDS's wiring, and touches none of its memory. An inactive lane gives 0."""
    offset = modifiers.get("offset", 0)
    if name == "ds_bpermute_b32":
        sources = (wave.words(operands[1]) + np.uint32(offset)) // 4 % wave.size
    elif pattern := re.fullmatch(r"swizzle\((SWAP|REVERSE),(\d+)\)", str(offset)):
        sources = wave.lanes ^ (int(pattern[2]) - (pattern[1] == "REVERSE"))
    else:
        raise NotImplementedError(f"{name} {offset}")
    wave.write(operands[0], np.where(wave.active[sources], wave.words(operands[-1])[sources], 0))
    wave.issue("lgkm", InFlight(operands[0].registers))


def _scratch(wave, name, operands, modifiers):
    """A spill, at a constant offset."""
    first = modifiers.get("offset", 0)
    place = wave.scratch[:, first : first + _width(name)]
    if _is_store(name):
        place[wave.active] = _from_registers(wave, operands[1], name)[wave.active]
        wave.issue("vm" if wave.size == 64 else "vs", InFlight(set()))
    else:
        _to_registers(wave, operands[0], place.copy(), name, "vm")


_BY_PATTERN = {
    r"s_load": _scalar_load,
    r"global_(load|store)": _global,
    r"buffer_(load|store)": _buffer,
    r"ds_(read|write|load|store)": _lds,
    r"ds_(bpermute|swizzle)_b32": _across_lanes,
    r"scratch_(load|store)": _scratch,
}


@cache
def memory_function(name):
    """The function that runs an instruction, or None if it is no memory instruction."""
    return next((function for pattern, function in _BY_PATTERN.items() if re.match(pattern, name)), None)
