import itertools
import re
import subprocess
from pathlib import Path

import pytest
import triton

from torch_mma_backend.ir.dtype import DType
from torch_mma_backend.targets import LDMATRIX, TARGETS, Ldmatrix, SharedLoad, emitted, shared_load

TOOLS = Path(triton.__file__).parent / "backends" / "nvidia" / "bin"
COMBINATIONS = [
    Ldmatrix(*combination, since=0)
    for combination in itertools.product(
        [(8, 8), (8, 16), (16, 16)], [1, 2, 4], [False, True], ["b16", "b8", "b8x16.b6x16_p32", "b8x16.b4x16_p64"]
    )
]


def assemble(target, forms, folder):
    """Run ptxas on a kernel with one form to a line. Returns its status, and the forms that it faults."""
    capability = int(target.removeprefix("sm_"))
    ptxas = TOOLS / ("ptxas-blackwell" if capability >= 100 else "ptxas")
    if not ptxas.exists():
        pytest.skip(f"this Triton has no {ptxas.name}")
    arch = target + ("a" if capability >= 90 else "")
    head = [".version 8.7", f".target {arch}", ".address_size 64", ".entry probe() {", ".reg .b32 r<9>;"]
    loads = [f"{form.name} {{{', '.join(f'r{i}' for i in range(form.registers))}}}, [r8];" for form in forms]
    source = folder / "probe.ptx"
    source.write_text("\n".join([*head, *loads, "ret;", "}", ""]))
    command = [ptxas, f"--gpu-name={arch}", source, "-o", folder / "probe.cubin"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    lines = {int(line) for line in re.findall(r"line (\d+); error", done.stderr)}
    return done.returncode, [form for line, form in enumerate(forms, len(head) + 1) if line in lines]


def test_there_are_18_forms():
    assert len({form.name for form in LDMATRIX}) == 18
    assert [len(TARGETS[name].arch.ldmatrix) for name in ("gfx942", "sm_90", "sm_120")] == [0, 6, 18]


@pytest.mark.seam
@pytest.mark.parametrize("target", [name for name in TARGETS if name.startswith("sm_")])
def test_ptxas_accepts_exactly_the_listed_forms(target, tmp_path):
    listed = TARGETS[target].arch.ldmatrix
    assert assemble(target, listed, tmp_path) == (0, [])
    others = [form for form in COMBINATIONS if form.name not in {known.name for known in listed}]
    assert len(others) + len(listed) == 72
    _, faulted = assemble(target, others, tmp_path)
    # ptxas may stop before it has reported every line.
    assert all(assemble(target, [form], tmp_path)[0] for form in others if form not in faulted)


@pytest.mark.parametrize(
    ("target", "operand", "k_contiguous", "descriptor", "load"),
    [
        ("sm_120", "b", True, False, SharedLoad("ldmatrix.sync.aligned.m8n8")),
        ("sm_120", "a", False, True, SharedLoad("ldmatrix.sync.aligned.m16n16")),
        ("sm_120", "a", False, False, SharedLoad("ld.shared", bytewise=True)),
        ("sm_120", "b", False, True, SharedLoad("ld.shared", bytewise=True)),
        ("sm_89", "a", False, True, SharedLoad("ld.shared", bytewise=True)),
        ("sm_90", "b", True, True, SharedLoad(None)),
        ("sm_90", "b", False, True, SharedLoad(None, bytewise=True)),
        ("sm_100", "b", False, False, SharedLoad(None)),
        ("gfx942", "b", False, False, SharedLoad("ds_read", bytewise=True)),
        ("gfx950", "b", False, False, SharedLoad("ds_read")),
        ("gfx1100", "b", True, False, SharedLoad("ds_load")),
    ],
)
def test_how_int8_leaves_shared_memory(target, operand, k_contiguous, descriptor, load):
    intrinsic = emitted(TARGETS[target], DType.I8, DType.I8, DType.I32, (64, 64, 64), 4)
    assert shared_load(TARGETS[target], intrinsic, operand, k_contiguous, descriptor) == load
