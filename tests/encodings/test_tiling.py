import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.harness import reference
from tests.harness.lanes import coordinates
from torch_mma_backend.encodings.tiling import full_tiling, swizzled_tiling, weight_encoding
from torch_mma_backend.ir.dtype import DType
from torch_mma_backend.ir.encoding import Encoding, pack, unpack
from torch_mma_backend.targets import TARGETS, emitted

F16 = DType.F16
F32 = DType.F32

# The rows of IREE's table that `full_tiling` doesn't reproduce, and why.
NOT_CHOSEN = {
    ("gfx90a", "MFMA_F32_16x16x8_BF16"): "for this tile Triton emits 16x16x16bf16_1k, which is twice as fast",
    ("gfx1100", "WMMAR3_F16_16x16x16_F16"): "Triton gives WMMA a 32-bit accumulator",
    ("gfx1201", "WMMAR4_F16_16x16x16_F16"): "Triton gives WMMA a 32-bit accumulator",
}
# Of those, the derivation is still checked on all but this: IREE's layout for it was not the hardware's.
OTHER_LAYOUT = "WMMAR3_F16_16x16x16_F16"

SIGNATURES = [
    (target, *types)
    for target in TARGETS.values()
    for types in dict.fromkeys(i.types for i in target.arch.intrinsics if i.reachable and i.a is i.b and not i.scaled)
]
NARROWS = [None, *itertools.product("mn", (1, 32, 64, 1024))]
tilings = st.builds(lambda s, narrow: full_tiling(*s, narrow), st.sampled_from(SIGNATURES), st.sampled_from(NARROWS))
sizes = st.integers(1, 150)
quick = settings(derandomize=True, deadline=None, database=None, max_examples=60)


def narrow_of(m, n):
    static = {name: size for name, size in (("m", m), ("n", n)) if size is not None}
    if m == n:
        return None
    name = min(static, key=static.get)
    return name, 1 << (static[name] - 1).bit_length()


def as_row(tiling):
    operands = {name: list(getattr(tiling, name).to_dict().values()) for name in ("lhs", "rhs", "acc")}
    return {"intrinsics_mnk": list(tiling.intrinsics_mnk), "subgroups_mn": list(tiling.subgroups_mn), **operands}


def test_every_encoding_of_iree():
    table = reference.load("encodings.json")
    left = set()
    for row in table["rows"]:
        target = TARGETS[row["target"]]
        narrow = narrow_of(*row["mnk"][:2])
        types = tuple(reference.IREE_TYPES[name] for name in row["types"])
        signature = tuple(table["intrinsics"][row["intrinsic"]]["mnk"]), types, 1
        intrinsic = next(i for i in target.arch.intrinsics if (i.shape, i.types, i.blocks) == signature)
        tiling = full_tiling(target, *types, narrow)
        if tiling is None or tiling.intrinsic != intrinsic:
            left.add((row["target"], row["intrinsic"]))
            tiling = swizzled_tiling(target.arch, intrinsic, narrow)
        if row["intrinsic"] != OTHER_LAYOUT:
            assert row | as_row(tiling) == row
    assert left == set(NOT_CHOSEN)


@pytest.mark.parametrize(
    ("narrow", "counts", "subgroups", "expanded", "permutation"),
    [
        (("n", 1024), (2, 8, 4), (4, 1), (4, 4, 2, 4, 16, 8), (0, 1, 2, 4, 7, 3, 6, 5)),
        (("m", 256), (8, 2, 4), (1, 4), (4, 8, 4, 4, 16, 2), (0, 1, 5, 3, 7, 2, 6, 4)),
    ],
)
def test_two_accumulators_on_gfx942(narrow, counts, subgroups, expanded, permutation):
    tiling = full_tiling(TARGETS["gfx942"], F32, F32, F32, narrow)
    assert (tiling.intrinsics_mnk, tiling.subgroups_mn) == (counts, subgroups)
    assert tiling.acc == Encoding((128, 128), (0, 1), expanded, permutation)


def test_a_tiling_names_the_instruction_that_its_tile_gets():
    for (target, *types), narrow in itertools.product(SIGNATURES, NARROWS):
        tiling = full_tiling(target, *types, narrow)
        assert min(tiling.tile[:2]) >= 16
        assert emitted(target, *types, tiling.tile, tiling.warps, 16) == tiling.intrinsic, (target, narrow)


def test_no_instruction_means_no_tiling():
    assert full_tiling(TARGETS["sm_90"], F32, F32, F32, None) is None
    assert weight_encoding(TARGETS["sm_90"], F32, F32, F32).expanded == (16, 32), "no instruction, so plain tiles"


def test_each_lane_finds_its_weights_in_one_run():
    for target, a, b, c in SIGNATURES:
        encoding = weight_encoding(target, a, b, c)
        intrinsic = full_tiling(target, a, b, c, None).intrinsic
        n, k = encoding.inner_tiles
        assert n == 16
        if intrinsic.layouts is None:
            assert encoding.memory_shape == (16, 128 // b.bytes)
            continue
        layout = intrinsic.layouts.b
        wanted = [
            (step + row) * n + first + column
            for first in range(0, n, intrinsic.n)
            for lane in range(layout.lanes // layout.replication)
            for step in range(0, k, intrinsic.k)
            for row, column in coordinates(layout, lane)
        ]
        assert pack(torch.arange(k * n).reshape(k, n), encoding).flatten().tolist() == wanted, intrinsic
        assert layout.per_lane * k // intrinsic.k * b.bytes in (16, 32)


@quick
@given(tilings, st.sampled_from(["lhs", "rhs", "acc"]), st.sampled_from([(), (2,), (1, 3)]), sizes, sizes)
def test_unpack_undoes_pack(tiling, operand, batch, rows, cols):
    encoding = getattr(tiling, operand)
    x = torch.rand(*batch, rows, cols) + 1
    packed = pack(x, encoding)
    assert packed.is_contiguous()
    assert packed.shape[len(batch) + 2 :] == encoding.memory_shape
    assert packed.count_nonzero() == x.numel()
    assert torch.equal(unpack(packed, encoding, rows, cols), x)


@quick
@given(tilings, sizes, sizes, sizes)
def test_a_product_of_packed_tiles_is_the_plain_product(tiling, m, n, k):
    def tiles(x, encoding):
        logical = pack(x, encoding).permute(0, 1, *(axis + 2 for axis in encoding.inverse))
        return logical.reshape(*logical.shape[:2], *encoding.inner_tiles)

    a = torch.randint(-9, 9, (m, k)).double()
    b = torch.randint(-9, 9, (k, n)).double()
    product = torch.einsum("MKmk,NKnk->MNmn", tiles(a, tiling.lhs), tiles(b, tiling.rhs))
    packed = product.reshape(*product.shape[:2], *tiling.acc.expanded).permute(tiling.acc.permutation)
    assert torch.equal(unpack(packed, tiling.acc, m, n), a @ b)


@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e4m3fnuz])
@pytest.mark.parametrize("shape", [(33, 17), (0, 17)])
def test_packing_narrow_types_and_empty_matrices(dtype, shape):
    encoding = weight_encoding(TARGETS["gfx942"], F16, F16, F32)
    x = torch.randint(-8, 8, shape).to(dtype)
    assert torch.equal(unpack(pack(x, encoding), encoding, *shape).float(), x.float())


@pytest.mark.parametrize(
    "fields",
    [
        ((16, 8), (0, 0), (16, 8), (0, 1, 2, 3)),
        ((16, 8), (0, 1), (16, 4), (0, 1, 2, 3)),
        ((16, 8), (0, 1), (8, 16), (0, 1, 2, 3)),
        ((16, 8), (0, 1), (16, 8), (0, 1, 2, 2)),
        ((16, 8), (0, 1), (16, 8), (2, 1, 0, 3)),
    ],
)
def test_inconsistent_encodings_are_refused(fields):
    with pytest.raises(ValueError, match=r"must be|does not split"):
        Encoding(*fields)
