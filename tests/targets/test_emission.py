"""Each expectation was read from the assembly that Triton 3.8 produced for that dot."""

import pytest

from torch_mma_backend.ir.dtype import DType
from torch_mma_backend.targets import TARGETS, emitted

SYNC = "mma.sync.aligned."
ASYNC = "wgmma.mma_async.sync.aligned."


@pytest.mark.parametrize(
    ("target", "types", "tile", "warps", "mfma_size", "name"),
    [
        ("gfx908", "bf16 bf16 f32", (32, 32, 16), 1, 0, "v_mfma_f32_32x32x4bf16"),
        ("gfx908", "f64 f64 f64", (32, 32, 16), 1, 0, None),
        ("gfx90a", "bf16 bf16 f32", (32, 32, 16), 1, 0, "v_mfma_f32_32x32x8bf16_1k"),
        ("gfx90a", "bf16 bf16 f32", (16, 16, 8), 1, 0, "v_mfma_f32_16x16x8bf16"),
        ("gfx90a", "bf16 bf16 f32", (4, 64, 32), 1, 0, None),
        ("gfx90a", "f64 f64 f64", (32, 32, 16), 1, 0, "v_mfma_f64_16x16x4f64"),
        ("gfx942", "f16 f16 f32", (128, 128, 32), 4, 16, "v_mfma_f32_16x16x16_f16"),
        ("gfx942", "f16 f16 f16", (32, 32, 16), 1, 0, "v_mfma_f32_32x32x8_f16"),
        ("gfx942", "f16 f16 f32", (4, 64, 64), 1, 0, "v_mfma_f32_4x4x4_16b_f16"),
        ("gfx942", "tf32 tf32 f32", (4, 64, 64), 1, 0, None),
        ("gfx942", "e4m3 e4m3 f32", (32, 32, 16), 1, 0, "v_mfma_f32_32x32x8_f16"),
        ("gfx942", "e4m3fnuz e5m2fnuz f32", (32, 32, 16), 1, 0, "v_mfma_f32_32x32x16_bf8_fp8"),
        ("gfx950", "e4m3 e4m3 f32", (16, 16, 128), 1, 0, "v_mfma_f32_16x16x128_f8f6f4"),
        ("gfx950", "e4m3 e4m3 f32", (32, 32, 16), 1, 0, "v_mfma_f32_32x32x16_fp8_fp8"),
        ("gfx1100", "e4m3 e4m3 f32", (32, 32, 16), 1, 0, "v_wmma_f32_16x16x16_f16"),
        ("gfx1201", "f16 f16 f16", (32, 32, 16), 1, 0, "v_wmma_f32_16x16x16_f16"),
        ("gfx1201", "f32 f32 f32", (32, 32, 16), 1, 0, None),
        ("sm_80", "f16 f16 f16", (16, 8, 32), 1, 0, SYNC + "m16n8k16.row.col.f16.f16.f16.f16"),
        ("sm_80", "i8 i8 i32", (16, 8, 32), 1, 0, SYNC + "m16n8k32.row.col.satfinite.s32.s8.s8.s32"),
        ("sm_80", "e4m3 e4m3 f32", (16, 8, 32), 1, 0, None),
        ("sm_89", "e4m3 e5m2 f32", (16, 8, 32), 1, 0, SYNC + "m16n8k32.row.col.f32.e4m3.e5m2.f32"),
        ("sm_90", "e4m3 e4m3 f32", (16, 8, 32), 1, 0, SYNC + "m16n8k16.row.col.f32.f16.f16.f32"),
        ("sm_90", "e4m3 e4m3 f32", (64, 32, 32), 4, 0, ASYNC + "m64n32k32.f32.e4m3.e4m3"),
        ("sm_90", "i8 i8 i32", (256, 256, 32), 8, 0, ASYNC + "m64n128k32.s32.s8.s8"),
        ("sm_90", "f64 f64 f64", (64, 32, 32), 4, 0, SYNC + "m8n8k4.row.col.f64.f64.f64.f64"),
        ("sm_100", "tf32 tf32 f32", (64, 32, 32), 4, 0, "tcgen05.mma.cta_group::1.kind::tf32"),
        ("sm_120", "f64 f64 f64", (16, 8, 32), 1, 0, None),
    ],
)
def test_emitted(target, types, tile, warps, mfma_size, name):
    a, b, c = (DType[word.upper()] for word in types.split())
    intrinsic = emitted(TARGETS[target], a, b, c, tile, warps, mfma_size)
    assert (intrinsic and intrinsic.name) == name


@pytest.mark.parametrize("name", TARGETS)
def test_reachable_means_that_some_tile_emits_it(name):
    target = TARGETS[name]
    for i in target.arch.intrinsics:
        if not i.scaled:
            tile = (i.m, 64 if i.m == 4 else i.n, i.k * i.blocks)
            found = [emitted(target, a, b, i.c, tile, 4) for a, b in ((i.a, i.b), (i.b, i.a))]
            assert (i in found) == i.reachable, i
