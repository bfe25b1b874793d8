import dataclasses

import pytest

from tests.harness import reference
from torch_mma_backend.ir.dtype import DType
from torch_mma_backend.targets import TARGETS, Opcode, intrinsics, mfma


def named(target, name):
    return next(i for i in intrinsics(target) if i.name == name)


def test_the_mfma_operations_are_llvms():
    rows = reference.load("mfma.json")["rows"]
    first = {}
    for target in mfma.GENERATIONS:
        for intrinsic in intrinsics(target):
            first.setdefault(intrinsic.operation, (target, intrinsic.result.short))
    assert len(first) == 47
    assert first == {row["intrinsic"]: (row["since"], row["cd"]) for row in rows}


@pytest.mark.parametrize(
    ("operation", "targets"),
    [
        ("i32.32x32x8i8", ["gfx908", "gfx90a"]),
        ("f32.16x16x8bf16", ["gfx908", "gfx90a"]),
        ("f32.16x16x8.xf32", ["gfx942"]),
        ("f64.16x16x4f64", ["gfx90a", "gfx942", "gfx950"]),
    ],
)
def test_later_chips_drop_some_operations(operation, targets):
    wanted = f"llvm.amdgcn.mfma.{operation}"
    assert [t for t in TARGETS if any(i.operation == wanted for i in intrinsics(t))] == targets


def test_only_gfx942_has_the_fnuz_kind_of_fp8():
    for target in TARGETS:
        kinds = {i.a for i in intrinsics(target) if i.a.is_fp8}
        assert all(("fnuz" in kind) == (target == "gfx942") for kind in kinds)


def test_opcodes_by_target():
    found = {target: {i.opcode for i in intrinsics(target)} for target in TARGETS}
    assert found["sm_90"] == {Opcode.WGMMA, Opcode.MMA_SYNC}
    assert found["sm_100"] == {Opcode.TCGEN05, Opcode.MMA_SYNC}
    assert found["sm_120"] == found["sm_80"] == {Opcode.MMA_SYNC}
    assert found["gfx1100"] == found["gfx1201"] == {Opcode.WMMA}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"result": DType.I32}, "the result is int32, but the accumulator is float32"),
        ({"b": DType.BF16}, "one carrier type"),
        ({"b": DType.E4M3}, "one carrier type"),
        ({"c": DType.I32, "result": DType.I32}, "can't accumulate"),
        ({"a": DType.F64, "b": DType.F64}, "can't accumulate"),
        ({"k": 32}, "the layout of A covers"),
        ({"blocks": 4}, "the layout of A covers"),
        ({"m": 0}, "positive"),
        ({"layouts": None}, "lane layouts"),
        ({"opcode": Opcode.WGMMA}, "lane layouts"),
        ({"reach": ""}, "how Triton reaches it"),
    ],
)
def test_inconsistent_records_are_refused(change, message):
    with pytest.raises(ValueError, match=message):
        dataclasses.replace(named("gfx942", "v_mfma_f32_16x16x16_f16"), **change)


def test_an_architecture_refuses_instructions_for_another_warp_size():
    with pytest.raises(ValueError, match="32 lanes"):
        dataclasses.replace(TARGETS["gfx1100"].arch, intrinsics=intrinsics("gfx942"))
