"""Every target and type: the planned instruction is in the assembly, it fits, and its numbers are right."""

import itertools
import re
from dataclasses import replace

import pytest
import torch

import torch_mma_backend as mma
from tests.encodings.test_tiling import NOT_CHOSEN
from tests.harness import reference
from tests.harness.built import build, spec_for
from tests.programs.regions import F16, F32, I8, product, supported_types, types_of
from tests.support import DEVICE, GPU, slow_or_full, whole
from torch_mma_backend.analysis.accumulator import accumulator_dtype
from torch_mma_backend.runtime.module import module_for
from torch_mma_backend.targets import TARGETS

SHAPES = {"square": (1024, 1024, 1024), "skinny": (8, 4096, 1024), "ragged": (333, 777, 555)}
SMALL_SHAPES = {"square": (128, 128, 256), "skinny": (8, 256, 256), "ragged": (133, 77, 155)}


def grid():
    """CI has each type on each target, with the shapes by turns, and the quick set has each target once.

    The quick set also has all the cases of a GPU at hand.
    """
    for i, target in enumerate(TARGETS.values()):
        types = list(supported_types(target))
        for (j, name), (k, shape) in itertools.product(enumerate(types), enumerate(SHAPES)):
            turn = j - i % len(types)  # 0 for the type of the quick set
            is_in_ci = k == (i + turn) % len(SHAPES)
            is_quick = (is_in_ci and turn == 0) or (GPU and GPU.name == target.name)
            yield pytest.param(target.name, name, shape, marks=[] if is_quick else slow_or_full(is_in_ci))


@pytest.mark.sampled
@pytest.mark.parametrize(("target", "name", "shape"), list(grid()))
def test_machine_code(target, name, shape):
    types = supported_types(TARGETS[target])[name]
    built = build(product(*SHAPES[shape], types), target).assert_sound()
    assert bool(built.schedule.config.intrinsic) == bool(
        TARGETS[target].arch.reachable(types.lhs, types.rhs) or (name == "tf32" and "CDNA" in TARGETS[target].arch.name)
    )


@pytest.mark.numeric
@pytest.mark.parametrize(("target", "name", "shape"), list(grid()))
@pytest.mark.compilers(machine_code=False)
def test_numbers(target, name, shape):
    """The schedule that the large problem gets, on a smaller one. The test above reads its machine code."""
    if GPU and GPU.name != target:
        pytest.skip("for another GPU")
    types = supported_types(TARGETS[target])[name]
    m, n, k = SMALL_SHAPES[shape]
    (variant,) = spec_for(product(*SHAPES[shape], types), target).plan.variants
    spec = spec_for(product(m, n, k, types), target, interpreted=not GPU)
    a = whole(m, k, dtype=types.lhs.torch)
    b = whole(n, k, dtype=types.lhs.torch)
    out = torch.empty(m, n, dtype=types.result.torch, device=DEVICE)
    own = replace(spec.plan.variants[0], unaligned=variant.unaligned)
    module_for(spec, own, variant.schedule).launch(variant.schedule)(a, b, out)
    assert torch.equal(out, (a.double() @ b.double().T).to(out.dtype))


@pytest.mark.parametrize("target", ["gfx942", "gfx1100"])
@pytest.mark.parametrize("m", [96, 95])
def test_an_f16_accumulator_is_upcast_and_ragged_rows_keep_the_matrix_core(target, m):
    built = build(product(m, 64, 16, types_of(F16, F16)), target).assert_sound()
    assert built.schedule.config.accumulator is F32
    assert "_f32_" in built.schedule.config.intrinsic


def test_nvidia_has_a_true_f16_accumulator():
    torch.backends.cuda.matmul.allow_fp16_accumulation = True
    try:
        entry = mma.plan(256, 256, 256, torch.float16, target="sm_80").to_dict()
    finally:
        torch.backends.cuda.matmul.allow_fp16_accumulation = False
    assert (entry["accumulator"], entry["accumulator_cast"]) == ("float16", "none")
    assert entry["kernels"][0]["intrinsic"].endswith("f16.f16.f16.f16")


@pytest.mark.seam
def test_large_products_on_hopper_are_persistent_wgmma_with_tma():
    built = build(product(4096, 4096, 4096, epilogue=("bias", "gelu", "residual")), "sm_90").assert_sound()
    assert (built.schedule.kind, built.schedule.config.tile) == ("persistent", (128, 256, 64))
    assert built.assembly.uses_tma
    assert built.schedule.config.intrinsic.startswith("wgmma")


@pytest.mark.seam
@pytest.mark.parametrize(("target", "m"), [("sm_90", 1), ("sm_90", 16), ("gfx942", 16), ("gfx942", 4096)])
def test_loads_are_16_bytes(target, m):
    assembly = build(product(m, 4096, 4096, weights=2), target).assert_sound().assembly
    assert assembly.load_bytes == 16
    assert not re.search(r"ld\.global\.b16|load_ushort", assembly.main_loop)


@pytest.mark.parametrize(
    ("target", "words"), [("sm_90", ["griddepcontrol"]), ("sm_100", ["setmaxnreg", "griddepcontrol"])]
)
def test_refinements_reach_the_assembly(target, words):
    region = product(4096, 4096, 4096)
    planned = spec_for(region, target).plan.variants[0].schedule
    for schedule, word in zip(planned.refinements(TARGETS[target]), words, strict=True):
        assert word in build(region, target, schedule).assert_sound().code.assembly


@pytest.mark.parametrize("layout", ["nn", "tt"])
@pytest.mark.parametrize("shape", [(2048, 2048, 2048), (128, 128, 128), (16, 4096, 4096)])
def test_blackwell_loads_no_8_bit_operand_bytewise(layout, shape):
    loads = build(product(*shape, I8, layout=layout), "sm_120").assert_sound().assembly.shared_loads
    assert any("m16n16" in load and "trans" in load for load in loads)
    assert not any(load.startswith("ld.shared") and load.endswith("8") for load in loads)


def test_rdna3_adds_to_hoisted_bases():
    loop = build(product(2048, 2048, 2048, F16), "gfx1100").assert_sound().assembly.main_loop
    assert "v_wmma" in loop
    assert "offset:" in loop
    assert not [word for word in ("v_mul_lo", "v_mul_u32", "v_mad_u", "v_mad_i", "v_mbcnt", "v_bfe") if word in loop]


@pytest.mark.parametrize("m", [2, 16])
def test_packed_weights_bypass_lds_on_mi300(m):
    built = build(product(m, 4096, 4096, F16, tiling="weights", target=TARGETS["gfx942"]), "gfx942").assert_sound()
    rows, _, depth = built.schedule.config.tile
    assert built.assembly.load_bytes == 16
    assert built.code.shared_bytes <= rows * depth * F16.bytes, "only the activations are there"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "every"),
    [
        ("gfx942", 6),
        *(
            pytest.param(target, 1, marks=pytest.mark.full)
            for target in ("gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201")
        ),
    ],
)
def test_full_tiling_gives_the_reference_encodings(target, every):
    rows = [row for row in reference.load("encodings.json")["rows"] if row["target"] == target]
    checked = 0
    for row in rows[::every]:
        a, b, c = (reference.IREE_TYPES[name] for name in row["types"])
        # `plan` takes one type, and gives it torch's accumulator.
        if (target, row["intrinsic"]) not in NOT_CHOSEN and a is b and c is accumulator_dtype(a):
            entry = mma.plan(*row["mnk"], a.torch, target, {"mma.data_tiling": "full"}).to_dict()
            assert {role: list(encoding.values()) for role, encoding in entry["encodings"].items()} == {
                role: row[role] for role in ("lhs", "rhs", "acc")
            }
            assert all(
                kernel["intrinsic"] and kernel["intrinsic"] == kernel["planned_intrinsic"]
                for kernel in entry["kernels"]
            )
            checked += 1
    assert checked
