"""The readers of SASS and AMDGCN, on listings that are short enough to judge by eye."""

from functools import partial

import pytest
import triton
import triton.language as tl

from torch_mma_backend.compat import triton_release
from torch_mma_backend.compat.compiler import assembly_of, compile_kernel, disassemble
from torch_mma_backend.runtime.hazards import Sass, nvidia_hazards, reads_in_flight_at_a_barrier
from torch_mma_backend.targets.hazards import PACKED_ADD

FROM_R8 = "HGMMA.64x64x16.F32 R24, R8, gdesc[UR4], R24, gsb0"
FROM_R12 = FROM_R8.replace("R8", "R12")
FROM_SHARED = "HGMMA.64x64x16.F32 R24, gdesc[UR4], R24, gsb0"
LOOP = ".L_x_0:"
AGAIN = "@P0 BRA `(.L_x_0)"


def wait(left):
    return f"WARPGROUP.DEPBAR.LE gsb0, {left:#x}"


def sass(*lines):
    return Sass("\n".join(line if line.endswith(":") else f"  /*0000*/  {line} ;" for line in lines))


LISTINGS = {
    "a write before the wait": ([FROM_R8, "MOV R11, RZ", wait(0)], True),
    "a write after it": ([FROM_R8, wait(0), "MOV R11, RZ"], False),
    "a write to the next register": ([FROM_R8, "MOV R12, RZ"], False),
    "a wide write that reaches it": ([FROM_R8, "LDS.128 R6, [R2]"], True),
    "a write after a predicate": ([FROM_R8, "SHFL.IDX PT, R9, R2, RZ, 0x1f"], True),
    "a read": ([FROM_R8, "STS [R8], R9"], False),
    "an operand in shared memory": ([FROM_SHARED, "MOV R24, RZ"], False),
    "a wait that leaves it in flight": ([FROM_R12, FROM_R8, wait(1), "MOV R8, RZ"], True),
    "a wait that covers the older one": ([FROM_R8, FROM_R12, wait(1), "MOV R8, RZ"], False),
    "a group that is not committed": ([FROM_R8.removesuffix(", gsb0"), wait(0), "MOV R8, RZ"], True),
    "many groups later": ([FROM_R8, *[FROM_SHARED] * 12, "MOV R8, RZ"], True),
    "the next round": ([LOOP, "MOV R8, RZ", FROM_R8, wait(1), AGAIN], True),
    "the next round, after its wait": ([LOOP, wait(0), "MOV R8, RZ", FROM_R8, AGAIN], False),
    "a branch around the wait": ([FROM_R8, AGAIN, wait(0), LOOP, "MOV R8, RZ"], True),
    "code after an exit": ([FROM_R8, "EXIT", "MOV R8, RZ"], False),
}


@pytest.mark.parametrize("name", LISTINGS)
def test_a_write_under_a_wgmma(name):
    lines, is_hazard = LISTINGS[name]
    assert any(sass(*lines).writes_under_a_wgmma()) == is_hazard


PAIR = "F2FP.BF16.F32.PACK_AB R2, R55, R54"
READS = {
    "lifted above the wait": ([FROM_SHARED, wait(1), PAIR, wait(0)], True),
    "after the wait": ([FROM_SHARED, wait(0), PAIR], False),
    "of the next registers": ([FROM_SHARED, "FADD R2, R56, R23"], False),
    "past sums of 16 bits": ([FROM_SHARED.replace("F32", "F16"), PAIR], False),
    "by the next wgmma": ([LOOP, FROM_SHARED, wait(1), AGAIN, wait(0), PAIR], False),
    "in the next round": ([LOOP, PAIR, FROM_SHARED, wait(1), AGAIN], True),
}


@pytest.mark.parametrize("name", READS)
def test_a_read_of_unfinished_sums(name):
    lines, is_hazard = READS[name]
    assert any(sass(*lines).reads_of_unfinished_sums()) == is_hazard


def test_an_addition_that_lost_its_constant():
    listing = sass("VIADD.16x2 R5, R4, 0x10001", "VIADD.16x2 R6, R6, 0x1", "VIADD.16x2 R7, R7, 0x0")
    assert list(listing.packed_additions_of_zero()) == ["VIADD.16x2 R7, R7, 0x0"]


@triton.jit
def remainders(out):
    """LLVM narrows this to pairs of 16 bits, and then uses half of one pair."""
    place = tl.reshape(tl.arange(0, 256), (1, 32, 8))
    is_odd_row = (tl.arange(0, 32) % 2 == 1)[None, :, None]
    tl.store(out + place, tl.where(is_odd_row, (place * 9 + 3) % 1000, place), mask=place % 2 == 0)


@pytest.mark.seam
def test_the_constant_that_ptxas_really_drops_is_found():
    """Triton 3.6 doesn't pack these additions, and 3.9 has a ptxas that gets them right."""
    compiled = compile_kernel(remainders, "sm_90", {"out": "*i32"}, {}, {"out"}, (), {"num_warps": 1})
    found = [hazard for hazard, _ in nvidia_hazards(assembly_of(compiled), partial(disassemble, compiled))]
    assert found == [PACKED_ADD] * (triton_release() == (3, 8))


@pytest.mark.parametrize(
    ("loop", "reads"),
    [
        ("ds_read ds_read s_barrier WAIT0 ds_write WAIT0 s_barrier", 2),
        ("ds_read ds_read WAIT1 s_barrier WAIT0 ds_write WAIT0 s_barrier", 1),
        ("ds_read ds_read WAIT0 s_barrier ds_write WAIT0 s_barrier", 0),
        ("s_barrier WAIT0 ds_write WAIT0 s_barrier ds_read", 1),
        ("ds_read s_barrier WAIT0", 0),
    ],
)
def test_reads_in_flight_at_a_barrier(loop, reads):
    lines = [f"s_waitcnt vmcnt(2) lgkmcnt({word[-1]})" if "WAIT" in word else word for word in loop.split()]
    assert reads_in_flight_at_a_barrier("\n".join(lines)) == reads
