"""Runs a recorded launch's assembly in an emulator, and holds what it writes to what the interpreter wrote."""

import numpy as np

from tests.emulators.amdgcn import kernel as amdgcn
from tests.emulators.floats import VALUES
from tests.emulators.global_memory import Fault, GlobalMemory, byte_addresses
from tests.emulators.ptx import kernel as ptx

_TRITON_FLOATS = {"bf16": "bf16", "fp8e4nv": "e4m3", "fp8e4b8": "e4m3fnuz", "fp8e5": "e5m2"}


def emulate(launch):
    """Raises Fault for a race or a difference, and NotImplementedError for an instruction that the emulator lacks."""
    emulator = amdgcn if launch.kernel.context.target.arch.vendor == "amd" else ptx
    kernel = emulator.Kernel(launch.assembly, launch.warps, launch.shared_bytes)
    memory = GlobalMemory(launch)
    try:
        with np.errstate(all="ignore"):
            kernel.launch(launch.grid, launch.arguments, memory, launch.programs)
            if kernel.races:
                raise Fault("; ".join(sorted(kernel.races)))
            _compare(launch, memory)
    except Fault as fault:
        raise Fault(f"{launch}: {fault}") from None


def _compare(launch, memory):
    is_written = np.zeros(len(memory.bytes), bool)
    for offsets in memory.written:
        is_written[offsets] = True
    is_expected = np.zeros(len(memory.bytes), bool)
    for store in launch.stores:
        places = byte_addresses(store.offsets, store.bits.itemsize)
        is_expected[places] = True
        if missing := (~is_written[places]).any(1).sum():
            raise Fault(f"{missing} of {len(places)} elements of {store.name} are not written")
        bits = memory.bytes[places].view(store.bits.dtype)[:, 0]
        (_compare_integers if "int" in store.dtype else _compare_floats)(bits, store)
    if not all(is_expected[offsets].all() for offsets in memory.written):
        raise Fault("it writes bytes that the interpreter doesn't")
    if memory.has_stray_reads:
        raise Fault("it reads lines that the interpreter doesn't")


def _compare_integers(bits, store):
    """A few int8 codes may be one step away, since they are rounded from floats."""
    differs = bits != store.bits
    is_rounding = store.dtype == "int8" and differs.mean() < 0.02 and np.isin(bits - store.bits, (0, 1, 255)).all()
    if differs.any() and not is_rounding:
        raise Fault(f"{differs.sum()} of {len(bits)} integers of {store.name} differ")


def _compare_floats(bits, store):
    """The interpreter rounds a sum once for each dot, and the instructions more often, so last bits may differ.

    One such bit can tip a rounding to bf16 in an epilogue, whatever the type that is stored in the end.
    """
    got, want = (_values(array, store.dtype) for array in (bits, store.bits))
    if np.isneginf(want).all() and np.isneginf(got).all():  # the label's logit, from tiles that don't hold the label
        return
    is_finite = np.isfinite(want)
    assert want[is_finite].any() and not np.isnan(want).any(), f"{store.name} has NaN or only zeros, which tests little"
    if not np.array_equal(got[~is_finite], want[~is_finite]) or not np.isfinite(got[is_finite]).all():
        raise Fault(f"{store.name} has NaN or infinities in other places")
    sizes = abs(want[is_finite])
    differences = abs(got[is_finite] - want[is_finite])
    typical = np.sqrt((sizes**2).mean())
    error = np.sqrt((differences**2).mean()) / typical
    most = 2**-2 if store.dtype.startswith("fp8") else 2**-5  # for one element
    if error > most / 16 or (differences > most * (sizes + typical)).any():
        count = np.count_nonzero(differences)
        raise Fault(f"{store.name} differs by {error:.2g} of its size, in {count} of {len(bits)} elements")


def _values(bits, dtype):
    values = VALUES[_TRITON_FLOATS[dtype]][bits] if dtype in _TRITON_FLOATS else bits.view(f"f{bits.itemsize}")
    return values.astype(np.float64)
