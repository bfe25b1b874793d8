"""The emulators notice sound machine code that is then damaged, and the real races when their cures are taken away."""

import re
from dataclasses import replace
from functools import cache
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from tests.emulators.cases import IN_CI, record_case
from tests.emulators.execution import emulate
from tests.emulators.global_memory import Fault
from tests.emulators.recording import record
from tests.emulators.test_races import swap
from tests.harness.cures import needs, without_calls, without_cure
from tests.harness.schedules import persistent, tiled, vector
from torch_mma_backend.compat import triton_release
from torch_mma_backend.targets.hazards import PING_PONG_READS

WGMMA = "wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16"
KERNELS = {
    "mma.sync": ("sm_80", tiled((64, 64, 32), 4, 3)),
    "wgmma": ("sm_90", tiled((64, 64, 32), 4, 3, WGMMA, dependent_launch=True)),
    "TMA": ("sm_90", persistent((64, 64, 32), 4, 3, WGMMA)),
    "MFMA": ("gfx942", tiled((64, 64, 32), 4, 2, mfma_size=16)),
}
# The kernel, a pattern of its assembly, what replaces that, and what the emulator must then say.
DAMAGE = {
    "no barriers": ("mma.sync", r"bar\.sync\s+0;", "", "shared memory is read with no barrier"),
    "no wait for a copy": ("mma.sync", r"cp\.async\.wait_group.*", "", "read before its copy was waited for"),
    "a wrong sign": ("mma.sync", r"add\.rn\.f32", "sub.rn.f32", "out differs by"),
    "a wrong fragment": ("mma.sync", r"(ldmatrix\S*x4)", r"\1.trans", "out differs by"),
    "no stores": ("mma.sync", r".*st\.global.*", "", "elements of out are not written"),
    "a store far away": ("mma.sync", r"(st\.global.*)\+ 0 \]", r"\1+ 1048576 ]", "outside every storage"),
    "a misaligned store": ("mma.sync", r"(st\.global.*)\+ 0 \]", r"\1+ 2 ]", "is misaligned"),
    "no wait for a wgmma": ("wgmma", r"wgmma\.wait_group.*", "", "written while a wgmma or a TMA store reads it"),
    "no wait for the kernel before": ("wgmma", r"griddepcontrol\.wait;", "", "before griddepcontrol.wait"),
    "no fence before a TMA store": ("TMA", r"fence\.proxy\.async.*", "", "no fence.proxy.async"),
    "no wait for a TMA store": ("TMA", r"cp\.async\.bulk\.wait_group.*", "", "the block ends while TMA reads"),
    "too many bytes expected": ("TMA", r"(expect_tx.*, )(\d+);", r"\g<1>1\2;", "it would wait for ever"),
    "no barriers on AMD": ("MFMA", r"s_barrier", "", "one wave reads LDS that another writes"),
    "no waits on AMD": ("MFMA", r"s_waitcnt vmcnt.*", "", "used before s_waitcnt"),
    "a wrong sign on AMD": ("MFMA", r"v_(pk_)?add_f32", r"v_\1sub_f32", "out differs by"),
    "no stores on AMD": ("MFMA", r"(buffer|global)_store.*", "", "elements of out are not written"),
}


def normal(*shape):
    return torch.randn(shape).bfloat16()


def only(schedule):
    return lambda schedules: [schedule]


@cache
def sound_launch(kernel):
    target, schedule = KERNELS[kernel]
    args = normal(128, 256), normal(128, 256), normal(128)
    with mock.patch("torch_mma_backend.families.gemm.tiles._TMA_FLOPS", 0):  # so that the plan has TMA's fallback
        (launch,) = record(F.linear, args, [target], pick=only(schedule))
    emulate(launch)
    return launch


@IN_CI
@pytest.mark.parametrize("name", DAMAGE)
def test_damage_is_noticed(name):
    kernel, pattern, replacement, complaint = DAMAGE[name]
    launch = sound_launch(kernel)
    with pytest.raises(Fault, match=complaint):
        emulate(replace(launch, assembly=re.sub(pattern, replacement, launch.assembly)))


@IN_CI
@pytest.mark.parametrize(
    ("kernel", "known", "unknown"),
    [
        ("mma.sync", "add.rn.f32", "add.rn.relu.f32"),
        ("mma.sync", "add.rn.f32", "sad.s32"),
        ("MFMA", "v_mfma", "v_smfmac"),
    ],
)
def test_an_unknown_instruction_or_suffix_is_never_ignored(kernel, known, unknown):
    launch = sound_launch(kernel)
    with pytest.raises(NotImplementedError, match=unknown):
        emulate(replace(launch, assembly=launch.assembly.replace(known, unknown)))


def unchecked():
    return mock.patch("torch_mma_backend.runtime.kernels.find_hazards", return_value=())


@IN_CI
@needs(PING_PONG_READS)
def test_the_race_of_the_ping_pong_schedule():
    args = normal(256, 256), normal(128, 256)
    pick = only(tiled((256, 128, 64), 8, 2, mfma_size=16, kpack=2))
    emulate(*record(F.linear, args, ["gfx942"], pick=pick))
    with without_cure("PING_PONG_READS"), unchecked():
        (launch,) = record(F.linear, args, ["gfx942"], pick=pick)
    with pytest.raises(Fault, match="one wave reads LDS that another writes"):
        emulate(launch)


@IN_CI
@pytest.mark.skipif(triton_release() != (3, 6), reason="later, the race arises only in ptxas, which is not emulated")
def test_the_race_on_a_wgmmas_registers():
    with without_cure("WGMMA_OPERAND"), unchecked():
        (launch,) = record_case("int8-weights.prefill", ["sm_90"])
    with pytest.raises(Fault, match="operand registers are overwritten while it is in flight"):
        emulate(launch)


@IN_CI
@pytest.mark.skipif(triton_release() != (3, 8), reason="whether this kernel races depends on Triton's layouts")
def test_the_race_of_an_update_with_no_barrier():
    """The tile has fewer elements than the block has threads, so several warps load each."""
    args = normal(1, 16), normal(1, 256), normal(256, 16)
    pick = only(vector((1, 16, 256)))
    emulate(*record(swap, args, ["sm_80"], pick=pick))
    with without_calls("tl.debug_barrier"):
        (launch,) = record(swap, args, ["sm_80"], pick=pick)
    with pytest.raises(Fault, match="loads global memory that another stores to"):
        emulate(launch)
